"""The selected views and points of a capture, their initial model frame, and their observation in a given frame."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, UInt8

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.geometry.subsampling import subsample_points
from axolotl_jax.io.capture import Capture, View
from axolotl_jax.observation import OBJECT, Observation
from axolotl_jax.observation.rectification import rectify_view
from axolotl_jax.scene.depth_sources import decode_views_with_depth
from axolotl_jax.scene.object_selection import ObjectSelection, select_object
from axolotl_jax.scene.orientation import (
    PARALLEL_COSINE,
    Orientation,
    check_axes,
    compute_orientation_from_angles,
    estimate_orientation,
    select_ground_plane,
)
from axolotl_jax.scene.outliers import find_inliers
from axolotl_jax.scene.planes import Plane
from axolotl_jax.scene.splat_depth import sample_splat_surface
from axolotl_jax.scene.view_consistency import filter_consistent_views, triangulate_rays
from axolotl_jax.scene.view_selection import DecodedView, select_views_by_coverage

MAX_POINT_COUNT = 200_000
# The number of file names that a message lists.
MAX_LISTED_NAME_COUNT = 3
# A smaller fraction of outliers is counted, but causes no note.
MIN_REPORTED_OUTLIER_FRACTION = 0.001
# The fraction of the initial frame that the observed geometry fills. The rest is left for unobserved parts.
DEFAULT_FILL_FRACTION = 0.85
# The object is assumed to extend behind the observed points by this fraction of their narrower side.
OCCLUDED_DEPTH_RATIO = 0.8
# Mask pixels count as unmeasured if they are beyond the projected points by this fraction of those points' extent.
MASK_MARGIN_FRACTION = 0.1
# A smaller unmeasured fraction of a mask is ignored.
MIN_UNMEASURED_FRACTION = 0.03


@dataclass(frozen=True, eq=False)
class Scene:
    """The object in a capture, in world coordinates.

    Attributes:
        views: The selected views, the most informative first.
        points: The object's points, subsampled.
        point_count: The number of points before subsampling.
        bounds: The minimum and maximum corners of the points before subsampling.
        orientation: The object's up and front directions.
        ground: The plane that the object rests on, if one was detected.
        extent: The object's true bounding box, if the user provided it.
        picture: An RGBA image without a camera, which replaces `views`.
        notes: Warnings about views that were skipped or are inconsistent.
        point_colors: The colors of `points`, if they were rendered from a splat.
        input_points: The selected points before outlier removal, subsampled. A result's fit is measured against them.
        dropped_point_count: The number of selected points that were removed as outliers.
    """

    views: Sequence[DecodedView]
    points: Points | None
    point_count: int
    bounds: Float[np.ndarray, "2 3"] | None
    orientation: Orientation
    ground: Plane | None = None
    extent: Float[np.ndarray, "2 3"] | None = None
    picture: UInt8[np.ndarray, "height width 4"] | None = None
    notes: tuple[str, ...] = ()
    point_colors: UInt8[np.ndarray, "points 3"] | None = None
    input_points: Points | None = None
    dropped_point_count: int = 0

    @classmethod
    def from_capture(
        cls,
        capture: Capture,
        max_view_count: int,
        up: str | None = None,
        denoising: bool = False,
        front: str | None = None,
    ) -> Scene:
        """Decodes and checks the views of `capture`, selects the object, and estimates its orientation.

        Args:
            capture: The user's input.
            max_view_count: The number of views to keep.
            up: The vertical world axis, such as "+z". If None, it is `capture.up` or else estimated.
            denoising: Whether to denoise the object's depth.
            front: The world axis that the object faces. Estimated if None.
        """
        check_axes(up, front)
        if capture.angles is not None and (up or front):
            raise InputError("determine the up and front directions, so omit `up` and `front`", parameter="angles")
        up = up or capture.up

        selection, warnings = _select_consistent_object(capture, denoising)
        points = None
        input_points = None
        bounds = None
        if selection.points is not None and selection.input_points is not None:
            points = subsample_points(selection.points, MAX_POINT_COUNT)
            input_points = subsample_points(selection.input_points, MAX_POINT_COUNT)
            bounds = np.array([selection.points.min(0), selection.points.max(0)])
        cameras = _stack_capture_cameras(capture)
        ground = select_ground_plane(selection.point_filter.planes, cameras, points, up)
        point_colors = None
        if capture.splats is not None and points is not None and not capture.views:
            points, point_colors = sample_splat_surface(capture.splats, selection.point_filter, points)
            # The centers of Gaussians are not on the surface that they render.
            input_points = points
        if capture.angles is None:
            is_axis_aligned = capture.extent is not None
            orientation = estimate_orientation(cameras, ground, points, up, front, is_axis_aligned)
        else:
            orientation = compute_orientation_from_angles(capture.views[0].camera, capture.angles, points)

        return cls(
            views=select_views_by_coverage(selection.views, points, max_view_count),
            points=points,
            point_count=selection.point_count,
            bounds=bounds,
            orientation=orientation,
            ground=ground,
            extent=capture.extent,
            picture=capture.picture,
            notes=(*capture.notes, *warnings),
            point_colors=point_colors,
            input_points=input_points,
            dropped_point_count=selection.dropped_point_count,
        )

    @classmethod
    def from_unsegmented_points(cls, capture: Capture, points: Points, up: str | None, front: str | None) -> Scene:
        """Returns all `points` of `capture`, oriented by its cameras, as an overview in which to locate an object."""
        check_axes(up, front)
        inliers = points[find_inliers(points)]
        samples = subsample_points(inliers, MAX_POINT_COUNT)
        orientation = estimate_orientation(
            _stack_capture_cameras(capture), None, samples, up or capture.up, front, False
        )
        return cls(
            (), samples, len(inliers), np.array([inliers.min(0), inliers.max(0)]), orientation, notes=capture.notes
        )

    @property
    def assumed(self) -> tuple[str, ...]:
        """Messages for the user on how the orientation, the extent and the ground were determined."""
        messages = list(self.orientation.assumed)
        if self.extent is None:
            messages.append("The object's extent is estimated.")
        else:
            messages.append("The object's extent is as given.")
        if self.ground is not None and self.ground.normal @ self.orientation.rotation[1] > PARALLEL_COSINE:
            messages.append("It rests on a plane, which was removed.")
        elif self.ground is not None:
            messages.append("A plane that is not horizontal, such as a wall, bounds it and was removed.")
        return tuple(messages)

    def estimate_initial_frame(self, fill_fraction: float | None = None) -> Frame:
        """Returns a model frame that contains the observed geometry and has a margin for unobserved parts.

        Args:
            fill_fraction: If given, the observed points fill this fraction of the frame, with no other margin.
        """
        rotation = self.orientation.rotation
        if self.extent is not None:
            corners = np.array(list(itertools.product(*self.extent.T)))
            return Frame.from_bounding_box(corners, rotation)
        if self.points is None and not self.views:
            return Frame(rotation=rotation)
        if self.points is None:
            center, radius = _estimate_bounding_sphere(self.views)
            return Frame(center, 1 / radius, rotation)
        points = self.points
        if not fill_fraction:
            unmeasured_points = [_estimate_unmeasured_points(view, points) for view in self.views]
            points = np.concatenate([points, *unmeasured_points, _estimate_back_point(self.views, points)])
        tight_frame = Frame.from_bounding_box(points, rotation)
        return Frame(tight_frame.center, tight_frame.scale * (fill_fraction or DEFAULT_FILL_FRACTION), rotation)

    def make_observation(self, frame: Frame, image_size: int) -> Observation:
        """Returns the scene in the model frame `frame`, with each view rectified to `image_size` pixels square."""
        points = None if self.points is None else frame.to_model(self.points).astype(np.float32)
        ground = None if self.ground is None else frame.plane_to_model(self.ground.point, self.ground.normal)
        if self.picture is not None:
            labels = (self.picture[None, ..., 3] > 0) * np.uint8(OBJECT)
            return Observation(self.picture[None], labels, points=points, ground=ground)
        if not self.views:
            return Observation(points=points, ground=ground)
        rectified_views = [
            rectify_view(view.images, frame.cameras_to_model(view.camera), image_size) for view in self.views
        ]
        return Observation(
            images=np.array([images.image for images, _ in rectified_views]),
            labels=np.array([images.labels for images, _ in rectified_views]),
            cameras=_stack_cameras([camera for _, camera in rectified_views]),
            depths=np.array([images.depth for images, _ in rectified_views]) * np.float32(frame.scale),
            points=points,
            ground=ground,
        )


def _select_consistent_object(capture: Capture, denoising: bool) -> tuple[ObjectSelection, list[str]]:
    """Returns the object in the views of `capture` that agree, and warnings about the input that was not used."""
    views, empty_views = decode_views_with_depth(capture)
    if empty_views and not views:
        raise InputError(f"the object was not observed: every mask is empty ({_format_mask_names(empty_views)})")
    masked_views = [view for view in views if view.has_object_mask]
    consistent_views, warnings = filter_consistent_views(masked_views, capture.views)
    selection = select_object(capture, consistent_views or views, denoising)
    if not masked_views:
        # The masks that the selection derives from the depth show whether the views agree.
        selected_views, warnings = filter_consistent_views(selection.views, capture.views)
        if len(selected_views) < len(selection.views):
            selected_names = {view.name for view in selected_views}
            selection = select_object(capture, [view for view in views if view.name in selected_names], denoising)

    if empty_views:
        warnings.append(f"Skipped {len(empty_views)} view(s) whose mask is empty ({_format_mask_names(empty_views)}).")
    if views and not selection.views:
        warnings.append(
            f"Used only the points, because none of the {len(capture.views):,} view(s) has a mask or depth that "
            "outlines the object. Set `mask` to use them."
        )
    elif masked_views and len(masked_views) < len(views):
        warnings.append("Skipped the views that have no mask.")
    selected_count = selection.point_count + selection.dropped_point_count
    if selection.dropped_point_count > MIN_REPORTED_OUTLIER_FRACTION * selected_count:
        warnings.append(f"Dropped {selection.dropped_point_count:,} of {selected_count:,} points as outliers.")
    return selection, warnings


def _format_mask_names(views: Sequence[View]) -> str:
    """Returns a truncated, comma-separated list of the mask paths or names of `views`."""
    names = [str(view.mask_path or view.name) for view in views[:MAX_LISTED_NAME_COUNT]]
    if len(views) > MAX_LISTED_NAME_COUNT:
        names.append("...")
    return ", ".join(names)


def _stack_capture_cameras(capture: Capture) -> Cameras | None:
    return _stack_cameras([view.camera for view in capture.views]) if capture.views else None


def _stack_cameras(cameras: Sequence[Cameras]) -> Cameras:
    return Cameras(np.stack([camera.intrinsics for camera in cameras]), np.stack([camera.poses for camera in cameras]))


def _estimate_back_point(views: Sequence[DecodedView], points: Points) -> Float[np.ndarray, "1 3"]:
    """Returns a point on the object's assumed back side, behind `points` along the mean viewing direction.

    Cameras on one side observe only that side. In a frame centered on it, the model would generate a thin shell.
    """
    centroid = points.mean(0)
    rays = np.array([centroid - view.camera.centers for view in views]).reshape(-1, 3)
    mean_direction = (rays / np.linalg.norm(rays, axis=1, keepdims=True)).sum(0) / max(len(views), 1)
    lateral_basis = np.linalg.svd(mean_direction[None])[2][1:]
    lateral_coordinates = lateral_basis @ (points[:: len(points) // 2000 + 1] - centroid).T
    minor_axis = np.linalg.eigh(lateral_coordinates @ lateral_coordinates.T)[1][:, 0]
    width = np.ptp(minor_axis @ lateral_coordinates)
    return (centroid + OCCLUDED_DEPTH_RATIO * width * mean_direction)[None]


def _estimate_unmeasured_points(view: DecodedView, points: Points) -> Float[np.ndarray, "unmeasured 3"]:
    """Returns the mask pixels of `view` that lie well outside the projected `points`, at those points' median depth.

    They are parts of the object for which the sensor returned no depth, such as glass.
    """
    camera = view.camera
    camera_points = camera.world_to_camera(points[:: len(points) // 20_000 + 1])
    camera_points = camera_points[camera_points[:, 2] > 0]
    if not len(camera_points):
        return np.zeros((0, 3))
    median_depth = np.median(camera_points[:, 2])
    point_coordinates = camera_points[:, :2] / camera_points[:, 2:]
    mask_points = view.back_project_depth(median_depth * (view.images.labels == OBJECT), 2000)
    mask_coordinates = camera.world_to_camera(mask_points)[:, :2] / median_depth
    margin = MASK_MARGIN_FRACTION * np.ptp(point_coordinates, axis=0).max()
    box_min = point_coordinates.min(0) - margin
    box_max = point_coordinates.max(0) + margin
    is_unmeasured = ((mask_coordinates < box_min) | (mask_coordinates > box_max)).any(1)
    return mask_points[is_unmeasured & (is_unmeasured.mean() > MIN_UNMEASURED_FRACTION)]


def _estimate_bounding_sphere(views: Sequence[DecodedView]) -> tuple[Float[np.ndarray, "3"], float]:
    """Returns `(center, radius)` from silhouettes: where their central rays meet, and their median radius there."""
    origins = np.stack([view.camera.centers for view in views])
    cone_axes = []
    half_angle_sines = []
    for view in views:
        unit_depth = 1.0 * (view.images.labels == OBJECT)
        rays = view.back_project_depth(unit_depth, MAX_POINT_COUNT) - view.camera.centers
        rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
        cone_axis = rays.mean(0) / np.linalg.norm(rays.mean(0))
        cone_axes.append(cone_axis)
        half_angle_sines.append(np.linalg.norm(np.cross(rays, cone_axis), axis=1).max())
    center = triangulate_rays(origins, np.stack(cone_axes))
    if center is None:
        raise InputError(
            "without depth or points, the object needs views from at least two directions, "
            f"but the {len(views)} view(s) have nearly the same direction"
        )
    return center, float(np.median(half_angle_sines * np.linalg.norm(origins - center, axis=1)))
