"""Evaluation of every kept step of a training run, and the plot of its score against the step."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from axolotl_jax.errors import InputError
from axolotl_jax.eval.statistics import group_by
from axolotl_jax.eval.writers import Figure
from axolotl_jax.filesystem import parse_path
from axolotl_jax.visualization.plots import plot_learning_curves
from axolotl_jax.weights.run_directory import RunDirectory


def list_checkpoint_models(run: str) -> list[str]:
    """Returns the model name `RUN@STEP` of each checkpoint in the work directory `run`."""
    steps = RunDirectory(parse_path(run)).list_steps()
    if not steps:
        raise InputError("is not a work directory with a checkpoint", path=run)
    return [f"{run.rstrip('/')}@{step}" for step in steps]


def collect_curves(scores: Sequence[Mapping[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Returns the sorted `(step, f_score)` pairs of each run, from those `scores` whose method is `RUN@STEP`."""
    curves: dict[str, list[tuple[int, float]]] = {}
    for score in scores:
        match = re.fullmatch(r"(.+)@(\d+)", score["method"])
        if match:
            curves.setdefault(match[1], []).append((int(match[2]), score["f_score"]))
    return {run: sorted(points) for run, points in curves.items()}


def make_curve_figures(scores: Sequence[Mapping[str, Any]]) -> list[Figure]:
    """Returns a figure for each scenario of a comparison's `scores` in which some run has several steps."""
    figures = []
    for (test_set, scenario), rows in group_by(scores, lambda row: (row["test_set"], row["scenario"])).items():
        curves = collect_curves(rows)
        if any(len(points) > 1 for points in curves.values()):
            caption = f"The mean F-score on {test_set} in the scenario {scenario}, by training step."
            figures.append(Figure(plot_learning_curves(curves), "svg+xml", caption))
    return figures
