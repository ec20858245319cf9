"""Hunyuan3D's diffusion transformer (DiT).

The timestep embedding is prepended as one extra token. The second half of the blocks have U-Net skip connections from
the first half, and the last blocks have a mixture of experts. Consecutive blocks with the same structure form a
*stage*, which is one `nn.scan`.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Array
from axolotl_jax.models.attention import Attention, BlockConfig, KVCache
from axolotl_jax.models.config import DitConfig
from axolotl_jax.models.layers import FeedForward, Positions, Tokens, make_layer_norm, scan_blocks
from axolotl_jax.models.lora import Linear
from axolotl_jax.models.moe import MixtureOfExperts
from axolotl_jax.models.spatial_attention import TokenPositions, concatenate_mirrored_tokens, make_anchor_grid
from axolotl_jax.models.token_masks import TokenMask, compact_tokens
from axolotl_jax.sharding import constrain_activations, interleave_samples

TIMESTEP_MAX_PERIOD = 10000


class Context(NamedTuple):
    """The condition tokens. For an anchored DiT they have positions, and start with one point token per anchor."""

    tokens: Float[jax.Array, "batch tokens width"]
    mask: Bool[Array, "batch tokens"] | None = None
    positions: TokenPositions | None = None


class KVSource(NamedTuple):
    """The tokens from which cross-attention projects its keys and values: the arguments of `Attention.project_kv`."""

    tokens: Float[jax.Array, "batch tokens width"]
    mask: TokenMask | None
    positions: TokenPositions | None


class ContextCache(NamedTuple):
    """The projections of a `Context`, which are the same at every sampling step.

    Each list has one item for each group of samples (see `Dit.precompute_context`).
    """

    kv_caches: tuple[list[KVCache], ...] = ()
    """The cross-attention KV caches of each stage, with its blocks along axis 0."""
    anchor_tokens: Tokens | None = None
    """Added to the latent tokens of an anchored DiT."""
    kv_sources: list[KVSource] | None = None
    """Set instead of `kv_caches` if each block projects its own keys and values."""


class DitStage(NamedTuple):
    """Consecutive blocks with the same structure."""

    block_indices: range
    has_skip_connections: bool
    has_experts: bool


def split_into_stages(config: DitConfig) -> list[DitStage]:
    """Returns the stages of the DiT that `config` describes, in order."""

    def get_block_structure(block_index: int) -> tuple[bool, bool]:
        has_skip_connection = block_index > config.depth // 2
        has_experts = block_index >= config.depth - config.expert_blocks
        return has_skip_connection, has_experts

    stages = []
    for structure, group in itertools.groupby(range(config.depth), get_block_structure):
        block_indices = list(group)
        stages.append(DitStage(range(block_indices[0], block_indices[-1] + 1), *structure))
    return stages


class DitBlock(nn.Module):
    """An optional skip connection, self-attention, cross-attention to the context, and an MLP or MoE layer."""

    config: DitConfig
    block_config: BlockConfig
    has_experts: bool

    def setup(self) -> None:
        config = self.config
        block_config = self.block_config
        self.skip = Linear(block_config.width, dtype=block_config.dtype)
        self.skip_norm = make_layer_norm(block_config)
        self.attention_norm = make_layer_norm(block_config)
        self.attention = Attention(replace(block_config, bandwidths=config.self_reach))
        self.cross_norm = make_layer_norm(block_config)
        self.cross = Attention(replace(block_config, bandwidths=config.cross_reach))
        self.mlp_norm = make_layer_norm(block_config)
        self.mlp = FeedForward(block_config)
        self.experts = MixtureOfExperts(block_config, config.experts, config.experts_per_token)

    def project_context_kv(self, carry: None, _: None, kv_sources: list[KVSource]) -> tuple[None, list[KVCache]]:
        """Returns `carry` and the cross-attention KV caches, the signature that `scan_blocks` requires."""
        return carry, [self.cross.project_kv(*kv_source) for kv_source in kv_sources]

    def __call__(
        self,
        x: Tokens,
        block_inputs: tuple[Tokens | None, list[KVCache] | None],
        broadcast_inputs: tuple[Positions | None, list[KVSource] | None],
    ) -> tuple[Tokens, tuple[Tokens, Float[jax.Array, ""]]]:
        """Applies the block to `x`.

        Args:
            x: The timestep token and the latent tokens.
            block_inputs: The input of the skip connection, and the cross-attention KV caches.
            broadcast_inputs: The positions of `x`, and the tokens to project if there are no KV caches.

        Returns:
            The output as the scan's carry, and `(output, load_balancing_loss)` as its per-block output.
        """
        skip_input, kv_caches = block_inputs
        positions, kv_sources = broadcast_inputs
        x = constrain_activations(x)
        if kv_sources is not None:
            kv_caches = [self.cross.project_kv(*kv_source) for kv_source in kv_sources]
        if skip_input is not None:
            # This sharding constraint guards against an XLA bug: a wrong gradient on a device mesh of four axes.
            # The bug was observed in JAX 0.10.2, and is not known to be fixed.
            concatenated = constrain_activations(jnp.concatenate([skip_input, x], -1))
            x = self.skip_norm(self.skip(concatenated))

        x += self.attention(self.attention_norm(x), None, positions)
        if kv_caches is None:
            x += self.cross.get_zero_context_output()
        else:
            x += self.cross(self.cross_norm(x), kv_caches, positions)

        if self.has_experts:
            update, load_balancing_loss = self.experts(self.mlp_norm(x))
        else:
            update = self.mlp(self.mlp_norm(x))
            load_balancing_loss = jnp.zeros(())
        x += update
        return x, (x, load_balancing_loss)


class Dit(nn.Module):
    """The flow-matching network. It predicts a velocity or clean latents, according to `FlowConfig.prediction`."""

    config: DitConfig
    dtype: str = "float32"

    def setup(self) -> None:
        config = self.config
        block_config = BlockConfig(config.width, config.heads, self.dtype, qk_norm="rms")
        self.time_embedding = FeedForward(block_config)
        self.embedding = nn.Dense(config.width, dtype=self.dtype)
        if config.self_reach:
            self.anchor_embedding = self.param(
                "anchor_embedding", nn.initializers.normal(0.1), (config.tokens, config.width)
            )
            self.from_anchors = nn.Dense(config.width, use_bias=False, dtype=self.dtype)

        def make_stage_module(stage: DitStage) -> nn.Module:
            methods = ("__call__", "project_context_kv")
            stage_cls = scan_blocks(DitBlock, block_config, len(stage.block_indices), methods)
            return stage_cls(config, block_config, stage.has_experts)

        self.stages = [make_stage_module(stage) for stage in split_into_stages(config)]
        self.norm = make_layer_norm(block_config)
        self.out = nn.Dense(config.channels)

    def __call__(
        self, x: Float[Array, "batch tokens channels"], t: Float[Array, " batch"], context: Context | list[Context]
    ) -> tuple[Float[jax.Array, "batch tokens channels"], Float[jax.Array, ""]]:
        """Returns the result of `predict` for one forward pass on `context`, without a KV cache."""
        return self.predict(x, t, self.precompute_context(context, project_kv=False))

    def precompute_context(self, context: Context | list[Context], project_kv: bool = True) -> ContextCache:
        """Returns the projections of `context` that `predict` takes. Its valid tokens are put first, for all blocks.

        Args:
            context: The context of the batch, or one for each group of `deinterleave_samples`. The groups may differ
                in their number of tokens.
            project_kv: Whether to compute the KV cache of every block. One forward pass uses less memory without it.
        """
        contexts = [context] if isinstance(context, Context) else context
        anchor_tokens = None
        if self.config.self_reach:
            anchor_tokens = interleave_samples([self._project_anchor_tokens(group) for group in contexts])
            contexts = jax.tree.map(lambda leaf: leaf[:, self.config.tokens :], contexts)
        if not contexts[0].tokens.shape[1]:
            return ContextCache((), anchor_tokens)
        kv_sources = [_make_kv_source(group) for group in contexts]
        if not project_kv:
            return ContextCache((), anchor_tokens, kv_sources)
        kv_caches = tuple(stage.project_context_kv(None, None, kv_sources)[1] for stage in self.stages)
        return ContextCache(kv_caches, anchor_tokens)

    def predict(
        self, x: Float[Array, "batch tokens channels"], t: Float[Array, " batch"], context_cache: ContextCache | None
    ) -> tuple[Float[jax.Array, "batch tokens channels"], Float[jax.Array, ""]]:
        """Returns the prediction for the noisy latents `x` at timesteps `t`, and the total load-balancing loss.

        `context_cache=None` gives exactly the result of an all-zero context, and skips the cross-attention.
        """
        config = self.config
        kv_caches, anchor_tokens, kv_sources = context_cache or ContextCache()
        time_token = self.time_embedding(compute_timestep_embedding(t, config.width))[:, None]
        hidden = self.embedding(x)
        positions = None
        if config.self_reach:
            # Local attention would not propagate the timestep token far, so it is also added to every token.
            hidden += (time_token + self.anchor_embedding).astype(hidden.dtype)
            if anchor_tokens is not None:
                hidden += anchor_tokens
            positions = np.pad(make_anchor_grid(config.tokens), ((0, 0), (1, 0), (0, 0)))
        hidden = jnp.concatenate([time_token, hidden], 1)

        first_half_outputs: list[jax.Array] = []
        load_balancing_loss = jnp.zeros(())
        for stage_index, stage in enumerate(split_into_stages(config)):
            skip_inputs = None
            if stage.has_skip_connections:
                # Block i receives the output of block depth − 1 − i.
                source_blocks = slice(config.depth - stage.block_indices.stop, config.depth - stage.block_indices.start)
                skip_inputs = jnp.flip(jnp.concatenate(first_half_outputs)[source_blocks], 0)
            stage_kv_caches = kv_caches[stage_index] if kv_caches else None
            hidden, (block_outputs, block_losses) = self.stages[stage_index](
                hidden, (skip_inputs, stage_kv_caches), (positions, kv_sources)
            )
            if not stage.has_skip_connections:
                first_half_outputs.append(block_outputs)
            load_balancing_loss += block_losses.sum()
        return self.out(self.norm(hidden[:, 1:])), load_balancing_loss

    def _project_anchor_tokens(self, context: Context) -> Tokens:
        """Returns, for each latent token, a projection of the point tokens of its anchor and the symmetric anchors."""
        tokens = context.tokens if context.mask is None else jnp.where(context.mask[..., None], context.tokens, 0)
        return self.from_anchors(concatenate_mirrored_tokens(tokens[:, : self.config.tokens]))


def _make_kv_source(context: Context) -> KVSource:
    if context.mask is None or context.positions is not None:  # No kernel that takes positions skips masked keys.
        return KVSource(*context)
    return KVSource(*compact_tokens(context.tokens, context.mask), None)


def compute_timestep_embedding(t: Float[Array, " batch"], width: int) -> Float[jax.Array, "batch width"]:
    """Returns the sinusoidal embedding of the timesteps `t`: `width // 2` sines, then as many cosines."""
    frequencies = (TIMESTEP_MAX_PERIOD ** -np.linspace(0, 1, width // 2, endpoint=False)).astype(np.float32)
    angles = t[:, None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
