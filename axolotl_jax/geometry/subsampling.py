"""Deterministic uniform subsampling of point clouds."""

import numpy as np

from axolotl_jax.arrays import Points


def subsample_points(points: Points, max_count: int) -> Points:
    """Returns at most `max_count` of `points`, in their original order, selected uniformly with a fixed seed."""
    if len(points) <= max_count:
        return points
    indices = np.random.default_rng(0).choice(len(points), max_count, replace=False)
    return points[np.sort(indices)]
