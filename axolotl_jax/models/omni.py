"""Hunyuan3D-Omni's point encoder."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Float

from axolotl_jax.arrays import Array
from axolotl_jax.models.config import OmniConfig
from axolotl_jax.models.layers import compute_fourier_features, gelu

# Upstream's control signal types, in the order of the embedding table `signals`. Only "points" is used.
SIGNAL_TYPES = ("pose", "box", "voxels", "points")
SIGNAL_EMBEDDING_WIDTH = 8
SIGNAL_TOKEN_COUNT = 10


def compute_omni_point_features(
    points: Float[Array, "batch points 3"], octave_count: int
) -> Float[jax.Array, "batch points features"]:
    """Returns the duplicated coordinates of `points` and their Fourier features.

    They are duplicated because upstream embeds the two endpoints of a skeleton bone with the same layer.
    """
    endpoints = jnp.concatenate([points, points], -1)
    return jnp.concatenate([endpoints, compute_fourier_features(endpoints, octave_count)], -1)


class OmniPointEncoder(nn.Module):
    """Embeds each point independently."""

    config: OmniConfig
    dtype: str = "float32"

    @nn.compact
    def __call__(self, points: Float[Array, "batch points 3"]) -> Float[jax.Array, "batch tokens width"]:
        """Returns one token per point, then `SIGNAL_TOKEN_COUNT` tokens that identify the control signal type."""
        width = self.config.width
        features = compute_omni_point_features(points, self.config.octaves)
        embeddings = nn.Dense(width, precision="highest", name="embedding")(features)
        point_tokens = gelu(nn.RMSNorm(float(np.finfo(np.float32).eps), name="norm")(embeddings))
        signal_table = self.param("signals", nn.initializers.normal(1), (len(SIGNAL_TYPES), SIGNAL_EMBEDDING_WIDTH))
        signal_token = nn.Dense(width, name="signal_embedding")(signal_table[SIGNAL_TYPES.index("points")])
        signal_tokens = jnp.broadcast_to(signal_token, (len(points), SIGNAL_TOKEN_COUNT, width))
        return jnp.concatenate([point_tokens, signal_tokens], 1).astype(self.dtype)
