"""Depth map filters for sensor noise, flying pixels, mask bleed and the edge artifacts of depth models.

Each takes a depth map, with 0 where depth is not measured, and a focal length in pixels. A *footprint* is the width
that one pixel covers at the object's depth: depth / focal_length.
"""

import cv2
import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

type DepthMap = Float[np.ndarray, "height width"]
type PixelMask = Bool[np.ndarray, "height width"]

# A depth map is smoothed if its noise has a standard deviation above this many footprints.
SMOOTHING_MIN_NOISE_STD = 0.15
# A pixel is an outlier if it differs from all of its neighbors by this many footprints, plus a noise allowance.
OUTLIER_MIN_DIFFERENCE = 6
MEDIAN_KERNEL_SIZE = 5
# The ratio of a Gaussian's standard deviation to its median absolute deviation.
MAD_TO_STD = 1.48
# The variance of the fourth difference of unit white noise: 1² + 4² + 6² + 4² + 1².
FOURTH_DIFFERENCE_VARIANCE = 70

# The depth gradient on both sides of a flying pixel, in footprints per pixel.
FLYING_PIXEL_MIN_GRADIENT = 8
# A longer run of steep pixels is a surface seen at a grazing angle.
FLYING_PIXEL_MAX_RUN_LENGTH = 4

# The depth gradient of a ramp, in footprints per pixel, and the distance over which it is measured, in pixels.
RAMP_MIN_GRADIENT = 3
RAMP_BASELINE = 2
# A depth map has no ramps if a larger fraction of its discontinuities are steps of one pixel.
SHARP_MIN_STEP_FRACTION = 0.9

# The width of the band in which a mask may be wrong, as a fraction of the object's size.
MASK_BLEED_BAND_FRACTION = 0.03
# The distance from the object's depth range that indicates mask bleed, as a fraction of the object's size.
MASK_BLEED_MIN_DEPTH_FRACTION = 0.35

# The width of the band in which edge artifacts are removed, as a fraction of the object's size.
EDGE_ARTIFACT_BAND_FRACTION = 0.05
# The depth gradient of an edge artifact, in footprints per pixel.
EDGE_ARTIFACT_MIN_GRADIENT = 2
# The width of the window over which that gradient is measured, in pixels.
EDGE_ARTIFACT_KERNEL_SIZE = 5


def denoise_depth(depth: DepthMap, focal_length: float) -> DepthMap:
    """Returns `depth` with sensor noise and outliers removed. A clean or sparse depth map is unchanged.

    A pixel is replaced by its local median if it is an outlier, or if it differs from that median by no more than the
    estimated noise explains.
    """
    measured_mask = depth > 0
    if not measured_mask.any():
        return depth
    bounding_box = ndimage.find_objects(measured_mask.view(np.uint8))[0]
    median_depth = np.median(depth[measured_mask])
    valid_mask = measured_mask[bounding_box]
    # In footprints, relative to the median depth.
    offsets = np.where(valid_mask, (depth[bounding_box] - median_depth) * (focal_length / median_depth), np.nan)
    offsets = offsets.astype(np.float32)

    # Fourth differences pass noise and suppress smooth geometry. A sparse depth map has none.
    fourth_differences = np.diff(offsets, 4)
    if np.isnan(fourth_differences).all():
        return depth
    noise_std = MAD_TO_STD * np.nanmedian(abs(fourth_differences)) / np.sqrt(FOURTH_DIFFERENCE_VARIANCE)
    nearest_valid_indices = ndimage.distance_transform_edt(~valid_mask, return_distances=False, return_indices=True)
    local_medians = cv2.medianBlur(offsets[tuple(nearest_valid_indices)], MEDIAN_KERNEL_SIZE)

    height, width = offsets.shape
    padded = np.pad(offsets, 1, constant_values=np.nan)
    differences = (abs(padded[y : y + height, x : x + width] - offsets) for y in range(3) for x in range(3))
    # The count includes the pixel itself.
    is_outlier = sum(difference < OUTLIER_MIN_DIFFERENCE + 3 * noise_std for difference in differences) == 1
    smoothing_tolerance = 4 * noise_std if noise_std > SMOOTHING_MIN_NOISE_STD else 0
    is_within_noise = abs(offsets - local_medians) < smoothing_tolerance
    has_dense_neighborhood = cv2.blur(valid_mask.astype(np.float32), (MEDIAN_KERNEL_SIZE, MEDIAN_KERNEL_SIZE)) > 0.5
    replace_mask = has_dense_neighborhood & (is_outlier | is_within_noise)
    result = depth.copy()
    result[bounding_box][replace_mask] = median_depth + local_medians[replace_mask] * (median_depth / focal_length)
    return result


def find_flying_pixels(depth: DepthMap, focal_length: float) -> PixelMask:
    """Returns the mask of flying pixels, which a sensor or a network interpolates across a depth discontinuity."""
    return _find_flying_pixels_in_rows(depth, focal_length) | _find_flying_pixels_in_rows(depth.T, focal_length).T


def _find_flying_pixels_in_rows(depth: DepthMap, focal_length: float) -> PixelMask:
    is_valid_pair = np.pad((depth[:, 1:] > 0) & (depth[:, :-1] > 0), ((0, 0), (1, 1)))
    differences = np.diff(depth, prepend=0, append=0) * is_valid_pair
    left_differences = differences[:, :-1]
    right_differences = differences[:, 1:]
    is_monotonic = left_differences * right_differences > 0
    min_differences = np.minimum(abs(left_differences), abs(right_differences))
    is_steep = is_monotonic & (min_differences > depth * (FLYING_PIXEL_MIN_GRADIENT / focal_length))
    run_kernel = np.ones((1, FLYING_PIXEL_MAX_RUN_LENGTH + 1), np.uint8)
    long_runs = cv2.morphologyEx(is_steep.astype(np.uint8), cv2.MORPH_OPEN, run_kernel)
    return is_steep & (long_runs == 0)


def find_depth_ramps(depth: DepthMap, focal_length: float) -> PixelMask:
    """Returns the mask of pixels that may be on a ramp, into which stereo matching smears a depth discontinuity.

    A ramp is many pixels wide, so it cannot be told from a surface at a grazing angle, and both are returned. A ridge,
    such as a thin rim, is not.
    """
    padded = np.pad(np.where(depth > 0, depth, np.nan), RAMP_BASELINE, constant_values=np.nan)
    center = slice(RAMP_BASELINE, -RAMP_BASELINE)
    before = slice(None, -2 * RAMP_BASELINE)
    after = slice(2 * RAMP_BASELINE, None)
    squared_gradients = np.zeros(depth.shape)
    for previous, following in (
        (padded[center, before], padded[center, after]),
        (padded[before, center], padded[after, center]),
    ):
        backward = depth - previous
        forward = following - depth
        squared_gradients += np.where(backward * forward > 0, np.minimum(backward**2, forward**2), 0)
    return (depth > 0) & (squared_gradients > (depth * (RAMP_BASELINE * RAMP_MIN_GRADIENT / focal_length)) ** 2)


def has_sharp_edges(depth: DepthMap, focal_length: float) -> bool:
    """Returns whether the discontinuities of `depth` are single steps, as in a rendering, so that it has no ramps."""
    step_count = 0
    edge_count = 0
    for rows in depth, depth.T:
        is_valid_pair = (rows[:, 1:] > 0) & (rows[:, :-1] > 0)
        gradients = abs(np.diff(rows)) * is_valid_pair * focal_length / np.where(is_valid_pair, rows[:, 1:], 1)
        gradients = gradients.astype(np.float32)
        sums = cv2.boxFilter(gradients, -1, (5, 1), normalize=False)
        is_peak = (gradients > 2 * RAMP_MIN_GRADIENT) & (gradients == cv2.dilate(gradients, np.ones((1, 5))))
        step_count += (gradients[is_peak] > sums[is_peak] / 2).sum()
        edge_count += is_peak.sum()
    return bool(step_count > SHARP_MIN_STEP_FRACTION * edge_count)


def find_mask_bleed(depth: DepthMap, focal_length: float) -> PixelMask:
    """Returns the mask of boundary pixels whose depth is far in front of or behind the object's.

    They occur where an object mask is slightly too large, and includes an occluder or the background.
    """
    valid_mask = depth > 0
    boundary_distances, object_size = _measure_silhouette(valid_mask)
    band_width = MASK_BLEED_BAND_FRACTION * object_size
    interior_depths = depth[boundary_distances > min(band_width, boundary_distances.max() / 2)]
    if not len(interior_depths):
        return depth < 0
    tolerance = MASK_BLEED_MIN_DEPTH_FRACTION * object_size * np.median(interior_depths) / focal_length
    near_depth, far_depth = np.percentile(interior_depths, [1, 99])
    is_out_of_range = (depth < near_depth - tolerance) | (depth > far_depth + tolerance)
    return (boundary_distances <= band_width) & valid_mask & is_out_of_range


def remove_edge_artifacts(depth: DepthMap, focal_length: float) -> DepthMap:
    """Returns `depth` with 0 at steep pixels near the silhouette, which a depth model blends into the background."""
    valid_mask = depth > 0
    if not valid_mask.any():
        return depth
    boundary_distances, object_size = _measure_silhouette(valid_mask)
    kernel = np.ones((EDGE_ARTIFACT_KERNEL_SIZE, EDGE_ARTIFACT_KERNEL_SIZE), np.uint8)
    local_ranges = cv2.dilate(depth, kernel) - cv2.erode(np.where(valid_mask, depth, depth.max()), kernel)
    is_smooth = local_ranges < EDGE_ARTIFACT_MIN_GRADIENT * (EDGE_ARTIFACT_KERNEL_SIZE - 1) * depth / focal_length
    is_interior = boundary_distances > min(EDGE_ARTIFACT_BAND_FRACTION * object_size, boundary_distances.max() / 2)
    return depth * (is_smooth | is_interior)


def _measure_silhouette(mask: PixelMask) -> tuple[Float[np.ndarray, "height width"], int]:
    """Returns each pixel's distance to the outside of `mask`, and the longer side of its bounding box, in pixels."""
    mask_bytes = mask.view(np.uint8)
    return cv2.distanceTransform(mask_bytes, cv2.DIST_L2, 3), max(cv2.boundingRect(mask_bytes)[2:])
