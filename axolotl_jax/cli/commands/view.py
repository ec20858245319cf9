"""Open a capture in a browser viewer to complete it, compare seeds, edit with a box and download the mesh.

Accepts the inputs of `complete`; without INPUT, it shows the demo object. The server listens on the loopback
interface only. Requires the `viewer` extra.

example:
  axolotl view capture/
"""

import sys
import threading
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from axolotl_jax.cli.argument_types import make_int_parser
from axolotl_jax.cli.arguments import add_model_argument, add_sampling_arguments, load_model
from axolotl_jax.cli.capture_arguments import add_capture_arguments, read_capture
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.errors import attribute_errors_to, require_extra


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl view` to `parser`."""
    add_capture_arguments(parser, input_count="?")
    parser.add_argument(
        "--port",
        type=make_int_parser(0, 65535),
        default=8080,
        help="TCP port; the next free one is used if it is in use, and 0 selects any (default: 8080)",
    )
    add_model_argument(parser)
    add_sampling_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Serves the viewer until SIGINT, and returns the URL that it had."""
    with require_extra("viewer"):
        import viser  # noqa: F401 (fail before loading the capture and the model)
    from axolotl_jax.apps.demo import make_demo_capture
    from axolotl_jax.apps.viewer import ViewerSession, serve_viewer

    if arguments.input:
        capture = read_capture(arguments)
        name = arguments.input.resolve().stem
    else:
        capture = make_demo_capture()
        name = "axolotl"
    model = load_model(arguments)
    with attribute_errors_to(arguments.input):
        session = ViewerSession(name, capture, model, arguments.up, arguments.front)
    with serve_viewer(session, arguments.port) as url, suppress(KeyboardInterrupt):
        print(f"Open {url} in a browser. Press Ctrl-C to stop the server.", file=sys.stderr, flush=True)
        _wait_for_interrupt()
    return CommandOutput({"address": url}, "Stopped")


def _wait_for_interrupt() -> None:
    """Blocks until SIGINT raises `KeyboardInterrupt`."""
    threading.Event().wait()
