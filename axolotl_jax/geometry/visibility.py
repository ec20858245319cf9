"""Visibility of surface points from a camera (appendix B.2, Algorithm 1).

This runs for every view of every training sample, so the first axis of `points` is the coordinate: XLA is several
times slower on arrays whose last axis is short.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from axolotl_jax.arrays import Array
from axolotl_jax.geometry.cameras import Cameras, project_coordinates
from axolotl_jax.geometry.platform_dispatch import gather_rows

VISIBILITY_TOLERANCE = 0.05  # in the model frame
Z_BUFFER_CELL_SIZE = 8  # in pixels, for Algorithm 1


@partial(jax.jit, static_argnames="tolerance")
def compute_point_visibility(
    points: Float[Array, "3 points"],
    normals: Float[Array, "3 points"],
    camera: Cameras,
    occlusion_mask: Bool[Array, "height width"],
    depth: Float[Array, "height width"] | None = None,
    tolerance: float = VISIBILITY_TOLERANCE,
) -> Bool[jax.Array, " points"]:
    """Returns the mask of the points that face `camera`, pass the depth test, and project onto an unoccluded pixel.

    Args:
        points: Surface points in world coordinates.
        normals: Their outward normals.
        camera: One camera.
        occlusion_mask: True at the pixels that an occluder covers.
        depth: The rendered depth map. If None, Algorithm 1 estimates it from a coarse z-buffer of `points`, which
            rejects some visible points near silhouettes.
        tolerance: The maximum difference between a visible point's depth and the depth map.
    """
    height, width = occlusion_mask.shape
    x, y, point_depths = project_coordinates(camera, points)
    in_view = (point_depths > 0) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    pixel_indices = _to_clipped_index(y, height) * width + _to_clipped_index(x, width)
    if depth is None:
        row_count = max(height // Z_BUFFER_CELL_SIZE, 1)
        column_count = max(width // Z_BUFFER_CELL_SIZE, 1)
        surface_depths = _sample_coarse_z_buffer(
            x * (column_count / width),
            y * (row_count / height),
            jnp.where(in_view, point_depths, jnp.inf),
            row_count,
            column_count,
        )
    else:
        surface_depths = gather_rows(depth.ravel(), pixel_indices)
    is_front_facing = sum(normals[axis] * (camera.centers[axis] - points[axis]) for axis in range(3)) > 0
    passes_depth_test = jnp.abs(point_depths - surface_depths) < tolerance
    return in_view & is_front_facing & passes_depth_test & ~gather_rows(occlusion_mask.ravel(), pixel_indices)


def _sample_coarse_z_buffer(
    x: Float[jax.Array, " points"],
    y: Float[jax.Array, " points"],
    depths: Float[jax.Array, " points"],
    row_count: int,
    column_count: int,
) -> Float[jax.Array, " points"]:
    """Builds the z-buffer of `depths` at the cell coordinates (`x`, `y`), and returns its bilinear value at each.

    Sampling at the points replaces Algorithm 1's upsampling of the whole buffer.
    """
    cell_indices = _to_clipped_index(y, row_count) * column_count + _to_clipped_index(x, column_count)
    z_buffer = jnp.full(row_count * column_count, jnp.inf)
    z_buffer = z_buffer.at[cell_indices].min(depths, mode="promise_in_bounds", wrap_negative_indices=False)
    # An empty cell must invalidate every sample in which it has weight, but 0 × infinity would be NaN.
    z_buffer = jnp.pad(jnp.minimum(z_buffer, 1e30).reshape(row_count, column_count), (0, 1), "edge")
    cell_corners = jnp.stack([z_buffer[:-1, :-1], z_buffer[:-1, 1:], z_buffer[1:, :-1], z_buffer[1:, 1:]], -1)
    x = jnp.clip(x - 0.5, 0, column_count - 1)
    y = jnp.clip(y - 0.5, 0, row_count - 1)
    top_left_indices = _to_clipped_index(y, row_count) * column_count + _to_clipped_index(x, column_count)
    top_left, top_right, bottom_left, bottom_right = gather_rows(cell_corners.reshape(-1, 4), top_left_indices).T
    x_fraction = x - jnp.floor(x)
    y_fraction = y - jnp.floor(y)
    top = top_left * (1 - x_fraction) + top_right * x_fraction
    bottom = bottom_left * (1 - x_fraction) + bottom_right * x_fraction
    return top * (1 - y_fraction) + bottom * y_fraction


def _to_clipped_index(coordinates: Float[jax.Array, " points"], size: int) -> Int[jax.Array, " points"]:
    return jnp.clip(coordinates, 0, size - 1).astype(jnp.int32)
