"""Masks of valid tokens, and the compaction that lets an attention kernel skip the other tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from axolotl_jax.arrays import Array


class PrefixMask(NamedTuple):
    """The mask of sequences whose first `lengths` tokens are valid."""

    lengths: Int[jax.Array, " batch"]


type TokenMask = Bool[Array, "batch tokens"] | PrefixMask


def to_boolean_mask(mask: TokenMask, token_count: int) -> Bool[Array, "batch tokens"]:
    """Returns True for each valid token of sequences of `token_count` tokens."""
    return jnp.arange(token_count) < mask.lengths[:, None] if isinstance(mask, PrefixMask) else mask


def compact_tokens(
    tokens: Float[Array, "batch tokens width"], mask: Bool[Array, "batch tokens"]
) -> tuple[Float[jax.Array, "batch tokens width"], PrefixMask]:
    """Returns `tokens` with those that are valid in `mask` first, and their mask.

    Attention to the result is the same, provided that the tokens have no positions.
    """
    permutations = jnp.argsort(~mask, axis=1, stable=True)
    permute_rows = jax.vmap(lambda rows, permutation: rows.at[permutation].get(unique_indices=True))
    return permute_rows(tokens, permutations), PrefixMask(jnp.sum(mask, 1, jnp.int32))
