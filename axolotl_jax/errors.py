"""Exceptions that the command line reports as one line instead of a traceback.

Messages name Python parameters in backticks, such as `depth_scale`. The command line prints the flag instead.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Self

logger = logging.getLogger(__name__)


class InputError(ValueError):
    """A user-provided file or parameter is invalid. Its message is "PATH: `PARAMETER` REASON".

    Attributes:
        reason: What is wrong, and how to correct it.
        path: The file or directory that is invalid, if there is one.
        parameter: The name of the invalid parameter, if there is one. It is the subject of the sentence `reason`.
    """

    def __init__(self, reason: str, *, path: PathLike[str] | str | None = None, parameter: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = path
        self.parameter = parameter

    def __str__(self) -> str:
        return self.detail if self.path is None else f"{self.path}: {self.detail}"

    @property
    def detail(self) -> str:
        """The message without the path."""
        return self.reason if self.parameter is None else f"`{self.parameter}` {self.reason}"

    def with_path(self, path: PathLike[str] | str) -> Self:
        """Returns a copy about `path`. If this error is about another file, its message still names that file."""
        if self.path is None or str(self.path) == str(path):
            return type(self)(self.reason, path=path, parameter=self.parameter)
        return type(self)(str(self), path=path)


class NoSurfaceError(InputError):
    """A scalar field has no zero crossing, so no mesh can be extracted from it."""


class NoSpaceError(InputError):
    """An output is larger than the free space on its disk."""


class InsufficientMemoryError(InputError, MemoryError):
    """An input or a parameter needs more memory than is available. Nothing was allocated."""


class MissingPredictionError(InputError):
    """The directory of a method's predictions has no mesh for an evaluation case."""


class TrainingDivergedError(InputError):
    """The training loss is persistently non-finite."""


class UnknownFieldError(InputError):
    """A config has a field that its dataclass lacks. `parameter` is its dotted name."""


class UnregisteredPluginError(InputError):
    """A config or a model names a loss term, regime or condition encoder that is not registered."""


class MissingExtraError(InputError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Converts an `ImportError` in the block to a `MissingExtraError` that says how to install the `extra`."""
    try:
        yield
    except ImportError as error:
        command = f"pip install 'axolotl-jax[{extra}]', or in a checkout pip install '.[{extra}]'"
        reason = f"this feature requires the '{extra}' extra ({error}); install it with: {command}"
        raise MissingExtraError(reason) from error


@contextmanager
def attribute_errors_to(path: PathLike[str] | str) -> Iterator[None]:
    """Sets the `path` of an `InputError` in the block. Other exceptions propagate unchanged."""
    try:
        yield
    except InputError as error:
        raise error.with_path(path) from error


def check_input_file(path: Path) -> None:
    """Raises `InputError` if `path` does not exist, or is an empty file."""
    if not path.exists():
        raise InputError("no such file or directory", path=path)
    if path.is_file() and path.stat().st_size == 0:
        raise InputError("the file is empty", path=path)


@contextmanager
def wrap_read_errors(path: Path, file_format: str) -> Iterator[None]:
    """Converts the exception of a third-party parser to an `InputError` about `path`, and logs its traceback.

    Parsers raise arbitrary exception types on a corrupt file, so the block should contain little else than their call.
    `MemoryError` propagates, because it does not show that the file is invalid.

    Args:
        path: The file or directory that the block parses. It must exist, and a file must not be empty.
        file_format: The expected format, for the error message, such as "JSON".
    """
    check_input_file(path)
    try:
        with attribute_errors_to(path):
            yield
    except InputError, MemoryError:
        raise
    except BaseException as error:
        # Each Rust extension defines its own PanicException, which derives from BaseException and cannot be imported.
        error_type = type(error).__name__
        if not isinstance(error, Exception) and error_type != "PanicException":
            raise
        logger.debug("Reading %s failed", path, exc_info=True)
        raise InputError(f"cannot be read as {file_format} ({error_type}: {error})", path=path) from error
