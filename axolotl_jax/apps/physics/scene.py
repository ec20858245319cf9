"""Converts the objects of a scene to rigid bodies that keep their relative positions above a common floor."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from axolotl_jax.apps.physics.body import RigidBody, check_body_parameters, make_rigid_body, make_z_up_frame
from axolotl_jax.apps.physics.collision import separate_hulls
from axolotl_jax.errors import InputError
from axolotl_jax.mesh.textured_mesh import TexturedMesh

logger = logging.getLogger(__name__)


def make_scene_bodies(
    meshes: Mapping[str, TexturedMesh],
    density: float,
    mass: float | None,
    scale: float,
    size: float | None,
    up: str | ArrayLike,
    floor_point: Float[np.ndarray, "3"] | None,
    max_hull_count: int,
) -> dict[str, RigidBody]:
    """Returns a body for each of `meshes`, positioned in a frame whose origin is on the floor under their center.

    The floor passes through `floor_point`, or through the lowest vertex if that is lower or `floor_point` is None. The
    other parameters are those of `write_physics_scene`; `max_hull_count` is its `parts`.
    """
    check_body_parameters(density, mass, scale, size, max_hull_count)
    vertices = np.concatenate([mesh.triangles.reshape(-1, 3) for mesh in meshes.values()])
    scene_frame = make_z_up_frame(vertices, up)
    if size:
        scale = size * scene_frame.scale / 2
    floor_height = scene_frame.to_model(vertices)[:, 2].min()
    if floor_point is not None:
        floor_height = min(floor_height, scene_frame.to_model(floor_point)[2])
    scene_origin = np.append(scene_frame.to_world(np.array([0, 0, floor_height])), 1)

    bodies: dict[str, RigidBody] = {}
    for name, mesh in meshes.items():
        logger.info("Decomposing %s (%d of %d)", name, len(bodies) + 1, len(meshes))
        try:
            body = make_rigid_body(mesh, density, None, scale, None, up, max_hull_count)
        except InputError as error:
            raise type(error)(f"{name}: {error}") from error
        bodies[name] = replace(body, position=-(body.body_from_mesh @ scene_origin)[:3])

    scene_hulls = separate_hulls(
        [[hull.copy().apply_translation(body.position) for hull in body.convex_hulls] for body in bodies.values()]
    )
    mass_factor = mass / sum(body.mass for body in bodies.values()) if mass else 1
    for (name, body), hulls in zip(bodies.items(), scene_hulls, strict=True):
        if not hulls:
            raise InputError(f"{name} lies inside the convex hulls of other bodies; increase `parts`, or move it")
        body_hulls = [hull.apply_translation(-body.position) for hull in hulls]
        bodies[name] = replace(
            body, convex_hulls=body_hulls, mass=body.mass * mass_factor, inertia=body.inertia * mass_factor
        )
    return bodies
