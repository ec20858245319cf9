"""Area-weighted sampling of points on a mesh's surface."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.errors import InputError


class SurfaceSamples(NamedTuple):
    """Points on a mesh, with the unit normal and the index of each point's face."""

    points: Float[np.ndarray, "count 3"]
    normals: Float[np.ndarray, "count 3"]
    face_indices: Int[np.ndarray, " count"]


def sample_surface(rng: np.random.Generator, triangles: Float[np.ndarray, "faces 3 3"], count: int) -> SurfaceSamples:
    """Returns `count` samples, uniform over the area of `triangles`, in random order."""
    origins = triangles[:, 0]
    edge_vectors = triangles[:, 1:] - triangles[:, :1]
    normals, sample_counts = _allocate_samples_to_faces(rng, edge_vectors, count)
    face_indices = rng.permutation(np.repeat(np.arange(len(sample_counts)), sample_counts))
    barycentrics = rng.random((count, 2))
    barycentrics = np.where(barycentrics[:, :1] + barycentrics[:, 1:] > 1, 1 - barycentrics, barycentrics)
    points = origins.take(face_indices, 0) + np.einsum("ns,nsc->nc", barycentrics, edge_vectors.take(face_indices, 0))
    return SurfaceSamples(points, normals.take(face_indices, 0), face_indices)


def sample_surface_points(
    rng: np.random.Generator, triangles: Float[np.ndarray, "faces 3 3"], count: int
) -> Float[np.ndarray, "count 3"]:
    """Returns `count` float32 points, uniform over the area of `triangles`, ordered by face.

    It is several times faster than `sample_surface`.
    """
    edge_vectors = triangles[:, 1:] - triangles[:, :1]
    _, sample_counts = _allocate_samples_to_faces(rng, edge_vectors, count)
    # For uniform r and s, the barycentric coordinates are u = √r·(1 − s) and v = √r·s. They are computed in place.
    u, v = rng.random((2, count), np.float32)
    np.sqrt(u, out=u)
    v *= u
    u -= v
    points = np.empty((count, 3), np.float32)
    for axis in range(3):
        origin, first_edge, second_edge = (
            vectors[:, axis].astype(np.float32).repeat(sample_counts)
            for vectors in (triangles[:, 0], edge_vectors[:, 0], edge_vectors[:, 1])
        )
        points[:, axis] = origin + u * first_edge + v * second_edge
    return points


def _allocate_samples_to_faces(
    rng: np.random.Generator, edge_vectors: Float[np.ndarray, "faces 2 3"], count: int
) -> tuple[Float[np.ndarray, "faces 3"], Int[np.ndarray, " faces"]]:
    """Returns `(unit_normals, sample_counts)` for each face. The counts are multinomial by area and sum to `count`."""
    normals = np.cross(edge_vectors[:, 0], edge_vectors[:, 1])
    doubled_areas = np.linalg.norm(normals, axis=1)
    if not doubled_areas.sum() > 0:
        raise InputError(f"the mesh has no area: its {len(edge_vectors)} faces sum to {doubled_areas.sum() / 2:g}")
    unit_normals = normals / np.where(doubled_areas > 0, doubled_areas, 1)[:, None]
    return unit_normals, rng.multinomial(count, doubled_areas / doubled_areas.sum())
