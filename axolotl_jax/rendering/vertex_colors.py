"""Vertex colors for a mesh: projected from the views in which a vertex is visible, and inpainted elsewhere."""

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from scipy import ndimage

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.cameras import Cameras, sample_image_at_points
from axolotl_jax.mesh.topology import compute_vertex_normals, normalize_vectors
from axolotl_jax.rendering.rasterizer import rasterize_triangles

DEPTH_TOLERANCE = 0.03  # in the model frame
# At a more oblique viewing angle, one pixel covers too much of the surface.
MIN_VIEW_COSINE = 0.15
INPAINTING_RESOLUTIONS = (4, 8, 16, 32)
# The weight of the coarser level's estimate, as a fraction of the mean count of the current level's occupied nodes.
COARSE_PRIOR_WEIGHT = 0.02


def project_vertex_colors(
    vertices: Float[np.ndarray, "vertices 3"],
    faces: Int[np.ndarray, "faces 3"],
    images: UInt8[np.ndarray, "views height width channels"],
    masks: Bool[np.ndarray, "views height width"],
    cameras: Cameras,
) -> tuple[Float[np.ndarray, "vertices 3"], Bool[np.ndarray, " vertices"]]:
    """Projects the pixels of `images` inside the object `masks` onto the mesh (`vertices`, `faces`), using `cameras`.

    Each view is weighted by the fourth power of the cosine between the vertex normal and the direction to the camera.

    Returns:
        `(colors, valid_mask)`. Colors are in [0, 255], and `valid_mask` is False for vertices visible in no view.
    """
    triangles = vertices[faces]
    normals = compute_vertex_normals(vertices, faces)
    color_sums = np.zeros(vertices.shape)
    weight_sums = np.zeros(len(vertices))
    for view_index, (depth, _) in enumerate(rasterize_triangles(triangles, cameras, *masks.shape[1:])):
        # The boundary pixels of a mask are mixed with the background color.
        eroded_mask = cv2.erode(masks[view_index].view(np.uint8), np.ones((3, 3), np.uint8)) > 0
        index_image = np.arange(depth.size).reshape(depth.shape)
        pixel_indices, vertex_depths = sample_image_at_points(cameras[view_index], vertices, index_image, -1)
        view_cosines = (normals * normalize_vectors(np.asarray(cameras.centers[view_index]) - vertices)).sum(1)
        is_visible = (
            (pixel_indices >= 0)
            & eroded_mask.take(pixel_indices)
            & (vertex_depths < depth.take(pixel_indices) + DEPTH_TOLERANCE)
            & (view_cosines > MIN_VIEW_COSINE)
        )
        weights = view_cosines[is_visible] ** 4
        pixel_colors = images[view_index, ..., :3].reshape(-1, 3)[pixel_indices[is_visible]]
        color_sums[is_visible] += weights[:, None] * pixel_colors
        weight_sums[is_visible] += weights
    valid_mask = weight_sums > 0
    return color_sums / np.where(valid_mask, weight_sums, 1)[:, None], valid_mask


def inpaint_vertex_colors(
    points: Points, colors: Float[np.ndarray, "points 3"], valid_mask: Bool[np.ndarray, " points"]
) -> UInt8[np.ndarray, "points 3"]:
    """Returns `colors`, in [0, 255], with those outside `valid_mask` interpolated from the valid ones near `points`.

    The interpolation is a coarse-to-fine normalized convolution: a finer level takes over only where it has data.
    """
    normalized_points = (points - points.min(0)) / np.ptp(points, axis=0).max()
    valid_colors = colors[valid_mask]
    estimates = np.tile(valid_colors.mean(0), (int((~valid_mask).sum()), 1))
    for resolution in INPAINTING_RESOLUTIONS:
        grid_shape = (resolution + 1,) * 3
        valid_nodes = np.round(normalized_points[valid_mask].T * resolution).astype(int)
        node_indices = np.ravel_multi_index(tuple(valid_nodes), grid_shape)
        node_count = np.prod(grid_shape)
        count_grid = np.bincount(node_indices, minlength=node_count).reshape(grid_shape)
        color_grids = [np.bincount(node_indices, channel, node_count).reshape(grid_shape) for channel in valid_colors.T]
        query_coordinates = normalized_points[~valid_mask].T * resolution
        color_sums = np.stack([_sample_blurred_grid(grid, query_coordinates) for grid in color_grids], 1)
        weights = _sample_blurred_grid(count_grid, query_coordinates)
        prior_weight = COARSE_PRIOR_WEIGHT * count_grid[count_grid > 0].mean()
        estimates = (color_sums + prior_weight * estimates) / (weights + prior_weight)[:, None]
    inpainted_colors = colors.astype(float)
    inpainted_colors[~valid_mask] = estimates
    return inpainted_colors.round().astype(np.uint8)


def _sample_blurred_grid(
    grid: Float[np.ndarray, "x y z"] | Int[np.ndarray, "x y z"], coordinates: Float[np.ndarray, "3 points"]
) -> Float[np.ndarray, " points"]:
    return ndimage.map_coordinates(ndimage.gaussian_filter(grid.astype(float), 0.8), coordinates, order=1)
