"""Silhouette inflation: estimates depth for painted pixels that the first-pass shape does not cover.

Small models largely ignore a silhouette that has no depth.
"""

import cv2
import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage, sparse

from axolotl_jax.apps.editing.painting import PaintedView
from axolotl_jax.arrays import Points
from axolotl_jax.geometry.cameras import back_project_depth
from axolotl_jax.observation import OBJECT
from axolotl_jax.rendering.rasterizer import rasterize_triangles

MAX_POISSON_GRID_SIZE = 256
# Both are fractions of the image size.
SILHOUETTE_TOLERANCE = 0.004  # Pixels this close to the first-pass silhouette count as covered.
DEPTH_BLUR_SIGMA = 0.02  # Smooths the mid-surface depth of the inflated part.


def inflate_uncovered_pixels(
    view: PaintedView, first_pass_triangles: Float[np.ndarray, "faces 3 3"]
) -> tuple[PaintedView, Points]:
    """Inflates the painted silhouette where `first_pass_triangles` do not cover it. A disk becomes a sphere.

    Returns:
        `view` with front-surface depth at the uncovered pixels, and their front- and back-surface points.
    """
    images, camera = view
    image_size = max(images.labels.shape)
    painted_mask = (images.labels == OBJECT) & (images.depth == 0)
    first_pass_depth = next(rasterize_triangles(first_pass_triangles, camera[None], *images.labels.shape))[0]
    distances, nearest_indices = ndimage.distance_transform_edt(first_pass_depth == 0, return_indices=True)
    uncovered_mask = painted_mask & (distances > SILHOUETTE_TOLERANCE * image_size)
    if not first_pass_depth.any() or not uncovered_mask.any():
        return view, np.zeros((0, 3))

    # A silhouette edge lies midway between the front and back surfaces, so its depth extends to the new mid-surface.
    # That depth is smoothed by normalized convolution.
    sigma = DEPTH_BLUR_SIGMA * image_size
    edge_depth = first_pass_depth[tuple(nearest_indices)] * uncovered_mask
    blurred_depth = cv2.GaussianBlur(edge_depth.astype(np.float32), (0, 0), sigma)
    blurred_weight = cv2.GaussianBlur(uncovered_mask.astype(np.float32), (0, 0), sigma)
    mid_depth = blurred_depth / np.maximum(blurred_weight, 1e-12) * uncovered_mask
    half_thickness = _solve_inflation_heights(painted_mask) * mid_depth / camera.intrinsics[0]
    front_depth = mid_depth - half_thickness
    back_depth = mid_depth + half_thickness
    points = np.concatenate([back_project_depth(camera, front_depth), back_project_depth(camera, back_depth)])
    inflated_images = images._replace(depth=np.where(uncovered_mask, front_depth, images.depth))
    return PaintedView(inflated_images, camera), points


def _solve_inflation_heights(mask: Bool[np.ndarray, "height width"]) -> Float[np.ndarray, "height width"]:
    """Returns heights h in pixels that solve the Poisson equation Δ(h²) = -4 in `mask`, with h = 0 on its boundary."""
    stride = -(-max(mask.shape) // MAX_POISSON_GRID_SIZE)
    coarse_mask = mask[::stride, ::stride]
    second_differences = [
        sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size)) for size in coarse_mask.shape[::-1]
    ]
    interior_indices = np.flatnonzero(coarse_mask)
    negative_laplacian = sparse.kronsum(*second_differences, "csr")[interior_indices][:, interior_indices]
    right_hand_side = np.full(len(interior_indices), 4.0)
    squared_heights = np.zeros(coarse_mask.shape)
    squared_heights.flat[interior_indices] = sparse.linalg.spsolve(negative_laplacian, right_hand_side)
    return stride * np.sqrt(cv2.resize(squared_heights, mask.shape[::-1], interpolation=cv2.INTER_LINEAR))
