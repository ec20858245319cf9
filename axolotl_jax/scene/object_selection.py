"""Segments the object from the rest of a capture's points and pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.cameras import back_project_depth
from axolotl_jax.geometry.subsampling import subsample_points
from axolotl_jax.io.capture import Capture
from axolotl_jax.observation import OBJECT
from axolotl_jax.observation.depth_filters import DepthMap, PixelMask
from axolotl_jax.scene.depth_sources import attach_splat_depth, decode_views_with_depth
from axolotl_jax.scene.outliers import find_inliers, find_separate_clusters, make_outlier_filter
from axolotl_jax.scene.planes import Plane
from axolotl_jax.scene.point_filters import PointFilter, format_point, make_box_predicate, make_mask_predicate
from axolotl_jax.scene.tabletop import ScenePoints, find_bounding_planes, segment_boxed_object, segment_picked_object
from axolotl_jax.scene.view_depth import (
    denoise_view,
    filter_depth,
    find_ramps,
    get_candidate_depth,
    merge_depths,
    relabel_view,
    remove_edge_outliers,
)
from axolotl_jax.scene.view_selection import DecodedView, compute_stride

MAX_POINTS_PER_VIEW = 50_000
MAX_BACKGROUND_POINT_COUNT = 2_000_000
# The number of masks that vote on each point of a point cloud.
MAX_VOTING_VIEW_COUNT = 12
# The margin around `Capture.extent`, as a fraction of its longest side.
EXTENT_MARGIN_FRACTION = 0.02
# A masked object is flat if a smaller fraction of its points is clear of the ground's noise.
MIN_RAISED_FRACTION = 0.5
# The same limit for the points in the visual hull of a few masks, which includes much of the ground.
MIN_RAISED_FRACTION_IN_HULL = 0.05
# A picked region that covers a larger fraction of a view is the background.
MAX_PICKED_IMAGE_FRACTION = 0.5
# Separate clusters are outliers if the largest has this fraction of the points. Otherwise they are several objects.
MIN_MAIN_CLUSTER_FRACTION = 0.9
MAX_LISTED_CLUSTER_COUNT = 4
# In pixels. A pick without depth moves to the nearest measured pixel within this distance.
MAX_PICK_HOLE_RADIUS = 3


class NoObjectSelectedError(InputError):
    """A capture shows a scene, but has no mask, box, extent or pick that selects one object in it."""


class ObjectSelection(NamedTuple):
    """The part of a capture that belongs to the object.

    Attributes:
        views: The views that show the object, with only the object's depth.
        points: The object's points in world coordinates, or None if the capture has neither depth nor points.
        input_points: A uniform sample of the selected points, including those that the outlier filters dropped.
        point_count: The number of the object's points before large views were subsampled.
        dropped_point_count: The number of selected points that the outlier filters dropped.
        point_filter: The selected region, including the planes that bound it.
    """

    views: list[DecodedView]
    points: Points | None
    input_points: Points | None = None
    point_count: int = 0
    dropped_point_count: int = 0
    point_filter: PointFilter = PointFilter()


def select_object(capture: Capture, views: Sequence[DecodedView], denoising: bool) -> ObjectSelection:
    """Returns the object that the masks, box, extent or pick of `capture` select, without outliers or the ground.

    Args:
        capture: Provides the selection and, if `views` have no depth, the point cloud.
        views: Decoded views of `capture`.
        denoising: Whether to denoise the object's depth.
    """
    masked_views = [view for view in views if view.has_object_mask]
    if views and not masked_views and not _has_user_selection(capture):
        raise NoObjectSelectedError(
            "no view has a mask; set `mask` to masks that are white on the object, "
            "or select the object with `box` or `pick`"
        )
    views = masked_views or views
    if any(get_candidate_depth(view).any() for view in views):
        return _select_from_depth(capture, [denoise_view(view) if denoising else view for view in views])
    if capture.points is not None:
        return _select_from_cloud(capture, capture.points, views)
    if capture.pick is None and capture.box is None and (masked_views or capture.picture is not None):
        return ObjectSelection(list(views), None)
    raise InputError("the capture has neither depth nor points, so only masks can select the object")


def get_scene_points(capture: Capture) -> Points | None:
    """Returns the points of all depth in `capture`, object and background, or else its point cloud."""
    views, _ = decode_views_with_depth(capture)
    points = _back_project_views(views, map(merge_depths, views))
    return points if len(points) else capture.points


def _select_from_depth(capture: Capture, input_views: Sequence[DecodedView]) -> ObjectSelection:
    """Returns the object in the depth maps of `input_views`. Either all of them have a mask, or none."""
    is_masked = input_views[0].has_object_mask
    views = [remove_edge_outliers(view) for view in input_views]
    depths = [get_candidate_depth(view) for view in views]
    # A mask has already separated the object from what its ramps lead to.
    ramp_masks = [np.zeros(depth.shape, bool) for depth in depths]
    if not is_masked:
        ramp_masks = [find_ramps(view) for view in input_views]
    scene = _make_scene_points(views, depths, ramp_masks)
    background_points = _back_project_views(
        views, (view.images.background_depth if is_masked else None for view in views)
    )
    point_filter = _make_object_filter(capture, scene, background_points, [], is_masked)

    outlier_filter = make_outlier_filter(point_filter.filter_points(scene.concatenate_points()))
    selected_depths = [filter_depth(view, get_candidate_depth(view), point_filter) for view in input_views]
    object_views = []
    for view, depth, selected_depth, ramp_mask in zip(views, depths, selected_depths, ramp_masks, strict=True):
        object_depth = filter_depth(view, depth * (selected_depth > 0), outlier_filter)
        object_view = relabel_view(view, object_depth, ramp_mask, point_filter, _has_user_selection(capture))
        if object_view.has_object_mask:
            object_views.append(object_view)
    if capture.pick is not None and not is_masked:
        _check_is_not_background(object_views)

    point_count = sum(int(np.count_nonzero(view.images.depth)) for view in object_views)
    return ObjectSelection(
        views=object_views,
        points=_back_project_views(object_views, (view.images.depth for view in object_views)),
        input_points=_back_project_views(input_views, selected_depths),
        point_count=point_count,
        dropped_point_count=sum(int(np.count_nonzero(depth)) for depth in selected_depths) - point_count,
        point_filter=point_filter,
    )


def _select_from_cloud(capture: Capture, points: Points, views: Sequence[DecodedView]) -> ObjectSelection:
    """Returns the object in `points`. `views` have no depth, and either all of them have a mask, or none."""
    masked_views = [view for view in views if view.has_object_mask]
    if capture.pick is not None and (clusters := find_separate_clusters(points)):
        # Distant clusters would set the scale at which planes are searched.
        pick = _resolve_pick(capture)
        points = points[min(clusters, key=lambda indices: np.linalg.norm(points[indices] - pick, axis=1).min())]
    no_points = np.zeros((0, 3))
    scene = ScenePoints(points, no_points, _stack_camera_centers(views))
    point_filter = _make_object_filter(capture, scene, no_points, masked_views[:MAX_VOTING_VIEW_COUNT], False)
    input_points = point_filter.filter_points(points)
    main_points = input_points if masked_views or capture.extent is not None else _select_main_cluster(input_points)
    inliers = main_points[find_inliers(main_points)]
    dropped_count = len(input_points) - len(inliers)
    return ObjectSelection(masked_views, inliers, input_points, len(inliers), dropped_count, point_filter)


def _make_object_filter(
    capture: Capture,
    scene: ScenePoints,
    background_points: Points,
    voting_views: Sequence[DecodedView],
    is_masked: bool,
) -> PointFilter:
    """Returns the region of the object: within the user's selection, and clear of the ground and walls.

    Args:
        capture: Provides the box, the extent and the pick.
        scene: The points that may belong to the object.
        background_points: The points that masks exclude.
        voting_views: The views whose masks select among the points of a cloud.
        is_masked: Whether `scene` is the masked part of depth maps.
    """
    points = scene.concatenate_points()
    point_filter = _make_box_filter(capture, points)
    if voting_views:
        point_filter = point_filter.add_predicate(make_mask_predicate(voting_views))
    keep_mask = point_filter.compute_mask(points)
    if not keep_mask.any():
        raise InputError(
            f"none of the capture's {len(points):,} points falls within its masks; "
            "check the poses and their axis convention"
        )
    if capture.pick is not None:
        point_filter = segment_picked_object(point_filter, scene.filter_points(point_filter), _resolve_pick(capture))
        keep_mask = point_filter.compute_mask(points)
    other_points = np.concatenate([subsample_points(points[~keep_mask], MAX_BACKGROUND_POINT_COUNT), background_points])
    if point_filter.planes or not len(other_points):
        return point_filter

    # Planes are fitted to the points around the object, because a flat part of the object would pass for the ground.
    samples = subsample_points(points[keep_mask], MAX_POINTS_PER_VIEW)
    samples = make_outlier_filter(samples).filter_points(samples)
    is_segmented = is_masked or bool(voting_views) or capture.pick is not None
    planes = find_bounding_planes(samples, other_points, scene, is_segmented)
    if planes and not is_segmented:
        return segment_boxed_object(point_filter, scene.filter_points(point_filter), planes)
    for plane in planes:
        raised_mask = plane.is_above(samples)
        if raised_mask.mean() >= (MIN_RAISED_FRACTION_IN_HULL if voting_views else MIN_RAISED_FRACTION):
            point_filter = point_filter.add_plane(plane)
            samples = samples[raised_mask]
        else:
            point_filter = replace(point_filter, planes=(*point_filter.planes, _lower_plane(plane, samples)))
    return point_filter


def _lower_plane(plane: Plane, points: Points) -> Plane:
    """Returns `plane` moved under the `points` of a flat object, so that cutting the mesh at it loses none of them."""
    offset = min(float(np.percentile(plane.compute_heights(points), 1)) - plane.inlier_distance, 0)
    return plane._replace(point=plane.point + offset * plane.normal, inlier_distance=plane.inlier_distance - offset)


def _make_box_filter(capture: Capture, points: Points) -> PointFilter:
    """Returns the intersection of the box and the extent of `capture`, which must contain some of `points`."""
    padded_extent = None
    if capture.extent is not None:
        margins = np.array([[-1], [1]]) * EXTENT_MARGIN_FRACTION * np.ptp(capture.extent, axis=0).max()
        padded_extent = capture.extent + margins

    point_filter = PointFilter()
    for parameter_name, box in ("box", capture.box), ("extent", padded_extent):
        if box is None:
            continue
        point_filter = point_filter.add_predicate(make_box_predicate(box))
        if not point_filter.compute_mask(points).any():
            raise InputError(
                "contains none of the points, "
                f"which span {format_point(points.min(0))} to {format_point(points.max(0))}",
                parameter=parameter_name,
            )
    return point_filter


def _select_main_cluster(points: Points) -> Points:
    """Returns `points` without small distant clusters. Raises `NoObjectSelectedError` if they are several objects."""
    clusters = find_separate_clusters(points)
    if not clusters:
        return points
    if len(clusters[0]) >= MIN_MAIN_CLUSTER_FRACTION * len(points):
        return points[clusters[0]]
    descriptions = []
    for indices in clusters[:MAX_LISTED_CLUSTER_COUNT]:
        cluster = points[indices]
        central_point = cluster[np.linalg.norm(cluster - np.median(cluster, 0), axis=1).argmin()]
        descriptions.append(f"{len(cluster):,} points at {format_point(central_point)}")
    raise NoObjectSelectedError(
        f"the points form {len(clusters)} clusters that are too far apart to be one object "
        f"({'; '.join(descriptions)}); select one with `pick` or `box`"
    )


def _resolve_pick(capture: Capture) -> Float[np.ndarray, "3"]:
    """Returns the world position of `capture.pick`, which is either a 3D point or a pixel of the first view."""
    assert capture.pick is not None
    if len(capture.pick) == 3:
        return capture.pick
    if not capture.views:
        raise InputError("with 2 coordinates is a pixel, but the capture has no views; pass X Y Z", parameter="pick")
    view = attach_splat_depth(capture)[0]
    decoded_view = DecodedView(view.name, view.camera, view.load())
    column, row = np.floor(capture.pick).astype(int)
    depth = merge_depths(decoded_view)
    height, width = depth.shape
    if not (0 <= row < height and 0 <= column < width):
        raise InputError(f"({column}, {row}) is outside {view.name}, which is {width}×{height}", parameter="pick")
    if decoded_view.has_object_mask and decoded_view.images.labels[row, column] != OBJECT:
        raise InputError(
            f"({column}, {row}) is outside the object mask of {view.name}; pick a pixel within it, "
            "or set `mask_means` to 'valid' to select another object",
            parameter="pick",
        )
    rows, columns = np.ogrid[:height, :width]
    pixel_distances = np.where(depth > 0, np.hypot(rows - row, columns - column), np.inf)
    if pixel_distances.min() > MAX_PICK_HOLE_RADIUS:
        raise InputError(f"({column}, {row}) has no depth in {view.name}; pick another pixel", parameter="pick")
    return back_project_depth(view.camera, depth * (pixel_distances == pixel_distances.min()))[0]


def _check_is_not_background(views: Sequence[DecodedView]) -> None:
    """Raises `InputError` if the picked object fills most of the median one of `views`."""
    image_fraction = np.median([(view.images.labels == OBJECT).mean() for view in views])
    if image_fraction > MAX_PICKED_IMAGE_FRACTION:
        raise InputError(
            f"selects {image_fraction:.0%} of the image, so it is on the table or the background; "
            "pick a point on the object, or select one that is this large with `box` or `mask`",
            parameter="pick",
        )


def _has_user_selection(capture: Capture) -> bool:
    return any(selection is not None for selection in (capture.box, capture.pick, capture.extent))


def _make_scene_points(
    views: Sequence[DecodedView], depths: Sequence[DepthMap], ramp_masks: Sequence[PixelMask]
) -> ScenePoints:
    """Returns the points of `depths`, split by `ramp_masks`."""
    points = _back_project_views(views, depths)
    ramp_flags = []
    for depth, ramp_mask in zip(depths, ramp_masks, strict=True):
        stride = compute_stride(depth, MAX_POINTS_PER_VIEW)
        ramp_flags.append(ramp_mask[::stride, ::stride][depth[::stride, ::stride] > 0])
    is_ramp = np.concatenate(ramp_flags)
    return ScenePoints(points[~is_ramp], points[is_ramp], _stack_camera_centers(views))


def _back_project_views(views: Sequence[DecodedView], depths: Iterable[DepthMap | None]) -> Points:
    """Returns the concatenated world points of one depth map for each of `views`, of which there may be none."""
    point_clouds = (
        view.back_project_depth(depth, MAX_POINTS_PER_VIEW) for view, depth in zip(views, depths, strict=True)
    )
    return np.concatenate([np.zeros((0, 3)), *point_clouds])


def _stack_camera_centers(views: Sequence[DecodedView]) -> Float[np.ndarray, "views 3"]:
    return np.reshape([view.camera.centers for view in views], (-1, 3))
