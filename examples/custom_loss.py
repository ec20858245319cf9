"""A custom loss term: the estimated clean latents should have the per-channel spread of the true ones.

axolotl train --config examples/custom_loss.py --config.dataset=dataset --workdir run
"""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from axolotl_jax.configs import tiny
from axolotl_jax.research import LossInputs, register_loss_term


@register_loss_term("latent_spread")
def compute_latent_spread_loss(inputs: LossInputs) -> jax.Array:
    """Returns the squared error of each channel's standard deviation over the tokens, weighted by the timestep."""
    errors = inputs.predicted_latents.std(axis=1) - inputs.latents.std(axis=1)
    return jnp.mean(inputs.timesteps[:, None] * errors**2)


def get_config(weight: str = "0.5") -> ConfigDict:
    """Returns the `tiny` config with the loss term. `--config custom_loss.py:2` sets `weight`."""
    config = tiny.get_config()
    config.loss_terms = {"latent_spread": float(weight)}
    return config
