"""Closest-point queries on a triangle mesh, for points near its surface."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import cKDTree
from trimesh.triangles import closest_point

from axolotl_jax.arrays import Points
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.textured_mesh import TexturedMesh

SURFACE_SAMPLE_COUNT = 300_000
CANDIDATE_COUNT = 4
# A projected vertex keeps this fraction of its distance. With 0, the two sides of a sheet would coincide.
RESIDUAL_DISTANCE_FRACTION = 0.1
# A point takes the color of a mesh within this distance, in the model frame.
MAX_COLOR_DISTANCE = 0.03


class ClosestPoints(NamedTuple):
    """For each query, the closest point on a mesh, the index of its face, and its distance."""

    points: Float[np.ndarray, "queries 3"]
    face_indices: Int[np.ndarray, " queries"]
    distances: Float[np.ndarray, " queries"]


class ProximityQuery:
    """A k-d tree over surface samples of `triangles`, for closest-point queries."""

    def __init__(self, triangles: Float[np.ndarray, "faces 3 3"]) -> None:
        self.triangles = triangles
        self.samples = sample_surface(np.random.default_rng(0), triangles, SURFACE_SAMPLE_COUNT)
        self._tree = cKDTree(self.samples.points, balanced_tree=False, compact_nodes=False)

    def find_closest_points(self, points: Points) -> ClosestPoints:
        """Returns the closest mesh point to each of `points`, exact among the faces of its nearest few samples."""
        _, sample_indices = self._tree.query(points, CANDIDATE_COUNT, eps=0.1, workers=-1)
        candidate_faces = self.samples.face_indices[sample_indices]
        closest = ClosestPoints(np.zeros(points.shape), candidate_faces[:, 0].copy(), np.full(len(points), np.inf))
        for rank in range(CANDIDATE_COUNT):
            is_untested = (candidate_faces[:, :rank] != candidate_faces[:, rank, None]).all(1)
            query_indices = np.flatnonzero(is_untested)
            if not len(query_indices):
                continue
            face_indices = candidate_faces[query_indices, rank]
            queries = points[query_indices]
            # trimesh's tolerances are absolute, and too coarse for small faces in the model frame.
            projections = closest_point(1e3 * self.triangles[face_indices], 1e3 * queries) / 1e3
            distances = np.linalg.norm(projections - queries, axis=1)
            is_closer = distances < closest.distances[query_indices]
            updated_indices = query_indices[is_closer]
            closest.points[updated_indices] = projections[is_closer]
            closest.face_indices[updated_indices] = face_indices[is_closer]
            closest.distances[updated_indices] = distances[is_closer]
        return closest


def sample_nearby_colors(mesh: TexturedMesh, points: Points) -> Float[np.ndarray, "points 3"]:
    """Returns the color in [0, 1] of `mesh` closest to each of `points`, or NaN beyond `MAX_COLOR_DISTANCE`."""
    closest = ProximityQuery(mesh.triangles).find_closest_points(points)
    colors = mesh.sample_colors(closest.face_indices, closest.points)
    return np.where(closest.distances[:, None] < MAX_COLOR_DISTANCE, colors, np.nan)


def compute_projection_offsets(points: Points, closest: ClosestPoints, radius: float) -> Float[np.ndarray, "points 3"]:
    """Returns the offsets that move `points` almost onto their `closest` mesh points.

    They remove the `surface_offset` from the vertices of a `SignedDistanceGrid`. They apply fully up to a distance of
    `radius`, and fall linearly to zero at twice that.
    """
    falloff = (2 - closest.distances / radius).clip(0, 1)
    return (closest.points - points) * ((1 - RESIDUAL_DISTANCE_FRACTION) * falloff)[:, None]
