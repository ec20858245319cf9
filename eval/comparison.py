"""Compares the results of several sweeps: a joint table, and paired per-object differences from the first sweep."""

import csv
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import is_same_test_set
from axolotl_jax.eval.learning_curves import make_curve_figures
from axolotl_jax.eval.metrics import DEFINITIONS, PRIMARY_METRIC_NAMES
from axolotl_jax.eval.report import describe_scoring
from axolotl_jax.eval.scoring import upgrade_case_scores
from axolotl_jax.eval.statistics import group_by, summarize_metrics
from axolotl_jax.eval.surface_metrics import SURFACE_METRIC_NAMES
from axolotl_jax.eval.tables import ScoreEntry, Table, make_paper_table, make_surface_table, make_table
from axolotl_jax.eval.writers import Figure, Link, PageSections, write_csv, write_html_page, write_tables
from axolotl_jax.filesystem import write_directory_atomically, write_json
from axolotl_jax.schema import parse_dataclass
from axolotl_jax.visualization.plots import plot_scatter

OUTPUT_TYPE = "comparison"
OUTPUT_FILE_NAMES = ("differences.csv", "summary.json", "report.html", "tables.md", "tables.tex")
LARGEST_DIFFERENCE_COUNT = 10
# Devices round differently, which changes a few pixels of a rendered view.
HIDDEN_FRACTION_TOLERANCE = 0.005
COMPARED_METRIC_NAMES = (*PRIMARY_METRIC_NAMES, *SURFACE_METRIC_NAMES)
# The columns that identify one paired comparison. `against` is the reference method.
PAIR_COLUMNS = ("test_set", "method", "against", "scenario")
COLUMN_HEADINGS = {
    "test_set": "Test set",
    "object": "Object",
    "method": "Method",
    "against": "Against",
    "scenario": "Scenario",
    "f_score_difference": "Difference",
    "f_score_difference_interval": "95% interval",
    "better": "Better",
    "worse": "Worse",
}

type TableRow = dict[str, Any]


class CaseId(NamedTuple):
    """Identifies a case across sweeps."""

    object_name: str
    scenario_name: str


@dataclass(frozen=True)
class SweepResults:
    """The output directory of one sweep. Each of the `rows` has `failed`, `hidden_share` and the compared metrics."""

    directory: Path
    method: str
    test_set: str
    config: SweepConfig
    rows: dict[CaseId, TableRow]

    @property
    def object_names(self) -> set[str]:
        """The names of the evaluated objects."""
        return {case_id.object_name for case_id in self.rows}

    @classmethod
    def from_directory(cls, directory: Path) -> SweepResults:
        """Returns the results that summary.json and results.csv in `directory` contain."""
        csv_path = directory / "results.csv"
        summary_path = directory / "summary.json"
        if not csv_path.is_file():
            raise InputError("has no results.csv; expected an output directory of `axolotl evaluate`", path=directory)
        with wrap_read_errors(summary_path, "a summary"):
            summary = upgrade_summary(json.loads(summary_path.read_bytes()), directory)
            method = summary["model"]
            test_set = summary["test_set"]
            config = parse_dataclass(SweepConfig, summary["config"])
        with wrap_read_errors(csv_path, "results"), csv_path.open(encoding="utf-8-sig", newline="") as file:
            rows = dict(_parse_csv_row(row) for row in csv.DictReader(file))
        return cls(directory, method, test_set, config, rows)


def compare_results(
    result_directories: Sequence[Path], output_directory: Path | None, allow_protocol_mismatch: bool = False
) -> dict[str, Any]:
    """Compares the sweeps in `result_directories`, and writes the report to `output_directory` unless it is None.

    Sweeps that share most of their objects belong to one test set. Each is compared with the first sweep of its test
    set, on the cases that all sweeps of that test set have. Sweeps whose inputs or scoring settings differ
    raise `InputError`, unless `allow_protocol_mismatch` is set.

    Returns:
        The content of summary.json, with the keys `differences`, `notes`, `definitions` and `scores`.
    """
    sweeps = [SweepResults.from_directory(directory) for directory in result_directories]
    sweeps_by_test_set = _group_by_test_set(sweeps)
    score_entries = []
    difference_rows = []
    warnings = []
    for test_set, group in sweeps_by_test_set.items():
        reference = group[0]
        common_cases = [case_id for case_id in reference.rows if all(case_id in sweep.rows for sweep in group)]
        if not common_cases:
            directories = ", ".join(str(sweep.directory) for sweep in group)
            raise InputError(f"{directories}: share no object in the same scenario")
        for sweep in group:
            score_entries += _make_score_entries(sweep, common_cases, test_set)
            mismatches = _list_protocol_mismatches(sweep, sweeps[0], reference, common_cases)
            if mismatches and not allow_protocol_mismatch:
                raise InputError(
                    f"{mismatches[0]} Evaluate both alike, or set `allow_protocol_mismatch` to measure that difference"
                )
            warnings += mismatches
            excluded_count = len(sweep.rows) - len(common_cases)
            if excluded_count:
                warnings.append(
                    f"{excluded_count:,} row(s) of {sweep.method} are excluded, as not every directory has them."
                )
        for sweep in group[1:]:
            difference_rows += [_make_difference_row(test_set, case_id, sweep, reference) for case_id in common_cases]

    reference_methods = {group[0].method for group in sweeps_by_test_set.values()}
    if not difference_rows and len(reference_methods) > 1:
        directories = ", ".join(str(directory) for directory in result_directories)
        raise InputError(f"{directories}: are results of different methods on different objects")

    rows_by_pair = group_by(difference_rows, lambda row: tuple(row[column] for column in PAIR_COLUMNS))
    summary = {
        "differences": [_summarize_differences(rows) for rows in rows_by_pair.values()],
        "notes": warnings,
        "definitions": DEFINITIONS,
        "scores": [
            {"test_set": entry.test_set, "method": entry.method, "scenario": entry.scenario, **entry.metrics}
            for entry in score_entries
        ],
    }
    if output_directory:
        sentences = ["Means and standard deviations over objects.", describe_scoring(vars(sweeps[0].config)), *warnings]
        score_tables = [make_paper_table(" ".join(sentences), score_entries), make_surface_table(score_entries)]
        _write_comparison(output_directory, score_tables, difference_rows, summary, sweeps)
    return summary


def upgrade_summary(summary: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Returns `summary` with a `test_set`, which the first format lacks. It defaults to the name of `directory`."""
    return {"test_set": directory.resolve().name} | summary


def _parse_csv_row(row: dict[str, str]) -> tuple[CaseId, TableRow]:
    """Returns the case and the values of a `row` of results.csv, undoing the formula escaping of `write_csv`."""
    case_id = CaseId(row["object"].removeprefix("'"), row["scenario"].removeprefix("'"))
    scores = {name: float(row[name]) if row.get(name) else None for name in COMPARED_METRIC_NAMES}
    values = {
        "failed": bool(row["failure"]),
        "hidden_share": float(row["hidden_share"]),
        **upgrade_case_scores(scores, bool(row["failure"])),
    }
    return case_id, values


def _group_by_test_set(sweeps: Sequence[SweepResults]) -> dict[str, list[SweepResults]]:
    """Groups `sweeps` by test set. Test set names and method names that collide are replaced by directory paths."""
    groups: dict[str, list[SweepResults]] = {}
    for sweep in sweeps:
        new_name = str(sweep.directory) if sweep.test_set in groups else sweep.test_set
        matching_names = (
            name for name, group in groups.items() if is_same_test_set(sweep.object_names, group[0].object_names)
        )
        groups.setdefault(next(matching_names, new_name), []).append(sweep)
    for name, group in groups.items():
        for directory, duplicates in group_by(group, lambda sweep: sweep.directory.resolve()).items():
            if len(duplicates) > 1:
                raise InputError("the same directory is given twice", path=directory)
        if len({sweep.method for sweep in group}) < len(group):
            groups[name] = [replace(sweep, method=str(sweep.directory)) for sweep in group]
    return groups


def _make_score_entries(sweep: SweepResults, case_ids: Sequence[CaseId], test_set: str) -> list[ScoreEntry]:
    """Returns the statistics of `sweep` over `case_ids`, as one entry for each scenario."""
    entries = []
    for scenario_name, scenario_cases in group_by(case_ids, lambda case_id: case_id.scenario_name).items():
        rows = [sweep.rows[case_id] for case_id in scenario_cases]
        metrics = {
            "objects": len(rows),
            "failures": sum(row["failed"] for row in rows),
            **summarize_metrics(rows, COMPARED_METRIC_NAMES),
        }
        scenario_fields = vars(sweep.config.scenarios[scenario_name])
        entries.append(ScoreEntry(sweep.method, scenario_name, scenario_fields, metrics, test_set))
    return entries


def _list_protocol_mismatches(
    sweep: SweepResults, first_sweep: SweepResults, reference: SweepResults, common_cases: Sequence[CaseId]
) -> list[str]:
    """Returns the reasons why the scores of `sweep` are not comparable with the others.

    Args:
        sweep: The sweep to check.
        first_sweep: The first of all sweeps, with which the config is compared. Its test set may have another up axis.
        reference: The first sweep of the same test set, with which the config and the cases are compared.
        common_cases: The cases that every sweep of the test set has.
    """
    for other, config in ((reference, sweep.config), (first_sweep, replace(sweep.config, up=first_sweep.config.up))):
        changed_fields = config.diff_case_fields(other.config) + config.diff_scoring_fields(other.config)
        if changed_fields:
            return [f"{sweep.directory} differs from {other.directory} in {', '.join(changed_fields)}."]
    # With equal configs, a different occluded fraction implies a different mesh.
    mismatch_count = sum(
        abs(sweep.rows[case_id]["hidden_share"] - reference.rows[case_id]["hidden_share"]) > HIDDEN_FRACTION_TOLERANCE
        for case_id in common_cases
    )
    if mismatch_count:
        return [
            f"{mismatch_count:,} row(s) of {sweep.directory} are not of the same meshes as in {reference.directory}."
        ]
    return []


def _make_difference_row(test_set: str, case_id: CaseId, sweep: SweepResults, reference: SweepResults) -> TableRow:
    """Returns the row of differences.csv for `case_id`: each metric of `sweep`, of `reference`, and the difference."""
    row: TableRow = {
        "object": case_id.object_name,
        "scenario": case_id.scenario_name,
        "method": sweep.method,
        "against": reference.method,
    }
    for name in COMPARED_METRIC_NAMES:
        value = sweep.rows[case_id][name]
        reference_value = reference.rows[case_id][name]
        row[name] = value
        row[f"{name}_against"] = reference_value
        row[f"{name}_difference"] = None if None in (value, reference_value) else round(value - reference_value, 6)
    row["test_set"] = test_set
    return row


def _summarize_differences(rows: Sequence[TableRow]) -> TableRow:
    """Returns the paired statistics of difference `rows` that have equal `PAIR_COLUMNS`."""
    return {
        **{column: rows[0][column] for column in PAIR_COLUMNS},
        "objects": len(rows),
        "better": sum(row["f_score_difference"] > 0 for row in rows),
        "worse": sum(row["f_score_difference"] < 0 for row in rows),
        **summarize_metrics(rows, [f"{name}_difference" for name in COMPARED_METRIC_NAMES]),
    }


def _write_comparison(
    output_directory: Path,
    score_tables: Sequence[Table],
    difference_rows: Sequence[TableRow],
    summary: dict[str, Any],
    sweeps: Sequence[SweepResults],
) -> None:
    """Writes `OUTPUT_FILE_NAMES` to `output_directory`, without differences.csv if there are no `difference_rows`."""
    difference_tables = _make_difference_tables(difference_rows, summary["differences"]) if difference_rows else []
    report_links = []
    for sweep in sweeps:
        report_path = os.path.relpath(sweep.directory.resolve() / "report.html", output_directory.resolve())
        report_links.append(Link(report_path, f"{sweep.method} on {sweep.test_set}"))
    sections: PageSections = {
        "Scores": score_tables,
        "Scores by training step": make_curve_figures(summary["scores"]),
        "Per-object differences": [*difference_tables, *_make_scatter_plots(difference_rows)],
        "Figures and failures": report_links,
    }
    with write_directory_atomically(output_directory, OUTPUT_TYPE) as temporary_directory:
        if difference_rows:
            write_csv(temporary_directory / "differences.csv", difference_rows)
        write_json(temporary_directory / "summary.json", summary)
        write_tables(temporary_directory, [*score_tables, *difference_tables])
        write_html_page(temporary_directory / "report.html", "Comparison", sections)


def _make_difference_tables(difference_rows: Sequence[TableRow], pair_summaries: Sequence[TableRow]) -> list[Table]:
    """Returns the table of mean F-score differences, and the table of the largest per-object differences."""

    def select_columns(caption: str, columns: Sequence[str], rows: Sequence[TableRow]) -> Table:
        headings = [COLUMN_HEADINGS[column] for column in columns]
        values = [[row[column] for column in columns] for row in rows]
        return make_table(caption, headings, values, label_column_count=4)

    summary_columns = [*PAIR_COLUMNS, "f_score_difference", "f_score_difference_interval", "better", "worse"]
    object_columns = ["object", "method", "against", "scenario", "f_score_difference"]
    largest_rows = sorted(difference_rows, key=lambda row: -abs(row["f_score_difference"]))[:LARGEST_DIFFERENCE_COUNT]
    return [
        select_columns("Differences in F-score on the same objects.", summary_columns, pair_summaries),
        select_columns("The largest differences in F-score.", object_columns, largest_rows),
    ]


def _make_scatter_plots(difference_rows: Sequence[TableRow]) -> list[Figure]:
    """Returns a figure for each pair of methods, which plots their per-object F-scores against each other."""
    figures = []
    rows_by_pair = group_by(difference_rows, lambda row: (row["test_set"], row["method"], row["against"]))
    for (test_set, method, reference_method), pair_rows in rows_by_pair.items():
        series = {
            scenario_name: ([row["f_score_against"] for row in rows], [row["f_score"] for row in rows])
            for scenario_name, rows in group_by(pair_rows, lambda row: row["scenario"]).items()
        }
        plot = plot_scatter(series, reference_method, method, diagonal=True)
        caption = f"The F-score of each object of {test_set}. Above the diagonal, {method} is better."
        figures.append(Figure(plot, "svg+xml", caption))
    return figures
