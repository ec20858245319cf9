"""Tabletop segmentation: separates a picked or boxed object from its supporting plane, walls and neighbors.

The object is what stands clear of the planes' noise and is connected without the ramps that a stereo sensor smears
across depth discontinuities. docs/selecting.md describes the method.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.subsampling import subsample_points
from axolotl_jax.scene.clustering import NEIGHBOR_COUNT, estimate_link_distance_and_noise, label_clusters
from axolotl_jax.scene.footprint import Footprint
from axolotl_jax.scene.planes import MIN_POINT_COUNT, Plane, fit_planes_ransac
from axolotl_jax.scene.point_filters import PointFilter, make_box_predicate

MAX_POINT_COUNT = 400_000
# Point spacing and noise are estimated from this many points around the object.
NEIGHBORHOOD_POINT_COUNT = 2000
# The limit on the distance from the pick to the nearest point, as a fraction of the point cloud's size.
MAX_PICK_DISTANCE_FRACTION = 0.05
# Planes are searched within this many times the median distance of the points from the pick.
SEARCH_RADIUS_RATIO = 2.5
# The RANSAC tolerance covers a sensor's error, which is this fraction of the distance to the camera.
SENSOR_ERROR_FRACTION = 0.01
# The range of the RANSAC tolerance around a mask or a box, as fractions of the object's size.
MIN_TOLERANCE_FRACTION = 0.025
MAX_TOLERANCE_FRACTION = 0.08
# The fraction of an object's points that may lie below its ground.
MAX_BELOW_GROUND_FRACTION = 0.1
# A plane is not part of the object if it is this many times as wide.
MIN_PLANE_WIDTH_RATIO = 1.3
# A plane through the pick may be the table if its width is this fraction of the search radius.
MIN_TABLE_WIDTH_FRACTION = 0.7
# Hysteresis thresholds on height, in inlier distances of the planes. Only points above the first connect an object's
# parts. A cluster is an object, and not a wave in the table, if `MIN_TOP_FRACTION` of its points are above the second.
MIN_CORE_HEIGHT = 1.5
MIN_TOP_HEIGHT = 2
MIN_TOP_FRACTION = 0.03
# Lower points are the object's base if they are within this many inlier distances of its higher points.
MAX_BASE_DISTANCE = 2
MIN_CLUSTER_POINT_COUNT = 12
# The foot of a ramp leaves small, low clusters, so a cluster of fewer than `MIN_POINT_COUNT` points must be higher.
MIN_SMALL_CLUSTER_TOP_HEIGHT = 5
# A cluster is a fragment of one that encloses it, if it has fewer than this fraction of that one's points.
MAX_FRAGMENT_FRACTION = 0.1
# Clustering multiplies heights by this, because parts above one another are one object even if their joint is hidden.
HEIGHT_WEIGHT = 0.4
# A pick moves to an object within this many times the link distance or the plane's inlier distance.
MAX_SNAP_DISTANCE = 2.5
# A container's floor is part of it if its median height is this fraction of the plane's inlier distance.
MIN_FLOOR_HEIGHT = 0.5


class ScenePoints(NamedTuple):
    """The points that an object is selected from.

    Attributes:
        surface_points: The points that may connect an object's parts.
        ramp_points: The points on ramps across depth discontinuities, or on grazing surfaces that resemble those.
        camera_centers: The positions of the cameras. There are none for a point cloud.
    """

    surface_points: Points
    ramp_points: Points
    camera_centers: Float[np.ndarray, "views 3"]

    def filter_points(self, point_filter: PointFilter) -> ScenePoints:
        """Returns the points that pass `point_filter`, subsampled to at most `MAX_POINT_COUNT` of each kind."""
        return self._replace(
            surface_points=subsample_points(point_filter.filter_points(self.surface_points), MAX_POINT_COUNT),
            ramp_points=subsample_points(point_filter.filter_points(self.ramp_points), MAX_POINT_COUNT),
        )

    def concatenate_points(self) -> Points:
        """Returns the points of both kinds."""
        return np.concatenate([self.surface_points, self.ramp_points])

    def compute_camera_distance(self, position: Float[np.ndarray, "3"]) -> float | None:
        """Returns the median distance from `position` to the cameras, or None without cameras."""
        if not len(self.camera_centers):
            return None
        return float(np.median(np.linalg.norm(self.camera_centers - position, axis=1)))


def segment_picked_object(point_filter: PointFilter, scene: ScenePoints, pick: Float[np.ndarray, "3"]) -> PointFilter:
    """Returns `point_filter` restricted to the object at `pick`, with the planes around it.

    Args:
        point_filter: The region that the capture's box, extent and masks select.
        scene: The points within `point_filter`.
        pick: A world position on the object.

    Raises:
        InputError: If `pick` is far from every point, or on a table or wall.
    """
    all_points = scene.concatenate_points()
    distances = np.linalg.norm(all_points - pick, axis=1)
    max_distance = MAX_PICK_DISTANCE_FRACTION * np.ptp(all_points, axis=0).max()
    if distances.min() > max_distance:
        raise InputError(
            f"is {distances.min():.3g} away from the nearest of {len(all_points):,} points; "
            f"it must be on the object, within {max_distance:.3g} of a point",
            parameter="pick",
        )
    seed = all_points[distances.argmin()]
    link_distance, noise_std = _measure_sampling(all_points, seed)
    search_radius = min(SEARCH_RADIUS_RATIO * np.median(distances), scene.compute_camera_distance(seed) or np.inf)
    tolerance = max(SENSOR_ERROR_FRACTION * search_radius, 4 * noise_std)
    nearby_points = all_points[distances <= search_radius]

    planes = []
    for index, plane in enumerate(fit_planes_ransac(nearby_points, tolerance)):
        if len(scene.camera_centers):
            plane = plane.orient_toward(scene.camera_centers)
        else:
            is_clear_of_seed = abs(plane.compute_heights(seed)) > 2 * tolerance
            plane = plane.orient_toward(seed[None] if is_clear_of_seed else nearby_points)
        plane = plane.refit_near(seed, nearby_points, tolerance)
        seed_height = _compute_relative_heights([plane], seed)
        is_large = index == 0 or plane.width > MIN_TABLE_WIDTH_FRACTION * search_radius
        # A plane between the pick and the cameras is a side of an object.
        may_be_picked = is_large and seed_height > -MIN_TOP_HEIGHT
        if seed_height > MIN_CORE_HEIGHT or (may_be_picked and _is_supporting(plane, scene, link_distance)):
            planes.append(plane)

    # The planes initially include flat sides of the objects. The ground or a wall is much wider than what remains.
    while True:
        clusters = _Clusters.from_scene(scene, planes, link_distance, seed)
        label = clusters.find_picked_label(seed)
        if label is None:
            if len(planes) < 2:
                raise _make_pick_on_plane_error(planes, seed)
            del planes[-1]
            continue
        object_points = clusters.points[clusters.labels == label]
        is_above_largest = _compute_relative_heights(planes[:1], seed) > MIN_CORE_HEIGHT
        narrow_indices = [
            index
            for index, plane in enumerate(planes)
            if not plane.is_surrounding(object_points, MIN_PLANE_WIDTH_RATIO) and (index or is_above_largest)
        ]
        if not narrow_indices:
            return _restrict_to_clusters(point_filter, scene, clusters, clusters.labels == label, seed)
        del planes[narrow_indices[-1]]


def segment_boxed_object(point_filter: PointFilter, scene: ScenePoints, planes: Sequence[Plane]) -> PointFilter:
    """Returns `point_filter` restricted to all that stands on `planes`. `scene` has the points within the filter.

    Raises:
        InputError: If nothing stands clear of the noise of `planes`.
    """
    all_points = scene.concatenate_points()
    raised_points = _select_points_above(planes, all_points)
    if len(raised_points) >= MIN_POINT_COUNT:
        center = np.median(raised_points, 0)
        link_distance, _ = _measure_sampling(all_points, center)
        clusters = _Clusters.from_scene(scene, planes, link_distance, center)
        object_mask = np.isin(clusters.labels, clusters.find_object_labels())
        if object_mask.any():
            return _restrict_to_clusters(point_filter, scene, clusters, object_mask, None)
    raise InputError(
        "contains only a table or wall: nothing in it is clear of that plane's noise of "
        f"{planes[0].inlier_distance:.3g}; select a flat object with `mask`",
        parameter="box",
    )


def find_bounding_planes(
    object_points: Points, other_points: Points, scene: ScenePoints, is_segmented: bool
) -> list[Plane]:
    """Returns the planes in `other_points` that surround the object and have it and the cameras on their positive side.

    Args:
        object_points: The points that were selected as the object.
        other_points: The rest of the scene.
        scene: Provides the cameras.
        is_segmented: Whether `object_points` contain almost none of the ground. Those from a box contain some.
    """
    box_min, box_max = np.percentile(object_points, [2, 98], axis=0)
    center = (box_min + box_max) / 2
    object_size = (box_max - box_min).max()
    search_box = np.array([box_min - 2 * object_size, box_max + 2 * object_size])
    nearby_points = PointFilter((make_box_predicate(search_box),)).filter_points(other_points)
    sensor_error = SENSOR_ERROR_FRACTION * (scene.compute_camera_distance(center) or 0)
    tolerance = np.clip(sensor_error, MIN_TOLERANCE_FRACTION * object_size, MAX_TOLERANCE_FRACTION * object_size)
    has_cameras = len(scene.camera_centers) > 0

    planes = []
    for plane in fit_planes_ransac(nearby_points, tolerance):
        # A plane between the object and most cameras is an occluder, and has the object on its negative side.
        plane = plane.orient_toward(scene.camera_centers if has_cameras else object_points)
        if not is_segmented:
            plane = plane.refit_near(center, np.concatenate([nearby_points, object_points]), tolerance)
        if (plane.compute_heights(object_points) < -2 * plane.inlier_distance).mean() < MAX_BELOW_GROUND_FRACTION:
            planes.append(plane)
    raised_points = _select_points_above(planes, object_points)
    if not is_segmented and len(raised_points) >= MIN_POINT_COUNT:
        object_points = raised_points
    return [plane for plane in planes if plane.is_surrounding(object_points, MIN_PLANE_WIDTH_RATIO)]


class _Clusters(NamedTuple):
    """The connected components of the surface points above some planes.

    Attributes:
        points: The surface points above `planes`.
        labels: The cluster of each of `points`.
        planes: The planes that were removed.
        support: The one of `planes` that is nearest to the object, or None if there are none.
        link_distance: The distance within which points are connected.
    """

    points: Points
    labels: Int[np.ndarray, " points"]
    planes: tuple[Plane, ...]
    support: Plane | None
    link_distance: float

    @classmethod
    def from_scene(
        cls, scene: ScenePoints, planes: Sequence[Plane], link_distance: float, position: Float[np.ndarray, "3"]
    ) -> _Clusters:
        """Returns the clusters of `scene` above `planes`, for an object at `position`."""
        points = scene.surface_points[_compute_relative_heights(planes, scene.surface_points) > MIN_CORE_HEIGHT]
        support = min(planes, key=lambda plane: plane.compute_heights(position), default=None)
        scaled_points = points
        if support is not None:
            scaled_points = np.column_stack([support.project(points), HEIGHT_WEIGHT * support.compute_heights(points)])
        labels = label_clusters(scaled_points, link_distance) if len(points) else np.zeros(0, int)
        return cls(points, labels, tuple(planes), support, link_distance)

    def find_object_labels(self) -> list[int]:
        """Returns the labels of the clusters that are neither tiny nor depth errors of a plane, largest first."""
        point_counts = np.bincount(self.labels)
        min_top_heights = np.where(point_counts < MIN_POINT_COUNT, MIN_SMALL_CLUSTER_TOP_HEIGHT, MIN_TOP_HEIGHT)
        is_top = _compute_relative_heights(self.planes, self.points) > min_top_heights[self.labels]
        top_counts = np.bincount(self.labels, is_top)
        is_object = (point_counts >= MIN_CLUSTER_POINT_COUNT) & (top_counts > MIN_TOP_FRACTION * point_counts)
        return [int(label) for label in np.argsort(-point_counts) if is_object[label]]

    def find_picked_label(self, seed: Float[np.ndarray, "3"]) -> int | None:
        """Returns the label of the object at `seed` or of the container around it, or None if there is neither."""
        object_labels = self.find_object_labels()
        if not object_labels:
            return None
        distances = np.where(np.isin(self.labels, object_labels), np.linalg.norm(self.points - seed, axis=1), np.inf)
        nearest_label = int(self.labels[distances.argmin()])
        plane_noise = 0 if self.support is None else self.support.inlier_distance
        is_near = distances.min() < MAX_SNAP_DISTANCE * max(self.link_distance, plane_noise)
        min_point_count = (self.labels == nearest_label).sum() / MAX_FRAGMENT_FRACTION if is_near else 0
        for label in object_labels:
            points = self.points[self.labels == label]
            if len(points) >= min_point_count and self._is_enclosing(points, seed):
                return label
        return nearest_label if is_near else None

    def _is_enclosing(self, points: Points, seed: Float[np.ndarray, "3"]) -> bool:
        """Returns whether `seed` is on the floor of the container `points`, or raised and within their footprint."""
        if self.support is None:
            return False
        footprint = Footprint.from_points(points, self.support, self.link_distance)
        is_raised = _compute_relative_heights(self.planes, seed) > MIN_CORE_HEIGHT
        return bool(footprint.is_in_hull(seed[None])[0] and (is_raised or footprint.is_container))


def _restrict_to_clusters(
    point_filter: PointFilter,
    scene: ScenePoints,
    clusters: _Clusters,
    object_mask: Bool[np.ndarray, " points"],
    seed: Float[np.ndarray, "3"] | None,
) -> PointFilter:
    """Returns `point_filter` restricted to the `object_mask` of `clusters`, and to what lies within its footprint."""
    points, labels, planes, support, link_distance = clusters
    if support is None:
        object_tree = cKDTree(points[object_mask])
        return point_filter.add_predicate(partial(_is_near, object_tree, link_distance))

    footprint = Footprint.from_points(points[object_mask], support, link_distance)
    max_height = support.compute_heights(points[object_mask]).max() + link_distance

    def is_enclosed(query_points: Points) -> Bool[np.ndarray, " points"]:
        return footprint.is_in_hull(query_points) & (support.compute_heights(query_points) < max_height)

    def is_on_floor(query_points: Points) -> Bool[np.ndarray, " points"]:
        is_at_plane = abs(_compute_relative_heights([support], query_points)) <= MIN_CORE_HEIGHT
        return footprint.is_container & is_at_plane & footprint.is_in_hull(query_points)

    is_enclosed_cluster = np.bincount(labels, is_enclosed(points)) > np.bincount(labels) / 2
    ramp_points = _select_points_above(planes, scene.ramp_points[is_enclosed(scene.ramp_points)])
    tree = cKDTree(np.concatenate([points[object_mask | is_enclosed_cluster[labels]], ramp_points]))
    floor_heights = _compute_relative_heights([support], scene.surface_points[is_on_floor(scene.surface_points)])
    is_floor_picked = seed is not None and is_on_floor(seed[None])[0]
    has_floor = is_floor_picked or (len(floor_heights) > 0 and np.median(floor_heights) > MIN_FLOOR_HEIGHT)
    base_distance = max(link_distance / 2, MAX_BASE_DISTANCE * support.inlier_distance)

    def is_object(query_points: Points) -> Bool[np.ndarray, " points"]:
        heights = _compute_relative_heights(planes, query_points)
        is_core = heights > MIN_CORE_HEIGHT
        is_base = (heights > 1) & ~is_core
        keep_mask = has_floor & is_on_floor(query_points)
        keep_mask[is_core] = _is_near(tree, link_distance, query_points[is_core])
        keep_mask[is_base] |= _is_near(tree, base_distance, query_points[is_base])
        return keep_mask

    def is_uncertain(query_points: Points) -> Bool[np.ndarray, " points"]:
        # The plane's noise may hide the object's base, and a container's floor.
        return _is_near(tree, base_distance, query_points) | is_on_floor(query_points)

    return replace(point_filter.add_predicate(is_object), planes=planes, is_uncertain=is_uncertain)


def _is_near(tree: cKDTree, max_distance: float, points: Points) -> Bool[np.ndarray, " points"]:
    """Returns True for each of `points` that is within `max_distance` of a point of `tree`."""
    is_near = make_box_predicate(np.array([tree.mins - max_distance, tree.maxes + max_distance]))(points)
    is_near[is_near] = np.isfinite(tree.query(points[is_near], distance_upper_bound=max_distance)[0])
    return is_near


def _measure_sampling(points: Points, position: Float[np.ndarray, "3"]) -> tuple[float, float]:
    """Returns the `(link_distance, noise_std)` of the `points` around `position`."""
    nearest_indices = np.argsort(np.linalg.norm(points - position, axis=1))[:NEIGHBORHOOD_POINT_COUNT]
    nearby_points = np.unique(points[nearest_indices], axis=0)
    if len(nearby_points) <= NEIGHBOR_COUNT:
        raise InputError(f"selecting an object requires more than {NEIGHBOR_COUNT} points, got {len(nearby_points)}")
    return estimate_link_distance_and_noise(nearby_points)


def _is_supporting(plane: Plane, scene: ScenePoints, link_distance: float) -> bool:
    """Returns whether `plane` surrounds something that stands on it, which a flat side of an object does not."""
    clusters = _Clusters.from_scene(scene, [plane], link_distance, plane.point)
    return any(
        plane.is_surrounding(clusters.points[clusters.labels == label], MIN_PLANE_WIDTH_RATIO)
        for label in clusters.find_object_labels()
    )


def _make_pick_on_plane_error(planes: Sequence[Plane], seed: Float[np.ndarray, "3"]) -> InputError:
    """Returns the error for a pick at `seed` where no object stands clear of `planes`."""
    if _compute_relative_heights(planes, seed) > MIN_TOP_HEIGHT:
        return InputError("is on an isolated point or the object's outline; pick nearer its center", parameter="pick")
    return InputError(
        f"is on the table or a wall: it is {abs(planes[0].compute_heights(seed)):.3g} from that plane, whose noise is "
        f"{planes[0].inlier_distance:.3g}; pick a higher point of the object, or select a flat one with `mask`",
        parameter="pick",
    )


def _compute_relative_heights(
    planes: Sequence[Plane], points: Float[np.ndarray, "*points 3"]
) -> Float[np.ndarray, " *points"]:
    """Returns each point's least height above `planes`, in their inlier distances. It is infinite without planes."""
    heights = np.full(points.shape[:-1], np.inf)
    for plane in planes:
        heights = np.minimum(heights, plane.compute_heights(points) / plane.inlier_distance)
    return heights


def _select_points_above(planes: Sequence[Plane], points: Points) -> Points:
    return points[_compute_relative_heights(planes, points) > 1]
