"""Presentation of the library's errors, notes and log records on the command line."""

import logging
import re
import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# The argparse destination of each Python parameter whose flag has a different name.
PARAMETER_DESTINATIONS = {
    "allow_replace": "replace",
    "clicks": "click",
    "coordinator_address": "coordinator",
    "excluded": "exclude",
    "field_of_view": "fov",
    "max_memory_gb": "memory",
    "process_count": "processes",
    "timeout_seconds": "timeout",
}


def get_parameter_flags(parser: ArgumentParser) -> dict[str, str]:
    """Returns the flags of `parser` by Python parameter name, such as `{"depth_scale": "--depth-scale"}`."""
    flags: dict[str, str] = {}
    for action in parser._actions:  # argparse has no public list of a parser's arguments.
        for flag in action.option_strings:
            if flag.startswith("--"):
                flags.setdefault(action.dest, flag)
    return flags | {name: flags[dest] for name, dest in PARAMETER_DESTINATIONS.items() if dest in flags}


def substitute_flags(text: str, flags: Mapping[str, str]) -> str:
    """Returns `text` with each parameter name in backticks replaced by its entry in `flags`, if it has one."""
    return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), text)


@contextmanager
def log_to_stderr(flags: Mapping[str, str], level: int) -> Iterator[None]:
    """Prints the package's log records of at least `level` to stderr, with `flags` in place of parameter names."""

    class FlagFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return substitute_flags(super().format(record), flags)

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(FlagFormatter())
    logger = logging.getLogger("axolotl_jax")
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False  # absl installs a root handler, which would print each record again.
    try:
        yield
    finally:
        logger.propagate = True
        logger.setLevel(previous_level)
        logger.removeHandler(handler)
