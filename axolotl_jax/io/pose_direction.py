"""Decides whether stored poses are camera-to-world or world-to-camera, from the agreement of their depth maps."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from axolotl_jax.geometry import Cameras
from axolotl_jax.geometry.cameras import back_project_depth, sample_image_at_points

MAX_VIEW_COUNT = 8
SAMPLES_PER_VIEW = 2000
# Two depths match if they differ by less than this fraction.
DEPTH_TOLERANCE = 0.03
# The poses are inverted if that multiplies the agreement by this factor, and adds this much to it.
MIN_AGREEMENT_RATIO = 2
MIN_AGREEMENT_GAIN = 0.05


def invert_poses(cameras: Cameras) -> Cameras:
    """Returns `cameras` with the inverse of each rigid pose."""
    poses = np.array(cameras.poses)
    poses[:, :3, :3] = poses[:, :3, :3].swapaxes(1, 2).copy()
    poses[:, :3, 3:] = -poses[:, :3, :3] @ poses[:, :3, 3:]
    return Cameras(cameras.intrinsics, poses)


def select_check_indices(view_count: int) -> list[int]:
    """Returns the indices of at most `MAX_VIEW_COUNT` evenly spaced views."""
    return np.linspace(0, view_count - 1, min(view_count, MAX_VIEW_COUNT)).round().astype(int).tolist()


def has_inverted_poses(cameras: Cameras, depths: Sequence[Float[np.ndarray, "height width"]]) -> bool:
    """Returns whether `depths` agree clearly better if the poses of `cameras` are inverted."""
    agreement = compute_depth_agreement(cameras, depths)
    inverse_agreement = compute_depth_agreement(invert_poses(cameras), depths)
    return inverse_agreement > max(MIN_AGREEMENT_RATIO * agreement, agreement + MIN_AGREEMENT_GAIN)


def compute_depth_agreement(cameras: Cameras, depths: Sequence[Float[np.ndarray, "height width"]]) -> float:
    """Returns the mean over ordered pairs of views of the fraction of one view's points that the other measured too."""
    samples = []
    for index, depth in enumerate(depths):
        points = back_project_depth(cameras[index], depth)
        samples.append(points[:: len(points) // SAMPLES_PER_VIEW + 1].copy())
    fractions = []
    for source_index, target_index in itertools.permutations(range(len(depths)), 2):
        points = samples[source_index]
        measured_depths, point_depths = sample_image_at_points(cameras[target_index], points, depths[target_index], 0)
        match_mask = abs(measured_depths - point_depths) < DEPTH_TOLERANCE * measured_depths
        fractions.append(match_mask.sum() / max(len(points), 1))
    return float(np.mean(fractions))
