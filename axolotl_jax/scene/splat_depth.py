"""Renders depth maps and surface points from a Gaussian splat (appendix C.4.1 of the paper)."""

import itertools
from dataclasses import replace

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from axolotl_jax.arrays import Points
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.geometry.cameras import back_project_depth, look_at
from axolotl_jax.io.capture import label_pixels
from axolotl_jax.io.depth_maps import resize_depth
from axolotl_jax.io.splats import get_opaque_centers, is_narrow
from axolotl_jax.mesh.splats import Splats
from axolotl_jax.observation import OBJECT, UNKNOWN
from axolotl_jax.observation.depth_filters import find_flying_pixels
from axolotl_jax.observation.rectification import ViewImages
from axolotl_jax.rendering.splatting import render_splats
from axolotl_jax.scene.outliers import make_cluster_filter, make_outlier_filter
from axolotl_jax.scene.point_filters import PointFilter

# Render sizes in pixels: the limit for a capture's view, and the size for an orbit camera.
MAX_RENDER_SIZE = 448
ORBIT_IMAGE_SIZE = 224
# The margin on each side of the mask, as a fraction of its size, in which the ground and occluders are rendered too.
WINDOW_MARGIN_FRACTION = 0.5
# In 8-bit levels. The median error is higher if the splat is of another scene or in another frame.
MAX_PHOTOMETRIC_ERROR = 50
MIN_SURFACE_POINT_COUNT = 2000
# The orbit cameras lie toward the 8 corners and the 6 faces of a cube.
ORBIT_DIRECTIONS = np.array([*itertools.product((-1, 1), repeat=3), *np.eye(3), *-np.eye(3)])
ORBIT_RADIUS = 6


def replace_depth_with_splat_depth(
    images: ViewImages, camera: Cameras, splats: Splats, box: Float[np.ndarray, "2 3"] | None
) -> ViewImages:
    """Returns `images` with the depth of `splats`, rendered from `camera` around the mask or else around `box`.

    The depth is all zero if the rendered colors do not match the photograph there.
    """
    object_mask = images.labels == OBJECT
    depth = np.zeros(images.labels.shape, np.float32)
    window_min, window_max = _compute_render_window(object_mask, camera, box)
    window_size = window_max - window_min
    if window_size.all():
        window = np.s_[window_min[1] : window_max[1], window_min[0] : window_max[0]]
        render_size = np.maximum(window_size * min(MAX_RENDER_SIZE / window_size.max(), 1), 1).astype(int)
        intrinsics = (camera.intrinsics - np.array([0, 0, *window_min])) * np.tile(render_size / window_size, 2)
        window_camera = replace(camera, intrinsics=intrinsics)
        rendered_image, rendered_depth = render_splats(splats, window_camera, render_size[1], render_size[0])
        focal_length = float(camera.intrinsics[0])
        depth[window] = resize_depth(rendered_depth.astype(np.float32), tuple(window_size.tolist()), focal_length)

        rendered_image = cv2.resize(rendered_image, window_size.tolist())
        color_errors = cv2.absdiff(rendered_image, np.ascontiguousarray(images.image[window])).max(2)
        comparison_mask = depth[window] > 0
        if object_mask.any():
            comparison_mask &= object_mask[window]
        if not comparison_mask.any() or np.median(color_errors[comparison_mask]) >= MAX_PHOTOMETRIC_ERROR:
            depth[:] = 0
    unknown_mask = images.labels == UNKNOWN
    if unknown_mask.all():
        return ViewImages(images.image, images.labels, np.zeros_like(depth), depth)
    return label_pixels(images.image, object_mask, depth, unknown_mask)


def sample_splat_surface(
    splats: Splats, point_filter: PointFilter, object_centers: Points
) -> tuple[Points, UInt8[np.ndarray, "points 3"] | None]:
    """Back-projects depth that is rendered from cameras all around the object.

    The rendered views are discarded, because they would label the sides that were never captured as free space.

    Args:
        splats: The Gaussians of the whole scene.
        point_filter: The region that contains the object.
        object_centers: The centers of the object's Gaussians.

    Returns:
        `(points, colors)`, or `(object_centers, None)` if the Gaussians are too small or sparse to render a surface.
    """
    splats = splats.take(point_filter.compute_mask(splats.centers))
    is_in_main_cluster = make_cluster_filter(object_centers)
    splats = splats.take(is_in_main_cluster(splats.centers) & is_narrow(splats))
    frame = Frame.from_bounding_box(np.concatenate([object_centers, get_opaque_centers(splats)]))
    normalized_splats = splats._replace(centers=frame.to_model(splats.centers), scales=splats.scales * frame.scale)
    camera_centers = ORBIT_RADIUS * ORBIT_DIRECTIONS / np.linalg.norm(ORBIT_DIRECTIONS, axis=1, keepdims=True)
    cameras = look_at(camera_centers, np.zeros((1, 3)), ORBIT_IMAGE_SIZE)

    view_points = []
    view_colors = []
    for view_index in range(len(cameras)):
        camera = cameras[view_index]
        image, depth = render_splats(normalized_splats, camera, ORBIT_IMAGE_SIZE, ORBIT_IMAGE_SIZE)
        depth *= ~find_flying_pixels(depth.astype(np.float32), float(camera.intrinsics[0]))
        view_points.append(frame.to_world(back_project_depth(camera, depth)))
        view_colors.append(image[depth > 0])
    points = np.concatenate(view_points)
    keep_mask = point_filter.compute_mask(points)
    if keep_mask.sum() < MIN_SURFACE_POINT_COUNT:
        return object_centers, None
    keep_mask &= make_outlier_filter(points[keep_mask]).compute_mask(points)
    return points[keep_mask], np.concatenate(view_colors)[keep_mask]


def _compute_render_window(
    object_mask: Bool[np.ndarray, "height width"], camera: Cameras, box: Float[np.ndarray, "2 3"] | None
) -> Int[np.ndarray, "2 2"]:
    """Returns the minimum and maximum pixel (x, y) of a padded window around `object_mask`, `box`, or the image."""
    image_size = np.array(object_mask.shape[::-1])
    corners = np.array([np.zeros_like(image_size), image_size])
    if object_mask.any():
        corners = np.reshape(cv2.boundingRect(object_mask.view(np.uint8)), (2, 2)).cumsum(0)
    elif box is not None:
        camera_points = camera.world_to_camera(np.array(list(itertools.product(*box.T))))
        if (camera_points[:, 2] > 0).all():
            pixels = camera_points[:, :2] / camera_points[:, 2:] * camera.intrinsics[:2] + camera.intrinsics[2:]
            corners = np.array([pixels.min(0), pixels.max(0)])
    margins = WINDOW_MARGIN_FRACTION * np.ptp(corners, axis=0).max() * np.array([[-1], [1]])
    return (corners + margins).clip(0, image_size).astype(int)
