"""Frozen dataclasses as schemas: validation of plain data against them, and descriptions of their fields."""

import ast
import dataclasses
import difflib
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from types import NoneType
from typing import Annotated, Any, NamedTuple, TypeAliasType, Union, get_args, get_origin, get_type_hints

import pydantic

from axolotl_jax.errors import InputError, UnknownFieldError

type PositiveInt = Annotated[int, pydantic.Field(gt=0)]
type NonNegativeInt = Annotated[int, pydantic.Field(ge=0)]
type PositiveFloat = Annotated[float, pydantic.Field(gt=0)]
type NonNegativeFloat = Annotated[float, pydantic.Field(ge=0)]
type Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
type Degrees = Annotated[float, pydantic.Field(ge=0, le=180)]


class FieldDescription(NamedTuple):
    """A dataclass field. `default` is `dataclasses.MISSING` for a required field."""

    name: str
    annotation: Any
    default: Any
    docstring: str


def parse_dataclass[Config](cls: type[Config], fields: Mapping[str, Any]) -> Config:
    """Returns an instance of the dataclass `cls`, built from the nested mapping `fields`.

    Raises:
        InputError: If a field is unknown, or its value has the wrong type or is out of range.
    """
    # Pydantic accepts a config for standard dataclasses only when they are inside a container.
    strict_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    try:
        adapter = pydantic.TypeAdapter(list[cls], config=strict_config)  # type: ignore[valid-type]
        return adapter.validate_python([fields])[0]
    except pydantic.ValidationError as error:
        # A misspelled name also leaves its field missing, and the misspelling is the better explanation.
        first_error = min(error.errors(), key=lambda details: details["type"] != "unexpected_keyword_argument")
        keys = first_error["loc"][1:]
        field_name = ".".join(map(str, keys))
        if first_error["type"] == "unexpected_keyword_argument":
            raise make_unknown_field_error(field_name, _list_field_names(cls, keys[:-1])) from error
        location = f"config field '{field_name}'" if field_name else "config"
        reason = first_error["msg"].removeprefix("Value error, ")
        raise InputError(f"{location}: {reason}") from error


def make_unknown_field_error(dotted_name: str, known_names: Iterable[str]) -> UnknownFieldError:
    """Returns an error that suggests the nearest of `known_names` to the last part of `dotted_name`, or lists them."""
    known_names = list(known_names)
    reason = "is an unknown config field"
    nearest_names = difflib.get_close_matches(dotted_name.rpartition(".")[2], known_names, n=1)
    if nearest_names:
        reason += f"; did you mean '{nearest_names[0]}'?"
    elif known_names:
        reason += f"; expected one of {', '.join(known_names)}"
    return UnknownFieldError(reason, parameter=dotted_name)


def check_ranges(config: Any, *field_names: str) -> None:
    """Raises `ValueError` if one of the `field_names` of `config` is a range whose minimum exceeds its maximum."""
    for name in field_names:
        value = getattr(config, name)
        if value is not None and value[0] > value[1]:
            raise ValueError(f"{name} must be a range (min, max) with min <= max, got {value}")


def diff_fields(first: Any, second: Any, prefix: str = "") -> list[str]:
    """Returns the dotted names, under `prefix`, of the fields where nested dictionaries `first` and `second` differ."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return [] if first == second else [prefix]
    field_names = []
    for key in sorted(first.keys() | second.keys()):
        nested_prefix = f"{prefix}.{key}".lstrip(".")
        field_names.extend(diff_fields(first.get(key), second.get(key), nested_prefix))
    return field_names


@cache
def describe_fields(cls: type) -> tuple[FieldDescription, ...]:
    """Returns the fields of the dataclass `cls`, with the attribute docstrings that its source code gives them."""
    annotations = get_type_hints(cls, include_extras=True)
    docstrings = _read_attribute_docstrings(cls.__module__).get(cls.__name__, {})
    descriptions = []
    for field in dataclasses.fields(cls):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        docstring = docstrings.get(field.name) or field.doc or ""  # type: ignore[attr-defined]
        descriptions.append(FieldDescription(field.name, annotations[field.name], default, docstring))
    return tuple(descriptions)


def make_overrides_dataclass(cls: type) -> Any:
    """Returns a frozen dataclass with the fields of `cls`, each of which may be None and is None by default."""
    fields = [
        (field.name, field.annotation | None, dataclasses.field(default=None, doc=field.docstring))
        for field in describe_fields(cls)
    ]
    return dataclasses.make_dataclass(f"{cls.__name__}Overrides", fields, frozen=True)


def get_base_type(annotation: Any) -> Any:
    """Returns `annotation` without type aliases, `Annotated` constraints and `| None`."""
    if isinstance(annotation, TypeAliasType):
        return get_base_type(annotation.__value__)
    members = [member for member in get_args(annotation) if member is not NoneType]
    if get_origin(annotation) is Annotated or (get_origin(annotation) is Union and len(members) == 1):
        return get_base_type(members[0])
    return annotation


def _list_field_names(annotation: Any, keys: Sequence[str | int]) -> list[str]:
    """Returns the field names of the dataclass that the field names, mapping keys and indices in `keys` lead to."""
    base_type = get_base_type(annotation)
    if not dataclasses.is_dataclass(base_type):
        # Of the arguments of a container such as dict[str, Scenario], only the item type has fields.
        return [name for item_type in get_args(base_type) for name in _list_field_names(item_type, keys[1:])]
    annotations = get_type_hints(base_type)
    return _list_field_names(annotations.get(str(keys[0])), keys[1:]) if keys else list(annotations)


@cache
def _read_attribute_docstrings(module_name: str) -> dict[str, dict[str, str]]:
    """Returns the attribute docstrings of a module, by class name and attribute name. Python discards them."""
    docstrings: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module_name])).body:
        if isinstance(node, ast.ClassDef):
            for statements in pairwise(node.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        docstrings.setdefault(node.name, {})[name] = " ".join(text.split())
    return docstrings
