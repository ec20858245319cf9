"""Euclidean clustering of point clouds, and the local statistics that set its scale."""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.mesh.topology import label_graph_components

NEIGHBOR_COUNT = 8
# Points are linked within this many times the median distance to their last neighbor.
LINK_DISTANCE_RATIO = 2
# Before linking, each voxel is reduced to one point. This is the number of voxels in one link distance.
VOXELS_PER_LINK = 3
MAX_VOXEL_INDEX = 2**19


def estimate_link_distance_and_noise(points: Points) -> tuple[float, float]:
    """Returns the distance that connects a surface sampled like `points`, and the standard deviation of their noise.

    There must be more than `NEIGHBOR_COUNT` distinct `points`.
    """
    distances, indices = cKDTree(points).query(points, NEIGHBOR_COUNT + 1)
    noise_variance = np.median(compute_principal_variances(points[indices])[:, 0])
    return LINK_DISTANCE_RATIO * float(np.median(distances[:, -1])), float(np.sqrt(abs(noise_variance)))


def compute_principal_variances(patches: Float[np.ndarray, "patches neighbors 3"]) -> Float[np.ndarray, "patches 3"]:
    """Returns the variances of each of `patches` along its principal axes, in ascending order."""
    centered = patches - patches.mean(1, keepdims=True)
    return np.linalg.eigvalsh(centered.swapaxes(1, 2) @ centered / patches.shape[1])


def label_clusters(points: Points, link_distance: float) -> Int[np.ndarray, " points"]:
    """Returns a label for each of `points`, which is equal for those that steps of `link_distance` connect."""
    offsets = points - np.median(points, 0)
    voxels = np.floor(offsets * (VOXELS_PER_LINK / link_distance)).clip(-MAX_VOXEL_INDEX, MAX_VOXEL_INDEX)
    voxel_keys = voxels.astype(np.int64) @ [2**42, 2**21, 1]
    _, first_indices, voxel_indices = np.unique(voxel_keys, return_index=True, return_inverse=True)
    edges = cKDTree(offsets[first_indices]).query_pairs(link_distance, output_type="ndarray")
    return label_graph_components(len(first_indices), edges)[voxel_indices]
