"""Reads category labels from a delimited text file or from G-Objaverse's `category_annotation.json`."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TypedDict

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.io.json_files import parse_json, validate_json
from axolotl_jax.io.text_files import read_utf8

MIN_CATEGORY_COUNT = 2
DELIMITERS = ",;\t|"
EXCEL_DELIMITER_LINE = re.compile(r"\Asep=.\r?\n")


class _ObjaverseLabel(TypedDict):
    object_index: str
    label: str


def read_category_labels(path: Path, files: Mapping[str, str]) -> dict[str, str]:
    """Returns the label of each object that the table names, by the object's key.

    Args:
        path: The table. A row names an object by its path or by any trailing components of it, with or without the
            file suffix. Rows that name no object in `files` are ignored.
        files: The path of each object, by key.
    """
    keys_by_name = _index_keys_by_name(files)
    labels: dict[str, str] = {}
    with attribute_errors_to(path):
        for name, raw_label in _read_rows(path):
            label = _normalize_text(raw_label)
            if not label:
                continue
            matching_keys = keys_by_name.get(_normalize_text(name).replace("\\", "/").removeprefix("./"), set())
            if len(matching_keys) > 1:
                raise InputError(f"'{name}' matches {len(matching_keys)} objects, expected 1; give more of its path")
            for key in matching_keys:
                if labels.setdefault(key, label) != label:
                    raise InputError(f"'{name}' has two different labels, '{labels[key]}' and '{label}'")
        _check_categories(labels)
    return labels


def _index_keys_by_name(files: Mapping[str, str]) -> dict[str, set[str]]:
    """Returns the keys that each name matches. A complete path matches its own object only."""
    keys_by_name = defaultdict(set)
    for key, name in files.items():
        file_path = PurePosixPath(_normalize_text(name))
        for components in (file_path.parts, (*file_path.parts[:-1], file_path.stem)):
            for start in range(len(components)):
                keys_by_name["/".join(components[start:])].add(key)
    return keys_by_name | {_normalize_text(name): {key} for key, name in files.items()}


def _check_categories(labels: Mapping[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(set(labels.values())):
        first_spelling = spellings.setdefault(label.casefold(), label)
        if first_spelling != label:
            raise InputError(f"the labels '{first_spelling}' and '{label}' differ only in case; use one spelling")
    if len(spellings) < MIN_CATEGORY_COUNT:
        raise InputError(
            f"expected at least {MIN_CATEGORY_COUNT} categories, got {len(spellings)} "
            f"among the {len(labels)} objects that the table labels"
        )


def _normalize_text(text: str) -> str:
    """Returns `text` stripped and in NFKC form. macOS decomposes accents in file names, unlike most programs."""
    return unicodedata.normalize("NFKC", text).strip()


def _read_rows(path: Path) -> list[tuple[str, str]]:
    """Returns `(name, label)` for each row of the table."""
    with wrap_read_errors(path, "a table of labels"):
        text = read_utf8(path).decode()
    if path.suffix.lower() == ".json":
        entries = validate_json(list[_ObjaverseLabel], parse_json(text.encode()))
        return [(entry["object_index"], entry["label"]) for entry in entries]
    lines = io.StringIO(EXCEL_DELIMITER_LINE.sub("", text.lstrip()), newline="").readlines()
    delimiter, column_names = _parse_header(lines[0] if lines else "")
    with wrap_read_errors(path, "a table of labels"):
        reader = csv.DictReader(
            lines[1:], column_names, restval="", delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = list(reader)
    # `DictReader` puts surplus fields under the key None.
    if any(any(row.get(None) or ()) for row in rows):
        raise InputError(f"a row has more fields than the header; quote any name or label that contains {delimiter!r}")
    return [(row["file"], row["label"]) for row in rows]


def _parse_header(line: str) -> tuple[str, list[str]]:
    """Returns the delimiter with which `line` names both required columns, and its column names in lower case."""
    for delimiter in DELIMITERS:
        fields = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
        column_names = [name.strip().lower() for name in fields]
        if column_names.count("file") == column_names.count("label") == 1:
            return delimiter, column_names
    raise InputError(
        "the header must name the columns 'file' and 'label' once each, separated by commas, semicolons, tabs or "
        f"vertical bars; got {line.strip()[:100]!r}"
    )
