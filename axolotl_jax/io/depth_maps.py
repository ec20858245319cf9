"""Reads depth maps, converts them to world units, and resizes them to the resolution of their image."""

from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float, Real

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.io.images import ImageSize, open_image

DEPTH_SUFFIXES = (".png", ".npy", ".tif", ".tiff")
# A depth range within a 3×3 window is a discontinuity, not a slope, from this multiple of a pixel's footprint.
DISCONTINUITY_THRESHOLD = 20


def read_depth(
    path: Path, depth_scale: float | None, is_scale_assumed: bool = False
) -> Float[np.ndarray, "height width"]:
    """Returns the depth map at `path` divided by `depth_scale`, with 0 for invalid pixels.

    `depth_scale` is optional for floating-point files only. With `is_scale_assumed` it is a format's default for
    integers, and a floating-point file is rejected. The EXIF orientation is not applied.
    """
    with wrap_read_errors(path, "a depth map"):
        values = np.load(path).squeeze() if path.suffix.lower() == ".npy" else np.asarray(open_image(path))
    with attribute_errors_to(path):
        if values.dtype.itemsize == 1 or values.ndim != 2:
            raise InputError("has 8 bits or several channels; depth must be a 16-bit PNG, a TIFF or an .npy file")
        check_depth_scale(values.dtype, depth_scale)
        if values.dtype.kind == "f" and is_scale_assumed and (depth := sanitize_depth(values)).any():
            raise InputError(
                f"has floating-point depth with a median of {np.median(depth[depth > 0]):.4g}, and the capture "
                "does not state its unit; set `depth_scale` to 1 if that is the unit of the poses, or to "
                f"{depth_scale:g} for millimeters in a world of meters"
            )
    if values.dtype == np.uint16:
        # Sensors and renderers write the maximum value for depths that are out of range.
        values = np.where(values == 65535, 0, values)
    return sanitize_depth(values, depth_scale or 1)


def check_depth_scale(dtype: np.dtype, depth_scale: float | None) -> None:
    """Raises `InputError` unless depth of type `dtype` is floating-point, or is integer and has a `depth_scale`."""
    if dtype.kind not in "iuf":
        raise InputError(f"has depth of type {dtype}, expected integers or floating-point numbers")
    if dtype.kind != "f" and (depth_scale or 0) < 1:
        raise InputError(
            f"has integer depth ({dtype}), which requires a `depth_scale` of at least 1: the stored values "
            "per world unit, such as 1000 for millimeters in a world of meters"
        )


def sanitize_depth(
    depth: Real[np.ndarray, "height width"], depth_scale: float = 1
) -> Float[np.ndarray, "height width"]:
    """Returns `depth / depth_scale` as float32, with 0 in place of NaN, infinite and negative values."""
    with np.errstate(over="ignore"):
        depth = depth.astype(np.float32) / np.float32(depth_scale)
    return np.where(np.isfinite(depth) & (depth > 0), depth, np.float32(0))


def resize_depth(
    depth: Float[np.ndarray, "height width"], size: ImageSize, focal_length: float
) -> Float[np.ndarray, "rows columns"]:
    """Returns `depth` resized, with bilinear interpolation within surfaces and nearest-neighbor at discontinuities.

    Args:
        depth: The depth map, with 0 for invalid pixels.
        size: The output (width, height).
        focal_length: In pixels of the output.
    """
    if depth.shape[::-1] == size:
        return depth
    valid_mask = depth > 0
    kernel = np.ones((3, 3), np.uint8)
    depth_range = cv2.dilate(depth, kernel) - cv2.erode(np.where(valid_mask, depth, np.float32(np.inf)), kernel)
    max_depth_range = DISCONTINUITY_THRESHOLD * depth * size[0] / (focal_length * depth.shape[1])
    smooth_mask = (valid_mask & (depth_range < max_depth_range)).astype(np.float32)
    weighted_depth = cv2.resize(depth * smooth_mask, size, interpolation=cv2.INTER_LINEAR)
    weights = cv2.resize(smooth_mask, size, interpolation=cv2.INTER_LINEAR)
    nearest_depth = cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return np.where(weights > 0.5, weighted_depth / np.maximum(weights, 0.5), nearest_depth)
