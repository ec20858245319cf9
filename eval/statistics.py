"""Summary statistics of per-object metrics: means, standard deviations and confidence intervals."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

# Each pattern also matches the variants of its metrics, such as `f_score_icp`.
FRACTION_METRIC_PATTERN = re.compile("f_score|precision|recall|iou|normal_consistency")
DISTANCE_METRIC_PATTERN = re.compile("chamfer|accuracy|completeness")


def summarize_metrics(records: Sequence[Mapping[str, Any]], metric_names: Iterable[str]) -> dict[str, Any]:
    """Returns three statistics for each of the `metric_names`, over the `records` in which it is not None.

    `NAME` is the mean, `NAME_deviation` the population standard deviation, and `NAME_interval` the 95% confidence
    interval of the mean from Student's t-distribution, clipped to the range of the metric. A statistic is None if there
    are too few values.
    """
    summary: dict[str, Any] = {}
    for name in metric_names:
        values = np.array([record[name] for record in records if record[name] is not None], float)
        summary[name] = float(values.mean()) if len(values) else None
        summary[f"{name}_deviation"] = float(values.std()) if len(values) else None
        summary[f"{name}_interval"] = None
        if len(values) > 1:
            half_width = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
            interval = values.mean() + np.array([-half_width, half_width])
            summary[f"{name}_interval"] = interval.clip(*_get_metric_range(name)).tolist()
    return summary


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    """Returns `items` grouped by `key(item)`, with the groups in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _get_metric_range(metric_name: str) -> tuple[float, float]:
    """Returns the minimum and maximum possible value of a metric, or of the difference between two of its values."""
    is_difference = metric_name.endswith("_difference")
    if FRACTION_METRIC_PATTERN.search(metric_name):
        return (-1 if is_difference else 0), 1
    if DISTANCE_METRIC_PATTERN.search(metric_name) and not is_difference:
        return 0, np.inf
    return -np.inf, np.inf
