"""Exports meshes as rigid bodies for physics simulators (section 4.6.3)."""

from axolotl_jax.apps.physics.body import RigidBody
from axolotl_jax.apps.physics.writers import write_physics, write_physics_scene

__all__ = ["RigidBody", "write_physics", "write_physics_scene"]
