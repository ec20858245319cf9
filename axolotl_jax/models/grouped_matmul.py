"""The grouped matrix product of the experts: rows are sorted by group, and each group is padded to whole tiles.

A TPU runs `jax.lax.ragged_dot`. Elsewhere that multiplies every row by every kernel, so a GPU runs one batched product
of the tiles with their kernels, and a CPU runs a loop over the tiles that are in use.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from axolotl_jax.models.backend import dot_general, get_kernel_backend
from axolotl_jax.models.dense_matmul import multiply_by_transpose, multiply_matrices

type Tiles = Float[jax.Array, "tiles rows channels"]
type Kernels = Float[jax.Array, "groups inputs outputs"]

# Large tiles add padding, and small tiles add copies of the kernels. The sum of both costs is near its minimum for
# tiles of √(`TILE_SIZE_FACTOR` · rows) rows, by the ratio of FLOP/s to memory bandwidth of an A100 or an H100.
TILE_SIZE_FACTOR = 32
# Rows per tile, for the kernel backends on which a copy costs less.
MAX_TILE_SIZES = {"cpu": 256, "tpu": 256}


class TileLayout(NamedTuple):
    """The arrangement of rows in tiles that each belong to one group."""

    row_slots: Int[jax.Array, " rows"]
    """The index of each row in the flattened tiles."""
    slot_rows: Int[jax.Array, "tiles tile_size"]
    """The index of the row in each slot of each tile. It is out of bounds for padding."""
    tile_groups: Int[jax.Array, " tiles"]
    """The group of each tile."""
    group_tile_counts: Int[jax.Array, " groups"]
    """The number of tiles of each group. The remaining tiles, at the end, hold only padding."""


def compute_tile_shape(row_count: int, group_count: int) -> tuple[int, int]:
    """Returns the number of tiles and the rows of each, which suffice however the rows are distributed over groups."""
    tile_size = 2 ** int(math.log2(TILE_SIZE_FACTOR * row_count) / 2)
    tile_size = min(tile_size, MAX_TILE_SIZES.get(get_kernel_backend(), tile_size))
    return (row_count + group_count * (tile_size - 1)) // tile_size, tile_size


def make_tile_layout(row_groups: Int[jax.Array, " rows"], group_count: int) -> TileLayout:
    """Returns the layout of rows whose group indices are `row_groups`."""
    row_count = len(row_groups)
    tile_count, tile_size = compute_tile_shape(row_count, group_count)
    is_in_group = jax.nn.one_hot(row_groups, group_count, dtype=jnp.int32)
    group_tile_counts = -(-is_in_group.sum(0) // tile_size)
    group_stops = jnp.cumsum(group_tile_counts)
    group_start_slots = (group_stops - group_tile_counts) * tile_size
    row_slots = (is_in_group * (group_start_slots + jnp.cumsum(is_in_group, 0) - 1)).sum(1)
    slot_rows = jnp.full(tile_count * tile_size, row_count)
    slot_rows = slot_rows.at[row_slots].set(jnp.arange(row_count), unique_indices=True)
    tile_groups = (jnp.arange(tile_count)[:, None] >= group_stops[:-1]).sum(1)
    return TileLayout(row_slots, slot_rows.reshape(tile_count, tile_size), tile_groups, group_tile_counts)


def grouped_matmul(tiles: Tiles, kernels: Kernels, layout: TileLayout) -> Tiles:
    """Returns each tile times the kernel of its group. The result is unspecified for tiles that hold only padding."""
    if get_kernel_backend() == "tpu":
        tile_count, tile_size, input_width = tiles.shape
        # The last group takes the unused tiles, so that the kernel writes every row of the output and the gradient.
        tile_counts = jnp.bincount(layout.tile_groups, length=len(kernels))
        products = jax.lax.ragged_dot(tiles.reshape(-1, input_width), kernels, tile_counts * tile_size)
        return products.reshape(tile_count, tile_size, -1)
    return _multiply_tiles(tiles, kernels, layout)


@jax.custom_vjp
def _multiply_tiles(tiles: Tiles, kernels: Kernels, layout: TileLayout) -> Tiles:
    return _contract_tiles(tiles, kernels, layout, kernel_axis=1)


def _contract_tiles(tiles: Tiles, kernels: Kernels, layout: TileLayout, kernel_axis: int) -> Tiles:
    """Returns the contraction of each tile's channels with its group's kernel, along `kernel_axis` of `kernels`."""
    if get_kernel_backend() != "cpu":
        return dot_general(tiles, kernels[layout.tile_groups], (((2,), (kernel_axis,)), ((0,), (0,))))

    multiply = multiply_matrices if kernel_axis == 1 else multiply_by_transpose

    def multiply_group(products: Tiles, group: tuple[jax.Array, ...]) -> tuple[Tiles, None]:
        kernel, start, stop = group

        def multiply_tile(index: jax.Array, products: Tiles) -> Tiles:
            return jax.lax.dynamic_update_index_in_dim(products, multiply(tiles[index], kernel), index, 0)

        return jax.lax.fori_loop(start, stop, multiply_tile, products), None

    zeros = jnp.zeros((*tiles.shape[:2], kernels.shape[3 - kernel_axis]), tiles.dtype)
    # XLA copies a kernel to slice it, so the outer loop is over the groups.
    return jax.lax.scan(multiply_group, zeros, (kernels, *_get_group_tile_ranges(layout)))[0]


def _get_group_tile_ranges(layout: TileLayout) -> tuple[Int[jax.Array, " groups"], Int[jax.Array, " groups"]]:
    """Returns the start and the stop of each group's tile indices."""
    stops = jnp.cumsum(layout.group_tile_counts)
    return stops - layout.group_tile_counts, stops


def _multiply_tiles_fwd(tiles: Tiles, kernels: Kernels, layout: TileLayout) -> tuple[Tiles, tuple]:
    return _multiply_tiles(tiles, kernels, layout), (tiles, kernels, layout)


def _multiply_tiles_bwd(residuals: tuple, cotangents: Tiles) -> tuple[Tiles, Kernels, None]:
    """Returns the VJP. Autodiff would save a kernel for each tile, and sum the kernel gradients in half precision."""
    tiles, kernels, layout = residuals
    tile_gradients = _contract_tiles(cotangents, kernels, layout, kernel_axis=2)
    if get_kernel_backend() != "cpu":
        is_in_group = jax.nn.one_hot(layout.tile_groups, len(kernels), dtype=kernels.dtype)
        return tile_gradients, jnp.einsum("tg,tio->gio", is_in_group, tiles.mT @ cotangents), None

    def accumulate_tile(index: jax.Array, gradient: jax.Array) -> jax.Array:
        return gradient + jnp.einsum("ri,ro->io", tiles[index], cotangents[index], preferred_element_type=jnp.float32)

    def compute_group_gradient(tile_range: tuple[jax.Array, jax.Array]) -> jax.Array:
        zeros = jnp.zeros(kernels.shape[1:], jnp.float32)
        return jax.lax.fori_loop(*tile_range, accumulate_tile, zeros).astype(kernels.dtype)

    return tile_gradients, jax.lax.map(compute_group_gradient, _get_group_tile_ranges(layout)), None


_multiply_tiles.defvjp(_multiply_tiles_fwd, _multiply_tiles_bwd)
