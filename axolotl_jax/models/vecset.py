"""VecSetX, the point encoder (section 3.1.2). Conditioning uses only `encode`; the decoder completes the model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Bool, Float, Int

from axolotl_jax.arrays import Array
from axolotl_jax.geometry import farthest_points
from axolotl_jax.models.attention import Attention, BlockConfig
from axolotl_jax.models.config import VecSetConfig
from axolotl_jax.models.layers import Tokens, TransformerBlock, compute_fourier_features, make_layer_norm, scan_blocks
from axolotl_jax.models.spatial_attention import TokenPositions, make_anchor_grid
from axolotl_jax.models.token_masks import TokenMask, compact_tokens

# VecSetX expects points in the unit ball. This factor scales the model frame's cube into it. Unlike per-cloud
# normalization, a fixed factor keeps a partial point cloud aligned with the cameras.
CUBE_TO_BALL = 3**-0.5
# The top-level parameters that `VecSet.encode` uses.
ENCODER_PARAM_NAMES = ("embedding", "latents", "gather", "narrow")


class BottleneckExpansion(nn.Module):
    """A per-channel affine transform, then a projection from the bottleneck to the token width."""

    config: BlockConfig

    @nn.compact
    def __call__(self, latents: Float[jax.Array, "batch tokens channels"]) -> Tokens:
        scale = self.param("scale", nn.initializers.ones, latents.shape[-1:])
        shift = self.param("shift", nn.initializers.zeros, latents.shape[-1:])
        return nn.Dense(self.config.width, dtype=self.config.dtype, name="linear")(latents * scale + shift)


class VecSet(nn.Module):
    """The VecSetX autoencoder.

    Among its stored names, `latents` are the learned queries, `gather` is the encoder's cross-attention block, `narrow`
    and `widen` project into and out of the bottleneck, `trunk` is the decoder's self-attention stack, and `read` is the
    decoder's cross-attention.
    """

    config: VecSetConfig
    dtype: str = "float32"

    def setup(self) -> None:
        config = self.config
        block_config = BlockConfig(config.width, config.heads, self.dtype, norm_epsilon=1e-5, use_geglu=True)
        self.embedding = nn.Dense(config.width, precision="highest")
        if config.queries == "learnable":
            self.latents = self.param("latents", nn.initializers.normal(0.1), (config.tokens, config.width))
        bandwidths = tuple(bandwidth * CUBE_TO_BALL for bandwidth in config.reach)
        self.gather = TransformerBlock(replace(block_config, bandwidths=bandwidths))
        if config.channels:
            self.narrow = nn.Dense(config.channels, dtype=self.dtype)
            self.narrow_norm = nn.LayerNorm(1e-6, self.dtype, use_bias=False, use_scale=False)
            self.widen = BottleneckExpansion(block_config)
        self.trunk = scan_blocks(TransformerBlock, block_config, config.depth)(block_config)
        self.query_norm = make_layer_norm(block_config)
        self.read = Attention(block_config)
        self.field_norm = make_layer_norm(block_config)
        self.to_field = nn.Dense(1)

    def __call__(
        self, points: Float[Array, "batch points 3"], queries: Float[Array, "batch queries 3"]
    ) -> Float[jax.Array, "batch queries"]:
        """Returns the signed distance at `queries` of the shape that `points` sample, negative inside."""
        return self.query_field(self.decode_latents(self.encode(points)), queries)

    def encode(
        self,
        points: Float[Array, "batch points 3"],
        mask: Bool[Array, "batch points"] | None = None,
        query_indices: Int[Array, "batch tokens"] | None = None,
    ) -> Float[jax.Array, "batch tokens channels"]:
        """Returns the latent tokens of `points`.

        Args:
            points: Points in the unit ball.
            mask: True for valid points.
            query_indices: With `config.queries="points"`, the points that initialize the latent tokens. The default
                is farthest point sampling.
        """
        config = self.config
        point_tokens = self._embed_points(points)
        if config.queries == "learnable":
            x = jnp.broadcast_to(self.latents.astype(self.dtype), (len(points), *self.latents.shape))
        else:
            if query_indices is None:
                sample_indices = jax.vmap(lambda cloud, valid_mask: farthest_points(cloud, config.tokens, valid_mask))
                query_indices = sample_indices(points, mask)
            x = jnp.take_along_axis(point_tokens, query_indices[..., None], 1)
        key_positions = TokenPositions(points) if config.reach else None
        anchors = make_anchor_grid(config.tokens) * CUBE_TO_BALL if config.reach else None
        key_mask: TokenMask | None = mask
        if mask is not None and not config.reach:
            point_tokens, key_mask = compact_tokens(point_tokens, mask)
        kv_cache = self.gather.attention.project_kv(point_tokens, key_mask, key_positions)
        x, _ = self.gather(x, kv_cache, anchors)
        return self.narrow_norm(self.narrow(x)) if config.channels else x

    def decode_latents(self, latents: Float[jax.Array, "batch tokens channels"]) -> Tokens:
        """Returns the tokens that `query_field` takes. Upstream calls this method `learn`."""
        x = self.widen(latents) if self.config.channels else latents
        if self.config.queries == "learnable":
            x += self.latents.astype(x.dtype)
        x, _ = self.trunk(x, None, None)
        return x

    def query_field(
        self, tokens: Tokens, queries: Float[Array, "batch queries 3"]
    ) -> Float[jax.Array, "batch queries"]:
        """Returns the signed distance at `queries`, negative inside. `tokens` is the result of `decode_latents`."""
        x = self.read(self.query_norm(self._embed_points(queries)), self.read.project_kv(tokens))
        return self.to_field(self.field_norm(x))[..., 0]

    def _embed_points(self, points: Float[Array, "batch points 3"]) -> Tokens:
        features = jnp.concatenate([compute_fourier_features(points, self.config.octaves, np.pi), points], -1)
        return self.embedding(features).astype(self.dtype)
