"""Writes the report of a sweep: a CSV row for each case, a JSON summary, the paper's tables and an HTML page."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import SkippedFile
from axolotl_jax.eval.metrics import DEFINITIONS, PRIMARY_METRIC_NAMES
from axolotl_jax.eval.scoring import CaseResult
from axolotl_jax.eval.statistics import group_by, summarize_metrics
from axolotl_jax.eval.tables import ScoreEntry, Table, make_paper_table, make_surface_table, make_table
from axolotl_jax.eval.writers import Figure, write_csv, write_html_page, write_tables
from axolotl_jax.filesystem import write_directory_atomically, write_json
from axolotl_jax.geometry.point_metrics import METRIC_NAMES
from axolotl_jax.visualization.plots import plot_scatter, plot_score_distributions

OUTPUT_TYPE = "report"
OUTPUT_FILE_NAMES = ("results.csv", "summary.json", "report.html", "tables.md", "tables.tex")
WORST_CASE_COUNT = 10
DETAIL_COLUMN_HEADINGS = {
    "f_score_interval": "F-score, 95% interval",
    "precision": "Precision",
    "recall": "Recall",
    "solid_iou": "Solid IoU",
    "f_score_no_icp": "F-score, no ICP",
    "f_score_icp": "F-score, ICP",
    "hidden_share": "Occluded",
    "failures": "Failures",
}


def write_report(
    output_directory: Path,
    results: Sequence[CaseResult],
    config: SweepConfig,
    sweep_metadata: dict[str, Any],
    read_figure: Callable[[CaseResult], bytes],
) -> dict[str, Any]:
    """Writes `OUTPUT_FILE_NAMES` to `output_directory`, and returns the content of summary.json.

    Args:
        output_directory: The directory to write.
        results: The result of each case.
        config: The configuration of the sweep.
        sweep_metadata: The entries `model`, `test_set` and `skipped` of the summary.
        read_figure: Returns the JPEG figure of a result.
    """
    results = _retain_common_metrics(results)
    results_by_scenario = group_by(results, lambda result: result.scenario)
    missing_paths, failure_counts = _classify_failures(results)
    summary = {
        "scenarios": {name: _summarize_scenario(group) for name, group in results_by_scenario.items()},
        **sweep_metadata,
        "missing": missing_paths,
        "causes": failure_counts,
        "config": asdict(config),
        "definitions": DEFINITIONS,
    }
    score_table = _make_score_table(summary)
    surface_table = make_surface_table(
        [ScoreEntry(sweep_metadata["model"], name, {}, metrics) for name, metrics in summary["scenarios"].items()]
    )
    worst_case_table = _make_worst_case_table(results)
    category_tables = _make_category_tables(summary)
    failure_tables = _make_failure_tables(results, sweep_metadata["skipped"])

    sections: dict[str, Sequence[Table | Figure]] = {
        "Scores": [
            score_table,
            surface_table,
            _make_detail_table(summary),
            *_make_score_plots(results_by_scenario),
        ],
        "Worst cases": [worst_case_table],
    }
    for scenario_name, scenario_results in results_by_scenario.items():
        heading = f"{scenario_name}: the worst cases, then evenly spaced ranks"
        sections[heading] = _make_case_figures(scenario_results, config.pictures, read_figure)
    sections["Categories"] = category_tables
    sections["Failed and skipped"] = failure_tables

    title = f"{sweep_metadata['model']} on {sweep_metadata['test_set']}"
    with write_directory_atomically(output_directory, OUTPUT_TYPE) as temporary_directory:
        write_csv(temporary_directory / "results.csv", [_to_csv_row(result) for result in results])
        write_json(temporary_directory / "summary.json", summary)
        write_tables(temporary_directory, [score_table, surface_table, worst_case_table], category_tables)
        write_html_page(temporary_directory / "report.html", title, sections)
    return json.loads(json.dumps(summary))


def describe_scoring(config_fields: dict[str, Any]) -> str:
    """Returns a sentence for table captions that states the scoring settings among the fields of a `SweepConfig`."""
    normalization = "in the ground truth's frame"
    if config_fields["own_boxes"]:
        normalization = "each mesh normalized by its own bounding box"
    alignment = "after ICP" if config_fields["icp"] else "without ICP"
    return f"Scored on {config_fields['samples']:,} points, {normalization}, {alignment}."


def _retain_common_metrics(results: Sequence[CaseResult]) -> list[CaseResult]:
    """Returns `results` with only the metrics that all have, so that no mean covers a part of a resumed sweep."""
    names = [name for name in results[0].scores if all(name in result.scores for result in results)]
    return [replace(result, scores={name: result.scores[name] for name in names}) for result in results]


def _classify_failures(results: Sequence[CaseResult]) -> tuple[list[str], dict[str, int]]:
    """Returns the paths of the missing files, and the count of each other error message, most frequent first."""
    missing_paths = []
    failure_counts: Counter[str] = Counter()
    for result in results:
        if result.missing_path:
            missing_paths.append(result.missing_path)
        elif result.failure:
            failure_counts[result.failure] += 1
    return missing_paths, dict(failure_counts.most_common())


def _summarize_scenario(results: Sequence[CaseResult]) -> dict[str, Any]:
    """Returns the entry of summary.json for the `results` of one scenario."""
    results_by_category = group_by(sorted(results, key=lambda result: result.category), lambda result: result.category)
    category_summaries = {}
    if any(result.category for result in results):
        category_summaries = {
            category: _summarize_results(group, METRIC_NAMES) for category, group in results_by_category.items()
        }
    durations = [result.seconds for result in results if not result.failure]
    return {
        **_summarize_results(results, list(results[0].scores)),
        "observed_points": summarize_metrics([result.baseline for result in results], METRIC_NAMES),
        "hidden_share": float(np.mean([result.hidden_share for result in results])),
        "median_seconds": float(np.median(durations)) if durations else 0.0,
        "categories": category_summaries,
    }


def _summarize_results(results: Sequence[CaseResult], metric_names: Sequence[str]) -> dict[str, Any]:
    return {
        "objects": len(results),
        "failures": sum(bool(result.failure) for result in results),
        **summarize_metrics([result.scores for result in results], metric_names),
    }


def _to_csv_row(result: CaseResult) -> dict[str, Any]:
    """Returns the row of results.csv for `result`, with the primary metrics in the leading columns."""
    return {
        "object": result.name,
        "scenario": result.scenario,
        **{name: result.scores[name] for name in PRIMARY_METRIC_NAMES},
        "observed_points_f_score": result.baseline["f_score"],
        "hidden_share": round(result.hidden_share, 6),
        "seconds": round(result.seconds, 3),
        "failure": result.failure,
        "category": result.category,
        **result.scores,
    }


def _get_f_score(result: CaseResult) -> float:
    return result.scores["f_score"] or 0.0


def _make_score_table(summary: dict[str, Any]) -> Table:
    """Returns the table in the paper's layout, with a row for the observed points above that of the method."""
    config_fields = summary["config"]
    entries = []
    for scenario_name, metrics in summary["scenarios"].items():
        scenario_fields = config_fields["scenarios"][scenario_name]
        observed_metrics = metrics["observed_points"]
        if not config_fields["round_trip"] and observed_metrics["chamfer"] is not None:
            entries.append(ScoreEntry("Observed points, unaligned", scenario_name, scenario_fields, observed_metrics))
        entries.append(ScoreEntry(summary["model"], scenario_name, scenario_fields, metrics))

    # Every scenario has the same objects.
    object_count = entries[-1].metrics["objects"]
    sentences = [f"Means and standard deviations over {object_count:,} objects of {summary['test_set']}."]
    if summary["skipped"]:
        sentences.append(f"{len(summary['skipped']):,} other file(s) were skipped.")
    sentences.append(describe_scoring(config_fields))
    return make_paper_table(" ".join(sentences), entries)


def _make_detail_table(summary: dict[str, Any]) -> Table:
    rows = [
        [scenario_name, *(metrics[key] for key in DETAIL_COLUMN_HEADINGS)]
        for scenario_name, metrics in summary["scenarios"].items()
    ]
    caption = "Occluded is the mean fraction of an object's pixels that are behind occluders."
    return make_table(caption, ["Scenario", *DETAIL_COLUMN_HEADINGS.values()], rows)


def _make_worst_case_table(results: Sequence[CaseResult]) -> Table:
    worst_results = sorted(results, key=_get_f_score)[:WORST_CASE_COUNT]
    rows = [[result.name, result.scenario, _get_f_score(result)] for result in worst_results]
    return make_table("The worst cases.", ["Object", "Scenario", "F-score"], rows, label_column_count=2)


def _make_category_tables(summary: dict[str, Any]) -> list[Table]:
    """Returns the table of F-scores by category, or no table if the test set has no categories."""
    summaries_by_scenario = [metrics["categories"] for metrics in summary["scenarios"].values()]
    rows = []
    for category, metrics in summaries_by_scenario[0].items():
        f_scores = [category_summaries[category]["f_score"] for category_summaries in summaries_by_scenario]
        rows.append([category or "(none)", metrics["objects"], *f_scores])
    if not rows:
        return []
    return [make_table("Mean F-scores by category.", ["Category", "Objects", *summary["scenarios"]], rows)]


def _make_failure_tables(results: Sequence[CaseResult], skipped: Sequence[SkippedFile]) -> list[Table]:
    """Returns the tables of failed `results` and of `skipped` files, omitting an empty one."""
    failed_rows = [[result.name, result.scenario, result.failure] for result in results if result.failure]
    skipped_rows = [[entry["file"], entry["reason"]] for entry in skipped]
    tables = [
        make_table(
            "Failures, which count with the worst scores.",
            ["Object", "Scenario", "Cause"],
            failed_rows,
            label_column_count=3,
        ),
        make_table("Files excluded from the means.", ["File", "Reason"], skipped_rows, label_column_count=2),
    ]
    return [table for table in tables if table.rows]


def _make_score_plots(results_by_scenario: dict[str, list[CaseResult]]) -> list[Figure]:
    """Returns two figures: the distribution of F-scores, and the F-score against the occluded fraction."""
    f_scores = {name: [_get_f_score(result) for result in group] for name, group in results_by_scenario.items()}
    occlusion_series = {
        name: ([result.hidden_share for result in group], f_scores[name]) for name, group in results_by_scenario.items()
    }
    distribution_plot = plot_score_distributions(f_scores, "F-score")
    occlusion_plot = plot_scatter(occlusion_series, "Occluded fraction", "F-score")
    return [
        Figure(distribution_plot, "svg+xml", "The distribution of F-scores."),
        Figure(occlusion_plot, "svg+xml", "The F-score of each object against its occluded fraction."),
    ]


def _make_case_figures(
    results: Sequence[CaseResult], figure_count: int, read_figure: Callable[[CaseResult], bytes]
) -> list[Figure]:
    """Returns up to `figure_count` figures: half of the worst `results`, and half at evenly spaced ranks."""
    ranked_results = sorted(results, key=_get_f_score)
    worst_count = math.ceil(figure_count / 2)
    spaced_ranks = np.linspace(len(ranked_results) - 1, worst_count, figure_count - worst_count).round().astype(int)
    selected_ranks = {*range(worst_count), *spaced_ranks.tolist()}
    figures = []
    for rank, result in enumerate(ranked_results):
        if rank in selected_ranks:
            caption = f"{result.name}: F-score {_get_f_score(result):.3f} {result.failure}"
            figures.append(Figure(read_figure(result), "jpeg", caption))
    return figures
