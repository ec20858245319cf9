"""The browser viewer, built on viser."""

from axolotl_jax.apps.viewer.server import serve_viewer
from axolotl_jax.apps.viewer.session import ViewerSession

__all__ = ["ViewerSession", "serve_viewer"]
