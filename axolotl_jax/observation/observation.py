"""The `Observation`: the input of every task in the paper, whose output is a mesh."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import jax
import numpy as np
from flax import struct
from jaxtyping import Bool, Float, UInt8

from axolotl_jax.errors import InputError
from axolotl_jax.geometry.cameras import Cameras, back_project_depth
from axolotl_jax.geometry.frames import Frame
from axolotl_jax.observation.depth_filters import denoise_depth
from axolotl_jax.rendering import RenderedViews

# Pixel labels.
FREE = 0  # Background: the ray passes through free space.
OBJECT = 1
UNKNOWN = 2  # Anything else, such as an occluder.

BACKGROUND_INTENSITY = np.uint8(255)
UNKNOWN_INTENSITY = np.uint8(128)


@struct.dataclass
class Observation:
    """Views and points of an object, in the model frame. Either may be missing, and so may cameras and depths."""

    images: UInt8[np.ndarray, "views height width channels"] | None = None
    """RGB or RGBA. Only Hunyuan3D's preprocessing reads the alpha channel; everything else uses `labels`."""
    labels: UInt8[np.ndarray, "views height width"] | None = None
    """`FREE`, `OBJECT` or `UNKNOWN` for each pixel."""
    cameras: Cameras | None = None
    """One camera per view."""
    depths: Float[np.ndarray, "views height width"] | None = None
    """The camera depth of object pixels; 0 where it is not measured."""
    points: Float[np.ndarray, "points 3"] | None = None
    """The partial point cloud."""
    ground: Float[np.ndarray, "4"] | None = None
    """The ground plane: its unit normal, then the height of the origin above it."""

    @classmethod
    def from_renders(
        cls,
        renders: RenderedViews,
        cameras: Cameras,
        occlusion_mask: Bool[np.ndarray, "views size size"],
        points: Float[np.ndarray, "points 3"] | None = None,
    ) -> Observation:
        """Returns the observation of `renders`, with the pixels in `occlusion_mask` labeled `UNKNOWN`.

        `points` defaults to the back-projection of the unoccluded depth.
        """
        labels = np.maximum(occlusion_mask * np.uint8(UNKNOWN), (renders.depths > 0) * np.uint8(OBJECT))
        observation = cls(composite_background(renders.images, labels), labels, cameras)
        depths = renders.depths * ~occlusion_mask
        if points is None:
            return observation.replace_depths(depths)
        return replace(observation, depths=depths, points=points.astype(np.float32))

    @property
    def view_count(self) -> int:
        """The number of views; 0 if `images` is None."""
        return 0 if self.images is None else len(self.images)

    @property
    def point_count(self) -> int:
        """The number of points; 0 if `points` is None."""
        return 0 if self.points is None else len(self.points)

    def select_first_views(self, view_count: int) -> Observation:
        """Returns a copy with the first `view_count` views and all the points."""
        return self.select_views(slice(view_count))

    def select_views(self, view_indices: slice | list[int]) -> Observation:
        """Returns a copy with the views at `view_indices` and all the points."""
        views = jax.tree.map(lambda leaf: np.asarray(leaf)[view_indices], replace(self, points=None, ground=None))
        return replace(views, points=self.points, ground=self.ground)

    def compute_ground_heights(self, points: Float[np.ndarray, "*points 3"]) -> Float[np.ndarray, " *points"]:
        """Returns the signed height of `points` above the ground plane, or infinity if there is none."""
        if self.ground is None:
            return np.full(points.shape[:-1], np.inf, np.float32)
        return points @ self.ground[:3] + self.ground[3]

    def replace_depths(self, depths: Float[np.ndarray, "views height width"]) -> Observation:
        """Returns a copy with `depths`, and with their back-projection as its points. Requires cameras."""
        assert self.cameras is not None
        depths = depths.astype(np.float32, copy=False)
        view_points = [back_project_depth(self.cameras[view_index], depth) for view_index, depth in enumerate(depths)]
        return replace(self, depths=depths, points=np.concatenate(view_points, dtype=np.float32))

    def denoise_depths(self) -> Observation:
        """Returns a copy with denoised depths. The points are recomputed if there is one per measured pixel."""
        if self.depths is None or self.cameras is None:
            return self
        focal_lengths = np.asarray(self.cameras.intrinsics)[:, 0]
        depths = np.stack(list(map(denoise_depth, self.depths, focal_lengths, strict=True)))
        if (depths != self.depths).any() and self.point_count == np.count_nonzero(depths):
            return self.replace_depths(depths)
        return replace(self, depths=depths)

    def transform_to_frame(self, frame: Frame) -> Observation:
        """Returns a copy with cameras, depths, points and ground plane transformed by `frame.to_model`.

        If `frame` is a reflection, the views are flipped too, so that the cameras stay right-handed.
        """
        cameras = self.cameras
        if cameras:
            cameras = frame.cameras_to_model(cameras)
            cameras = Cameras(cameras.intrinsics, np.asarray(cameras.poses, np.float32))
        ground = self.ground
        if ground is not None:
            normal = ground[:3]
            ground = frame.plane_to_model(-ground[3] * normal, normal)
        transformed = replace(
            self,
            cameras=cameras,
            depths=None if self.depths is None else self.depths * np.float32(frame.scale),
            points=None if self.points is None else frame.to_model(self.points).astype(np.float32),
            ground=ground,
        )
        return transformed._flip_views() if cameras and np.linalg.det(frame.rotation) < 0 else transformed

    def add_mirrored_views(self, symmetries: Sequence[Frame]) -> Observation:
        """Returns this observation, concatenated with a copy of its views and points under each of `symmetries`."""
        original = replace(self, ground=None)
        observations = [original, *map(original.transform_to_frame, symmetries)]
        concatenated = jax.tree.map(lambda *leaves: np.concatenate(leaves), *observations)
        return replace(concatenated, ground=self.ground)

    def _flip_views(self) -> Observation:
        """Returns a copy with each view flipped horizontally, which makes reflected cameras right-handed again."""
        assert self.cameras is not None and self.labels is not None
        views = jax.tree.map(lambda leaf: leaf[:, :, ::-1], replace(self, cameras=None, points=None, ground=None))
        cameras = self.cameras.flip_horizontally(self.labels.shape[2])
        return replace(views, cameras=cameras, points=self.points, ground=self.ground)

    def validate(self) -> None:
        """Raises InputError if the observation is empty, or if an array has an invalid shape, dtype or value."""
        if self.points is not None:
            validate_points(self.points)
        if not self.view_count and not self.point_count:
            raise InputError("the observation has neither views nor points")
        if self.images is None:
            if self.cameras is not None:
                raise InputError("the observation has cameras but no images")
            return
        if self.images.dtype != np.uint8 or self.images.ndim != 4 or self.images.shape[3] not in (3, 4):
            raise InputError(
                "images must be uint8 with shape (views, height, width, 3 or 4), "
                f"got {self.images.dtype} with shape {self.images.shape}"
            )

        expected_shape = self.images.shape[:3]
        if self.labels is None or self.labels.shape != expected_shape:
            actual_shape = None if self.labels is None else self.labels.shape
            raise InputError(f"labels must have shape (views, height, width) = {expected_shape}, got {actual_shape}")
        is_valid_label = np.isin(self.labels, (FREE, OBJECT, UNKNOWN))
        if not is_valid_label.all():
            invalid_label = self.labels[~is_valid_label][0]
            raise InputError(f"labels must be 0 (free), 1 (object) or 2 (unknown), got {invalid_label}")

        if self.depths is not None:
            if self.depths.shape != expected_shape:
                raise InputError(f"depths must have the shape of labels, {expected_shape}, got {self.depths.shape}")
            non_finite_count = np.count_nonzero(~np.isfinite(self.depths))
            if non_finite_count:
                raise InputError(f"depths must be finite, got {non_finite_count:,} NaN or infinite values")

        if self.cameras is not None:
            if len(self.cameras) != self.view_count:
                raise InputError(
                    f"got {len(self.cameras)} cameras for {self.view_count} images, expected one per image"
                )
            if not (np.isfinite(self.cameras.poses).all() and np.isfinite(self.cameras.intrinsics).all()):
                raise InputError("the poses or intrinsics of cameras have NaN or infinite values")


def validate_points(points: Float[np.ndarray, "points 3"]) -> None:
    """Raises InputError unless `points` is a finite array of shape (count, 3)."""
    if points.ndim != 2 or points.shape[1] != 3:
        raise InputError(f"points must have shape (count, 3), got {points.shape}")
    non_finite_count = np.count_nonzero(~np.isfinite(points).all(1))
    if non_finite_count:
        raise InputError(f"{non_finite_count:,} of {len(points):,} points have NaN or infinite coordinates")


def composite_background(
    images: UInt8[np.ndarray, "*views height width channels"], labels: UInt8[np.ndarray, "*views height width"]
) -> UInt8[np.ndarray, "*views height width 3"]:
    """Returns the RGB `images` that a model takes: white where `labels` is `FREE`, and gray where it is `UNKNOWN`."""
    # OpenCV takes one 2D image, so the views are stacked vertically.
    stacked_labels = labels.reshape(-1, labels.shape[-1])
    object_bits = (stacked_labels == OBJECT) * np.uint8(255)
    intensities = UNKNOWN_INTENSITY + (stacked_labels == FREE) * (BACKGROUND_INTENSITY - UNKNOWN_INTENSITY)
    # Bitwise operations are vectorized, unlike a masked copy of three channels.
    composite = cv2.cvtColor(object_bits, cv2.COLOR_GRAY2RGB)
    composite &= images[..., :3].reshape(composite.shape)
    composite |= cv2.cvtColor(intensities & ~object_bits, cv2.COLOR_GRAY2RGB)
    return composite.reshape(*labels.shape, 3)
