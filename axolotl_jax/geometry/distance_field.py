"""The exact unsigned distance to a set of triangles, in a narrow band of grid nodes around them."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.arrays import Array
from axolotl_jax.geometry.platform_dispatch import gather_rows
from axolotl_jax.geometry.triangle_tiling import fold_over_tiles, split_into_face_batches
from axolotl_jax.geometry.vectors import (
    compute_squared_norm,
    cross,
    dot,
    select_maximum,
    select_minimum,
    to_ordered_bits,
)

# The grid is stored as bricks of BRICK_SIZE³ nodes.
BRICK_SIZE = 4
BRICK_NODE_OFFSETS = np.indices((BRICK_SIZE,) * 3).reshape(3, 1, -1)
CPU_BRICKS_PER_BATCH = 512


def compute_distance_field(
    triangles: Float[Array, "faces 3 3"], grid_size: int, max_distance: float
) -> Float[np.ndarray, "x y z"]:
    """Returns the distance to `triangles` at `grid_size`³ nodes, truncated at `max_distance`.

    All lengths are in grid coordinates: node (i, j, k) is the point (i, j, k).
    """
    bricks_per_axis = -(-grid_size // BRICK_SIZE)
    distance_bits = jnp.full((bricks_per_axis**3, BRICK_SIZE**3), np.float32(max_distance).view(np.int32))
    for _, batch, face_count in split_into_face_batches(triangles):
        distance_bits = _update_distances(distance_bits, batch, face_count, max_distance, bricks_per_axis)
    # NumPy transposes several times faster if each row of a brick is one opaque element.
    rows = np.asarray(distance_bits).view(f"V{4 * BRICK_SIZE}").reshape(*(bricks_per_axis,) * 3, BRICK_SIZE, BRICK_SIZE)
    grid = rows.transpose(0, 3, 1, 4, 2).copy().view(np.float32).reshape((bricks_per_axis * BRICK_SIZE,) * 3)
    return grid[:grid_size, :grid_size, :grid_size]


def compute_squared_triangle_distance(
    points: Float[jax.Array, "3 ..."], corners: Float[jax.Array, "3 3 ..."]
) -> Float[jax.Array, "..."]:
    """Returns the squared distances from `points` to the triangles `corners`, indexed by (corner, coordinate).

    The distance is to the triangle's plane if a point projects inside the triangle, and otherwise to the nearest edge.
    """
    edges = jnp.roll(corners, -1, 0) - corners
    normal = jnp.cross(edges[0], edges[1], axis=0)
    squared_normal_length = compute_squared_norm(normal)
    # The normal of a degenerate triangle is rounding noise, and the distance to its edges is accurate.
    projects_inside = squared_normal_length > 1e-10 * compute_squared_norm(edges[0]) * compute_squared_norm(edges[1])
    squared_edge_distance = jnp.asarray(jnp.inf)
    for corner, edge in zip(corners, edges, strict=True):
        offset = [points[axis] - corner[axis] for axis in range(3)]
        projection = dot(offset, edge / jnp.maximum(compute_squared_norm(edge), 1e-20))
        edge_fraction = select_minimum(1.0, select_maximum(0.0, projection))
        residual = [offset[axis] - edge_fraction * edge[axis] for axis in range(3)]
        squared_edge_distance = select_minimum(squared_edge_distance, dot(residual, residual))
        projects_inside &= dot(offset, jnp.cross(normal, edge, axis=0)) > 0
    squared_plane_distance = dot(offset, normal * jax.lax.rsqrt(squared_normal_length)) ** 2
    return jnp.where(projects_inside, squared_plane_distance, squared_edge_distance)


@partial(jax.jit, static_argnames="bricks_per_axis", donate_argnums=0)
def _update_distances(
    distance_bits: Int[jax.Array, "bricks nodes"],
    triangles: Float[jax.Array, "faces 3 3"],
    face_count: int,
    max_distance: float,
    bricks_per_axis: int,
) -> Int[jax.Array, "bricks nodes"]:
    """Returns the minimum of `distance_bits` and the `to_ordered_bits` of the distances to `face_count` `triangles`."""
    last_brick = bricks_per_axis - 1
    corners = jax.lax.optimization_barrier(triangles.transpose(1, 2, 0))  # (corner, coordinate, face)
    min_bricks = jnp.maximum(jnp.ceil(reduce(jnp.minimum, corners) - max_distance).astype(jnp.int32) // BRICK_SIZE, 0)
    max_nodes = jnp.floor(reduce(jnp.maximum, corners) + max_distance).astype(jnp.int32)
    max_bricks = jnp.minimum(max_nodes // BRICK_SIZE, last_brick)

    # A large oblique face is near few of the bricks in its bounding box. Along the dominant axis of its normal, only
    # a slab around its plane is visited.
    first_edges, second_edges = corners[1:] - corners[:1]
    normals = jnp.stack(cross(first_edges, second_edges))
    x_length, y_length, z_length = abs(normals)
    dominant_axes = jnp.where(x_length >= jnp.maximum(y_length, z_length), 0, jnp.where(y_length >= z_length, 1, 2))
    is_dominant_axis = dominant_axes == jnp.arange(3)[:, None]
    edge_products = compute_squared_norm(first_edges) * compute_squared_norm(second_edges)
    has_stable_normal = compute_squared_norm(normals) > 1e-6 * edge_products
    plane_slopes = jnp.where(is_dominant_axis | ~has_stable_normal, 0, normals / dot(normals, is_dominant_axis))
    slab_half_widths = (
        max_distance * jnp.sqrt(1 + compute_squared_norm(plane_slopes))
        + sum(abs(plane_slopes)) * (BRICK_SIZE - 1) / 2
        + 0.1
    )
    slab_max_bricks = min_bricks + jnp.ceil(2 * slab_half_widths / BRICK_SIZE).astype(jnp.int32)
    uses_slab = is_dominant_axis & has_stable_normal & (slab_max_bricks < max_bricks)
    slab_intercepts = dot(corners[0], is_dominant_axis + plane_slopes) - slab_half_widths

    def update_bricks(distance_bits: jax.Array, face_indices: jax.Array, tiles: list[jax.Array]) -> jax.Array:
        def gather_faces(rows: jax.Array) -> jax.Array:
            return jnp.stack([gather_rows(row, face_indices) for row in rows])

        bricks = jnp.stack(tiles)
        brick_centers = bricks * BRICK_SIZE + (BRICK_SIZE - 1) / 2
        slab_starts = gather_rows(slab_intercepts, face_indices) - dot(gather_faces(plane_slopes), brick_centers)
        slab_offsets = jnp.floor(slab_starts / BRICK_SIZE).astype(jnp.int32) - gather_faces(min_bricks)
        bricks = jax.lax.optimization_barrier(jnp.clip(bricks + gather_faces(uses_slab) * slab_offsets, 0, last_brick))
        nodes = bricks[..., None] * BRICK_SIZE + BRICK_NODE_OFFSETS
        face_corners = gather_rows(triangles, face_indices).transpose(1, 2, 0)[..., None]
        brick_indices = (bricks[0] * bricks_per_axis + bricks[1]) * bricks_per_axis + bricks[2]
        squared_distances = compute_squared_triangle_distance(nodes.astype(jnp.float32), face_corners)
        return distance_bits.at[brick_indices].min(
            to_ordered_bits(jnp.sqrt(squared_distances)), mode="promise_in_bounds", wrap_negative_indices=False
        )

    active_mask = jnp.arange(len(triangles)) < face_count
    max_bricks = jnp.where(uses_slab, slab_max_bricks, max_bricks)
    return fold_over_tiles(
        update_bricks, distance_bits, list(min_bricks), list(max_bricks), active_mask, CPU_BRICKS_PER_BATCH
    )
