"""Transformer layers that the networks share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Float

from axolotl_jax.arrays import Array
from axolotl_jax.models.attention import Attention, BlockConfig, KVCache
from axolotl_jax.models.lora import Linear
from axolotl_jax.models.rematerialization import Rematerialization, apply_rematerialization, rematerialization_override
from axolotl_jax.sharding import constrain_activations

type Tokens = Float[jax.Array, "batch tokens width"]
type Positions = Float[Array, "#batch tokens 3"]

# The blocks of a network of at least this width are compiled as a loop, and by default rematerialized. Narrower ones
# are unrolled, which is faster on a CPU.
MIN_WIDE_NETWORK_WIDTH = 512
# The hidden width of a feed-forward layer, as a multiple of the token width.
MLP_RATIO = 4


def is_wide_network(width: int) -> bool:
    """Returns whether a network with tokens of `width` channels is at least `MIN_WIDE_NETWORK_WIDTH` wide."""
    return width >= MIN_WIDE_NETWORK_WIDTH


def gelu(x: Float[jax.Array, " *any"]) -> Float[jax.Array, " *any"]:
    """Returns the exact (erf) GELU of `x`, which the released weights were trained with."""
    return 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5))


def compute_fourier_features(
    points: Float[Array, "*points 3"], octave_count: int, base_frequency: float = 1.0
) -> Float[jax.Array, "*points features"]:
    """Returns all sines, then all cosines, of each coordinate at the frequencies `base_frequency` × 1, 2, 4, ..."""
    frequencies = (base_frequency * 2.0 ** np.arange(octave_count)).astype(np.float32)
    angles = (points[..., None] * frequencies).reshape(*points.shape[:-1], -1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def make_layer_norm(config: BlockConfig) -> nn.LayerNorm:
    """Returns a LayerNorm with the epsilon and dtype of `config`."""
    return nn.LayerNorm(config.norm_epsilon, config.dtype)


class FeedForward(nn.Module):
    """A two-layer MLP with a GELU or GEGLU activation."""

    config: BlockConfig

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        config = self.config
        hidden_width = MLP_RATIO * config.width
        hidden = Linear(2 * hidden_width if config.use_geglu else hidden_width, dtype=config.dtype, name="up")(x)
        if config.use_geglu:
            hidden, gate = jnp.split(hidden, 2, -1)
            hidden *= gelu(gate)
        else:
            hidden = gelu(hidden)
        hidden = constrain_activations(hidden, shard_channels=True)
        return Linear(config.width, dtype=config.dtype, name="down")(hidden)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: attention, then a feed-forward layer."""

    config: BlockConfig

    def setup(self) -> None:
        self.attention_norm = make_layer_norm(self.config)
        self.attention = Attention(self.config)
        self.mlp_norm = make_layer_norm(self.config)
        self.mlp = FeedForward(self.config)
        if self.config.use_layer_scale:
            self.scales = self.param("scales", nn.initializers.ones, (2, self.config.width))

    def __call__(self, x: Tokens, kv_cache: KVCache | None, positions: Positions | None) -> tuple[Tokens, None]:
        """Returns `(tokens, None)`, the signature that `scan_blocks` requires.

        `x` attends to `kv_cache`, or to itself if that is None. Anchored networks pass the `positions` of `x`.
        """
        scales = self.scales.astype(x.dtype) if self.config.use_layer_scale else (1, 1)
        x = constrain_activations(x)
        x += scales[0] * self.attention(self.attention_norm(x), kv_cache, positions)
        return x + scales[1] * self.mlp(self.mlp_norm(x)), None


def scan_blocks(block_cls: Any, config: BlockConfig, depth: int, methods: tuple[str, ...] = ("__call__",)) -> Any:
    """Returns a module class that scans over `depth` blocks, whose parameters are stacked along axis 0.

    Args:
        block_cls: The module class of one block.
        config: Its width selects unrolling, and rematerialization unless `rematerialization_override` is set.
        depth: The number of blocks.
        methods: The methods to lift. Each maps (carry, per-block input, broadcast input) to (carry, per-block output).
    """
    is_wide = is_wide_network(config.width)
    mode: Rematerialization = rematerialization_override.value or ("all" if is_wide else "none")
    return nn.scan(
        # Outside a loop, common subexpression elimination would undo the remat. XLA inlines a loop of one iteration.
        apply_rematerialization(block_cls, mode, prevent_cse=depth == 1 or not is_wide),
        variable_axes={"params": 0, "intermediates": 0},
        split_rngs={"params": True},
        in_axes=(0, nn.broadcast),
        length=depth,
        unroll=1 if is_wide else depth,
        methods=methods,
    )
