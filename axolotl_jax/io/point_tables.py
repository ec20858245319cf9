"""Reads points from delimited text: identifies the delimiter and the x, y and z columns, or refuses to guess."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.capture import MAX_POINT_COUNT
from axolotl_jax.io.text_files import open_text

SAMPLE_LINE_COUNT = 1000
MAX_LINE_LENGTH = 65536
COMMENT_PREFIXES = ("#", "//")
# Comments, and the summary rows that a spreadsheet adds below a table.
NON_POINT_ROW_PREFIXES = (*COMMENT_PREFIXES, "Total", "TOTAL", "Sum", "Average", "Mean")
BLANK_CHARACTERS = ' \t\r\n,;|"\x1a'
NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+|nan|inf)(?:e[-+]?\d+)?", re.IGNORECASE)
# A unit in brackets, or a label before a list of names, as in "columns: x y z".
HEADER_ANNOTATION_PATTERN = re.compile(r"\[[^\]]*\]|\([^)]*\)|^[\w ]+:\s")
WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
AXIS_ALIASES = {"easting": "x", "northing": "y", "elevation": "z", "height": "z"}
# Words that do not distinguish one set of x, y and z columns from another.
POSITION_WORDS = {"p", "pos", "position", "point", "points", "coord", "coordinate", "m", "cm", "mm", "ft", "in"}
NON_POSITION_WORDS = {"n", "normal", "normals", "vel", "velocity", "acc", "rot", "rotation", "scale", "dir", "error"}
GEOGRAPHIC_WORDS = {"lat", "latitude", "lon", "long", "longitude"}


class _Layout(NamedTuple):
    """Where a table's rows start, how they are split, and which columns are x, y and z.

    Attributes:
        first_row_index: The index of the first line of data.
        delimiter: The delimiter, or None for whitespace.
        has_decimal_commas: Whether numbers are written as 1,5.
        column_indices: The columns of x, y and z.
        column_names: Their names, or an empty tuple if no header names them.
    """

    first_row_index: int
    delimiter: str | None
    has_decimal_commas: bool
    column_indices: tuple[int, ...]
    column_names: tuple[str, ...]


def read_point_table(path: Path) -> tuple[Points, str]:
    """Returns the points of the delimited text at `path`, and a note that names the columns that were read."""
    with open_text(path) as file:
        lines = [file.readline(MAX_LINE_LENGTH) for _ in range(SAMPLE_LINE_COUNT)]
    layout = _detect_layout(lines)
    header_lines = set(lines[: layout.first_row_index])
    declared_counts: list[int] = []
    with open_text(path) as file, wrap_read_errors(path, "a table of points"):
        rows = _iter_rows(file, layout.first_row_index, header_lines, declared_counts)
        points = np.loadtxt(
            itertools.islice(rows, MAX_POINT_COUNT + 1),
            delimiter=layout.delimiter,
            converters=_parse_decimal_comma if layout.has_decimal_commas else None,
            usecols=layout.column_indices,
            ndmin=2,
            quotechar='"',
        )
    if path.suffix.lower() == ".pts" and len(points) < sum(declared_counts):
        raise InputError(f"the file is truncated: it has {len(points):,} points, expected {sum(declared_counts):,}")
    if not layout.column_names and _is_counter(points[:, 0]):
        raise InputError(
            f"column {layout.column_indices[0] + 1} increases in equal steps, like an index or a time; "
            "add a header that names the x, y and z columns"
        )
    column_numbers = ", ".join(str(index + 1) for index in layout.column_indices)
    names_text = f" ({', '.join(layout.column_names)})" if layout.column_names else ""
    return points, f"Read x, y and z from columns {column_numbers}{names_text} of {path.name}."


def _iter_rows(
    lines: Iterator[str], first_row_index: int, header_lines: set[str], declared_counts: list[int]
) -> Iterator[str]:
    """Yields the `lines` that hold points, and appends each scan's point count, as in PTS, to `declared_counts`.

    Concatenated files repeat their `header_lines`.
    """
    for index, line in enumerate(lines):
        content = line.strip(BLANK_CHARACTERS)
        is_header = index < first_row_index or line in header_lines
        if content.isdecimal():
            declared_counts.append(int(content))
        elif content and not is_header and not content.startswith(NON_POINT_ROW_PREFIXES):
            yield line


def _parse_decimal_comma(cell: str) -> float:
    return float(cell.replace(",", "."))


def _is_counter(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return len(steps) > 3 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def _detect_delimiter(line: str) -> str | None:
    """Returns the delimiter of `line`, or None for whitespace. A comma may be a decimal separator instead."""
    unquoted = re.sub(r'"[^"]*"', "0", line).strip()
    for delimiter in ";|\t":
        if unquoted.count(delimiter) >= 2:
            # Consecutive tabs align the columns.
            return None if delimiter == "\t" and "\t\t" in unquoted else delimiter
    tokens = unquoted.split()
    is_whitespace_separated = len(tokens) >= 3 and not any(token[-1] == "," or token.count(",") > 1 for token in tokens)
    return "," if "," in unquoted and not is_whitespace_separated else None


def _split_cells(line: str, delimiter: str | None) -> list[str]:
    """Returns the cells of `line`, without quotes and surrounding whitespace."""
    line = line.rstrip("\r\n") if delimiter else " ".join(line.split())
    cells = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_numeric_columns(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if NUMBER_PATTERN.fullmatch(cell)]


def _is_data_row(line: str) -> bool:
    """Returns whether `line` has three adjacent numbers, and is neither a comment nor pandas' default header."""
    cells = _split_cells(line, _detect_delimiter(line))
    columns = _find_numeric_columns(cells)
    has_adjacent_numbers = any(last - first == 2 for first, last in zip(columns, columns[2:], strict=False))
    is_default_header = cells[:1] == [""] and cells[1:] == [str(index) for index in range(len(cells) - 1)]
    return has_adjacent_numbers and not is_default_header and not line.lstrip().startswith(COMMENT_PREFIXES)


def _detect_layout(lines: list[str]) -> _Layout:
    """Returns the layout of the table that starts with `lines`."""
    row_indices = [index for index, line in enumerate(lines) if _is_data_row(line)]
    if not row_indices:
        raise InputError(f"none of the first {SAMPLE_LINE_COUNT} lines has three adjacent numbers")
    # A title may contain numbers too, so the typical row decides the delimiter and the column count.
    typical_line = lines[row_indices[len(row_indices) // 2]]
    delimiter = _detect_delimiter(typical_line)
    rows = [_split_cells(lines[index], delimiter) for index in row_indices]
    typical_cells = _split_cells(typical_line, delimiter)
    first_position = next(index for index, cells in enumerate(rows) if len(cells) >= len(typical_cells))
    first_row_index = row_indices[first_position]
    if rows[first_position] == [str(index) for index in range(len(typical_cells))] and not typical_cells[0].isdecimal():
        first_row_index += 1  # pandas' default header, without an index.

    column_count = max(index for index, cell in enumerate(typical_cells) if cell) + 1
    column_indices, column_names = _find_xyz_columns(lines[:first_row_index], typical_cells[:column_count])
    coordinates = " ".join(cells[index] for cells in rows for index in column_indices if index < len(cells))
    if "," in coordinates and "." in coordinates:
        raise InputError("its numbers contain both '.' and ','; save them without thousands separators")
    return _Layout(first_row_index, delimiter, "," in coordinates, column_indices, column_names)


def _find_xyz_columns(header_lines: list[str], row_cells: list[str]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Returns `(indices, names)` of the x, y and z columns of a table with `header_lines` and a row of `row_cells`.

    Without a header they are the first three numeric columns, and `names` is empty.
    """
    numeric_columns = _find_numeric_columns(row_cells)
    unnamed_header = None
    for line in reversed(header_lines):
        text = HEADER_ANNOTATION_PATTERN.sub(" ", line.lstrip("#/ "))
        titles = _split_cells(text, _detect_delimiter(text))
        while titles and not titles[-1]:
            titles.pop()
        is_comment = line.lstrip().startswith(COMMENT_PREFIXES)
        is_header = len(titles) == len(row_cells) and not is_comment
        if indices := _find_named_columns(titles):
            if len(titles) == len(row_cells) or indices == (0, 1, 2):
                return indices, tuple(titles[index] for index in indices)
            if len(numeric_columns) > 3 or (not is_comment and len(titles) > 3):
                raise InputError(f"the header {line.strip()!r:.80} does not have the rows' {len(row_cells)} columns")
        elif GEOGRAPHIC_WORDS.intersection(text.lower().replace(",", " ").replace(";", " ").split()) and is_header:
            raise InputError("latitude and longitude are not lengths; project the points to x, y and z first")
        elif is_header and titles[0] == "" and titles[1:3] == ["0", "1"]:
            return (1, 2, 3), tuple(titles[1:4])  # pandas' default header, after its index.
        elif is_header and len(_find_numeric_columns(titles)) in (2, *range(3, len(titles))):
            raise InputError(f"the first data row has non-numeric values: {line.strip()!r:.80}")
        elif is_header and all(titles) and not _find_numeric_columns(titles):
            unnamed_header = line
    if unnamed_header and len(numeric_columns) > 3:
        raise InputError(f"cannot identify the x, y and z columns in the header {unnamed_header.strip()!r:.80}")
    return tuple(numeric_columns[:3]), ()


def _find_named_columns(titles: list[str]) -> tuple[int, ...]:
    """Returns the indices of the `titles` that name x, y and z, or an empty tuple if there are none.

    Raises:
        InputError: If several sets of columns could be the position, or one of the three is missing.
    """
    # The other words of a title, such as "camera" in "camera_x", identify its set.
    column_sets: dict[frozenset[str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, title in enumerate(titles):
        words = [AXIS_ALIASES.get(word, word) for word in map(str.lower, WORD_PATTERN.findall(title))]
        if len(words) == 1 and words[0][:-1] in POSITION_WORDS:
            words = [words[0][-1]]
        axes = set("xyz").intersection(words)
        if len(axes) == 1 and not NON_POSITION_WORDS.intersection(words):
            column_sets[frozenset(words) - axes - POSITION_WORDS][axes.pop()].append(index)
    complete_sets = {key: columns for key, columns in column_sets.items() if len(columns) == 3}
    candidates = [complete_sets[frozenset()]] if frozenset() in complete_sets else list(complete_sets.values())
    if not candidates:
        if any(len(columns) == 2 for columns in column_sets.values()):
            raise InputError(f"its header names only two of x, y and z: {', '.join(titles):.120}")
        return ()
    if len(candidates) > 1 or min(map(len, candidates[0].values())) > 1:
        raise InputError(f"several sets of columns could be x, y and z: {', '.join(titles):.120}; keep one")
    # Of "z" and "height", the shorter title is the coordinate.
    return tuple(min(candidates[0][axis], key=lambda index: len(titles[index])) for axis in "xyz")
