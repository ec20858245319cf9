"""Decodes a diverse subset of a capture's views, and ranks them by their coverage of the object."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cv2
import jax
import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Points
from axolotl_jax.geometry import Cameras
from axolotl_jax.geometry.cameras import back_project_depth, sample_image_at_points
from axolotl_jax.io.capture import View
from axolotl_jax.observation import FREE, OBJECT
from axolotl_jax.observation.rectification import ViewImages

MAX_DECODED_VIEW_COUNT = 24
# The limit on the views that are tried, including those skipped for an empty mask.
MAX_CANDIDATE_VIEW_COUNT = 240
DECODE_THREAD_COUNT = 2
# In pixels: the size limit of a decoded view, and the size below which subsampling does not reduce the object.
MAX_IMAGE_SIZE = 1280
MIN_OBJECT_SIZE = 384
COVERAGE_POINT_COUNT = 4096
Z_BUFFER_RESOLUTION = 24
# A point's weight is multiplied by this each time that a selected view covers it.
COVERED_WEIGHT_DECAY = 0.3


class DecodedView(NamedTuple):
    """A view whose image, labels and depth are in memory, with its camera in world coordinates."""

    name: str
    camera: Cameras
    images: ViewImages

    @property
    def has_object_mask(self) -> bool:
        """Whether any pixel is labeled as the object."""
        return bool((self.images.labels == OBJECT).any())

    def back_project_depth(self, depth: Float[np.ndarray, "height width"] | None, target_count: int) -> Points:
        """Returns the world points of `depth`, a depth map of this view, strided to about `target_count` or fewer."""
        if depth is None:
            return np.zeros((0, 3))
        stride = compute_stride(depth, target_count)
        return back_project_depth(_crop_camera(self.camera, 0, 0, stride), depth[::stride, ::stride])


def compute_stride(depth: Float[np.ndarray, "height width"], target_count: int) -> int:
    """Returns the largest stride along both axes that leaves about `target_count` measured pixels of `depth`."""
    return max(int(np.sqrt(np.count_nonzero(depth) / target_count)), 1)


def decode_diverse_views(
    views: Sequence[View], max_view_count: int = MAX_DECODED_VIEW_COUNT
) -> tuple[list[DecodedView], list[View]]:
    """Decodes at most `max_view_count` of `views`, with poses that differ as much as possible.

    Returns:
        `(decoded_views, empty_views)`. `empty_views` were skipped because their mask is empty.
    """
    masked_views = [view for view in views if view.mask_path]
    candidates = iter(_sample_farthest_views(masked_views or views, MAX_CANDIDATE_VIEW_COUNT))
    decoded_views: list[DecodedView] = []
    empty_views = []
    with ThreadPoolExecutor(DECODE_THREAD_COUNT) as executor:
        while batch := list(itertools.islice(candidates, max_view_count - len(decoded_views))):
            for view, decoded_view in zip(batch, executor.map(_decode_view, batch), strict=True):
                if decoded_view.has_object_mask or not (decoded_view.images.labels == FREE).any():
                    decoded_views.append(decoded_view)
                else:
                    empty_views.append(view)
    return decoded_views, empty_views


def select_views_by_coverage(
    views: Sequence[DecodedView], points: Points | None, max_view_count: int
) -> list[DecodedView]:
    """Returns at most `max_view_count` of `views`, by greedy maximum coverage of `points`.

    Each view adds the most coverage to those before it. If `points` is None, the order of `views` is kept.
    """
    if points is None or len(views) < 2:
        return list(views[:max_view_count])
    points = points[:: max(len(points) // COVERAGE_POINT_COUNT, 1)]
    visibility = np.array([_compute_visibility(view, points) for view in views])
    point_weights = np.ones(len(points))
    remaining_indices = list(range(len(views)))
    selected_views = []
    for _ in range(min(max_view_count, len(views))):
        coverage_gains = visibility[remaining_indices] @ point_weights
        best_index = remaining_indices.pop(int(np.argmax(coverage_gains)))
        selected_views.append(views[best_index])
        point_weights[visibility[best_index]] *= COVERED_WEIGHT_DECAY
    return selected_views


def _compute_visibility(view: DecodedView, points: Points) -> Bool[np.ndarray, " points"]:
    """Returns True for each of `points` that projects into the object's mask and passes a coarse z-buffer test."""
    labels, depths = sample_image_at_points(view.camera, points, view.images.labels, FREE)
    visible_mask = labels == OBJECT
    if not visible_mask.any():
        return visible_mask
    depths = depths[visible_mask]
    camera_points = view.camera.world_to_camera(points)
    coordinates = camera_points[visible_mask, :2] / depths[:, None]
    coordinates = (coordinates - coordinates.min(0)) / (np.ptp(coordinates, axis=0).max() + 1e-12)
    cell_indices = tuple((coordinates * (Z_BUFFER_RESOLUTION - 1)).astype(int).T)
    z_buffer = np.full((Z_BUFFER_RESOLUTION,) * 2, np.inf)
    np.minimum.at(z_buffer, cell_indices, depths)
    tolerance = 2 * np.ptp(points, axis=0).max() / Z_BUFFER_RESOLUTION
    visible_mask[visible_mask] = depths < z_buffer[cell_indices] + tolerance
    return visible_mask


def _sample_farthest_views(views: Sequence[View], max_view_count: int) -> list[View]:
    """Returns at most `max_view_count` of `views`, by farthest point sampling on camera direction and position."""
    if not views:
        return []
    rays = np.array([(view.camera.rotations[:, 2], view.camera.centers) for view in views])
    directions, centers = rays.swapaxes(0, 1)
    features = np.hstack([directions, (centers - centers[0]) / (np.ptp(centers, axis=0).max() or 1)])
    min_distances = np.full(len(views), np.inf)
    selected_views = []
    for _ in range(min(max_view_count, len(views))):
        best_index = int(min_distances.round(4).argmax())
        selected_views.append(views[best_index])
        min_distances = np.minimum(min_distances, np.linalg.norm(features - features[best_index], axis=1))
        min_distances[best_index] = -1
    return selected_views


def _decode_view(view: View) -> DecodedView:
    """Loads `view`. To bound memory, a large image is strided, and is cropped if the object is small in it."""
    images = view.load()
    image_size = max(images.labels.shape)
    if image_size <= MAX_IMAGE_SIZE:
        return DecodedView(view.name, view.camera, images)
    left, top, width, height = cv2.boundingRect((images.labels == OBJECT).view(np.uint8))
    stride = max(max(width, height) // MIN_OBJECT_SIZE, 1) if width else -(-image_size // MAX_IMAGE_SIZE)
    crop_size = stride * MAX_IMAGE_SIZE
    mask_center = np.array([top + height // 2, left + width // 2])
    max_offsets = np.maximum(np.array(images.labels.shape) - crop_size, 0)
    top, left = (mask_center - crop_size // 2).clip(0, max_offsets)
    window = np.s_[top : top + crop_size : stride, left : left + crop_size : stride]
    cropped_images = jax.tree.map(lambda array: array[window].copy(), images)
    return DecodedView(view.name, _crop_camera(view.camera, left, top, stride), cropped_images)


def _crop_camera(camera: Cameras, left: int, top: int, stride: int) -> Cameras:
    """Returns the camera of `image[top::stride, left::stride]`, given the `camera` of `image`."""
    offset = np.array([0, 0, left + 0.5 - stride / 2, top + 0.5 - stride / 2])
    return Cameras((camera.intrinsics - offset) / stride, camera.poses)
