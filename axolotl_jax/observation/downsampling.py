"""Deterministic, evenly spaced downsampling of a point cloud."""

import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.arrays import tile_rows
from axolotl_jax.geometry import farthest_points

# Farthest point sampling runs on a random subset of at most this many candidates per output point. That bounds its
# run time, and three compiled programs cover point clouds of any size.
CANDIDATES_PER_POINT = 8
MAX_CANDIDATE_COUNT = 32768


def downsample_points(points: Float[np.ndarray, "points 3"], max_count: int) -> Float[np.ndarray, "selected 3"]:
    """Returns at most `max_count` of `points` as float32, selected by farthest point sampling."""
    return np.asarray(points.take(select_downsample_indices(points, max_count), 0), np.float32)


def select_downsample_indices(points: Float[np.ndarray, "points 3"], max_count: int) -> Int[np.ndarray, " selected"]:
    """Returns the indices of the points that `downsample_points` selects."""
    point_count = len(points)
    if point_count <= max_count:
        return np.arange(point_count)
    candidate_limit = max(min(max_count * CANDIDATES_PER_POINT, MAX_CANDIDATE_COUNT), 2 * max_count)
    if point_count > candidate_limit:
        candidate_indices = np.random.default_rng(0).choice(point_count, candidate_limit, replace=False)
    else:
        candidate_indices = np.arange(point_count)
    # Pad to `max_count` times a power of two.
    candidate_ratio = -(-len(candidate_indices) // max_count)
    candidate_indices = tile_rows(candidate_indices, max_count << (candidate_ratio - 1).bit_length())
    candidates = np.asarray(points.take(candidate_indices, 0), np.float32)
    return candidate_indices.take(np.asarray(farthest_points(candidates, max_count)))
