"""Training recipes and evaluation sweeps as ml-collections configs.

Each file defines `get_config()`, which returns a `ConfigDict`. A user's own file with that function works as well.
"""

import ast
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from axolotl_jax.configs._files import locate_field, run_config_file
from axolotl_jax.errors import InputError, UnknownFieldError
from axolotl_jax.schema import make_unknown_field_error, parse_dataclass

NAMED_CONFIGS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}


def to_config_dict(config: Any) -> ConfigDict:
    """Returns the frozen dataclass `config` as a `ConfigDict` whose fields can be changed, but not added to."""
    return ConfigDict(asdict(config), type_safe=False).lock()


def load_config[Config](cls: type[Config], name_or_path: str, overrides: Mapping[str, str] | None = None) -> Config:
    """Returns a config as a validated dataclass.

    Args:
        cls: The dataclass to construct.
        name_or_path: A key of `NAMED_CONFIGS`, or the path of a Python file that defines `get_config()`.
            The suffix `:ARGUMENT` calls `get_config(ARGUMENT)` with that string.
        overrides: Command-line values by dotted field name, such as `{"optimiser.learning_rate": "1e-4"}`.
    """
    name, argument = _split_argument(name_or_path)
    path = NAMED_CONFIGS.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"neither a file nor the name of a config ({', '.join(NAMED_CONFIGS)})", path=name)
    fields = run_config_file(path, argument)
    for dotted_name, text in (overrides or {}).items():
        _apply_override(fields, dotted_name, text)
    try:
        return parse_dataclass(cls, fields)
    except InputError as error:
        is_in_user_file = isinstance(error, UnknownFieldError) and name not in NAMED_CONFIGS
        raise error.with_path(locate_field(path, str(error.parameter)) if is_in_user_file else name) from error


def _split_argument(text: str) -> tuple[str, str | None]:
    """Returns `(name_or_path, argument)` for "NAME:ARGUMENT" or "PATH.py:ARGUMENT", and otherwise `(text, None)`."""
    match = re.fullmatch(r"(.*?\.py|\w{2,}):(.*)", text)
    return (match[1], match[2]) if match else (text, None)


def _apply_override(fields: dict[str, Any], dotted_name: str, text: str) -> None:
    """Sets a nested field to `text` as a Python literal, or as a string if the field is one or parsing fails."""
    keys = dotted_name.split(".")
    value: Any = fields
    for depth, key in enumerate(keys):
        parent = value if isinstance(value, dict) else {}
        if key not in parent:
            raise make_unknown_field_error(".".join(keys[: depth + 1]), parent)
        value = parent[key]
    try:
        parent[key] = text if isinstance(value, str) else ast.literal_eval(text)
    except SyntaxError, ValueError:
        parent[key] = text
