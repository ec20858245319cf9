"""RANSAC detection of the planes that bound an object, such as the ground under it and a wall behind it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.subsampling import subsample_points
from axolotl_jax.observation.depth_filters import MAD_TO_STD

MAX_RANSAC_POINT_COUNT = 8192
RANSAC_HYPOTHESIS_COUNT = 400
REFIT_ITERATION_COUNT = 4
MAX_PLANE_COUNT = 4
MIN_POINT_COUNT = 50
MIN_INLIER_FRACTION = 0.08
# The limit on the points within three times a plane's inlier distance, per inlier. A slice of a solid has a ratio of 3.
MAX_SLAB_POINT_RATIO = 1.6
# A plane surrounds an object if its inliers occupy enough of the angular sectors around it.
SECTOR_COUNT = 8
MIN_OCCUPIED_SECTOR_COUNT = 4
# A local refit uses the neighborhood that contains this fraction of a plane's inliers.
LOCAL_INLIER_FRACTION = 1 / 3
# After a local refit, the inlier distance in standard deviations of the residuals, and its range in RANSAC tolerances.
INLIER_STD_COUNT = 2.5
MIN_INLIER_DISTANCE_RATIO = 0.2
MAX_INLIER_DISTANCE_RATIO = 2
# A refit ignores the points beyond this fraction of the inlier distance, so that a low object does not lift the plane.
REFIT_DISTANCE_FRACTION = 0.75


class Plane(NamedTuple):
    """An oriented plane that was fitted to points.

    Attributes:
        point: A point on the plane.
        normal: The unit normal.
        inlier_distance: The distance on either side within which a point belongs to the plane.
        inliers: The points that the plane was fitted to.
    """

    point: Float[np.ndarray, "3"]
    normal: Float[np.ndarray, "3"]
    inlier_distance: float
    inliers: Points

    @property
    def width(self) -> float:
        """The extent of the inliers within the plane."""
        return _compute_width(self.project(self.inliers))

    def project(self, points: Points) -> Float[np.ndarray, "points 2"]:
        """Returns the coordinates of `points` in an orthonormal basis of the plane, with `point` as the origin."""
        return (points - self.point) @ np.linalg.svd(self.normal[None])[2][1:].T

    def compute_heights(self, points: Points) -> Float[np.ndarray, " points"]:
        """Returns the signed distance of each of `points` along the normal."""
        return (points - self.point) @ self.normal

    def is_above(self, points: Points) -> Bool[np.ndarray, " points"]:
        """Returns True for each of `points` that is more than `inlier_distance` above the plane."""
        return self.compute_heights(points) > self.inlier_distance

    def orient_toward(self, points: Points) -> Plane:
        """Returns this plane with its normal toward the majority of the `points` that are not inliers."""
        heights = self.compute_heights(points)
        below_count = (heights < -self.inlier_distance).sum()
        above_count = (heights > self.inlier_distance).sum()
        return self._replace(normal=-self.normal) if below_count > above_count else self

    def is_surrounding(self, object_points: Points, min_width_ratio: float) -> bool:
        """Returns whether the inliers span `min_width_ratio` times the object's width, in half the directions."""
        if len(object_points) < MIN_POINT_COUNT:
            return False
        object_coordinates = self.project(object_points)
        is_wider = self.width >= min_width_ratio * _compute_width(object_coordinates)
        offsets = self.project(self.inliers) - np.median(object_coordinates, 0)
        return bool(is_wider and count_occupied_sectors(offsets, SECTOR_COUNT) >= MIN_OCCUPIED_SECTOR_COUNT)

    def refit_near(self, center: Float[np.ndarray, "3"], points: Points, tolerance: float) -> Plane:
        """Returns this plane refitted to the `points` around `center`, with an `inlier_distance` that covers its noise.

        A depth sensor warps a table by millimeters, and its noise grows with distance, so a global fit is too coarse
        for a low object. The noise is estimated from the residuals below the plane, where there are no objects.

        Args:
            center: The position of the object.
            points: The scene's points.
            tolerance: The RANSAC tolerance that this plane was found with.
        """
        radius = np.quantile(np.linalg.norm(self.inliers - center, axis=1), LOCAL_INLIER_FRACTION)
        points = subsample_points(points[np.linalg.norm(points - center, axis=1) <= radius], MAX_RANSAC_POINT_COUNT)
        plane = self
        for _ in range(REFIT_ITERATION_COUNT):
            inliers = points[abs(plane.compute_heights(points)) < REFIT_DISTANCE_FRACTION * plane.inlier_distance]
            if len(inliers) < MIN_POINT_COUNT:
                break
            centroid, normal = _fit_plane_least_squares(inliers)
            normal = normal * np.sign(normal @ self.normal)
            heights = (points - centroid) @ normal
            low_heights = heights[(heights <= 0) & (heights > -2 * plane.inlier_distance)]
            noise_std = MAD_TO_STD * np.median(-low_heights) if len(low_heights) else 0
            ratio = np.clip(
                INLIER_STD_COUNT * noise_std / tolerance, MIN_INLIER_DISTANCE_RATIO, MAX_INLIER_DISTANCE_RATIO
            )
            plane = Plane(centroid, normal, float(ratio * tolerance), self.inliers)
        return plane


def fit_planes_ransac(points: Points, tolerance: float) -> Iterator[Plane]:
    """Yields the large planes in `points` by sequential RANSAC, the largest first.

    A plane's `inlier_distance` is estimated from its residuals, and is at most `tolerance`.
    """
    rng = np.random.default_rng(0)
    points = points[rng.choice(len(points), min(len(points), MAX_RANSAC_POINT_COUNT), replace=False)]
    min_inlier_count = max(MIN_POINT_COUNT, MIN_INLIER_FRACTION * len(points))
    min_inlier_distance = MIN_INLIER_DISTANCE_RATIO * tolerance
    for _ in range(MAX_PLANE_COUNT):
        if len(points) < min_inlier_count:
            return
        origin = points.mean(0)
        centered_points = points - origin
        first, second, third = centered_points[rng.integers(len(points), size=(3, RANSAC_HYPOTHESIS_COUNT))]
        normals = np.cross(second - first, third - first)
        scaled_distances = abs(centered_points @ normals.T - (first * normals).sum(1))
        inlier_masks = scaled_distances < tolerance * np.linalg.norm(normals, axis=1)
        inlier_mask = inlier_masks[:, inlier_masks.sum(0).argmax()]
        if inlier_mask.sum() < min_inlier_count:
            return
        for _ in range(REFIT_ITERATION_COUNT):
            centroid, normal = _fit_plane_least_squares(centered_points[inlier_mask])
            distances = abs((centered_points - centroid) @ normal)
            inlier_distance = float(np.clip(5 * np.median(distances[inlier_mask]), min_inlier_distance, tolerance))
            inlier_mask = distances < inlier_distance
        if (distances < 3 * inlier_distance).sum() < MAX_SLAB_POINT_RATIO * inlier_mask.sum():
            yield Plane(origin + centroid, normal, inlier_distance, points[inlier_mask])
        points = points[distances > max(tolerance, 2 * inlier_distance)]


def count_occupied_sectors(offsets: Float[np.ndarray, "points 2"], sector_count: int) -> int:
    """Returns how many of `sector_count` equal sectors around the origin hold at least 1% of `offsets`."""
    point_counts, _ = np.histogram(np.arctan2(*offsets.T), sector_count, (-np.pi, np.pi))
    return int((point_counts > 0.01 * len(offsets)).sum())


def _fit_plane_least_squares(points: Points) -> tuple[Float[np.ndarray, "3"], Float[np.ndarray, "3"]]:
    """Returns the `(centroid, normal)` of `points`. The normal's sign is arbitrary."""
    return points.mean(0), np.linalg.eigh(np.cov(points.T))[1][:, 0]


def _compute_width(coordinates: Float[np.ndarray, "points 2"]) -> float:
    """Returns the larger of the two axes' ranges between the 1st and 99th percentiles."""
    return np.ptp(np.percentile(coordinates, [1, 99], axis=0), axis=0).max()
