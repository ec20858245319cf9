"""Parsers for argparse's `type=`. Each converts the text of one argument or raises `ArgumentTypeError`."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

ALL_INSTANCES = "all"
IMAGE_OUTPUT_SUFFIXES = (".png", ".jpg", ".jpeg")


def make_int_parser(min_value: int, max_value: int) -> Callable[[str], int]:
    """Returns a parser that accepts decimal integers in `[min_value, max_value]`."""

    def parse_int(text: str) -> int:
        if not text.isdecimal() or not min_value <= int(text) <= max_value:
            raise ArgumentTypeError(f"expected an integer from {min_value} to {max_value}, got {text!r}")
        return int(text)

    return parse_int


def parse_finite_float(text: str) -> float:
    """Returns `text` as a float that is neither NaN nor infinite."""
    value = _parse_float(text)
    if not math.isfinite(value):
        raise ArgumentTypeError(f"expected a finite number, got {text}")
    return value


def parse_positive_float(text: str) -> float:
    """Returns `text` as a finite float greater than 0."""
    value = parse_finite_float(text)
    if value <= 0:
        raise ArgumentTypeError(f"expected a number greater than 0, got {text}")
    return value


def parse_resource_limit(text: str) -> float:
    """Returns `text` as a float greater than 0. Unlike `parse_positive_float`, it accepts `inf`."""
    value = _parse_float(text)
    if not value > 0:
        raise ArgumentTypeError(f"expected a number greater than 0, got {text}")
    return value


def parse_instance_id(text: str) -> int | str:
    """Returns `ALL_INSTANCES`, or else `text` as an integer, which is hexadecimal if it starts with `0x`."""
    if text == ALL_INSTANCES:
        return text
    base = 16 if text.lower().startswith("0x") else 10
    try:
        return int(text, base)
    except ValueError:
        raise ArgumentTypeError(f"expected a decimal or 0x-prefixed hexadecimal integer, got {text!r}") from None


def parse_axis(text: str) -> str:
    """Returns `text` as a lowercase signed axis name: `Z` becomes `+z`."""
    return text.lower().rjust(2, "+")


def parse_local_path(text: str) -> Path:
    """Returns `text` as a path, rejecting URLs such as `gs://bucket`."""
    if "://" in text:
        raise ArgumentTypeError(f"expected a local path, got {text}; mount the bucket or copy the files")
    return Path(text)


def parse_image_path(text: str) -> Path:
    """Returns `text` as a local path with a suffix in `IMAGE_OUTPUT_SUFFIXES`."""
    path = parse_local_path(text)
    if path.suffix.lower() not in IMAGE_OUTPUT_SUFFIXES:
        raise ArgumentTypeError(f"expected a path that ends in .png or .jpg, got {text}")
    return path


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a number, got {text!r}") from None
