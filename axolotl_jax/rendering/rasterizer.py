"""A tiled z-buffer rasterizer, which finds the nearest face and its depth at each pixel center.

Each pixel's ray is tested against the planes through the camera center and each edge (homogeneous rasterization), so
triangles that extend behind the camera need no clipping.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.arrays import Array
from axolotl_jax.geometry.cameras import Cameras, project_coordinates, transform_to_camera
from axolotl_jax.geometry.platform_dispatch import gather_rows
from axolotl_jax.geometry.triangle_tiling import fold_over_tiles, split_into_face_batches
from axolotl_jax.geometry.vectors import cross
from axolotl_jax.trace_cache import jit_with_trace_cache, register_output_type

TILE_SIZE = 8
TILE_ROW_OFFSETS, TILE_COLUMN_OFFSETS = np.indices((TILE_SIZE, TILE_SIZE)).reshape(2, -1)
CPU_TILES_PER_BATCH = 256


@register_output_type
class _ZBuffer(NamedTuple):
    inverse_depths: Float[jax.Array, "tiles pixels"]
    face_indices: Int[jax.Array, "tiles pixels"]


def rasterize_triangles(
    triangles: Float[Array, "faces 3 3"], cameras: Cameras, height: int, width: int
) -> Iterator[tuple[Float[np.ndarray, "height width"], Int[np.ndarray, "height width"]]]:
    """Rasterizes `triangles` into a `height` × `width` image for each of `cameras`, without back-face culling.

    Yields:
        `(depth, face_indices)` of the nearest face at each pixel. They are 0 and -1 on the background.
    """
    batches = [
        jax.device_put((first_face_index, batch.transpose(2, 1, 0).copy(), face_count))
        for first_face_index, batch, face_count in split_into_face_batches(triangles)
    ]
    for view_index in range(len(cameras)):
        camera = jax.device_put(cameras[view_index])
        z_buffer = _make_empty_z_buffer(height, width)
        for first_face_index, batch, face_count in batches:
            z_buffer = _rasterize_batch(z_buffer, batch, first_face_index, face_count, camera, height, width)
        yield jax.device_get(_resolve_z_buffer(z_buffer, height, width))


@partial(jax.jit, static_argnames=("height", "width"))
def _make_empty_z_buffer(height: int, width: int) -> _ZBuffer:
    shape = (-(-height // TILE_SIZE) * -(-width // TILE_SIZE), TILE_SIZE**2)
    return _ZBuffer(jnp.zeros(shape, jnp.float32), jnp.full(shape, -1, jnp.int32))


@partial(jit_with_trace_cache, static_argnames=("height", "width"))
def _resolve_z_buffer(
    z_buffer: _ZBuffer, height: int, width: int
) -> tuple[Float[jax.Array, "height width"], Int[jax.Array, "height width"]]:
    """Returns the tiled `z_buffer` as the row-major images `(depth, face_indices)`."""
    tile_row_count = -(-height // TILE_SIZE)

    def to_image(tiles: jax.Array) -> jax.Array:
        tile_grid = tiles.reshape(tile_row_count, -1, TILE_SIZE, TILE_SIZE)
        return tile_grid.swapaxes(1, 2).reshape(tile_row_count * TILE_SIZE, -1)[:height, :width]

    inverse_depths = to_image(z_buffer.inverse_depths)
    return jnp.where(inverse_depths > 0, 1 / inverse_depths, 0), to_image(z_buffer.face_indices)


@partial(jit_with_trace_cache, static_argnames=("height", "width"), donate_argnums=0)
def _rasterize_batch(
    z_buffer: _ZBuffer,
    coordinates: Float[jax.Array, "3 3 faces"],
    first_face_index: int,
    face_count: int,
    camera: Cameras,
    height: int,
    width: int,
) -> _ZBuffer:
    """Returns `z_buffer` updated with the first `face_count` faces, numbered from `first_face_index`.

    `coordinates` is indexed by (coordinate, corner, face), a layout in which the per-face setup is a few times faster.
    """
    tile_column_count = -(-width // TILE_SIZE)
    fx, fy, cx, cy = camera.intrinsics

    def rasterize_tiles(z_buffer: _ZBuffer, face_indices: jax.Array, tiles: list[jax.Array]) -> _ZBuffer:
        corners = jnp.stack([gather_rows(row, face_indices) for row in coordinates.reshape(9, -1)]).reshape(3, 3, -1)
        linear_forms = jax.lax.optimization_barrier(_compute_linear_forms(transform_to_camera(camera, corners)))
        tile_columns, tile_rows = jax.lax.optimization_barrier(tiles)
        x = (tile_columns[:, None] * TILE_SIZE + TILE_COLUMN_OFFSETS + 0.5 - cx) / fx
        y = (tile_rows[:, None] * TILE_SIZE + TILE_ROW_OFFSETS + 0.5 - cy) / fy
        edge_0, edge_1, edge_2, plane_inverse_depths = (
            form[0][:, None] * x + form[1][:, None] * y + form[2][:, None] for form in linear_forms
        )
        tile_indices = tile_rows * tile_column_count + tile_columns
        fragment_inverse_depths = jnp.where((edge_0 >= 0) & (edge_1 >= 0) & (edge_2 >= 0), plane_inverse_depths, 0)
        inverse_depths = z_buffer.inverse_depths.at[tile_indices].max(fragment_inverse_depths)
        # Faces arrive in ascending order, so the last one to pass the depth test also has the highest index.
        # The tolerance allows for a compiler that computes `fragment_inverse_depths` twice and rounds differently.
        passes_depth_test = (fragment_inverse_depths > 0) & (
            fragment_inverse_depths >= gather_rows(inverse_depths, tile_indices) * (1 - 1e-5)
        )
        fragment_faces = jnp.where(passes_depth_test, first_face_index + face_indices[:, None], -1)
        return _ZBuffer(inverse_depths, z_buffer.face_indices.at[tile_indices].max(fragment_faces))

    corner_x, corner_y, corner_depths = project_coordinates(camera, coordinates)
    # A face that extends behind the camera has no finite bounding box, and is tested against every tile.
    is_unbounded = reduce(jnp.minimum, corner_depths) <= 0
    active_mask = (jnp.arange(coordinates.shape[2]) < face_count) & (reduce(jnp.maximum, corner_depths) > 0)
    min_tiles = []
    max_tiles = []
    for corner_pixels, size in ((corner_x, width), (corner_y, height)):
        first_pixel = jnp.ceil(jnp.clip(reduce(jnp.minimum, corner_pixels) - 0.501, 0, size)).astype(jnp.int32)
        last_pixel = jnp.floor(jnp.clip(reduce(jnp.maximum, corner_pixels) - 0.499, -1, size - 1)).astype(jnp.int32)
        active_mask &= is_unbounded | (first_pixel <= last_pixel)
        min_tiles.append(jnp.where(is_unbounded, 0, first_pixel) // TILE_SIZE)
        max_tiles.append(jnp.where(is_unbounded, size - 1, last_pixel) // TILE_SIZE)
    return fold_over_tiles(rasterize_tiles, z_buffer, min_tiles, max_tiles, active_mask, CPU_TILES_PER_BATCH)


def _compute_linear_forms(corners: list[Float[jax.Array, "3 faces"]]) -> list[list[Float[jax.Array, " faces"]]]:
    """Returns the coefficients of four linear forms in a ray (x, y, 1), for the camera-frame `corners` `[x, y, z]`.

    The first three are the edge functions, which are non-negative inside the face. The fourth is the inverse depth.
    """
    normal = cross([axis[1] - axis[0] for axis in corners], [axis[2] - axis[0] for axis in corners])
    plane_offset = jnp.asarray(sum(component * axis[0] for component, axis in zip(normal, corners, strict=True)))
    # In this form, two faces get exactly opposite edge functions for a shared edge, which leaves no cracks.
    edge_normals = [
        cross([axis[i] + axis[j] for axis in corners], [axis[j] - axis[i] for axis in corners])
        for i, j in ((0, 1), (1, 2), (2, 0))
    ]
    edge_functions = [[component * jnp.sign(plane_offset) for component in edge_normal] for edge_normal in edge_normals]
    inverse_depth = [jnp.where(plane_offset == 0, 0, component / plane_offset) for component in normal]
    return [*edge_functions, inverse_depth]
