"""Analytic estimates of the FLOPs and the activation memory of one training sample, from the config alone."""

from typing import NamedTuple

from axolotl_jax.models.chunked_attention import MAX_LOGITS_PER_CHUNK
from axolotl_jax.models.dit import split_into_stages
from axolotl_jax.models.layers import is_wide_network
from axolotl_jax.models.rematerialization import Rematerialization
from axolotl_jax.training.config import TrainConfig

# Matrix multiplications per linear layer: one in the forward pass, one for the gradient of its input, and one for the
# gradient of its kernel.
FORWARD_ONLY_MATMUL_COUNT = 1
INPUT_GRADIENT_MATMUL_COUNT = 2
FULL_GRADIENT_MATMUL_COUNT = 3
# Unfused attention holds its logits, their exponentials and their gradient, each in float32.
LOGIT_BUFFER_COUNT = 3
FLOAT32_BYTES = 4
# The VAE's first block also embeds the surface points and normalizes them twice. Fitted to XLA's memory analysis.
VAE_INPUT_KV_BUFFER_COUNT = 15
# The hidden activations that a feed-forward layer saves, over those of its tokens: experts are padded to whole tiles.
HIDDEN_PADDING_FACTOR = 1.25


class AttentionSource(NamedTuple):
    """The sequence from which one attention layer computes its keys and values."""

    token_count: float
    width: int


class BlockStack(NamedTuple):
    """A stack of identical transformer blocks."""

    depth: int
    width: int
    head_count: int
    token_count: float
    attention_sources: tuple[AttentionSource, ...]  # one for each attention layer of a block
    matmul_count: int  # per linear layer: one of the `*_MATMUL_COUNT` constants
    mlp_ratio: float = 4  # the feed-forward channels that a token passes through, as a multiple of `width`
    has_skip_connections: bool = False
    sequence_count: float = 1  # independent sequences per sample, such as views
    kv_buffer_count: int = 3  # buffers per source token: its key, its value and a gradient

    @property
    def flops(self) -> float:
        """The FLOPs of the forward and backward passes, counting two for each multiply-accumulate (MAC)."""
        sources = self.attention_sources
        kernels_per_token = 2 * self.mlp_ratio + 2 * self.has_skip_connections + 2 * len(sources)
        linear_macs = self.token_count * self.width**2 * kernels_per_token
        linear_macs += sum(2 * source.token_count * source.width * self.width for source in sources)
        attention_macs = sum(2 * self.token_count * source.token_count * self.width for source in sources)
        # Both operands of attention are activations, so any backward pass computes both gradients.
        is_forward_only = self.matmul_count == FORWARD_ONLY_MATMUL_COUNT
        attention_matmul_count = FORWARD_ONLY_MATMUL_COUNT if is_forward_only else FULL_GRADIENT_MATMUL_COUNT
        block_macs = self.matmul_count * linear_macs + attention_matmul_count * attention_macs
        return 2 * self.sequence_count * self.depth * block_macs

    def estimate_block_bytes(self, item_size: int, tensor_shard_count: int, is_attention_fused: bool) -> float:
        """Returns the bytes per device that one block holds from its forward pass to the end of its backward pass."""
        sources = self.attention_sources
        replicated_vector_count = self.token_count * (2 + 2 * len(sources))
        sharded_vector_count = self.token_count * (3 * self.mlp_ratio + 3 * len(sources))
        sharded_vector_count += self.kv_buffer_count * sum(source.token_count for source in sources)
        vector_bytes = (replicated_vector_count + sharded_vector_count / tensor_shard_count) * self.width * item_size
        logit_count = 0.0
        if not is_attention_fused:
            chunk_sizes = [min(self.token_count * source.token_count, MAX_LOGITS_PER_CHUNK) for source in sources]
            logit_count = self.head_count * sum(chunk_sizes)
        logit_bytes = LOGIT_BUFFER_COUNT * FLOAT32_BYTES * logit_count / tensor_shard_count
        return self.sequence_count * (vector_bytes + logit_bytes)

    def estimate_saved_bytes(self, mode: Rematerialization, item_size: int, tensor_shard_count: int) -> float:
        """Returns the bytes per device that one block of a loop saves for the backward pass."""
        attention_count = len(self.attention_sources)
        source_token_count = sum(source.token_count for source in self.attention_sources)
        hidden_vector_count = self.token_count * self.mlp_ratio * HIDDEN_PADDING_FACTOR
        # A skip connection is stored where it is produced and where it is consumed, and so is its gradient.
        replicated_bytes = self.token_count * (1 + 4 * self.has_skip_connections) * item_size
        sharded_bytes = 0.0
        if mode != "all":
            replicated_bytes += self.token_count * attention_count * item_size
            query_vector_count = 2 * attention_count * self.token_count  # The queries and the attention outputs.
            sharded_bytes += (query_vector_count + 2 * source_token_count + hidden_vector_count) * item_size
        if mode == "none":
            # Each normalization saves three float32 copies of its input, and the GELU three more of the hidden layer.
            replicated_bytes += self.token_count * (1 + attention_count) * (3 * FLOAT32_BYTES + item_size)
            sharded_bytes += (self.token_count * attention_count + source_token_count) * 3 * FLOAT32_BYTES
            sharded_bytes += (3 * hidden_vector_count + source_token_count) * item_size
        return self.sequence_count * self.width * (replicated_bytes + sharded_bytes / tensor_shard_count)


def estimate_training_flops(config: TrainConfig, view_count: float) -> float:
    """Returns the model FLOPs of one sample with `view_count` views.

    Padding and rematerialization are excluded, as is usual for model FLOPs utilization (MFU).
    """
    return sum(stack.flops for stack in _list_block_stacks(config, view_count))


def estimate_activation_bytes(config: TrainConfig, mode: Rematerialization, is_attention_fused: bool) -> float:
    """Returns the activation memory of one sample in rematerialization `mode`, on each of its tensor-parallel devices.

    With `is_attention_fused`, the attention logits are not materialized.
    """
    item_size = get_compute_item_size(config)
    saved_bytes = 0.0
    transient_bytes = 0.0
    for stack in _list_block_stacks(config, config.model.conditioner.views):
        block_bytes = stack.estimate_block_bytes(item_size, config.tensor, is_attention_fused)
        if stack.matmul_count == FORWARD_ONLY_MATMUL_COUNT:
            transient_bytes = max(transient_bytes, block_bytes / 2)
        elif not stack.attention_sources or (mode == "none" and not is_wide_network(stack.width)):
            saved_bytes += stack.depth * block_bytes  # Outside a loop, XLA fuses most intermediate values away.
        else:
            saved_bytes += stack.depth * stack.estimate_saved_bytes(mode, item_size, config.tensor)
            transient_bytes = max(transient_bytes, block_bytes)
    return saved_bytes + transient_bytes


def get_compute_item_size(config: TrainConfig) -> int:
    """Returns the bytes per element of `config.model.dtype`."""
    return FLOAT32_BYTES if config.model.dtype == "float32" else 2


def _list_block_stacks(config: TrainConfig, view_count: float) -> list[BlockStack]:
    if config.stage == "autoencoder":
        return _list_autoencoder_stacks(config)
    stacks, context_token_count = _list_conditioner_stacks(config, view_count)
    stacks += _list_dit_stacks(config, context_token_count)
    vae = config.model.vae
    latents = (AttentionSource(vae.tokens, vae.width),)
    if not config.cache_latents:
        surface = (AttentionSource(vae.input_points, vae.width),)
        stacks += [
            BlockStack(1, vae.width, vae.heads, vae.tokens, surface, FORWARD_ONLY_MATMUL_COUNT),
            BlockStack(vae.encoder_depth, vae.width, vae.heads, vae.tokens, latents, FORWARD_ONLY_MATMUL_COUNT),
        ]
    if config.flow_query_count:
        stacks += [
            BlockStack(vae.decoder_depth, vae.width, vae.heads, vae.tokens, latents, INPUT_GRADIENT_MATMUL_COUNT),
            BlockStack(1, vae.width, vae.heads, config.flow_query_count, latents, INPUT_GRADIENT_MATMUL_COUNT),
        ]
    return stacks


def _list_autoencoder_stacks(config: TrainConfig) -> list[BlockStack]:
    vae = config.model.vae
    surface = (AttentionSource(vae.input_points, vae.width),)
    latents = (AttentionSource(vae.tokens, vae.width),)
    depth = vae.encoder_depth + vae.decoder_depth
    matmul_count = FULL_GRADIENT_MATMUL_COUNT
    return [
        BlockStack(
            1, vae.width, vae.heads, vae.tokens, surface, matmul_count, kv_buffer_count=VAE_INPUT_KV_BUFFER_COUNT
        ),
        BlockStack(depth, vae.width, vae.heads, vae.tokens, latents, matmul_count),
        BlockStack(1, vae.width, vae.heads, config.field_queries, latents, matmul_count),
    ]


def _list_conditioner_stacks(config: TrainConfig, view_count: float) -> tuple[list[BlockStack], float]:
    """Returns the stacks of the image encoder, point encoder and fusion layer, and the number of context tokens."""
    conditioner = config.model.conditioner
    matmul_count = FORWARD_ONLY_MATMUL_COUNT if conditioner.frozen_encoders else FULL_GRADIENT_MATMUL_COUNT
    dino = conditioner.images
    image_token_count = 1 + dino.grid_size**2
    patches = (AttentionSource(image_token_count, dino.width),)
    stacks = [
        BlockStack(
            dino.depth, dino.width, dino.heads, image_token_count, patches, matmul_count, sequence_count=view_count
        )
    ]
    context_token_count = view_count * image_token_count
    if vecset := conditioner.points:
        points = (AttentionSource(vecset.input_points, vecset.width),)
        stacks.append(BlockStack(1, vecset.width, vecset.heads, vecset.tokens, points, matmul_count, mlp_ratio=6))
        context_token_count += vecset.tokens
    if conditioner.fusion_width:
        width = config.model.dit.context_width
        mlp_ratio = 1.5 * conditioner.fusion_width / width  # A gated feed-forward layer has three kernels, not two.
        stacks.append(BlockStack(1, width, 1, context_token_count, (), FULL_GRADIENT_MATMUL_COUNT, mlp_ratio))
    return stacks, context_token_count


def _list_dit_stacks(config: TrainConfig, context_token_count: float) -> list[BlockStack]:
    dit = config.model.dit
    token_count = dit.tokens + 1  # with the timestep token
    if dit.self_reach:
        # An anchored DiT takes its point tokens as input, instead of through cross-attention.
        context_token_count -= dit.tokens
    sources = (AttentionSource(token_count, dit.width), AttentionSource(context_token_count, dit.context_width))
    return [
        BlockStack(
            depth=len(stage.block_indices),
            width=dit.width,
            head_count=dit.heads,
            token_count=token_count,
            attention_sources=sources,
            matmul_count=INPUT_GRADIENT_MATMUL_COUNT if config.adapter_rank else FULL_GRADIENT_MATMUL_COUNT,
            mlp_ratio=4 * (1 + dit.experts_per_token) if stage.has_experts else 4,
            has_skip_connections=stage.has_skip_connections,
        )
        for stage in split_into_stages(dit)
    ]
