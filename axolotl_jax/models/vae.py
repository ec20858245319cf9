"""Hunyuan3D's ShapeVAE: surface points to latent tokens, and latent tokens to a scalar field, positive inside."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Float, Int

from axolotl_jax.arrays import Array
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import farthest_points
from axolotl_jax.models.attention import BlockConfig, KVCache
from axolotl_jax.models.config import VaeConfig
from axolotl_jax.models.layers import (
    Positions,
    TransformerBlock,
    compute_fourier_features,
    make_layer_norm,
    scan_blocks,
)
from axolotl_jax.models.spatial_attention import TokenPositions, make_anchor_grid

OUTPUT_NORM_EPSILON = 1e-5
# Position, normal and sharp-edge flag.
SURFACE_CHANNEL_COUNT = 7
LOG_VARIANCE_RANGE = (-30, 20)


class Posterior(NamedTuple):
    """A diagonal Gaussian distribution over latent tokens."""

    mean: Float[Array, "*batch tokens channels"]
    log_variance: Float[Array, "*batch tokens channels"]

    def sample(self, key: jax.Array) -> Float[jax.Array, "*batch tokens channels"]:
        """Returns a float32 sample."""
        return self.reparameterize(jax.random.normal(key, self.mean.shape))

    def reparameterize(
        self, noise: Float[Array, "*batch tokens channels"]
    ) -> Float[jax.Array, "*batch tokens channels"]:
        """Returns the float32 sample that the standard normal `noise` maps to."""
        mean = jnp.asarray(self.mean, jnp.float32)
        log_variance = jnp.asarray(self.log_variance, jnp.float32)
        return mean + jnp.exp(log_variance / 2) * noise

    def compute_kl_divergence(self) -> Float[jax.Array, ""]:
        """Returns the KL divergence from a standard normal distribution, averaged over all elements."""
        return jnp.mean(self.mean**2 + jnp.exp(self.log_variance) - 1 - self.log_variance) / 2


class ShapeVae(nn.Module):
    """The shape autoencoder.

    Among its stored submodule names, `gather` is the encoder's cross-attention block, `trunk` is the decoder's
    self-attention stack, and `read` is the decoder's cross-attention block.
    """

    config: VaeConfig
    dtype: str = "float32"

    def setup(self) -> None:
        config = self.config
        block_config = BlockConfig(config.width, config.heads, self.dtype, qk_norm="layer")
        trunk_config = replace(block_config, bandwidths=config.trunk_reach)

        # Position embeddings are computed in float32: bfloat16 would round a coordinate to 1 part in 256.
        self.surface_embedding = nn.Dense(config.width, precision="highest")
        self.surface_norm = make_layer_norm(block_config)
        self.gather = TransformerBlock(replace(block_config, bandwidths=config.encoder_reach))
        self.encoder = scan_blocks(TransformerBlock, block_config, config.encoder_depth)(trunk_config)
        self.encoder_norm = nn.LayerNorm(OUTPUT_NORM_EPSILON, self.dtype)
        self.to_posterior = nn.Dense(2 * config.channels)

        self.from_latents = nn.Dense(config.width, dtype=self.dtype)
        self.trunk = scan_blocks(TransformerBlock, block_config, config.decoder_depth)(trunk_config)
        self.trunk_norm = make_layer_norm(block_config)
        self.query_embedding = nn.Dense(config.width, precision="highest")
        self.read = TransformerBlock(replace(block_config, bandwidths=config.decoder_reach))
        self.field_norm = nn.LayerNorm(OUTPUT_NORM_EPSILON)
        self.to_field = nn.Dense(1)

    def __call__(
        self,
        surface: Float[Array, "batch points features"],
        queries: Float[Array, "batch queries 3"],
        key: jax.Array,
    ) -> tuple[Float[jax.Array, "batch queries"], Posterior]:
        """Returns the field at `queries`, decoded from one sample of the posterior of `surface`, and that posterior."""
        posterior = self.encode(surface)
        kv_cache = self.decode(posterior.sample(key))
        return self.query_field(kv_cache, queries), posterior

    def encode(
        self, surface: Float[Array, "batch points features"], query_indices: Int[Array, "batch tokens"] | None = None
    ) -> Posterior:
        """Returns the posterior over the latent tokens of `surface`.

        Args:
            surface: Per point, a position, a normal and, optionally, upstream's sharp-edge flag.
            query_indices: The points that initialize the latent tokens. The default is farthest point sampling. An
                anchored VAE ignores it and uses its anchors.
        """
        if self.config.sharp_edge_points and not self.is_initializing():
            raise InputError(
                f"this autoencoder expects {self.config.sharp_edge_points} points on sharp edges (pc_sharpedge_size), "
                "which are not sampled, so it can decode but not encode"
            )
        surface = jnp.pad(surface, ((0, 0), (0, 0), (0, SURFACE_CHANNEL_COUNT - surface.shape[-1])))
        points = surface[..., :3]
        anchors = self._get_anchors()
        if anchors is not None:
            query_points = jnp.pad(anchors, ((0, 0), (0, 0), (0, SURFACE_CHANNEL_COUNT - 3))).repeat(len(surface), 0)
        else:
            if query_indices is None:
                query_indices = jax.vmap(lambda cloud: farthest_points(cloud, self.config.tokens))(points)
            query_points = jnp.take_along_axis(surface, query_indices[..., None], 1)

        x = self.surface_embedding(self.compute_point_features(query_points)).astype(self.dtype)
        surface_tokens = self.surface_embedding(self.compute_point_features(surface)).astype(self.dtype)
        key_positions = None if anchors is None else TokenPositions(points)
        kv_cache = self.gather.attention.project_kv(self.surface_norm(surface_tokens), positions=key_positions)
        x, _ = self.gather(x, kv_cache, anchors)
        x, _ = self.encoder(x, None, anchors)
        mean, log_variance = jnp.split(self.to_posterior(self.encoder_norm(x)), 2, -1)
        return Posterior(mean, jnp.clip(log_variance, *LOG_VARIANCE_RANGE))

    def decode(self, latents: Float[Array, "batch tokens channels"]) -> KVCache:
        """Returns the KV cache that `query_field` takes: all the decoding of `latents` that no query depends on."""
        anchors = self._get_anchors()
        x, _ = self.trunk(self.from_latents(latents), None, anchors)
        key_positions = None if anchors is None else TokenPositions(anchors)
        return self.read.attention.project_kv(self.trunk_norm(x), positions=key_positions)

    def query_field(
        self, kv_cache: KVCache, queries: Float[Array, "batch queries 3"]
    ) -> Float[jax.Array, "batch queries"]:
        """Returns the field at the points `queries`, positive inside. `kv_cache` is the result of `decode`."""
        x = self.query_embedding(self.compute_point_features(queries)).astype(self.dtype)
        x, _ = self.read(x, kv_cache, queries)
        return self.to_field(self.field_norm(x))[..., 0]

    def compute_point_features(
        self, points: Float[Array, "batch points channels"]
    ) -> Float[jax.Array, "batch points features"]:
        """Returns the coordinates of `points`, their Fourier features, and any remaining channels."""
        coordinates = points[..., :3]
        fourier_features = compute_fourier_features(coordinates, self.config.octaves)
        return jnp.concatenate([coordinates, fourier_features, points[..., 3:]], -1)

    def _get_anchors(self) -> Positions | None:
        return make_anchor_grid(self.config.tokens) if self.config.trunk_reach else None
