"""`Capture`: the user's input in its original world frame and units, with views that are decoded lazily."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy.typing import ArrayLike

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.io.depth_maps import resize_depth, sanitize_depth
from axolotl_jax.io.images import has_same_aspect_ratio
from axolotl_jax.io.masks import get_border_pixels, to_labels
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.mesh.splats import Splats
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN, Observation
from axolotl_jax.observation.observation import validate_points
from axolotl_jax.observation.rectification import ViewImages

MAX_POINT_COUNT = 100_000_000
MAX_VIEW_COUNT = 10_000
# A depth map counts as already segmented if its valid pixels cover less than these fractions of the image and of
# the image border.
SEGMENTED_DEPTH_MAX_IMAGE_FRACTION = 0.5
SEGMENTED_DEPTH_MAX_BORDER_FRACTION = 0.02
# A pixel outside the mask may occlude the object if it is closer than this percentile of the object's depth.
OCCLUDER_DEPTH_PERCENTILE = 98


@dataclass(frozen=True, eq=False)
class View:
    """One posed view of a capture.

    Attributes:
        name: Identifies the view in messages and output files.
        camera: The intrinsics and the camera-to-world pose.
        load: Decodes and returns the image, labels and depth.
        files: The files that `load` reads.
        mask_path: The member of `files` that is the object mask, if any.
    """

    name: str
    camera: Cameras
    load: Callable[[], ViewImages]
    files: tuple[Path, ...] = ()
    mask_path: Path | None = None


@dataclass(frozen=True, eq=False)
class Capture:
    """Posed views of any number and size, points, or both. A single unposed image may replace the views.

    `box`, `pick` and `extent` select the object in a scene. Boxes are stored as their minimum and maximum corners.

    Attributes:
        views: The posed views.
        points: Points in the world frame.
        picture: An RGBA image without a camera, whose alpha channel is the object mask. Excludes `views`.
        files: The files that the input consists of or references, read or not, other than those of `views`.
        box: A box that contains the object. It may be loose.
        pick: A point (x, y, z) on the object, or one of its pixels (x, y) in the first view.
        extent: The tight bounding box of the complete object, including its occluded parts.
        up: The world's vertical axis, if the file format defines it.
        angles: The azimuth, elevation and roll of the first view relative to the object, in degrees. See
            `scene.orientation`.
        splats: Gaussian splats. Depth is rendered from them for the views or, without views, to find the surface.
        predicted_depth: A directory of relative depth maps, or a depth model, to be aligned to the views' depth.
        notes: Sentences for the user on what the reader skipped, or chose among several interpretations.
        mesh_path: The mesh file that `points` were sampled from, if the input is a mesh.
    """

    views: Sequence[View] = ()
    points: Float[np.ndarray, "points 3"] | None = None
    picture: UInt8[np.ndarray, "height width 4"] | None = None
    files: tuple[Path, ...] = ()
    box: Float[np.ndarray, "2 3"] | None = None
    pick: Float[np.ndarray, " two_or_three"] | None = None
    extent: Float[np.ndarray, "2 3"] | None = None
    up: str | None = None
    angles: Float[np.ndarray, "3"] | None = None
    splats: Splats | None = None
    predicted_depth: str | Path | None = None
    notes: tuple[str, ...] = ()
    mesh_path: Path | None = None

    def __post_init__(self) -> None:
        point_count = 0 if self.points is None else len(self.points)
        if not point_count and not self.views and self.picture is None:
            raise InputError("the capture has neither views nor points")
        if self.picture is not None:
            _check_unposed_image(self.picture, len(self.views))
        check_point_count(point_count)
        check_view_count(len(self.views))
        object.__setattr__(self, "points", np.asarray(self.points, np.float64) if point_count else None)
        if self.points is not None:
            validate_points(self.points)
        for view in self.views:
            _check_camera(view)
        if self.box is not None:
            object.__setattr__(self, "box", parse_box_corners("box", self.box))
        if self.extent is not None:
            object.__setattr__(self, "extent", parse_box_corners("extent", self.extent))
        if self.pick is not None:
            object.__setattr__(self, "pick", _parse_pick(self.pick))
        if self.angles is not None:
            object.__setattr__(self, "angles", _parse_angles(self.angles))
        if not self.views and (self.angles is not None or self.predicted_depth):
            raise InputError("angles and predicted_depth require a posed view, but the capture has 0 views")

    @property
    def all_files(self) -> list[Path]:
        """Every input file of the capture, including those of its views."""
        return list(dict.fromkeys([*self.files, *(path for view in self.views for path in view.files)]))

    @classmethod
    def from_rgbd(cls, image: ArrayLike, depth: ArrayLike, mask: ArrayLike | None, intrinsics: ArrayLike) -> Capture:
        """Returns a capture of one RGB-D frame. The world frame is the camera frame: x right, y down, z forward.

        Args:
            image: An RGB or RGBA array of uint8.
            depth: Depth along the z axis. Its resolution may differ from that of `image`.
            mask: The object mask. If None, the alpha channel of `image` is used, unless that is constant.
            intrinsics: A 3×3 matrix, or (fx, fy, cx, cy).
        """
        camera = Cameras(parse_intrinsics(intrinsics), np.eye(4))
        colors = np.asarray(image)
        depth_map = np.squeeze(depth)
        if colors.dtype != np.uint8 or colors.ndim != 3 or colors.shape[2] < 3:
            raise InputError(f"image must be uint8 of shape (height, width, 3), got {colors.dtype} of {colors.shape}")
        height, width = colors.shape[:2]
        if mask is None and colors.shape[2] > 3 and np.ptp(colors[..., 3:]):
            mask = colors[..., 3] > 127
        mask_values = None if mask is None else np.atleast_3d(mask)[..., :3].max(2)
        if depth_map.ndim != 2 or not has_same_aspect_ratio(depth_map.shape[::-1], (width, height)):
            raise InputError(f"depth has shape {depth_map.shape}, expected the aspect ratio of image, {height, width}")
        if mask_values is not None and mask_values.shape != (height, width):
            raise InputError(f"mask has shape {mask_values.shape}, expected that of image, {height, width}")
        depth_map = resize_depth(sanitize_depth(depth_map), (width, height), float(camera.intrinsics[0]))
        if mask_values is None:
            view_images = label_pixels(colors[..., :3], None, depth_map)
        else:
            labels = to_labels(mask_values, ReadOptions())
            view_images = label_pixels(colors[..., :3], labels == OBJECT, depth_map, labels == UNKNOWN)
        return cls([View("image", camera, lambda: view_images)])

    @classmethod
    def from_observation(cls, observation: Observation, frame: Frame) -> Capture:
        """Returns the views and points of `observation`, transformed from the model frame to the world of `frame`."""
        images = observation.images
        labels = observation.labels
        points = None if observation.points is None else frame.to_world(observation.points)
        if images is None or labels is None:
            return cls(points=points)
        assert observation.cameras is not None
        depths = np.zeros(labels.shape) if observation.depths is None else observation.depths
        cameras = frame.inverse().cameras_to_model(observation.cameras)

        def make_view(index: int) -> View:
            view_images = ViewImages(images[index], labels[index], depths[index].astype(np.float64) / frame.scale)
            return View(f"{index:03}", cameras[index], lambda: view_images)

        return cls([make_view(index) for index in range(len(images))], points)


def label_pixels(
    image: UInt8[np.ndarray, "height width 3"],
    object_mask: Bool[np.ndarray, "height width"] | None,
    depth: Float[np.ndarray, "height width"] | None = None,
    unknown_mask: Bool[np.ndarray, "height width"] | None = None,
) -> ViewImages:
    """Returns `image` with each pixel labeled OBJECT, FREE or UNKNOWN, and `depth` split into object and background.

    A pixel outside `object_mask` is FREE, unless it is in `unknown_mask` or its depth is small enough to occlude the
    object. Without `object_mask` every pixel is UNKNOWN, unless `depth` is already segmented to the object.
    """
    zero_depth = np.zeros(image.shape[:2], np.float32)
    if unknown_mask is None:
        unknown_mask = np.zeros(image.shape[:2], bool)
    if object_mask is None and depth is not None and not unknown_mask.any() and _is_segmented_depth(depth):
        object_mask = depth > 0
    if object_mask is None:
        background_depth = None if depth is None else depth * ~unknown_mask
        return ViewImages(image, np.full(zero_depth.shape, UNKNOWN, np.uint8), zero_depth, background_depth)
    if depth is not None:
        object_depths = depth[object_mask & (depth > 0)]
        if len(object_depths):
            occluder_mask = (depth > 0) & (depth < np.percentile(object_depths, OCCLUDER_DEPTH_PERCENTILE))
            unknown_mask = unknown_mask | occluder_mask
    labels = np.where(object_mask, np.uint8(OBJECT), np.where(unknown_mask, np.uint8(UNKNOWN), np.uint8(FREE)))
    if depth is None:
        return ViewImages(image, labels, zero_depth)
    return ViewImages(image, labels, depth * object_mask, depth * ~object_mask)


def parse_intrinsics(intrinsics: ArrayLike) -> Float[np.ndarray, "4"]:
    """Returns (fx, fy, cx, cy) from those four values, a 3×3 matrix, or that matrix padded to 4×4 as in ScanNet."""
    values = np.asarray(intrinsics, np.float64).ravel()
    if not np.isfinite(values).all():
        raise InputError(f"must be finite, got {values[:16].tolist()}", parameter="intrinsics")
    if len(values) == 16:
        values = values.reshape(4, 4)[:3, :3].ravel()
    if len(values) == 4:
        return values
    if len(values) == 9 and values[6:].tolist() == [0, 0, 1]:
        return values[[0, 4, 2, 5]]
    raise InputError(
        "`intrinsics` must be fx, fy, cx and cy, or a 3×3 matrix whose last row is 0 0 1, "
        f"got {np.array2string(values, threshold=9, suppress_small=True, max_line_width=1000)}"
    )


def parse_pose(matrix: ArrayLike, view_name: str) -> Float[np.ndarray, "4 4"]:
    """Returns the 3×4 or 4×4 `matrix` of the view `view_name` as a 4×4 pose. A transposed one is rejected."""
    rows = np.asarray(matrix, np.float64)
    if rows.shape not in ((3, 4), (4, 4)):
        raise InputError(f"the pose of {view_name} has shape {rows.shape}, expected (3, 4) or (4, 4)")
    # Some converters leave the last row zero.
    if len(rows) == 4 and rows[3].any() and not np.allclose(rows[3], [0, 0, 0, 1], atol=1e-4):
        raise InputError(
            f"the last row of the pose of {view_name} is {' '.join(f'{value:g}' for value in rows[3])}, "
            "expected 0 0 0 1; if that is the translation, transpose the matrix"
        )
    return np.vstack([rows[:3], [0, 0, 0, 1]])


def parse_box_corners(name: str, box: ArrayLike) -> Float[np.ndarray, "2 3"]:
    """Returns the minimum and maximum corners of `box`. `name` is the parameter name that errors report."""
    corners = np.asarray(box, np.float64)
    if corners.size != 6 or not np.isfinite(corners).all() or not np.ptp(corners.reshape(2, 3), axis=0).all():
        raise InputError(
            f"{name} must be two opposite corners, X0 Y0 Z0 X1 Y1 Z1, that differ on every axis, got {corners.tolist()}"
        )
    return np.sort(corners.reshape(2, 3), 0)


def check_point_count(point_count: int) -> None:
    """Raises `InputError` if `point_count` exceeds `MAX_POINT_COUNT`."""
    if point_count > MAX_POINT_COUNT:
        raise InputError(f"point count {point_count:,} exceeds the limit of {MAX_POINT_COUNT:,}")


def check_view_count(view_count: int) -> None:
    """Raises `InputError` if `view_count` exceeds `MAX_VIEW_COUNT`."""
    if view_count > MAX_VIEW_COUNT:
        raise InputError(f"view count {view_count:,} exceeds the limit of {MAX_VIEW_COUNT:,}")


def _is_segmented_depth(depth: Float[np.ndarray, "height width"]) -> bool:
    """Returns whether the background appears to have been removed from `depth`."""
    return bool(
        0 < (depth > 0).mean() < SEGMENTED_DEPTH_MAX_IMAGE_FRACTION
        and (get_border_pixels(depth) > 0).mean() < SEGMENTED_DEPTH_MAX_BORDER_FRACTION
    )


def _parse_pick(pick: ArrayLike) -> Float[np.ndarray, " two_or_three"]:
    coordinates = np.asarray(pick, np.float64)
    if coordinates.shape not in ((2,), (3,)) or not np.isfinite(coordinates).all():
        raise InputError(f"pick must be a finite point (x, y, z) or pixel (x, y), got {coordinates.tolist()}")
    return coordinates


def _parse_angles(angles: ArrayLike) -> Float[np.ndarray, "3"]:
    degrees = np.asarray(angles, np.float64)
    if degrees.shape != (3,) or not np.isfinite(degrees).all():
        raise InputError(f"angles must be a finite azimuth, elevation and roll in degrees, got {degrees.tolist()}")
    return degrees


def _check_unposed_image(image: UInt8[np.ndarray, "height width 4"], view_count: int) -> None:
    if view_count:
        raise InputError(f"picture cannot be combined with views, got {view_count} view(s)")
    if image.dtype != np.uint8 or image.shape[2:] != (4,):
        raise InputError(f"picture must be uint8 of shape (height, width, 4), got {image.dtype} of {image.shape}")


def _check_camera(view: View) -> None:
    intrinsics = np.asarray(view.camera.intrinsics)
    pose = parse_pose(view.camera.poses, view.name)
    if not (np.isfinite(intrinsics).all() and np.isfinite(pose).all()):
        raise InputError(f"the camera of {view.name} has NaN or infinite values")
    if (intrinsics[:2] <= 0).any():
        raise InputError(f"the focal lengths of {view.name} must be positive, got {intrinsics[:2].tolist()}")
    rotation = pose[:3, :3]
    if not np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-2) or np.linalg.det(rotation) < 0:
        raise InputError(f"the pose of {view.name} is not a rigid transform: its 3×3 block is not a rotation matrix")
