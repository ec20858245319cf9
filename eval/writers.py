"""Writes tables as CSV, Markdown, LaTeX and HTML. Object names come from user files, so every format escapes them."""

import base64
import csv
import html
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2

from axolotl_jax.eval.metrics import DEFINITIONS
from axolotl_jax.eval.tables import Cell, Table

# A spreadsheet evaluates a cell with one of these prefixes. The quote is included so that escaping is reversible.
CSV_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
LATEX_ESCAPES = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "-": "-{}",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)
LATEX_UNSUPPORTED_CHARACTERS = re.compile("[^ -~À-ÏÑ-Ýß-ïñ-ý–↑↓]")
# The template of a cell's text, indexed by `Cell.rank`.
MARKDOWN_RANK_TEMPLATES = ("{}", "**{}**", "*{}*")
TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


class Figure(NamedTuple):
    """An image of the MIME type `image/<mime_subtype>` that an HTML page embeds."""

    image: bytes
    mime_subtype: str
    caption: str

    @property
    def data_url(self) -> str:
        """`image` as a data URL."""
        return f"data:image/{self.mime_subtype};base64,{base64.b64encode(self.image).decode()}"


class Link(NamedTuple):
    """A link from an HTML page to the file `relative_path`."""

    relative_path: str
    text: str

    @property
    def url(self) -> str:
        """`relative_path` as a relative URL."""
        return quote(os.fsencode(self.relative_path))


type PageSections = Mapping[str, Sequence[Table | Figure | Link]]


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes `rows` to `path`, with the keys of the first row as the header. Formula-like text is escaped."""
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow({column: _escape_csv_formula(value) for column, value in row.items()})


def write_tables(directory: Path, tables: Sequence[Table], markdown_only_tables: Sequence[Table] = ()) -> None:
    """Writes `tables` and the metric definitions to tables.md and tables.tex in `directory`.

    `markdown_only_tables` is for tables that are too long for a LaTeX page.
    """
    definitions = [f"{name}: {text}" for name, text in DEFINITIONS.items()]
    markdown_blocks = [_format_markdown_table(table) for table in (*tables, *markdown_only_tables)]
    markdown_blocks.append("\n".join(f"- {_escape_markdown(definition)}" for definition in definitions))
    _write_text(directory / "tables.md", "\n\n".join(markdown_blocks))

    # Jinja's default delimiters consist of braces, which occur throughout LaTeX.
    environment = _make_environment(
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
    )
    environment.filters["latex"] = _escape_latex
    latex = environment.get_template("tables.tex.jinja").render(tables=tables, definitions=DEFINITIONS)
    _write_text(directory / "tables.tex", latex.rstrip())


def write_html_page(path: Path, title: str, sections: PageSections) -> None:
    """Writes a self-contained page to `path`: each nonempty section under its heading, then the metric definitions."""
    template = _make_environment(autoescape=True).get_template("report.html.jinja")
    _write_text(path, template.render(title=title, sections=sections, definitions=DEFINITIONS))


def _make_environment(**options: Any) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(TEMPLATE_DIRECTORY)
    return jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options
    )


def _write_text(path: Path, text: str) -> None:
    path.write_text(text + "\n", encoding="utf-8", errors="replace")


def _format_markdown_table(table: Table) -> str:
    # Markdown has a single header row, so the header levels of each column are joined.
    header_levels = [
        [_escape_markdown(cell.text) for cell in row for _ in range(cell.column_span)] for row in table.header_rows
    ]
    headings = [", ".join(filter(None, column_levels)) for column_levels in zip(*header_levels, strict=True)]
    alignments = ["---" if index < table.label_column_count else "--:" for index in range(len(headings))]
    text_rows = [headings, alignments]
    for row in table.rows:
        if len(row) > 1:
            text_rows.append([_format_markdown_cell(cell) for cell in row])
        else:
            padding = [""] * (row[0].column_span - 1)
            text_rows.append([f"**{_format_markdown_cell(row[0])}**", *padding])
    lines = [f"| {' | '.join(text_row)} |" for text_row in text_rows]
    return "\n".join([*lines, "", _escape_markdown(table.caption)])


def _format_markdown_cell(cell: Cell) -> str:
    text = MARKDOWN_RANK_TEMPLATES[cell.rank].format(_escape_markdown(cell.text))
    return f"{text} ± {cell.deviation}" if cell.deviation else text


def _escape_csv_formula(value: Any) -> Any:
    """Returns `value`, prefixed with a quote if a spreadsheet would evaluate it as a formula (CSV injection)."""
    if isinstance(value, str) and value.startswith(CSV_FORMULA_PREFIXES):
        return f"'{value}"
    return value


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", html.escape(_to_single_line(text), quote=False))


def _escape_latex(text: str) -> str:
    """Escapes `text`. A character that pdfLaTeX's fonts lack would abort the build, so it is shown as a code point."""
    supported_text = LATEX_UNSUPPORTED_CHARACTERS.sub(lambda match: f"[U+{ord(match[0]):04X}]", _to_single_line(text))
    return supported_text.translate(LATEX_ESCAPES)


def _to_single_line(text: str) -> str:
    """Returns `text` in NFC, with each non-printable character replaced by a space."""
    return "".join(character if character.isprintable() else " " for character in unicodedata.normalize("NFC", text))
