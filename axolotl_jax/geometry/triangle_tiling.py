"""Iteration over the grid tiles in each triangle's bounding box, in batches of a fixed size.

The rasterizer and the distance field both use it. Their cost is then proportional to the area that the triangles
cover, and all meshes of one bucket size share a compiled program.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from axolotl_jax.arrays import Array, get_bucket_size, pad_rows
from axolotl_jax.geometry.platform_dispatch import call_with_platform_batch_size, compute_prefix_sums, gather_rows

# The limit bounds memory, and keeps the number of (face, tile) pairs within int32.
MAX_FACES_PER_BATCH = 16_384


def split_into_face_batches(
    triangles: Float[Array, "faces 3 3"],
) -> list[tuple[int, Float[np.ndarray, "bucket_size 3 3"], int]]:
    """Splits `triangles` into zero-padded float32 batches of equal size.

    Returns:
        `(first_face_index, padded_triangles, face_count)` for each batch. `face_count` excludes the padding.
    """
    batch_size = min(get_bucket_size(len(triangles)), MAX_FACES_PER_BATCH)
    batches = []
    for start in range(0, len(triangles), batch_size):
        batch = np.asarray(triangles[start : start + batch_size], np.float32)
        batches.append((start, pad_rows(batch, batch_size), len(batch)))
    return batches


def fold_over_tiles[State](
    update_state: Callable[[State, Int[jax.Array, " batch"], list[Int[jax.Array, " batch"]]], State],
    state: State,
    min_tiles: Sequence[Int[jax.Array, " faces"]],
    max_tiles: Sequence[Int[jax.Array, " faces"]],
    active_mask: Bool[jax.Array, " faces"],
    cpu_batch_size: int,
) -> State:
    """Returns `state` after applying `update_state` to every (face, tile) pair, in ascending face order.

    Args:
        update_state: Maps `(state, face_indices, tile_coordinates)` to the new state. It must be idempotent for each
            pair, because the last batch is padded with repeats.
        state: The initial state.
        min_tiles: The coordinates of each face's first tile, one array per axis.
        max_tiles: The coordinates of each face's last tile, inclusive.
        active_mask: The faces to visit.
        cpu_batch_size: The number of pairs for each call of `update_state` on a CPU.
    """
    extents = [jnp.maximum(last - first + 1, 0) for first, last in zip(min_tiles, max_tiles, strict=True)]
    tile_counts = jnp.where(active_mask, math.prod(extents), 0)
    face_count = len(tile_counts)
    # Faces without tiles are removed, so that a batch of pairs spans at most `batch_size` faces.
    destinations = jnp.where(tile_counts, compute_prefix_sums(jnp.minimum(tile_counts, 1)) - 1, face_count)
    sentinel = jnp.iinfo(tile_counts.dtype).max

    def compact_faces(values: jax.Array, fill_value: int) -> jax.Array:
        return jnp.full(face_count, fill_value).at[destinations].set(values, mode="drop", wrap_negative_indices=False)

    cumulative_counts = compute_prefix_sums(tile_counts)
    pair_count = cumulative_counts[-1]
    active_faces = compact_faces(jnp.arange(face_count), 0)
    pair_ends = compact_faces(cumulative_counts, sentinel)

    def process_all_batches(batch_size: int, state: State) -> State:
        pair_starts = jnp.concatenate([jnp.zeros(1, int), pair_ends, jnp.full(batch_size, sentinel)])

        def process_batch(batch_index: jax.Array, carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
            # A rank is an index into `active_faces`.
            first_rank, state = carry
            first_pair = batch_index * batch_size
            face_boundaries = jax.lax.dynamic_slice_in_dim(pair_starts, first_rank + 1, batch_size) - first_pair
            is_face_start = jnp.zeros(batch_size, int).at[face_boundaries].set(1, mode="drop")
            ranks = first_rank + compute_prefix_sums(is_face_start)
            pair_indices = first_pair + jnp.arange(batch_size)
            is_valid = pair_indices < pair_count
            valid_ranks = jnp.where(is_valid, ranks, ranks[0])
            face_indices = gather_rows(active_faces, valid_ranks)
            flat_offsets = jnp.where(is_valid, pair_indices, first_pair) - gather_rows(pair_starts, valid_ranks)
            tiles = []
            for first_tiles, face_extents in zip(min_tiles, extents, strict=True):
                extent = gather_rows(face_extents, face_indices)
                tiles.append(gather_rows(first_tiles, face_indices) + jax.lax.rem(flat_offsets, extent))
                flat_offsets = jax.lax.div(flat_offsets, extent)
            return ranks[-1], update_state(state, face_indices, tiles)

        return jax.lax.fori_loop(0, -(-pair_count // batch_size), process_batch, (0, state))[1]

    return call_with_platform_batch_size(process_all_batches, cpu_batch_size, state)
