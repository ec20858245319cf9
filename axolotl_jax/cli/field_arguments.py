"""Flags that are derived from the fields of a dataclass, so that each option is defined once."""

import dataclasses
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import pydantic

from axolotl_jax.schema import describe_fields, get_base_type

if TYPE_CHECKING:
    from argparse import _ActionsContainer

METAVARS = {int: "N", float: "X", Path: "PATH"}


def add_field_arguments(
    parser: _ActionsContainer,
    cls: type,
    custom_settings: Mapping[str, Mapping[str, Any]],
    excluded_names: Collection[str] = (),
) -> None:
    """Adds a flag for each field of the dataclass `cls`. Its help is the field's docstring, and its default is None.

    Args:
        parser: The parser or argument group.
        cls: A dataclass whose module does not import JAX.
        custom_settings: By field name, keywords of `add_argument` that replace the derived ones. The key "aliases"
            lists further flags.
        excluded_names: The fields that get no flag.
    """
    for field in describe_fields(cls):
        if field.name in excluded_names:
            continue
        settings = _derive_settings(field.annotation)
        settings["help"] = field.docstring.replace("%", "%%")
        settings |= custom_settings.get(field.name, {})
        aliases = settings.pop("aliases", ())
        parser.add_argument(f"--{field.name.replace('_', '-')}", *aliases, **settings)


def get_field_values(arguments: Namespace, cls: type) -> dict[str, Any]:
    """Returns the values of the flags that were set in `arguments` and are fields of the dataclass `cls`."""
    values = {field.name: vars(arguments).get(field.name) for field in dataclasses.fields(cls)}
    return {name: value for name, value in values.items() if value is not None}


def _derive_settings(annotation: Any) -> dict[str, Any]:
    """Returns the keywords of `add_argument` for a field of the type `annotation`."""
    base_type = get_base_type(annotation)
    members = get_args(base_type)
    if base_type is bool:
        return {"action": BooleanOptionalAction}
    if get_origin(base_type) is Literal:
        return {"choices": members}
    if get_origin(base_type) is tuple:
        return _derive_settings(members[0]) | {"nargs": "+" if ... in members else len(members)}
    return {"type": _make_value_parser(annotation), "metavar": METAVARS.get(base_type, "VALUE")}


def _make_value_parser(annotation: Any) -> Callable[[str], Any]:
    """Returns a parser for argparse's `type=` that enforces the type and the limits of `annotation`."""

    def parse_value(text: str) -> Any:
        try:
            adapter = pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(allow_inf_nan=False))
            return adapter.validate_python(text)
        except pydantic.ValidationError as error:
            raise ArgumentTypeError(f"{error.errors()[0]['msg']}, got {text!r}") from None

    return parse_value
