"""Mask-biased attention (Equation 2), and the multi-head attention layer with a KV cache that every network uses."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Float

from axolotl_jax.arrays import Array
from axolotl_jax.models.attention_kernels import select_fused_kernel
from axolotl_jax.models.chunked_attention import chunked_attention
from axolotl_jax.models.lora import Linear
from axolotl_jax.models.spatial_attention import (
    ATTENTION_SINK_LOGIT,
    TokenPositions,
    apply_rope_3d,
    compute_distance_bias,
)
from axolotl_jax.models.token_masks import TokenMask, to_boolean_mask
from axolotl_jax.sharding import (
    BATCH_AXES,
    TENSOR,
    deinterleave_samples,
    get_divisible_axes,
    interleave_samples,
    maybe_shard_map,
)


def compute_attention(
    queries: Float[jax.Array, "batch heads queries channels"],
    keys: Float[jax.Array, "batch heads keys channels"],
    values: Float[jax.Array, "batch heads keys channels"],
    mask: TokenMask | None = None,
    bias: Float[jax.Array, "#batch heads queries keys"] | None = None,
    sink_logit: float = -1e30,
) -> Float[jax.Array, "batch heads queries channels"]:
    """Returns softmax(QKᵀ/√d + B)·V (Equation 2, section 3.1.4), without materializing all the logits at once.

    Args:
        queries: Q.
        keys: K.
        values: V.
        mask: The valid keys. B is −∞ for the others. cuDNN requires a `PrefixMask`.
        bias: Added to B. Only anchored networks use it, and no fused kernel supports it.
        sink_logit: The logit of an attention sink: an extra key whose value is zero. A query with no valid key
            therefore gets an output of zero.
    """
    batch_axes = get_divisible_axes(len(queries), *BATCH_AXES)
    head_axes = get_divisible_axes(queries.shape[1], TENSOR)
    qkv_spec = jax.P(batch_axes, head_axes)
    input_specs = (qkv_spec, qkv_spec, qkv_spec, jax.P(batch_axes))

    fused_kernel = select_fused_kernel(queries, keys, mask) if bias is None else None
    if fused_kernel is not None:
        return maybe_shard_map(fused_kernel, input_specs, qkv_spec)(queries, keys, values, mask)

    if mask is not None:
        mask = to_boolean_mask(mask, keys.shape[2])
    is_bias_batched = bias is not None and len(bias) > 1
    bias_spec = jax.P(batch_axes if is_bias_batched else None, head_axes)
    chunked_kernel = partial(chunked_attention, sink_logit=sink_logit)
    return maybe_shard_map(chunked_kernel, (*input_specs, bias_spec), qkv_spec)(queries, keys, values, mask, bias)


@dataclass(frozen=True)
class BlockConfig:
    """The hyperparameters of one network's transformer blocks."""

    width: int
    """Channels per token."""
    head_count: int
    """Number of attention heads."""
    dtype: str
    """The dtype of the computation."""
    norm_epsilon: float = 1e-6
    """The epsilon of every normalization layer."""
    qk_norm: Literal["rms", "layer"] | None = None
    """Per-head normalization of queries and keys."""
    qkv_bias: bool = False
    """Whether the query, key and value projections have a bias."""
    use_geglu: bool = False
    """Whether the feed-forward layer uses GEGLU instead of GELU."""
    use_layer_scale: bool = False
    """Whether each residual branch has a learned per-channel scale (LayerScale)."""
    bandwidths: tuple[float, ...] = ()
    """Per-head bandwidth of spatial attention. Empty for global attention."""


class KVCache(NamedTuple):
    """The KV cache: projected keys and values, which any number of queries can attend to."""

    keys: Float[jax.Array, "batch heads tokens channels"]
    values: Float[jax.Array, "batch heads tokens channels"]
    mask: TokenMask | None
    positions: TokenPositions | None


class Attention(nn.Module):
    """Multi-head self- or cross-attention, with optional spatial attention (see `spatial_attention`)."""

    config: BlockConfig

    def setup(self) -> None:
        config = self.config
        self.query = Linear(config.width, config.qkv_bias, config.dtype)
        self.key = Linear(config.width, config.qkv_bias, config.dtype)
        self.value = Linear(config.width, config.qkv_bias, config.dtype)
        self.out = Linear(config.width, dtype=config.dtype)
        if config.qk_norm:
            norm_cls = nn.RMSNorm if config.qk_norm == "rms" else nn.LayerNorm
            self.query_norm = norm_cls(config.norm_epsilon, config.dtype)
            self.key_norm = norm_cls(config.norm_epsilon, config.dtype)

    def project_kv(
        self,
        tokens: Float[jax.Array, "batch tokens any"],
        mask: TokenMask | None = None,
        positions: TokenPositions | None = None,
    ) -> KVCache:
        """Returns the KV cache of `tokens`. `mask` selects the valid tokens; anchored networks pass `positions`."""
        if mask is not None:
            # An attention weight of zero would still propagate a NaN.
            tokens = jnp.where(to_boolean_mask(mask, tokens.shape[1])[..., None], tokens, 0)
        keys = self._split_heads(self.key(tokens))
        values = self._split_heads(self.value(tokens))
        if self.config.qk_norm:
            keys = self.key_norm(keys)
        if positions is not None and positions.directions is None:
            keys = apply_rope_3d(keys, positions.points, self.config.bandwidths)
            values = apply_rope_3d(values, positions.points, self.config.bandwidths)
        return KVCache(keys, values, mask, positions)

    def __call__(
        self,
        x: Float[jax.Array, "batch tokens width"],
        kv_cache: KVCache | list[KVCache] | None = None,
        positions: Float[Array, "#batch tokens 3"] | None = None,
    ) -> Float[jax.Array, "batch tokens width"]:
        """Returns the cross-attention of `x` to `kv_cache`, or its self-attention if `kv_cache` is None.

        A list has one KV cache for each group of `deinterleave_samples`, so that the groups can differ in length.
        Anchored networks pass the `positions` of `x`, which such groups must share.
        """
        if kv_cache is None:
            kv_cache = self.project_kv(x, positions=None if positions is None else TokenPositions(positions))
        queries = self._split_heads(self.query(x))
        if self.config.qk_norm:
            queries = self.query_norm(queries)
        if isinstance(kv_cache, KVCache):
            head_outputs = self._attend(queries, kv_cache, positions)
        else:
            groups = zip(deinterleave_samples(queries, len(kv_cache)), kv_cache, strict=True)
            head_outputs = interleave_samples([self._attend(*group, positions) for group in groups])
        return self.out(head_outputs.swapaxes(1, 2).reshape(x.shape))

    def get_zero_context_output(self) -> Float[jax.Array, " width"]:
        """Returns the output for an all-zero context, which is the bias of `out`. Requires `qkv_bias=False`."""
        return self.out(jnp.zeros(self.config.width))

    def _attend(
        self,
        queries: Float[jax.Array, "batch heads tokens channels"],
        kv_cache: KVCache,
        positions: Float[Array, "#batch tokens 3"] | None,
    ) -> Float[jax.Array, "batch heads tokens channels"]:
        keys, values, mask, key_positions = kv_cache
        if positions is None or key_positions is None:
            return compute_attention(queries, keys, values, mask)
        bandwidths = self.config.bandwidths
        use_rope = key_positions.directions is None  # A ray has no single position to embed.
        if use_rope:
            queries = apply_rope_3d(queries, positions, bandwidths)
        bias = compute_distance_bias(positions, key_positions, bandwidths)
        head_outputs = compute_attention(queries, keys, values, mask, bias, ATTENTION_SINK_LOGIT)
        return apply_rope_3d(head_outputs, -positions, bandwidths) if use_rope else head_outputs

    def _split_heads(
        self, x: Float[jax.Array, "batch tokens width"]
    ) -> Float[jax.Array, "batch heads tokens channels"]:
        return x.reshape(*x.shape[:2], self.config.head_count, -1).swapaxes(1, 2)
