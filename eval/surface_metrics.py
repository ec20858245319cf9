"""Metrics on point-to-surface distances: the F-score at 0.01, normal consistency, and the recalls of a dense cloud.

At these thresholds, the distance between two sets of samples would mostly measure the spacing of the samples.
"""

from typing import NamedTuple

import numpy as np
import trimesh
from jaxtyping import Float
from scipy.spatial import cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.platform_dispatch import map_in_threads
from axolotl_jax.mesh.sampling import sample_surface

# Distances in the model frame of the ground truth.
FINE_F_SCORE_THRESHOLD = 0.01
RECALL_THRESHOLDS = {"cut_recall": 0.05, "hole_recall": 0.03, "detail_recall": 0.006}
SURFACE_METRIC_NAMES = ("f_score_fine", "normal_consistency", *RECALL_THRESHOLDS)
# The number of samples over which a metric is averaged. The standard error of a fraction is at most 0.005.
QUERY_COUNT = 10_000
INDEX_SAMPLE_COUNT = 50_000
CANDIDATE_COUNT = 6
# trimesh's tolerances are absolute, and too coarse for small faces in the model frame.
TRIMESH_SCALE = 1e3


class SurfaceDistances(NamedTuple):
    """For each query, its distance to a shape, and the unit normal there. A point cloud has no normals."""

    distances: Float[np.ndarray, " queries"]
    normals: Float[np.ndarray, "queries 3"] | None


class PointCloudIndex:
    """Distance queries on a prediction that consists of `points`."""

    def __init__(self, points: Points) -> None:
        self.query_points = points
        self.query_normals = None
        self._tree = cKDTree(points)

    def compute_distances(self, points: Points) -> SurfaceDistances:
        """Returns the distance from each of `points` to its nearest neighbor in the cloud."""
        return SurfaceDistances(self._tree.query(points)[0], None)


class SurfaceIndex:
    """Point-to-triangle distance queries on `triangles`, and `QUERY_COUNT` samples of them with their normals.

    The candidate faces of a query are those of its nearest index points. These are area-uniform samples, which cover
    large faces, and all centroids, which cover small ones.
    """

    def __init__(self, triangles: Float[np.ndarray, "faces 3 3"]) -> None:
        triangles = np.asarray(triangles, np.float64)
        samples = sample_surface(np.random.default_rng(0), triangles, INDEX_SAMPLE_COUNT)
        self.query_points = samples.points[:QUERY_COUNT]
        self.query_normals = samples.normals[:QUERY_COUNT]
        self._triangles = triangles * TRIMESH_SCALE
        face_normals, has_area = trimesh.triangles.normals(self._triangles)
        self._face_indices = np.concatenate([samples.face_indices, np.flatnonzero(has_area)])
        self._normals = np.concatenate([samples.normals, face_normals])
        index_points = np.concatenate([samples.points, triangles[has_area].mean(1)])
        self._tree = cKDTree(index_points, balanced_tree=False, compact_nodes=False)

    def compute_distances(self, points: Points) -> SurfaceDistances:
        """Returns the distance from each of `points` to the nearest candidate face, and the normal of that face."""
        _, neighbor_indices = self._tree.query(points, CANDIDATE_COUNT, eps=0.1)
        candidate_faces = self._face_indices[neighbor_indices]
        is_first_occurrence = ~np.tril(candidate_faces[:, :, None] == candidate_faces[:, None], -1).any(2)
        queries = np.repeat(points * TRIMESH_SCALE, is_first_occurrence.sum(1), 0)
        projections = trimesh.triangles.closest_point(self._triangles[candidate_faces[is_first_occurrence]], queries)
        distances = np.full(candidate_faces.shape, np.inf)
        distances[is_first_occurrence] = np.linalg.norm(projections - queries, axis=1) / TRIMESH_SCALE
        # The projection onto a nearly degenerate face can be NaN.
        distances[np.isnan(distances)] = np.inf
        nearest_candidates = np.arange(len(points)), distances.argmin(1)
        return SurfaceDistances(distances[nearest_candidates], self._normals[neighbor_indices[nearest_candidates]])


def score_surfaces(prediction: SurfaceIndex | PointCloudIndex, truth: SurfaceIndex) -> dict[str, float]:
    """Returns `f_score_fine` and, if `prediction` has normals, `normal_consistency`."""
    to_truth, to_prediction = map_in_threads(
        lambda index, points: index.compute_distances(points),
        [truth, prediction],
        [prediction.query_points, truth.query_points],
    )
    precision = np.mean(to_truth.distances < FINE_F_SCORE_THRESHOLD)
    recall = np.mean(to_prediction.distances < FINE_F_SCORE_THRESHOLD)
    scores = {"f_score_fine": 2 * precision * recall / max(precision + recall, 1e-12)}
    if prediction.query_normals is not None:
        forward_cosines = np.sum(prediction.query_normals * to_truth.normals, 1)
        backward_cosines = np.sum(truth.query_normals * to_prediction.normals, 1)
        scores["normal_consistency"] = (abs(forward_cosines).mean() + abs(backward_cosines).mean()) / 2
    return {name: round(float(value), 6) for name, value in scores.items()}


def score_recalls(prediction: SurfaceIndex | PointCloudIndex, recall_points: dict[str, Points]) -> dict[str, float]:
    """Returns, for each key of `recall_points`, the fraction of its points within its threshold of `prediction`.

    The keys are among those of `RECALL_THRESHOLDS`. The points must be in random order.
    """
    scores = {}
    for name, points in recall_points.items():
        distances = prediction.compute_distances(points[:QUERY_COUNT]).distances
        scores[name] = round(float(np.mean(distances < RECALL_THRESHOLDS[name])), 6)
    return scores
