"""Entry point of the `axolotl` command.

Each subcommand is a module of `axolotl_jax.cli.commands` that defines `add_arguments(parser)` and
`run_command(arguments)`. The module docstring is its `--help` description. Slow imports are deferred to
`run_command`, so that `--help` does not import JAX.
"""

import argparse
import contextlib
import gc
import importlib
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from axolotl_jax.cli.messages import get_parameter_flags, log_to_stderr, substitute_flags
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.errors import InputError, UnregisteredPluginError
from axolotl_jax.filesystem import get_cache_directory

COMMANDS = (
    "demo",
    "complete",
    "inspect",
    "photo",
    "edit",
    "render",
    "physics",
    "view",
    "observe",
    "score",
    "to-glb",
    "widen",
    "prepare",
    "encode",
    "filter",
    "upgrade",
    "preview",
    "plan",
    "train",
    "export",
    "evaluate",
    "export-inputs",
    "compare",
    "convert",
    "verify",
)
# The commands that read datasets or test sets, for which the allocator and the limit on open files are tuned.
DATA_COMMANDS = ("prepare", "encode", "filter", "preview", "train", "evaluate", "export-inputs")
# The commands whose run time is largely tracing, and that run no Python code of the user's except for `--plugin`.
TRACE_CACHE_COMMANDS = ("demo", "complete", "edit", "render", "observe", "score")
CONFIG_OVERRIDE_PREFIX = "--config."
# JAX evicts the least recently used entries above this size. It lists the whole cache on each write.
MAX_COMPILATION_CACHE_BYTES = 512 * 2**20

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand in `argv` (default: `sys.argv[1:]`) and prints its result to stdout.

    Returns:
        The exit status: 0 on success, 1 for invalid input or a failed verification, 130 after SIGINT, and 143 if
        training saved a checkpoint and stopped on SIGTERM.
    """
    # Importing and tracing allocate about a million long-lived objects, and every full collection traverses them all.
    gc.set_threshold(2000, 10, 1000)
    parser = create_parser()
    remaining_argv, overrides = _split_config_overrides(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(remaining_argv, argparse.Namespace(overrides=overrides))
    if overrides and "config" not in arguments:
        parser.error(f"{arguments.command} does not accept --config.FIELD overrides, got {', '.join(overrides)}")
    # Only process 0 writes the cache. GPU hosts that miss it and compile would wait for a host that hit it.
    is_distributed = vars(arguments).get("distributed") or vars(arguments).get("coordinator")
    if not is_distributed:
        _enable_compilation_cache()
    # TensorStore and other hosts write to the same bucket, so gcsfs must not cache directory listings.
    os.environ.setdefault("FSSPEC_GS", '{"use_listings_cache": false}')
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms:
        os.environ["JAX_PLATFORMS"] += ",cpu"  # The data loader requires the CPU backend.
    if arguments.command in DATA_COMMANDS:
        from axolotl_jax.data_pipeline.workers import configure_process

        configure_process()
    with log_to_stderr(arguments.parameter_flags, logging.DEBUG if arguments.debug else logging.INFO):
        return _run_command(arguments)


def _run_command(arguments: argparse.Namespace) -> int:
    """Runs the parsed subcommand, prints its result or logs its error, and returns the exit status."""
    try:
        with _redirect_stdout_to_stderr(), _enable_trace_cache(arguments):
            for plugin_path in vars(arguments).get("plugin") or ():
                from axolotl_jax.configs._files import run_plugin_file

                run_plugin_file(plugin_path)
            output: CommandOutput = arguments.run_command(arguments)
    except (InputError, OSError, MemoryError) as error:
        logger.debug("The command failed", exc_info=True)
        reason = f"out of memory. {error}".strip() if type(error) is MemoryError else error
        if isinstance(error, UnregisteredPluginError) and "plugin" in arguments:
            reason = f"{error}, or pass it as --plugin"
        logger.error("axolotl %s: %s", arguments.command, reason)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    text = json.dumps(output.report, allow_nan=False) if arguments.json else output.text
    print(substitute_flags(text, arguments.parameter_flags))
    return output.exit_status


def create_parser() -> argparse.ArgumentParser:
    """Returns the argument parser, with one subparser for each name in `COMMANDS`."""
    parser = argparse.ArgumentParser(
        "axolotl",
        description="3D shape completion from occluded views and partial point clouds.",
        epilog="To get started, run: axolotl demo",
        suggest_on_error=True,
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.commands.{name.replace('-', '_')}")
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            suggest_on_error=True,
        )
        module.add_arguments(subparser)
        if "--model" in get_parameter_flags(subparser).values():
            plugin_help = "Python file that registers the model's custom condition encoder; may be repeated"
            subparser.add_argument("--plugin", type=Path, action="append", metavar="FILE", help=plugin_help)
        subparser.add_argument("--json", action="store_true", help="print the result as one JSON object")
        subparser.add_argument("--debug", action="store_true", help="log debug messages and the tracebacks of errors")
        subparser.set_defaults(run_command=module.run_command, parameter_flags=get_parameter_flags(subparser))
    return parser


def _split_config_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns `argv` without its `--config.field=value` and `--config.field value` items, and `{field: value}`."""
    remaining_argv = []
    overrides = {}
    tokens = iter(argv)
    for token in tokens:
        if token.startswith(CONFIG_OVERRIDE_PREFIX):
            field, separator, value = token.removeprefix(CONFIG_OVERRIDE_PREFIX).partition("=")
            overrides[field] = value if separator else next(tokens, "")
        else:
            remaining_argv.append(token)
    return remaining_argv, overrides


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirects `sys.stdout` and file descriptor 1, so that Python and C++ libraries cannot print into the result."""
    saved_stdout_fd = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_stdout_fd, 1)
        os.close(saved_stdout_fd)


def _enable_trace_cache(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the command of `arguments` uses the trace cache, if it can."""
    cache_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", "")
    has_local_cache = bool(cache_directory) and "://" not in cache_directory
    if not has_local_cache or arguments.command not in TRACE_CACHE_COMMANDS or vars(arguments).get("plugin"):
        return contextlib.nullcontext()
    from axolotl_jax.trace_cache import enable_trace_cache

    return enable_trace_cache(Path(cache_directory, "traced"))


def _enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache unless the user configured it. Must run before JAX is imported."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(get_cache_directory() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_COMPILATION_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
