"""Serves the viewer on the loopback interface."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from axolotl_jax.apps.viewer.session import ViewerSession
from axolotl_jax.errors import require_extra

LOOPBACK_HOST = "127.0.0.1"
ALLOWED_ORIGIN_PATTERN = re.compile(r"http://(127\.0\.0\.1|localhost)(:\d+)?")


@contextmanager
def serve_viewer(session: ViewerSession, port: int) -> Iterator[str]:
    """Serves `session` on `port`, or on the next free port, and yields the URL. Stops the server on exit."""
    with require_extra("viewer"):
        import viser

        from axolotl_jax.apps.viewer.gui import ViewerGui
    with _restrict_websocket_origins():
        server = viser.ViserServer(LOOPBACK_HOST, port, "axolotl", verbose=False)
    try:
        ViewerGui(server, session)
        yield f"http://{LOOPBACK_HOST}:{server.get_port()}"
    finally:
        server.stop()


@contextmanager
def _restrict_websocket_origins() -> Iterator[None]:
    """Makes the WebSocket servers that start in the block reject origins other than `ALLOWED_ORIGIN_PATTERN`.

    Browsers let any site open a WebSocket to localhost. viser has no option for the `origins` argument of
    `websockets.asyncio.server.serve`, so that function is replaced until viser has called it.
    """
    from websockets.asyncio import server as websocket_server

    original_serve = websocket_server.serve
    websocket_server.serve = partial(original_serve, origins=[ALLOWED_ORIGIN_PATTERN])  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        websocket_server.serve = original_serve  # type: ignore[misc]
