"""Reports a failed write of Orbax or TensorStore as one error, instead of a traceback from each of their threads."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from axolotl_jax.errors import InputError

WRITER_THREAD_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.05

logger = logging.getLogger(__name__)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Converts a failure to write `path` in the block to an `OSError` that names `path` and the cause."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:  # TensorStore raises ValueError for every failure, including a full disk.
        cause = getattr(error, "strerror", None) or summarize_error(error).rpartition(": ")[2]
        raise OSError(f"{path}: could not be written: {cause}") from error


@contextmanager
def demote_orbax_logs() -> Iterator[None]:
    """Logs Orbax's records at the debug level during the block. It raises each error that it logs."""

    def demote_record(record: logging.LogRecord) -> bool:
        if record.name == "absl" and "orbax" not in record.pathname:  # Grain logs through absl too.
            return True
        logger.debug("%s", record.getMessage(), exc_info=record.exc_info)
        return False

    def ignore_closed_loop(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    # TensorStore prints an exception for each write that ends after the first failure has closed the event loop.
    # Those writes cannot be awaited, so the hook is restored only on success.
    previous_hook = sys.unraisablehook
    sys.unraisablehook = ignore_closed_loop
    library_loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    for library_logger in library_loggers:
        library_logger.addFilter(demote_record)
    try:
        yield
        sys.unraisablehook = previous_hook
    except OSError, ValueError:
        # Orbax raises the first failure while the threads of the other items still run, and each logs its own.
        _wait_for_orbax_threads()
        raise
    finally:
        for library_logger in library_loggers:
            library_logger.removeFilter(demote_record)


def _wait_for_orbax_threads() -> None:
    """Polls until Orbax has no thread. `join` would raise a thread's error, or fail on one that is still starting."""
    deadline = time.monotonic() + WRITER_THREAD_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if not any(type(thread).__module__.startswith("orbax") for thread in threading.enumerate()):
            return
        time.sleep(POLL_INTERVAL_SECONDS)


def summarize_error(error: Exception) -> str:
    """Returns a TensorStore error message without its bracketed payloads."""
    return str(error).partition(" [")[0]
