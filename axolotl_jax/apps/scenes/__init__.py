"""Completes every labeled object of a capture into one scene."""

from axolotl_jax.apps.scenes.pipeline import SceneResult, complete_scene, write_scene

__all__ = ["SceneResult", "complete_scene", "write_scene"]
