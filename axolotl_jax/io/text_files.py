"""Reads text files as editors on any operating system save them."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path
from typing import TextIO

UTF16_MARKS = (BOM_UTF16_LE, BOM_UTF16_BE)


def open_text(path: Path) -> TextIO:
    """Opens `path` as UTF-8 or, if it has that byte order mark, as UTF-16. Invalid bytes are replaced."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in UTF16_MARKS
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def read_utf8(path: Path) -> bytes:
    """Returns the content of `path` without a byte order mark. UTF-16, as PowerShell writes it, becomes UTF-8."""
    content = path.read_bytes()
    if content.startswith(UTF16_MARKS):
        return content.decode("utf-16", "replace").encode()
    return content.removeprefix(BOM_UTF8)


def decode_file_name(name: bytes) -> str:
    """Returns `name` decoded as UTF-8 or, if it is not valid UTF-8, as Windows-1252."""
    try:
        return name.decode().strip()
    except UnicodeDecodeError:
        return name.decode("cp1252", "replace").strip()
