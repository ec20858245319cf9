"""Local attention between tokens that have 3D positions. The paper's model does not use it.

The latent tokens of an *anchored* network lie on a fixed grid of anchors. An object then has one latent in one token
order, and attention is translation equivariant, so what a small network learns at one position holds at all others.
There are two mechanisms:

- a Gaussian distance bias on the logits, with one bandwidth per head (the `reach` fields of the configs);
- a 3D rotary position embedding (RoPE) on queries, keys and values, so that each value is read together with its
  position relative to the query.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Array, exact_einsum
from axolotl_jax.models.backend import get_kernel_backend

# The logit of a zero-valued key that every query attends to. It equals the bias of a key about three bandwidths away.
# Without it, the softmax of a query with no nearby key would give distant keys the weight of close ones.
ATTENTION_SINK_LOGIT = -4.0

# The increments of the R2 low-discrepancy sequence.
R2_INCREMENTS = (0.7548776662, 0.5698402910)
COSINE_TAYLOR_DEGREE = 14


class TokenPositions(NamedTuple):
    """The position of each token: a point or, given a unit direction, the line through that point."""

    points: Float[Array, "#batch tokens 3"]
    directions: Float[Array, "#batch tokens 3"] | None = None


def make_anchor_grid(anchor_count: int) -> Float[np.ndarray, "1 anchors 3"]:
    """Returns the cell centers of a cubic grid of `anchor_count` cells over [-1, 1]³."""
    grid_size = round(anchor_count ** (1 / 3))
    cell_indices = np.indices((grid_size,) * 3).reshape(3, -1).T[None]
    return ((cell_indices + 0.5) * 2 / grid_size - 1).astype(np.float32)


def concatenate_mirrored_tokens(
    tokens: Float[jax.Array, "batch anchors width"],
) -> Float[jax.Array, "batch anchors 5*width"]:
    """Returns each anchor's token, concatenated with those of its four symmetric anchors.

    These are its reflections in the three coordinate planes and its rotation by 180° about +Y. Many objects are
    symmetric, and local attention would be slow to learn that.
    """
    grid_size = round(tokens.shape[1] ** (1 / 3))
    grid = tokens.reshape(len(tokens), grid_size, grid_size, grid_size, -1)
    flipped_grids = [jnp.flip(grid, axes) for axes in ((), (1,), (2,), (3,), (1, 3))]
    return jnp.concatenate(flipped_grids, -1).reshape(*tokens.shape[:2], -1)


def compute_distance_bias(
    query_points: Float[Array, "#batch queries 3"], key_positions: TokenPositions, bandwidths: tuple[float, ...]
) -> Float[jax.Array, "#batch heads queries keys"]:
    """Returns the attention bias −d² / (2 · bandwidth²), where d is the distance to each key's point or line."""
    key_points, key_directions = key_positions
    offsets = [query_points[:, :, None, axis] - key_points[:, None, :, axis] for axis in range(3)]
    squared_distances = sum(offset**2 for offset in offsets)
    if key_directions is not None:
        squared_distances -= sum(offsets[axis] * key_directions[:, None, :, axis] for axis in range(3)) ** 2
    head_scales = -0.5 / np.square(bandwidths, dtype=np.float32)
    return jnp.asarray(squared_distances)[:, None] * head_scales[:, None, None]


def apply_rope_3d(
    x: Float[jax.Array, "batch heads tokens channels"],
    positions: Float[Array, "#batch tokens 3"],
    bandwidths: tuple[float, ...],
) -> Float[jax.Array, "batch heads tokens channels"]:
    """Returns `x` with each channel pair rotated by an angle linear in `positions`. `-positions` gives the inverse."""
    pair_count = x.shape[-1] // 2
    frequencies = _make_rope_wave_vectors(bandwidths, pair_count) / np.float32(2 * np.pi)
    cycles = exact_einsum("btx,hcx->bhtc", positions, np.concatenate([-frequencies, frequencies], 1))
    if get_kernel_backend() != "cpu":
        angles = 2 * np.pi * cycles
        return (x * jnp.cos(angles) + jnp.roll(x, pair_count, -1) * jnp.sin(angles)).astype(x.dtype)
    # On a CPU, a permutation matrix swaps the two halves several times faster than slicing and concatenating.
    swapped_halves = x @ np.roll(np.eye(2 * pair_count, dtype=x.dtype), pair_count, 0)
    return (x * _approximate_cosine(cycles) + swapped_halves * _approximate_cosine(cycles - 0.25)).astype(x.dtype)


def _approximate_cosine(cycles: Float[jax.Array, " *any"]) -> Float[jax.Array, " *any"]:
    """Returns cos(2π · cycles) to within 1e-5, by a Taylor polynomial. XLA does not vectorize `cos` on a CPU."""
    squared_angles = (2 * np.pi * (cycles - jnp.round(cycles))) ** 2
    result = jnp.zeros_like(squared_angles)
    for power in range(COSINE_TAYLOR_DEGREE, -1, -2):
        result = result * squared_angles + (-1) ** (power // 2) / math.factorial(power)
    return result


def _make_rope_wave_vectors(bandwidths: tuple[float, ...], pair_count: int) -> Float[np.ndarray, "heads pairs 3"]:
    """Returns wave vectors with evenly distributed directions, and magnitudes from 0 to 2 radians per bandwidth.

    Trained weights depend on these values.
    """
    indices = np.arange(len(bandwidths) * pair_count).reshape(len(bandwidths), pair_count)
    heights = indices * R2_INCREMENTS[0] % 1
    azimuths = 2 * np.pi * indices * R2_INCREMENTS[1]
    radii = np.sqrt(1 - heights**2)
    directions = np.stack([radii * np.cos(azimuths), heights, radii * np.sin(azimuths)], -1)
    magnitudes = np.linspace(-0.4, 2, pair_count).clip(0) / np.array(bandwidths)[:, None]
    return (directions * magnitudes[..., None]).astype(np.float32)
