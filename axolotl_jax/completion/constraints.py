"""The constraints that an observation puts on the field.

The field must be zero at the observed points, negative (outside) in free space, and positive (inside) just behind a
measured depth.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Points
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import back_project_depth, sample_image_at_points
from axolotl_jax.observation import FREE, Observation

MAX_POINTS_PER_TYPE = 32768
# The distance in front of and behind a measured surface at which the field's sign is constrained.
SURFACE_MARGIN = 0.02
# The mean of the exponentially distributed distance that `outside` points have beyond that margin.
MEAN_OUTSIDE_OFFSET = 0.05
# No field is defined beyond this coordinate.
MAX_FIELD_BOUND = 1.1


class FieldConstraints(NamedTuple):
    """Points in the model frame, by constraint type. The points of each type are shuffled.

    Attributes:
        surface: Observed points, at which the field is zero.
        inside: Points just behind a measured depth, at which it is positive.
        outside: Points just in front of a measured depth, at which it is negative.
        free_space: Other points in observed free space, at which it is negative.
    """

    surface: Float[np.ndarray, "surface 3"]
    inside: Float[np.ndarray, "inside 3"]
    outside: Float[np.ndarray, "outside 3"]
    free_space: Float[np.ndarray, "free_space 3"]

    @classmethod
    def from_observation(
        cls, rng: np.random.Generator, observation: Observation, probe_points: Points
    ) -> FieldConstraints:
        """Returns the constraints of `observation`. `free_space` is the subset of `probe_points` in its free space."""
        surface = np.zeros((0, 3)) if observation.points is None else observation.points
        inside = outside = np.zeros((0, 3))
        cameras = observation.cameras
        if cameras is not None and observation.depths is not None:
            views = [(cameras[index], depth) for index, depth in enumerate(observation.depths)]
            inside = np.concatenate(
                [back_project_depth(camera, depth + SURFACE_MARGIN * (depth > 0)) for camera, depth in views]
            )
            offsets = SURFACE_MARGIN + rng.exponential(MEAN_OUTSIDE_OFFSET, observation.depths.shape[1:])
            outside = np.concatenate(
                [back_project_depth(camera, depth - offsets * (depth > 0)) for camera, depth in views]
            )
        free_space = probe_points[is_free_space(observation, probe_points)]
        return cls._from_point_sets(rng, (surface, inside, outside, free_space))

    def add_mirrored_points(self, rng: np.random.Generator, symmetries: Sequence[Frame]) -> FieldConstraints:
        """Returns these constraints together with their copies under each transform in `symmetries`."""
        points_per_copy = MAX_POINTS_PER_TYPE // (1 + len(symmetries)) + 1
        # Each copy takes a different slice of the points, which maximizes the density of the union.
        copies = [
            [transform.to_model(np.roll(points, -index * points_per_copy, 0)[:points_per_copy]) for points in self]
            for index, transform in enumerate([Frame(), *symmetries])
        ]
        return self._from_point_sets(rng, map(np.concatenate, zip(*copies, strict=True)))

    @classmethod
    def _from_point_sets(cls, rng: np.random.Generator, point_sets: Iterable[Points]) -> FieldConstraints:
        """Shuffles and subsamples the points of each type, and drops those beyond `MAX_FIELD_BOUND`."""
        sampled_sets = []
        for points in point_sets:
            samples = points[rng.choice(len(points), min(len(points), MAX_POINTS_PER_TYPE), replace=False)]
            sampled_sets.append(samples[(abs(samples) <= MAX_FIELD_BOUND).all(1)].astype(np.float32))
        return cls(*sampled_sets)


def is_free_space(observation: Observation, points: Points) -> Bool[np.ndarray, " points"]:
    """Returns True for each point below the ground plane, on a free pixel's ray, or in front of a measured depth.

    The test is conservative by one pixel and by `SURFACE_MARGIN`.
    """
    free_mask = observation.compute_ground_heights(points) < -SURFACE_MARGIN
    if observation.labels is None or observation.cameras is None:
        return free_mask
    measured_depths = 0 if observation.depths is None else observation.depths
    free_depth_maps = np.where(observation.labels == FREE, np.inf, measured_depths).astype(np.float32)
    for view_index, free_depth_map in enumerate(free_depth_maps):
        eroded_map = cv2.erode(free_depth_map, np.ones((3, 3), np.uint8))
        free_depths, point_depths = sample_image_at_points(observation.cameras[view_index], points, eroded_map, -np.inf)
        free_mask |= point_depths < free_depths - SURFACE_MARGIN
    return free_mask
