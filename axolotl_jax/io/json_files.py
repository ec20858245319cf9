"""Parses JSON from other programs, and validates the fields that the readers use."""

import json
from functools import cache
from typing import Any

import pydantic

from axolotl_jax.errors import InputError

type JsonObject = dict[str, Any]


def parse_json(content: bytes) -> Any:
    """Returns the value of the JSON text `content`, which may be UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON: {error}") from error


def validate_json(schema: Any, value: Any) -> Any:
    """Returns `value` converted to the type `schema`. Numbers may be strings, and NaN and infinity are rejected.

    Raises:
        InputError: Naming the first field that is missing or has the wrong type.
    """
    try:
        return _get_type_adapter(schema).validate_python([value])[0]
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        field_name = ".".join(map(str, first_error["loc"][1:]))
        location = f"the field '{field_name}'" if field_name else "the top-level value"
        if first_error["type"] == "missing":
            raise InputError(f"{location} is missing") from error
        raise InputError(f"{location} is invalid: {first_error['msg']}, got {first_error['input']!r:.60}") from error


@cache
def _get_type_adapter(schema: Any) -> pydantic.TypeAdapter[Any]:
    # Pydantic accepts a config for a TypedDict only when it is inside a container.
    return pydantic.TypeAdapter(list[schema], config=pydantic.ConfigDict(extra="allow", allow_inf_nan=False))
