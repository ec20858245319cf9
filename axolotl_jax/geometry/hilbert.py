"""Spatial sorting: groups points into compact tiles by their order along a Hilbert curve."""

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, UInt32

from axolotl_jax.arrays import Array
from axolotl_jax.geometry.platform_dispatch import (
    compute_prefix_sums,
    dispatch_by_platform,
    gather_rows,
    set_row,
    take_row,
)

BITS_PER_AXIS = 10
# The (shift, mask) pairs that insert two zero bits between those of a 10-bit number.
SPREAD_STEPS = ((16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249))
RADIX_BITS = 15
# Up to this many keys, the radix sort does not repay its compilation time.
MAX_BUILTIN_SORT_SIZE = 4096


def make_hilbert_tiles(
    points: Float[Array, "points 3"], tile_count: int, tile_size: int
) -> tuple[Float[jax.Array, "tiles 3 tile_size"], Int[jax.Array, "tiles tile_size"]]:
    """Sorts `points` along a Hilbert curve, and splits them into `tile_count` tiles of `tile_size` points.

    Returns:
        `(tiles, indices)`, where `indices` index `points`. Padding repeats the last point.
    """
    indices = radix_argsort(_compute_hilbert_keys(points))
    indices = jnp.pad(indices, (0, tile_count * tile_size - len(points)), mode="edge").reshape(tile_count, tile_size)
    return gather_rows(points, indices.ravel()).reshape(tile_count, tile_size, 3).swapaxes(1, 2), indices


def radix_argsort(keys: UInt32[jax.Array, " keys"]) -> Int[jax.Array, " keys"]:
    """Returns the stable argsort of `keys`, which must be below 2³⁰.

    On a CPU it is a radix sort, which is ten times as fast as XLA's sort for a million keys.
    """
    if len(keys) <= MAX_BUILTIN_SORT_SIZE:
        return jnp.argsort(keys)
    return jax.lax.platform_dependent(keys, cpu=_radix_argsort_on_cpu, default=jnp.argsort)


def _compute_hilbert_keys(points: Float[Array, "points 3"]) -> UInt32[jax.Array, " points"]:
    """Returns the Hilbert index of each of `points`, by Skilling's transform (2004), from the coarsest level down."""
    # Outliers are clipped. A grid that extended to a distant outlier would put all other points in one cell.
    sample = jnp.sort(points[:: max(len(points) // 128, 1)], 0)
    lower_quantile = sample[len(sample) // 50]
    upper_quantile = sample[-1 - len(sample) // 50]
    margin = (upper_quantile - lower_quantile).max()
    coordinates = jnp.clip(points, lower_quantile - margin, upper_quantile + margin).T
    # The barrier keeps XLA from reducing over the strided axis of `points`, which is several times slower.
    coordinates = jax.lax.optimization_barrier(coordinates)
    origin = coordinates.min(1, keepdims=True)
    extent = jnp.maximum((coordinates.max(1, keepdims=True) - origin).max(), 1e-30)
    cells = ((coordinates - origin) / extent * (2**BITS_PER_AXIS - 1)).astype(jnp.uint32)
    x, y, z = map(_spread_bits, cells)

    def transform_level(level: jax.Array, code: jax.Array) -> jax.Array:
        # The transform acts on the interleaved coordinates, in which it leaves the Gray code of the index.
        z_shift = (3 * (BITS_PER_AXIS - 1 - level)).astype(jnp.uint32)
        low_x_bits = (((jnp.uint32(1) << z_shift) - 1) & SPREAD_STEPS[-1][1]) << 2
        for axis in range(3):
            differing_bits = (code ^ code << axis) & low_x_bits
            is_set = (code >> z_shift + 2 - axis) & 1
            code ^= jnp.where(is_set, low_x_bits, differing_bits | differing_bits >> axis)
        return code

    keys = jax.lax.fori_loop(0, BITS_PER_AXIS - 1, transform_level, x << 2 | y << 1 | z)
    for shift in (1, 2, 4, 8, 16):  # Gray code to binary
        keys ^= keys >> shift
    return keys


def _spread_bits(values: UInt32[jax.Array, " points"]) -> UInt32[jax.Array, " points"]:
    """Returns `values` with bit i moved to bit 3i."""
    for shift, mask in SPREAD_STEPS:
        values = (values | values << shift) & mask
    return values


def _radix_argsort_on_cpu(keys: UInt32[jax.Array, " keys"]) -> Int[jax.Array, " keys"]:
    """Returns the argsort of `keys` by two counting-sort passes, least significant digit first."""

    def sort_by_digit(pass_index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        keys, indices = state
        digits = (keys >> pass_index * RADIX_BITS) % 2**RADIX_BITS
        counts, ranks = dispatch_by_platform(_count_digits, _count_digits, digits)
        destinations = gather_rows(compute_prefix_sums(counts) - counts, digits) + ranks

        def permute_values(values: jax.Array) -> jax.Array:
            return (
                jnp.zeros_like(values)
                .at[destinations]
                .set(values, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False)
            )

        return permute_values(keys), permute_values(indices)

    return jax.lax.fori_loop(0, 2, sort_by_digit, (keys.astype(jnp.int32), jnp.arange(len(keys))))[1]


def _count_digits(digits: Int[jax.Array, " keys"]) -> tuple[Int[jax.Array, " radix"], Int[jax.Array, " keys"]]:
    """Returns `(counts, ranks)`: the histogram of `digits`, and for each element the number of equal ones before it."""

    def count_digit(state: tuple[jax.Array, ...], next_digit: jax.Array) -> tuple[tuple[jax.Array, ...], jax.Array]:
        # Each iteration reads the count for the next one. Reading before writing would make XLA copy the histogram.
        counts, digit, rank = state
        counts = set_row(counts, digit, rank + 1)
        return (counts, next_digit, take_row(counts, next_digit)), rank

    initial_state: tuple[jax.Array, ...] = (jnp.zeros(2**RADIX_BITS, jnp.int32), digits[0], jnp.int32(0))
    (counts, *_), ranks = jax.lax.scan(count_digit, initial_state, jnp.roll(digits, -1))
    return counts, ranks
