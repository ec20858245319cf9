"""Exact nearest neighbors, by traversing a bounding volume hierarchy (BVH) with one tile of queries at a time.

The BVH is an implicit binary tree: node 1 is the root, node n has children 2n and 2n + 1, and the leaves are tiles of
points in Hilbert order. Traversal therefore needs no stack. An accelerator instead searches one level of the same
tree, in large batches. Every function here works under `jit` and `vmap`.

The distances of `nearest` and `compute_bidirectional_distances` are differentiable. The neighbor is locally constant,
so their derivatives need only its index, and the search itself is never differentiated.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.arrays import Array
from axolotl_jax.geometry.hilbert import make_hilbert_tiles
from axolotl_jax.geometry.platform_dispatch import (
    dispatch_by_platform,
    fuse_cpu_kernel,
    gather_rows,
    get_thread_count,
    map_in_threads,
    take_row,
)
from axolotl_jax.geometry.vectors import compute_squared_box_distance, compute_squared_norm, to_ordered_bits
from axolotl_jax.trace_cache import jit_with_trace_cache, register_output_type

TILE_SIZE = 32
# With fewer tiles, a second thread does not repay the compilation of another program.
MIN_TILES_PER_THREAD = 2048
# In units in the last place. Two computations of one distance differ by far less.
MAX_EXCESS_BITS = 2**20
# An accelerator compares a block of query tiles with a subtree of leaves, for many blocks in parallel.
LEAVES_PER_SUBTREE = 32
TILES_PER_BLOCK = 4
BLOCKS_PER_BATCH = 8192

# (distances, indices)
type Neighbors = tuple[Float[jax.Array, " queries"], Int[jax.Array, " queries"]]
# (squared distances, indices of the leaves that contain the neighbors)
type _NearestLeaves = tuple[Float[jax.Array, "*tiles tile_size"], Int[jax.Array, "*tiles tile_size"]]


@register_output_type
class PointTiles(NamedTuple):
    """A point cloud in Hilbert order, split into tiles of `TILE_SIZE` points."""

    points: Float[jax.Array, "tiles 3 tile_size"]
    indices: Int[jax.Array, "tiles tile_size"]  # into the original point cloud

    # The return type is quoted, because `jit` reads the annotations before the class exists.
    @staticmethod
    @jit_with_trace_cache
    def from_points(points: Float[Array, "points 3"]) -> "PointTiles":
        """Returns the tiles of `points`, which must not be empty."""
        if not len(points):
            raise ValueError("points must contain at least 1 point, got 0")
        tile_count = -(-len(points) // TILE_SIZE)
        return PointTiles(*make_hilbert_tiles(points.astype(jnp.float32), tile_count, TILE_SIZE))


class BoundingVolumeHierarchy(NamedTuple):
    """An implicit binary tree of axis-aligned boxes over tiles of points."""

    leaves: PointTiles
    boxes: Float[jax.Array, "nodes 2 3 1"]  # each node's lower corner and negated upper corner

    @staticmethod
    def from_tiles(leaves: PointTiles) -> BoundingVolumeHierarchy:
        """Returns the BVH that has one leaf for each tile of `leaves`."""
        return BoundingVolumeHierarchy(leaves, _compute_node_boxes(leaves.points))


@jax.custom_jvp
def nearest(queries: Float[Array, "queries 3"], points: Float[Array, "points 3"]) -> Neighbors:
    """Returns `(distances, indices)` of the exact nearest neighbor in `points` of each of `queries`.

    The distances are differentiable in both arguments. The gradient of a zero distance is zero.
    """
    if len(queries) + len(points) < MIN_TILES_PER_THREAD * TILE_SIZE * 2 or not len(queries):
        return _find_nearest_single_threaded(queries, points)
    query_tiles, leaves = map_in_threads(PointTiles.from_points, (queries, points))
    return query_bvh(BoundingVolumeHierarchy.from_tiles(leaves), query_tiles, len(queries))


@nearest.defjvp
def _differentiate_nearest(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Neighbors, Any]:
    _, indices = nearest(*primals)
    distances, distance_tangents = jax.jvp(
        lambda queries, points: _compute_pair_distances(queries, jnp.asarray(points)[indices]), primals, tangents
    )
    return (distances, indices), (distance_tangents, np.zeros(indices.shape, jax.dtypes.float0))


@jax.custom_jvp
def compute_bidirectional_distances(
    first: Float[Array, "n 3"], second: Float[Array, "m 3"]
) -> list[Float[jax.Array, " n_or_m"]]:
    """Returns the nearest-neighbor distances from `first` to `second`, and those from `second` to `first`.

    Each array is in Hilbert order, not in input order. Each point cloud is sorted only once.
    """
    tiles = map_in_threads(PointTiles.from_points, (first, second))
    return map_in_threads(_compute_distances, tiles[::-1], tiles, (len(first), len(second)))


@compute_bidirectional_distances.defjvp
def _differentiate_bidirectional_distances(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    tiles = [PointTiles.from_points(jax.lax.stop_gradient(points)) for points in primals]

    def compute_distances(queries: Array, points: Array, query_tiles: PointTiles, leaves: PointTiles) -> jax.Array:
        _, indices = _query_chunk(BoundingVolumeHierarchy.from_tiles(leaves), query_tiles, 0, len(query_tiles.points))
        pair_distances = _compute_pair_distances(
            jnp.asarray(queries)[query_tiles.indices.ravel()], jnp.asarray(points)[indices.ravel()]
        )
        return pair_distances[: len(queries)]

    def compute_both_directions(*clouds: Array) -> list[jax.Array]:
        return list(map(compute_distances, clouds, clouds[::-1], tiles, tiles[::-1], strict=True))

    return jax.jvp(compute_both_directions, primals, tangents)


def query_bvh(bvh: BoundingVolumeHierarchy, queries: PointTiles, query_count: int) -> Neighbors:
    """Returns the result of `nearest`, for a prebuilt `bvh` and the tiles `queries` of `query_count` points."""
    tile_count = len(queries.points)
    chunk_count = max(min(get_thread_count(bvh, queries), tile_count // MIN_TILES_PER_THREAD), 1)
    chunk_size = -(-tile_count // chunk_count)
    chunks = map_in_threads(
        _query_chunk, [bvh] * chunk_count, [queries] * chunk_count, range(chunk_count), [chunk_size] * chunk_count
    )
    return _restore_query_order(chunks, queries.indices, query_count)


def _compute_pair_distances(first: Float[Array, "n 3"], second: Float[Array, "n 3"]) -> Float[jax.Array, " n"]:
    """Returns the distance between each pair of points, with a zero gradient instead of NaN where they coincide."""
    squared_distances = compute_squared_norm((jnp.asarray(first, jnp.float32) - jnp.asarray(second, jnp.float32)).T)
    is_zero = squared_distances == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squared_distances)))


@jit_with_trace_cache
def _find_nearest_single_threaded(queries: Float[Array, "queries 3"], points: Float[Array, "points 3"]) -> Neighbors:
    bvh = BoundingVolumeHierarchy.from_tiles(PointTiles.from_points(points))
    if not len(queries):
        return jnp.zeros(0), jnp.zeros(0, jnp.int32)
    return query_bvh(bvh, PointTiles.from_points(queries), len(queries))


@partial(jax.jit, static_argnums=2)
def _compute_distances(leaves: PointTiles, queries: PointTiles, query_count: int) -> Float[jax.Array, " queries"]:
    squared_distances, _ = _find_nearest_leaves(BoundingVolumeHierarchy.from_tiles(leaves), queries.points)
    return jnp.sqrt(squared_distances.ravel()[:query_count])


@partial(jit_with_trace_cache, static_argnames="chunk_size")
def _query_chunk(
    bvh: BoundingVolumeHierarchy, queries: PointTiles, chunk_index: int, chunk_size: int
) -> tuple[Float[jax.Array, "chunk_size tile_size"], Int[jax.Array, "chunk_size tile_size"]]:
    """Returns `(distances, indices)` for the chunk `chunk_index` of `queries`, which has `chunk_size` tiles."""
    query_tiles = queries.points.take(chunk_index * chunk_size + jnp.arange(chunk_size), 0, mode="clip")
    squared_distances, leaf_indices = _find_nearest_leaves(bvh, query_tiles)
    offsets = [bvh.leaves.points[leaf_indices, axis] - query_tiles[:, axis, :, None] for axis in range(3)]
    # `argmin` is not vectorized on a CPU, so the index goes into the low bits of an integer whose minimum is taken.
    excess_bits = to_ordered_bits(compute_squared_norm(offsets)) - to_ordered_bits(squared_distances)[..., None]
    keys = excess_bits.clip(-MAX_EXCESS_BITS, MAX_EXCESS_BITS) * TILE_SIZE + jnp.arange(TILE_SIZE)
    flat_indices = leaf_indices * TILE_SIZE + (keys.min(-1) & TILE_SIZE - 1)
    return jnp.sqrt(squared_distances), gather_rows(bvh.leaves.indices.ravel(), flat_indices)


@partial(jit_with_trace_cache, static_argnames="query_count")
def _restore_query_order(
    chunks: list[tuple[jax.Array, jax.Array]], query_indices: Int[jax.Array, "tiles tile_size"], query_count: int
) -> Neighbors:
    """Returns the results of `_query_chunk`, concatenated and permuted from Hilbert order to input order."""
    permutation = query_indices.ravel()[:query_count]
    inverse = jnp.zeros(query_count, jnp.int32).at[permutation].set(jnp.arange(query_count), unique_indices=True)
    distances, indices = (jnp.concatenate(arrays).ravel()[inverse] for arrays in zip(*chunks, strict=True))
    return distances, indices


@jit_with_trace_cache
def _compute_node_boxes(leaves: Float[jax.Array, "leaves 3 tile_size"]) -> Float[jax.Array, "nodes 2 3 1"]:
    # The upper corner is negated, so that both corners are minima. Padding leaves get empty boxes.
    padding_count = (1 << (len(leaves) - 1).bit_length()) - len(leaves)
    leaf_boxes = jnp.stack([leaves.min(2), -leaves.max(2)], 1)
    levels = [jnp.pad(leaf_boxes, ((0, padding_count), (0, 0), (0, 0)), constant_values=jnp.inf)]
    while len(levels[0]) > 1:
        levels.insert(0, jnp.minimum(levels[0][::2], levels[0][1::2]))
    return jnp.concatenate([levels[0], *levels])[..., None]


def _find_nearest_leaves(
    bvh: BoundingVolumeHierarchy, query_tiles: Float[jax.Array, "tiles 3 tile_size"]
) -> _NearestLeaves:
    """Returns each query's squared distance to its nearest neighbor, and the index of that neighbor's leaf."""
    return dispatch_by_platform(_search_serially, _search_in_batches, bvh.leaves.points, bvh.boxes, query_tiles)


def _search_serially(
    leaves: Float[jax.Array, "leaves 3 tile_size"],
    boxes: Float[jax.Array, "nodes 2 3 1"],
    query_tiles: Float[jax.Array, "tiles 3 tile_size"],
) -> _NearestLeaves:
    """The CPU search. Each tile starts at the previous tile's last leaf, a far better start than a descent finds."""

    def search_tile(start_leaf: jax.Array, queries: jax.Array) -> tuple[jax.Array, _NearestLeaves]:
        squared_distances, leaf_indices = _traverse_bvh(leaves, boxes, queries, start_leaf)
        return leaf_indices[-1], (squared_distances, leaf_indices)

    return jax.lax.scan(fuse_cpu_kernel(search_tile), jnp.int32(0), query_tiles)[1]


def _search_in_batches(
    leaves: Float[jax.Array, "leaves 3 tile_size"],
    boxes: Float[jax.Array, "nodes 2 3 1"],
    query_tiles: Float[jax.Array, "tiles 3 tile_size"],
) -> _NearestLeaves:
    """The accelerator search. Each iteration compares a block of queries with its nearest unvisited subtree."""
    subtree_size = min(LEAVES_PER_SUBTREE, len(boxes) // 2)
    subtrees = _merge_tiles(leaves, subtree_size)
    first_node = len(boxes) // 2 // subtree_size
    lower, negated_upper = boxes[first_node : first_node + len(subtrees), :, :, 0].transpose(1, 2, 0)

    def search_block(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        def visit_nearest_subtree(state: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
            box_distances, best_distances, leaf_indices = state
            subtree_index = box_distances.argmin()
            pair_distances = compute_squared_norm(subtrees[subtree_index][:, :, None] - block[:, None])
            leaf_indices = jnp.where(
                pair_distances.min(0) < best_distances,
                subtree_index * subtree_size + pair_distances.argmin(0) // TILE_SIZE,
                leaf_indices,
            )
            box_distances = box_distances.at[subtree_index].set(jnp.inf)
            return box_distances, jnp.minimum(pair_distances.min(0), best_distances), leaf_indices

        # The distance between two boxes equals that from the block's lower corner to the subtree's box, extended
        # downward by the block's extent. All distances here are squared.
        block_lower = jnp.nanmin(block, 1, keepdims=True)
        block_upper = jnp.nanmax(block, 1, keepdims=True)
        box_distances = compute_squared_box_distance(block_lower, lower - (block_upper - block_lower), -negated_upper)
        initial_state = (box_distances, jnp.full_like(block[0], jnp.inf), jnp.zeros_like(block[0], jnp.int32))
        return jax.lax.while_loop(
            lambda state: state[0].min() < jnp.nanmax(state[1]), visit_nearest_subtree, initial_state
        )[1:]

    blocks = _merge_tiles(query_tiles, TILES_PER_BLOCK)
    squared_distances, leaf_indices = jax.lax.map(search_block, blocks, batch_size=min(BLOCKS_PER_BATCH, len(blocks)))
    return (
        squared_distances.reshape(-1, TILE_SIZE)[: len(query_tiles)],
        leaf_indices.reshape(-1, TILE_SIZE)[: len(query_tiles)].clip(max=len(leaves) - 1),
    )


def _merge_tiles(
    tiles: Float[jax.Array, "tiles 3 tile_size"], group_size: int
) -> Float[jax.Array, "groups 3 group_points"]:
    """Returns the points of each `group_size` consecutive `tiles`. Padding repeats the last tile."""
    tiles = jnp.pad(tiles, ((0, -len(tiles) % group_size), (0, 0), (0, 0)), "edge")
    return tiles.reshape(-1, group_size, 3, TILE_SIZE).swapaxes(1, 2).reshape(-1, 3, group_size * TILE_SIZE)


def _traverse_bvh(
    leaves: Float[jax.Array, "leaves 3 tile_size"],
    boxes: Float[jax.Array, "nodes 2 3 1"],
    queries: Float[jax.Array, "3 tile_size"],
    start_leaf: Int[jax.Array, ""],
) -> _NearestLeaves:
    """Searches for one tile of `queries`, depth first, visiting the side of `start_leaf` first to prune early."""
    first_leaf_node = len(boxes) // 2

    def visit_leaf(leaf_index: jax.Array, best_bits: jax.Array, leaf_indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        offsets = take_row(leaves, leaf_index)[:, :, None] - queries[:, None, :]
        distance_bits = to_ordered_bits(compute_squared_norm(offsets)).min(0)
        return jnp.minimum(distance_bits, best_bits), jnp.where(distance_bits < best_bits, leaf_index, leaf_indices)

    def visit_node(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # `cursor` runs through the nodes in preorder, and 0 ends the traversal. XOR with the path to `start_leaf`
        # reorders each node's children.
        cursor, best_bits, leaf_indices = state
        height = jax.lax.clz(cursor) - jax.lax.clz(first_leaf_node)
        node = cursor ^ (start_leaf >> height)
        lower, negated_upper = take_row(boxes, node)
        box_distance_bits = to_ordered_bits(compute_squared_box_distance(queries, lower, -negated_upper))
        may_improve = (box_distance_bits - best_bits).min() < 0
        best_bits, leaf_indices = jax.lax.cond(
            may_improve & (height == 0),
            visit_leaf,
            lambda _, *unchanged: unchanged,
            node - first_leaf_node,
            best_bits,
            leaf_indices,
        )
        next_subtree = (cursor + 1) >> jax.lax.population_count(cursor & ~(cursor + 1))
        cursor = jnp.where(may_improve & (height > 0), 2 * cursor, jnp.where(next_subtree == 1, 0, next_subtree))
        return cursor, best_bits, leaf_indices

    infinity_bits = to_ordered_bits(jnp.full(TILE_SIZE, jnp.inf, jnp.float32))
    initial_state: tuple[jax.Array, ...] = (jnp.int32(first_leaf_node), infinity_bits, jnp.full(TILE_SIZE, start_leaf))
    _, best_bits, leaf_indices = jax.lax.while_loop(lambda state: state[0] > 0, visit_node, initial_state)
    return jax.lax.bitcast_convert_type(best_bits, jnp.float32), leaf_indices
