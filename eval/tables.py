"""Format-independent tables, and the paper's layout of a table of scores."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from axolotl_jax.eval.statistics import group_by

MISSING_VALUE_TEXT = "–"
# The best and the second-best value of a column are highlighted.
MAX_HIGHLIGHTED_RANK = 2


class MetricColumn(NamedTuple):
    """A column of the paper's tables, which shows the metric multiplied by `scale`."""

    heading: str
    scale: int
    higher_is_better: bool


METRIC_COLUMNS = {
    "f_score": MetricColumn("F-score ↑", scale=1, higher_is_better=True),
    "voxel_iou": MetricColumn("vIoU ↑", scale=1, higher_is_better=True),
    "chamfer": MetricColumn("CD×10 ↓", scale=10, higher_is_better=False),
}
SURFACE_COLUMN_HEADINGS = {
    "f_score": "F-score",
    "f_score_fine": "F-score at 0.01",
    "normal_consistency": "Normal consistency",
    "cut_recall": "Cut recall",
    "hole_recall": "Hole recall",
    "detail_recall": "Detail recall",
}


class Cell(NamedTuple):
    """A table cell.

    Attributes:
        text: The unescaped content.
        deviation: The formatted standard deviation, or an empty string.
        rank: 1 for the best value of the column, 2 for the second best, and otherwise 0.
        column_span: The number of columns that the cell spans.
    """

    text: str
    deviation: str = ""
    rank: int = 0
    column_span: int = 1


class Table(NamedTuple):
    """A table.

    Attributes:
        caption: The unescaped caption.
        header_rows: The header, from the outermost level to the innermost.
        rows: The body. A row with a single cell is a section heading.
        label_column_count: The number of leading columns that contain text and are left-aligned.
    """

    caption: str
    header_rows: list[list[Cell]]
    rows: list[list[Cell]]
    label_column_count: int = 1


class ScoreEntry(NamedTuple):
    """The scores of one method in one scenario.

    Attributes:
        method: The name of the method.
        scenario: The name of the scenario.
        scenario_fields: The fields of the `Scenario`, of which `section` and `column` are used.
        metrics: The output of `summarize_metrics`, optionally with the counts `objects` and `failures`.
        test_set: The name of the test set.
    """

    method: str
    scenario: str
    scenario_fields: Mapping[str, Any]
    metrics: Mapping[str, Any]
    test_set: str = ""


def make_table(
    caption: str, headings: Sequence[str], rows: Sequence[Sequence[Any]], label_column_count: int = 1
) -> Table:
    """Returns a table with one header row of `headings`, and the values of `rows` formatted as text."""
    header_row = [Cell(heading) for heading in headings]
    body_rows = [[Cell(_format_value(value)) for value in row] for row in rows]
    return Table(caption, [header_row], body_rows, label_column_count)


def make_paper_table(caption: str, entries: Sequence[ScoreEntry]) -> Table:
    """Returns `entries` in the paper's layout: a row for each method, and a group of columns for each scenario.

    Rows are grouped into sections, each mean has its standard deviation, and failures are appended to `caption`.
    """
    section_titles, column_titles = _get_scenario_titles(entries)
    unique_groups = dict.fromkeys((entry.test_set, column_titles[entry.scenario]) for entry in entries)
    groups_by_test_set = group_by(unique_groups, lambda column_group: column_group[0])
    column_groups = [column_group for groups in groups_by_test_set.values() for column_group in groups]

    rows = []
    for section_title, section_entries in group_by(entries, lambda entry: section_titles[entry.scenario]).items():
        metrics_by_position = {
            (entry.method, entry.test_set, column_titles[entry.scenario]): entry.metrics for entry in section_entries
        }
        methods = list(dict.fromkeys(entry.method for entry in section_entries))
        columns = []
        for test_set, column_title in column_groups:
            method_metrics = [metrics_by_position.get((method, test_set, column_title), {}) for method in methods]
            columns += [_make_metric_cells(method_metrics, metric_name) for metric_name in METRIC_COLUMNS]
        if section_title:
            rows.append([Cell(section_title, column_span=len(columns) + 1)])
        rows += [[Cell(method), *cells] for method, *cells in zip(methods, *columns, strict=True)]

    failure_notes = [
        f"{entry.method} on {entry.metrics['failures']} of {entry.metrics['objects']} in {entry.scenario}"
        for entry in entries
        if entry.metrics.get("failures")
    ]
    if failure_notes:
        caption += f" Failed: {'; '.join(failure_notes)}."
    return Table(caption, _make_header_rows(groups_by_test_set), rows)


def make_surface_table(entries: Sequence[ScoreEntry]) -> Table:
    """Returns the means of the F-score and of each surface metric that any of `entries` has, with a row per entry."""
    names = [name for name in SURFACE_COLUMN_HEADINGS if any(entry.metrics.get(name) is not None for entry in entries)]
    has_several_test_sets = len({entry.test_set for entry in entries}) > 1
    rows = []
    for entry in entries:
        method = f"{entry.method} on {entry.test_set}" if has_several_test_sets else entry.method
        rows.append([method, entry.scenario, *map(entry.metrics.get, names)])
    headings = ["Method", "Scenario", *(SURFACE_COLUMN_HEADINGS[name] for name in names)]
    return make_table("Mean surface metrics; higher is better.", headings, rows, label_column_count=2)


def _get_scenario_titles(entries: Sequence[ScoreEntry]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the section title and the column title of each scenario in `entries`, by scenario name.

    If two scenarios have the same pair of titles, there are no sections and each column is titled by its scenario.
    """
    section_titles = {entry.scenario: entry.scenario_fields.get("section", "") for entry in entries}
    column_titles = {entry.scenario: entry.scenario_fields.get("column") or entry.scenario for entry in entries}
    title_pairs = {(section_titles[name], column_titles[name]) for name in section_titles}
    if len(title_pairs) < len(section_titles):
        return dict.fromkeys(section_titles, ""), {name: name for name in column_titles}
    return section_titles, column_titles


def _make_header_rows(groups_by_test_set: Mapping[str, Sequence[tuple[str, str]]]) -> list[list[Cell]]:
    """Returns the header rows for test sets, scenarios and metrics. The first is omitted for a single test set."""
    test_set_row = [Cell("")]
    scenario_row = [Cell("")]
    metric_row = [Cell("Method")]
    for test_set, column_groups in groups_by_test_set.items():
        test_set_row.append(Cell(test_set, column_span=len(column_groups) * len(METRIC_COLUMNS)))
        for _, column_title in column_groups:
            scenario_row.append(Cell(column_title, column_span=len(METRIC_COLUMNS)))
            metric_row += [Cell(column.heading) for column in METRIC_COLUMNS.values()]
    if len(groups_by_test_set) == 1:
        return [scenario_row, metric_row]
    return [test_set_row, scenario_row, metric_row]


def _make_metric_cells(method_metrics: Sequence[Mapping[str, Any]], metric_name: str) -> list[Cell]:
    """Returns one column: the mean, standard deviation and rank of `metric_name` for each of `method_metrics`."""
    column = METRIC_COLUMNS[metric_name]
    means = [
        None if metrics.get(metric_name) is None else round(metrics[metric_name] * column.scale, 4)
        for metrics in method_metrics
    ]
    ranked_means = sorted({mean for mean in means if mean is not None}, reverse=column.higher_is_better)
    top_means = ranked_means[: min(len(means) - 1, MAX_HIGHLIGHTED_RANK)]
    cells = []
    for mean, metrics in zip(means, method_metrics, strict=True):
        if mean is None:
            cells.append(Cell(MISSING_VALUE_TEXT))
            continue
        deviation = metrics[f"{metric_name}_deviation"] * column.scale
        rank = top_means.index(mean) + 1 if mean in top_means else 0
        cells.append(Cell(_format_value(mean), _format_value(deviation), rank))
    return cells


def _format_value(value: Any) -> str:
    """Returns `value` as cell text. A list is an interval, and a float has four decimals."""
    if value is None:
        return MISSING_VALUE_TEXT
    if isinstance(value, list):
        return " to ".join(_format_value(bound) for bound in value)
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)
