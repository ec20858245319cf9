"""Execution of config files, with errors that name the file and the line."""

import ast
import logging
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from axolotl_jax.errors import InputError
from axolotl_jax.schema import make_unknown_field_error

logger = logging.getLogger(__name__)


def run_config_file(path: Path, argument: str | None) -> dict[str, Any]:
    """Returns the fields of `get_config()` in the Python file `path`, or of `get_config(argument)` if it is not None.

    Raises:
        InputError: If the file raises an exception, or does not produce a `ConfigDict`.
    """
    with _guard_user_code(path):
        get_config = runpy.run_path(str(path)).get("get_config")
        if not callable(get_config):
            raise InputError("does not define a function get_config()")
        config = get_config() if argument is None else get_config(argument)
        if not isinstance(config, ConfigDict):
            raise InputError(f"get_config() must return a ConfigDict, got {type(config).__name__}")
        return config.to_dict()


def run_plugin_file(path: Path) -> None:
    """Runs the Python file `path`, which registers custom components. Raises `InputError` if it fails."""
    with _guard_user_code(path):
        runpy.run_path(str(path))


def locate_field(path: Path, dotted_name: str) -> str:
    """Returns "PATH:LINE" for the first line of `path` with the last part of `dotted_name`, or "PATH" if none has."""
    name = dotted_name.rpartition(".")[2]
    line_numbers = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Attribute(attr=text) | ast.keyword(arg=text) | ast.Constant(value=str(text)) if text == name:
                line_numbers.append(node.lineno)
    return f"{path}:{min(line_numbers)}" if line_numbers else str(path)


@contextmanager
def _guard_user_code(path: Path) -> Iterator[None]:
    """Lets the block import the neighbors of `path`, and converts its exceptions to an `InputError` with a line."""
    directory = path.resolve().parent
    is_bundled = directory == Path(__file__).resolve().parent
    try:
        with nullcontext() if is_bundled else _allow_neighbor_imports(directory):
            yield
    except Exception as error:  # The file is the user's code, so any exception is an input error.
        logger.debug("Running %s failed", path, exc_info=True)
        raise _to_input_error(error).with_path(_locate_error(error, path)) from error


@contextmanager
def _allow_neighbor_imports(directory: Path) -> Iterator[None]:
    """Makes the modules in `directory` importable, then unloads them: another directory may use the same names."""
    previous_names = set(sys.modules)
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        for name in sys.modules.keys() - previous_names:
            package_name = name.partition(".")[0]
            is_neighbor = (directory / f"{package_name}.py").is_file() or (directory / package_name).is_dir()
            module_file = getattr(sys.modules[name], "__file__", None) or directory
            if is_neighbor and package_name not in previous_names and Path(module_file).is_relative_to(directory):
                del sys.modules[name]


def _locate_error(error: Exception, path: Path) -> str:
    """Returns "FILE:LINE" for the innermost frame of `error` in `path` or a module beside it, or else `path`."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename}:{error.lineno}"
    directory = path.resolve().parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        frame_path = Path(frame.filename)
        if frame_path.is_file() and frame_path.resolve().parent == directory and frame.filename != __file__:
            return f"{path.with_name(frame_path.name)}:{frame.lineno}"
    return str(path)


def _to_input_error(error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    # A `ConfigDict` names a missing key only inside a message that prints the whole config, so read its arguments.
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    config = frame.f_locals.get("self")
    key = frame.f_locals.get("key", frame.f_locals.get("attribute"))
    if isinstance(config, ConfigDict) and isinstance(key, str) and key not in config:
        return make_unknown_field_error(key, config.keys())
    return InputError(f"{type(error).__name__}: {error}")
