"""Converts a capture to an observation: selects the views and the object, and estimates the ground and the frame."""

from axolotl_jax.scene.object_selection import NoObjectSelectedError
from axolotl_jax.scene.observe import ObservedScene, observe_capture
from axolotl_jax.scene.scene import Scene

__all__ = ["NoObjectSelectedError", "ObservedScene", "Scene", "observe_capture"]
