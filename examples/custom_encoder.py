"""A custom condition encoder: one token for each corner of the bounding box of the observed points.

axolotl train --config examples/custom_encoder.py --config.dataset=dataset --workdir run
axolotl complete scan.ply -o shape.glb --model run --plugin examples/custom_encoder.py
"""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict

from axolotl_jax.configs import tiny
from axolotl_jax.research import Conditions, Context, TokenPositions, register_condition_encoder

IS_UPPER_CORNER = np.indices((2, 2, 2)).reshape(3, 8).T == 1


@register_condition_encoder("box_corners")
class BoxCornerEncoder(nn.Module):
    """Embeds the eight corners as tokens of `width` channels."""

    width: int
    dtype: str

    @nn.compact
    def __call__(self, conditions: Conditions) -> Context:
        """Returns the tokens, which are masked in a sample without points, and their positions."""
        point_mask = conditions.point_mask[..., None]
        lower = jnp.min(conditions.points, axis=1, keepdims=True, where=point_mask, initial=1)
        upper = jnp.max(conditions.points, axis=1, keepdims=True, where=point_mask, initial=-1)
        corners = jnp.where(IS_UPPER_CORNER, upper, lower)
        hidden = nn.gelu(nn.Dense(self.width, dtype=self.dtype)(corners))
        tokens = nn.Dense(self.width, dtype=self.dtype)(hidden)
        return Context(tokens, conditions.point_mask.any(axis=1, keepdims=True), TokenPositions(corners))


def get_config() -> ConfigDict:
    """Returns the `tiny` config with the encoder."""
    config = tiny.get_config()
    config.model.conditioner.custom_encoders = ("box_corners",)
    return config
