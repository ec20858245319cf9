"""Preprocessing of an `Observation` into the fixed-shape arrays that the networks take."""

import functools
from typing import NamedTuple

import cv2
import jax
import numpy as np
from jaxtyping import Bool, Float, Real, UInt8

from axolotl_jax.arrays import Array, pad_rows
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.cameras import Cameras, compute_patch_directions, compute_pixel_indices, compute_plucker_rays
from axolotl_jax.models.config import ConditionerConfig, DinoConfig, RecenteringConfig
from axolotl_jax.models.spatial_attention import make_anchor_grid
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN, Observation, composite_background
from axolotl_jax.observation.downsampling import downsample_points

# The distance in front of a measured surface at which the free space feature reaches 1, in model frame units.
FREE_SPACE_RAMP_DISTANCE = 0.1
# The distance behind a measured surface over which the interior feature decays by a factor of e.
INTERIOR_DECAY_DISTANCE = 0.25


class Conditions(NamedTuple):
    """The input arrays of the conditioner."""

    images: Real[Array, "*batch views size size 3"]
    """RGB in [0, 255]."""
    patch_mask: Bool[Array, "*batch views patches"]
    """True for patches with no unknown pixel. All False for a padded view."""
    view_mask: Bool[Array, "*batch views"]
    """False for padding."""
    rays: Float[Array, "*batch views patches 6"]
    """The mean Plücker coordinates of each patch (Equation 1)."""
    points: Float[Array, "*batch points 3"]
    """The partial point cloud, in the model frame."""
    point_mask: Bool[Array, "*batch points"]
    """False for padding."""
    carving_features: Float[Array, "*batch anchors cells 3"] | None = None
    """The result of `compute_carving_features`, if the model uses it."""

    @classmethod
    def make_empty(cls, config: ConditionerConfig, view_count: int) -> Conditions:
        """Returns unbatched conditions for `view_count` views that contain only padding."""
        image_size = config.images.image_size
        patch_count = config.images.grid_size**2
        carving_features = None
        if config.points and config.carving:
            carving_features = np.zeros((config.points.tokens, config.carving**3, 3), np.float32)
        return cls(
            images=np.zeros((view_count, image_size, image_size, 3), np.float32 if config.recentring else np.uint8),
            patch_mask=np.zeros((view_count, patch_count), bool),
            view_mask=np.zeros(view_count, bool),
            rays=np.zeros((view_count, patch_count, 6), np.float32),
            points=np.zeros((config.input_points, 3), np.float32),
            point_mask=np.zeros(config.input_points, bool),
            carving_features=carving_features,
        )

    def select_first_views(self, view_count: int) -> Conditions:
        """Returns these batched conditions with only the first `view_count` views of each sample."""
        return self._replace(
            images=self.images[:, :view_count],
            patch_mask=self.patch_mask[:, :view_count],
            view_mask=self.view_mask[:, :view_count],
            rays=self.rays[:, :view_count],
        )


def to_conditions(observation: Observation, config: ConditionerConfig, pad_views: bool = False) -> Conditions:
    """Returns the unbatched conditions of `observation`.

    `pad_views` pads to `config.views`, which allows batching and does not change the model's output.

    Raises:
        InputError: If `observation` has more than `config.views` views.
    """
    view_count = observation.view_count
    if view_count > config.views:
        raise InputError(f"the observation has {view_count} views, and the model takes at most {config.views}")
    conditions = Conditions.make_empty(config, config.views if pad_views else view_count)

    if view_count and observation.images is not None and observation.labels is not None:
        conditions.view_mask[:view_count] = True
        for view_index, (image, labels) in enumerate(zip(observation.images, observation.labels, strict=True)):
            if config.recentring:
                interpolation = cv2.INTER_CUBIC if config.omni_points else cv2.INTER_AREA
                image = recenter_image(_to_rgba(image, labels), config.recentring, interpolation)
                unknown_mask = np.zeros(image.shape[:2], bool)
                camera = None
            else:
                image = composite_background(image, labels)
                unknown_mask = labels == UNKNOWN
                camera = None if observation.cameras is None else observation.cameras[view_index]
            conditions.patch_mask[view_index] = _compute_patch_mask(unknown_mask, config.images.grid_size)
            if camera is not None:
                conditions.rays[view_index] = _compute_patch_rays(camera, len(image), image.shape[1], config.images)
            image = image.astype(conditions.images.dtype, copy=False)
            conditions.images[view_index] = _resize_image(image, config.images.image_size)

    if config.carving and config.points:
        carving_features = compute_carving_features(observation, config.points.tokens, config.carving)
        conditions = conditions._replace(carving_features=carving_features)
    if config.input_points and observation.points is not None:
        points = downsample_points(observation.points, config.input_points)
        conditions = conditions._replace(
            points=pad_rows(points, config.input_points), point_mask=np.arange(config.input_points) < len(points)
        )
    return conditions


def recenter_image(
    rgba: UInt8[np.ndarray, "height width 4"], config: RecenteringConfig, crop_interpolation: int = cv2.INTER_AREA
) -> UInt8[np.ndarray, "size size 3"]:
    """Returns the object in `rgba`, cropped and centered on a white background, as Hunyuan3D preprocesses an image.

    This invalidates the camera, so it suits only models that take none. All rounding matches upstream's, including the
    crop that drops the object's last row and column. Hunyuan3D-2.1 resizes the crop by area, and Hunyuan3D-Omni
    bicubically, which `crop_interpolation` selects.

    Raises:
        InputError: If the nonzero alpha spans fewer than 2 rows or 2 columns.
    """
    object_rows = np.flatnonzero(rgba[..., 3].any(axis=1))
    object_columns = np.flatnonzero(rgba[..., 3].any(axis=0))
    if len(object_rows) < 2 or len(object_columns) < 2:
        raise InputError(
            f"the image is transparent, or nearly so: the object covers {len(object_rows)} rows and "
            f"{len(object_columns)} columns, expected at least 2 of each"
        )
    crop = rgba[object_rows[0] : object_rows[-1], object_columns[0] : object_columns[-1]]
    canvas_size = max(rgba.shape[:2])
    scale = int(canvas_size * (1 - config.border)) / max(crop.shape[:2])
    height, width = (max(int(length * scale), 1) for length in crop.shape[:2])
    resized_crop = cv2.resize(crop, (width, height), interpolation=crop_interpolation)

    canvas = np.full((canvas_size, canvas_size, 3), 255, np.uint8)
    alpha = resized_crop[..., 3:].astype(np.float32) / 255
    top = (canvas_size - height) // 2
    left = (canvas_size - width) // 2
    canvas[top : top + height, left : left + width] = resized_crop[..., :3] * alpha + 255 * (1 - alpha)
    return cv2.resize(canvas, (config.size, config.size), interpolation=cv2.INTER_CUBIC)


def compute_carving_features(
    observation: Observation, anchor_count: int, cells_per_axis: int
) -> Float[np.ndarray, "anchors cells 3"]:
    """Computes space carving features of `cells_per_axis`³ cells around each of `anchor_count` anchors.

    The paper's model has no such input, and must learn this information from rays and pixels.

    Returns:
        Three features in [0, 1] per cell: whether it is observed free space, whether it lies just behind a measured
        surface, and the fraction of views in which it projects into the object's silhouette.
    """
    centers = _make_cell_centers(anchor_count, cells_per_axis)
    features = np.zeros((3, *centers.shape[:2]), np.float32)
    free_space, interior, silhouette_fraction = features  # Array views, updated in place.
    if observation.labels is not None and observation.cameras is not None:
        grid_size = cells_per_axis * anchor_count ** (1 / 3)
        for view_index, labels in enumerate(observation.labels):
            camera = observation.cameras[view_index]
            pixel_indices, in_image, cell_depths = jax.device_get(compute_pixel_indices(camera, centers, *labels.shape))
            # A box filter of one cell's width gives the fraction of the cell that each label covers.
            cell_pixels = camera.intrinsics[0] * 2 / grid_size / max(np.linalg.norm(camera.centers), 1)
            kernel_size = int(cell_pixels) | 1
            free_coverage, object_coverage = (
                cv2.blur((labels == label).astype(np.float32), (kernel_size, kernel_size))[pixel_indices] * in_image
                for label in (FREE, OBJECT)
            )
            if observation.depths is None:
                surface_depths = 0 * cell_depths
            else:
                surface_depths = observation.depths[view_index][pixel_indices] * in_image
            # Positive in front of the measured surface.
            depth_offsets = np.where(surface_depths > 0, surface_depths - cell_depths, -np.inf)
            view_free_space = np.maximum(free_coverage, depth_offsets / FREE_SPACE_RAMP_DISTANCE).clip(0, 1)
            np.maximum(free_space, view_free_space, out=free_space)
            decay_distances = np.where(depth_offsets < 0, INTERIOR_DECAY_DISTANCE, FREE_SPACE_RAMP_DISTANCE / 4)
            np.maximum(interior, np.exp(-abs(depth_offsets) / decay_distances), out=interior)
            silhouette_fraction += object_coverage / observation.view_count
    below_ground = (-observation.compute_ground_heights(centers) / FREE_SPACE_RAMP_DISTANCE).clip(0, 1)
    np.maximum(free_space, below_ground, out=free_space)
    features[1:] *= 1 - free_space
    return np.moveaxis(features, 0, -1)


@functools.cache
def _make_cell_centers(anchor_count: int, cells_per_axis: int) -> Float[np.ndarray, "anchors cells 3"]:
    anchors_per_axis = np.float32(round(anchor_count ** (1 / 3)))
    return make_anchor_grid(anchor_count)[0, :, None] + make_anchor_grid(cells_per_axis**3) / anchors_per_axis


def _to_rgba(
    image: UInt8[np.ndarray, "height width channels"], labels: UInt8[np.ndarray, "height width"]
) -> UInt8[np.ndarray, "height width 4"]:
    return image if image.shape[2] == 4 else np.dstack([image, (labels == OBJECT) * np.uint8(255)])


def _resize_image(image: Real[np.ndarray, "height width 3"], size: int) -> Real[np.ndarray, "size size 3"]:
    """Returns `image` resized bilinearly. OpenCV is much faster than JAX, but does not antialias when it downscales."""
    if max(image.shape[:2]) <= size:
        return cv2.resize(image, (size, size), interpolation=cv2.INTER_LINEAR)
    downscaled = np.asarray(jax.image.resize(image.astype(np.float32), (size, size, 3), "linear"))
    return downscaled.round() if image.dtype == np.uint8 else downscaled


def _compute_patch_mask(unknown_mask: Bool[np.ndarray, "height width"], grid_size: int) -> Bool[np.ndarray, " patches"]:
    """Returns True for each of the `grid_size`² patches that overlaps no unknown pixel."""
    counts = cv2.integral(unknown_mask.view(np.uint8))
    # Each pass sums the patches along axis 0, by differences of the integral image, and transposes the result.
    for length in unknown_mask.shape:
        scaled_edges = np.arange(grid_size + 1) * length
        starts = scaled_edges[:-1] // grid_size
        stops = -(-scaled_edges[1:] // grid_size)
        counts = (counts[stops] - counts[starts]).T
    return counts.ravel() == 0


def _compute_patch_rays(camera: Cameras, height: int, width: int, config: DinoConfig) -> Float[np.ndarray, "patches 6"]:
    """Returns the mean Plücker ray of each patch, after a `height` × `width` image is resized for the encoder."""
    intrinsics_scale = config.image_size / np.array([width, height, width, height], np.float32)
    intrinsics = np.asarray(camera.intrinsics, np.float32) * intrinsics_scale
    directions = _get_patch_directions(tuple(intrinsics), config.image_size, config.patch_size)
    return np.asarray(compute_plucker_rays(camera, directions)).reshape(-1, 6)


# The views of a dataset usually share their intrinsics.
@functools.lru_cache(16)
def _get_patch_directions(
    intrinsics: tuple[float, ...], image_size: int, patch_size: int
) -> Float[np.ndarray, "rows columns 3"]:
    return np.asarray(compute_patch_directions(np.array(intrinsics), image_size, image_size, patch_size))
