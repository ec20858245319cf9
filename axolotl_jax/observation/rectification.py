"""Warps a real view to an upright camera that faces the object, with the field of view of the training cameras.

A rotation about the camera center is an exact homography, so this handles crops, rolled photos and any focal length.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from axolotl_jax.geometry.cameras import Cameras, compute_pixel_indices, compute_pixel_rays, look_at
from axolotl_jax.observation.observation import OBJECT, UNKNOWN, composite_background


class ViewImages(NamedTuple):
    """The per-pixel arrays of one view."""

    image: UInt8[np.ndarray, "height width 3"]
    """RGB."""
    labels: UInt8[np.ndarray, "height width"]
    """`FREE`, `OBJECT` or `UNKNOWN`."""
    depth: Float[np.ndarray, "height width"]
    """The camera depth of object pixels; 0 where it is not measured."""
    background_depth: Float[np.ndarray, "height width"] | None = None
    """The camera depth of the other pixels."""


def rectify_view(view_images: ViewImages, camera: Cameras, size: int) -> tuple[ViewImages, Cameras]:
    """Returns `view_images` warped to a `size` × `size` view that looks at the origin, and the camera of that view.

    Pixels that fall outside the source image are labeled `UNKNOWN`.
    """
    source_shape = view_images.labels.shape
    rectified_camera = look_at(np.asarray(camera.centers)[None], np.zeros((1, 3)), size)[0]
    # These points have depth 1 in the rectified camera, so their source depths are the ratio between the two depths.
    ray_points = np.float32(camera.centers) + np.asarray(compute_pixel_rays(rectified_camera, size, size))
    (rows, columns), in_image, depth_ratios = jax.device_get(compute_pixel_indices(camera, ray_points, *source_shape))
    labels = np.where(in_image, view_images.labels[rows, columns], np.uint8(UNKNOWN))
    depth = np.where(labels == OBJECT, view_images.depth[rows, columns] / np.maximum(depth_ratios, 1e-6), 0)

    # Downscale a large image with a box filter first, so that fine texture does not alias.
    downscale_factor = int(np.clip(camera.intrinsics[0] / rectified_camera.intrinsics[0], 1, min(source_shape)))
    source_image = Image.fromarray(composite_background(view_images.image, view_images.labels))
    downscaled_image = np.asarray(source_image.reduce(downscale_factor))
    image = composite_background(downscaled_image[rows // downscale_factor, columns // downscale_factor], labels)
    return ViewImages(image, labels, depth.astype(np.float32)), rectified_camera
