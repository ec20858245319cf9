"""Computes the mass properties and the convex decomposition of a mesh."""

from dataclasses import dataclass, field

import numpy as np
import trimesh
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from axolotl_jax.apps.physics.collision import compute_collision_hulls
from axolotl_jax.errors import InputError, require_extra
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.frames import AXIS_VECTORS
from axolotl_jax.mesh.decimation import decimate_to_tolerance
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.mesh.watertight import make_watertight
from axolotl_jax.scene.orientation import check_axes

# In the model frame.
VISUAL_MESH_TOLERANCE = 0.001
MIN_VOLUME = 1e-7

COLOR_SAMPLE_COUNT = 1000


@dataclass(frozen=True, eq=False)
class RigidBody:
    """A body of uniform density in SI units, +Z up, with the origin at the bottom center of its bounding box.

    Attributes:
        mesh: The visual mesh.
        convex_hulls: The collision geometry.
        color: Mean RGB color of the surface, in [0, 1].
        volume: In cubic meters.
        mass: In kilograms.
        center_of_mass: In meters.
        inertia: Inertia tensor about `center_of_mass`.
        body_from_mesh: Homogeneous transform from the input mesh's coordinates to the body's.
        notes: Warnings for the user.
        position: The position of the body's origin in scene.xml, in meters.
    """

    mesh: trimesh.Trimesh
    convex_hulls: list[trimesh.Trimesh]
    color: Float[np.ndarray, "3"]
    volume: float
    mass: float
    center_of_mass: Float[np.ndarray, "3"]
    inertia: Float[np.ndarray, "3 3"]
    body_from_mesh: Float[np.ndarray, "4 4"]
    notes: tuple[str, ...]
    position: Float[np.ndarray, "3"] = field(default_factory=lambda: np.zeros(3))


def make_rigid_body(
    mesh: TexturedMesh,
    density: float,
    mass: float | None,
    scale: float,
    size: float | None,
    up: str | ArrayLike,
    max_hull_count: int,
) -> RigidBody:
    """Returns `mesh` as a rigid body. The parameters are those of `write_physics`; `max_hull_count` is its `parts`."""
    check_body_parameters(density, mass, scale, size, max_hull_count)
    model_frame = make_z_up_frame(mesh.triangles.reshape(-1, 3), up)
    normalized_mesh = mesh.transform_to_frame(model_frame)
    vertices, faces, is_exact = make_watertight(normalized_mesh.triangles)
    watertight_mesh = trimesh.Trimesh(vertices, faces, process=False)
    if watertight_mesh.volume < MIN_VOLUME:
        raise InputError(
            f"the mesh encloses no volume: {watertight_mesh.volume:.3g} in the model frame, "
            f"expected at least {MIN_VOLUME:g}"
        )
    hulls = compute_collision_hulls(vertices, faces, max_hull_count)

    # `body_frame` maps the model frame, in which the largest extent is 2, to meters.
    meters_per_model_unit = size / 2 if size else scale / model_frame.scale
    body_frame = Frame(np.array([0, 0, vertices[:, 2].min()]), meters_per_model_unit)
    volume = float(watertight_mesh.volume * body_frame.scale**3)
    mass = mass or density * volume
    mesh_to_body = model_frame.compose(body_frame)
    body_from_mesh = np.eye(4)
    body_from_mesh[:3, :3] = mesh_to_body.scale * mesh_to_body.rotation
    body_from_mesh[:3, 3] = mesh_to_body.to_model(np.zeros(3))
    samples = sample_surface(np.random.default_rng(0), normalized_mesh.triangles, COLOR_SAMPLE_COUNT)
    visual_vertices, visual_faces = decimate_to_tolerance(vertices, faces, VISUAL_MESH_TOLERANCE)
    return RigidBody(
        mesh=trimesh.Trimesh(body_frame.to_model(visual_vertices), visual_faces, process=False),
        convex_hulls=[trimesh.Trimesh(body_frame.to_model(hull.vertices), hull.faces, process=False) for hull in hulls],
        color=normalized_mesh.sample_colors(samples.face_indices, samples.points).mean(0),
        volume=volume,
        mass=mass,
        center_of_mass=body_frame.to_model(watertight_mesh.center_mass),
        inertia=watertight_mesh.moment_inertia * (mass / watertight_mesh.volume * body_frame.scale**2),
        body_from_mesh=body_from_mesh,
        notes=() if is_exact else ("The mesh is not watertight; its holes were filled and it was treated as a solid",),
    )


def check_body_parameters(
    density: float, mass: float | None, scale: float, size: float | None, max_hull_count: int
) -> None:
    """Raises `InputError` if a parameter of `make_rigid_body` is out of range, or if CoACD is not installed."""
    parameters = {"density": density, "mass": mass, "scale": scale, "size": size, "parts": max_hull_count}
    for name, value in parameters.items():
        if value is not None and not 0 < value < np.inf:
            raise InputError(f"must be positive and finite, got {value}", parameter=name)
    with require_extra("physics"):
        import coacd  # noqa: F401


def make_z_up_frame(vertices: Float[np.ndarray, "vertices 3"], up: str | ArrayLike) -> Frame:
    """Returns the model frame of `vertices` that rotates `up`, an axis name or a vector, to +Z."""
    if isinstance(up, str):
        check_axes(up, None)
        up_vector = AXIS_VECTORS[up]
    else:
        up_vector = np.asarray(up, float)
    if up_vector.shape != (3,) or not 0 < np.linalg.norm(up_vector) < np.inf:
        raise InputError(f"must be an axis such as +y, or a finite nonzero 3-vector, got {up!r}", parameter="up")
    rotation = Rotation.align_vectors([AXIS_VECTORS["+z"]], [up_vector])[0].as_matrix().round(15)
    return Frame.from_bounding_box(vertices, rotation)
