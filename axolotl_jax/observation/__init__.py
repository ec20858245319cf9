"""The observed views and points of an object, with their rectification, filtering and synthetic noise."""

from axolotl_jax.observation.observation import FREE, OBJECT, UNKNOWN, Observation, composite_background

__all__ = ["FREE", "OBJECT", "UNKNOWN", "Observation", "composite_background"]
