"""Filters a decoded view's depth, and relabels its pixels once the object has been selected."""

import numpy as np

from axolotl_jax.geometry.cameras import back_project_depth
from axolotl_jax.io.capture import label_pixels
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN
from axolotl_jax.observation.depth_filters import (
    DepthMap,
    PixelMask,
    denoise_depth,
    find_depth_ramps,
    find_flying_pixels,
    find_mask_bleed,
    has_sharp_edges,
)
from axolotl_jax.scene.point_filters import PointFilter
from axolotl_jax.scene.view_selection import DecodedView


def merge_depths(view: DecodedView) -> DepthMap:
    """Returns one depth map with both the object's and the background's depth."""
    if view.images.background_depth is None:
        return view.images.depth
    return view.images.depth + view.images.background_depth


def get_candidate_depth(view: DecodedView) -> DepthMap:
    """Returns the depth that may belong to the object: that within the mask of `view` or, without a mask, all."""
    return view.images.depth if view.has_object_mask else merge_depths(view)


def denoise_view(view: DecodedView) -> DecodedView:
    """Returns `view` with the depth within its mask denoised."""
    return view._replace(images=view.images._replace(depth=denoise_depth(view.images.depth, _get_focal_length(view))))


def remove_edge_outliers(view: DecodedView) -> DecodedView:
    """Returns `view` without the depth of flying pixels and mask bleed."""
    full_depth = merge_depths(view)
    if not full_depth.any():
        return view
    keep_mask = ~find_flying_pixels(full_depth, _get_focal_length(view))
    background_depth = view.images.background_depth
    if background_depth is not None and background_depth.any():
        keep_mask &= ~find_mask_bleed(view.images.depth, _get_focal_length(view))
        background_depth = background_depth * keep_mask
    images = view.images._replace(depth=view.images.depth * keep_mask, background_depth=background_depth)
    return view._replace(images=images)


def find_ramps(view: DecodedView) -> PixelMask:
    """Returns the pixels of `view` that may be on ramps. It has none if its depth discontinuities are sharp."""
    depth = merge_depths(view)
    if has_sharp_edges(depth, _get_focal_length(view)):
        return np.zeros(depth.shape, bool)
    return find_depth_ramps(depth, _get_focal_length(view))


def filter_depth(view: DecodedView, depth: DepthMap, point_filter: PointFilter) -> DepthMap:
    """Returns `depth`, a depth map of `view`, with 0 at the pixels whose points fail `point_filter`."""
    keep_mask = depth > 0
    keep_mask[depth > 0] = point_filter.compute_mask(back_project_depth(view.camera, depth))
    return depth * keep_mask


def relabel_view(
    view: DecodedView, object_depth: DepthMap, ramp_mask: PixelMask, point_filter: PointFilter, recompute_mask: bool
) -> DecodedView:
    """Returns `view` with `object_depth` as its only depth, and with the ground and walls labeled free.

    Args:
        view: A view with the depth of both the object and the background.
        object_depth: The depth of the selected object, and 0 elsewhere.
        ramp_mask: The pixels on ramps, which may be on either side of the object's true outline.
        point_filter: Provides the planes, and the region in which they may hide part of the object.
        recompute_mask: Whether the object's mask becomes that of `object_depth`. Otherwise it is unchanged.
    """
    labels = view.images.labels
    full_depth = merge_depths(view)
    valid_mask = full_depth > 0
    plane_mask = np.zeros(valid_mask.shape, bool)
    uncertain_mask = np.zeros(valid_mask.shape, bool)
    if point_filter.planes or point_filter.is_uncertain:
        points = back_project_depth(view.camera, full_depth)
        for plane in point_filter.planes:
            plane_mask[valid_mask] |= ~plane.is_above(points)
        if point_filter.is_uncertain and not view.has_object_mask:
            uncertain_mask[valid_mask] = point_filter.is_uncertain(points)

    if recompute_mask:
        unknown_mask = ((labels != FREE) & ~valid_mask) | uncertain_mask | (ramp_mask & ~plane_mask)
        object_mask = (object_depth > 0) | (~valid_mask & (labels == OBJECT))
        labels = label_pixels(view.images.image, object_mask, full_depth, unknown_mask).labels
    # No part of the object is behind the ground or a wall, so their pixels are free and not occluded.
    labels = np.where(plane_mask & ~uncertain_mask & (labels == UNKNOWN), np.uint8(FREE), labels)
    return view._replace(images=view.images._replace(labels=labels, depth=object_depth, background_depth=None))


def _get_focal_length(view: DecodedView) -> float:
    return float(view.camera.intrinsics[0])
