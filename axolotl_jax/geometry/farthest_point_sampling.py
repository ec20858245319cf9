"""Exact farthest-point sampling (FPS).

On a CPU, each new point updates only the tiles whose distances it can reduce. On an accelerator, each iteration
selects many points.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from axolotl_jax.arrays import Array
from axolotl_jax.geometry.hilbert import make_hilbert_tiles
from axolotl_jax.geometry.platform_dispatch import (
    dispatch_by_platform,
    fuse_cpu_kernel,
    reduce_in_kernel,
    set_row,
    take_row,
)
from axolotl_jax.geometry.vectors import compute_squared_box_distance, compute_squared_norm, to_ordered_bits
from axolotl_jax.trace_cache import jit_with_trace_cache

TILE_SIZE = 256
# The number of points that an accelerator considers in one iteration.
MAX_CANDIDATE_COUNT = 512


class _SamplingTiles(NamedTuple):
    points: Float[jax.Array, "tiles 3 tile_size"]
    lower_bounds: Float[jax.Array, "3 tiles"]
    upper_bounds: Float[jax.Array, "3 tiles"]
    squared_distances: Float[jax.Array, "tiles tile_size"]  # to the nearest selected point


@partial(jit_with_trace_cache, static_argnames="count")
def farthest_points(
    points: Float[Array, "points 3"], count: int, valid: Bool[Array, " points"] | None = None
) -> Int[jax.Array, " count"]:
    """Selects `count` of `points` by farthest-point sampling, starting at the first valid point.

    Args:
        points: The point cloud.
        count: The number of points to select, at most `len(points)`.
        valid: An optional mask of the points that may be selected.

    Returns:
        Indices into `points`, each of the point farthest from those before it. Indices repeat once every distinct
        valid point has been selected.
    """
    if count > len(points):
        raise ValueError(f"count must be at most the number of points ({len(points)}), got {count}")
    points = jnp.asarray(points, jnp.float32)
    first_index = jnp.int32(0)
    if valid is not None:
        # Invalid points become copies of the first point, so that they are never the farthest.
        first_index = jnp.argmax(valid)
        points = jnp.where(valid[:, None], points, points[first_index])
    tile_count = -(-len(points) // TILE_SIZE)
    tile_points, point_indices = make_hilbert_tiles(points, tile_count, TILE_SIZE)
    squared_distances = compute_squared_norm(tile_points.swapaxes(0, 1) - points[first_index][:, None, None])
    tiles = _SamplingTiles(tile_points, tile_points.min(2).T, tile_points.max(2).T, squared_distances)
    sample_serially = partial(_sample_serially, count - 1)
    sample_in_batches = partial(_sample_in_batches, count - 1)
    # XLA unrolls a loop of one iteration, and then aborts on the fused CPU kernel.
    if count > 2 and tile_count > 1:
        selected_indices = dispatch_by_platform(sample_serially, sample_in_batches, tiles)
    else:
        selected_indices = sample_in_batches(tiles)
    indices = jnp.concatenate([first_index[None], point_indices.ravel()[selected_indices]])
    if valid is None:
        return indices
    return jnp.where(jnp.asarray(valid)[indices], indices, first_index)


def _sample_in_batches(count: int, tiles: _SamplingTiles) -> Int[jax.Array, " count"]:
    """Returns `count` flat indices into `tiles`. Each iteration accepts every candidate that is provably next."""
    points = tiles.points.swapaxes(0, 1).reshape(3, -1)
    candidate_count = min(MAX_CANDIDATE_COUNT, tiles.squared_distances.size)
    precedes = jnp.tri(candidate_count, k=-1, dtype=bool)

    def select_batch(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        selected_count, selected_indices, squared_distances = state
        candidate_distances, candidate_indices = jax.lax.top_k(squared_distances, candidate_count)
        candidates = points[:, candidate_indices]
        pair_distances = jnp.where(
            precedes, compute_squared_norm(candidates[:, :, None] - candidates[:, None]), jnp.inf
        )
        # A candidate that is far from all preceding candidates keeps its distance when they are selected. It is next
        # unless a preceding candidate that is not independent may still be farther.
        is_independent = pair_distances.min(1) >= candidate_distances
        distances_to_independent = jnp.where(is_independent, pair_distances, jnp.inf).min(1)
        dependent_bounds = jnp.where(is_independent, 0, jnp.minimum(candidate_distances, distances_to_independent))
        is_accepted = is_independent & (candidate_distances >= jax.lax.cummax(dependent_bounds))
        is_accepted = is_accepted.at[0].set(True)  # This guarantees progress, even if the distances are NaN.
        destinations = jnp.where(is_accepted, selected_count + jnp.cumsum(is_accepted) - 1, count)
        selected_indices = selected_indices.at[destinations].set(candidate_indices, mode="drop")
        new_points = jnp.where(is_accepted, candidates, candidates[:, :1])
        new_distances = compute_squared_norm(points[:, None] - new_points[:, :, None]).min(0)
        return selected_count + is_accepted.sum(), selected_indices, jnp.minimum(squared_distances, new_distances)

    initial_state: tuple[jax.Array, ...] = (
        jnp.int32(0),
        jnp.zeros(max(count, 1), jnp.int32),
        tiles.squared_distances.ravel(),
    )
    return jax.lax.while_loop(lambda state: state[0] < count, select_batch, initial_state)[1][:count]


def _sample_serially(count: int, tiles: _SamplingTiles) -> Int[jax.Array, " count"]:
    """Returns `count` flat indices into `tiles`, one per iteration, skipping tiles that the new point cannot affect."""

    def select_point(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        distance_bits, tile_maxima = state
        farthest_tile = _find_first_true(tile_maxima == reduce_in_kernel(jnp.maximum, tile_maxima))
        is_farthest = take_row(distance_bits, farthest_tile) == take_row(tile_maxima, farthest_tile)
        index_in_tile = _find_first_true(is_farthest)
        point = jax.lax.dynamic_slice(
            tiles.points, (farthest_tile, 0, index_in_tile), (1, 3, 1), allow_negative_indices=False
        )[0]
        box_distances = compute_squared_box_distance(point, tiles.lower_bounds, tiles.upper_bounds)
        is_affected = to_ordered_bits(box_distances) < tile_maxima

        def update_tile(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
            tile_index, distance_bits, tile_maxima = state
            new_bits = to_ordered_bits(compute_squared_norm(take_row(tiles.points, tile_index) - point))
            tile_bits = jnp.minimum(take_row(distance_bits, tile_index), new_bits)
            distance_bits = set_row(distance_bits, tile_index, tile_bits)
            tile_maximum = reduce_in_kernel(jnp.maximum, take_row(distance_bits, tile_index))
            next_tile_index = _find_first_true(is_affected & (jnp.arange(len(tile_maxima)) > tile_index))
            return next_tile_index, distance_bits, set_row(tile_maxima, tile_index, tile_maximum)

        initial_state = (_find_first_true(is_affected), *state)
        state = jax.lax.while_loop(lambda state: state[0] < len(tile_maxima), update_tile, initial_state)[1:]
        return state, farthest_tile * TILE_SIZE + index_in_tile

    distance_bits = to_ordered_bits(tiles.squared_distances)
    tile_maxima = reduce_in_kernel(jnp.maximum, distance_bits.T)
    return jax.lax.scan(fuse_cpu_kernel(select_point), (distance_bits, tile_maxima), length=count)[1]


def _find_first_true(mask: Bool[jax.Array, " length"]) -> Int[jax.Array, ""]:
    """Returns the index of the first True in `mask`, or `len(mask)` if there is none."""
    return reduce_in_kernel(jnp.minimum, jnp.where(mask, jnp.arange(len(mask)), len(mask)))
