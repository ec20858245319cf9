"""A randomly initialized VAE, for testing the pipeline without training or downloading a model."""

from functools import partial

import jax
import jax.numpy as jnp

from axolotl_jax.arrays import PyTree
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.networks import Networks, init_autoencoder
from axolotl_jax.weights.model_directory import License, Weights


def create_random_autoencoder(config: ModelConfig) -> Weights:
    """Returns the VAE of `config` with random weights from a fixed seed. It decodes to arbitrary surfaces."""
    params = jax.device_get(_init_centered_params(config))
    return Weights(config, params, License(), {"stage": "autoencoder", "steps": 0})


@partial(jax.jit, static_argnums=0)
def _init_centered_params(config: ModelConfig) -> PyTree:
    key = jax.random.key(0)
    params = init_autoencoder(config, key)
    # A random field tends to have the same sign everywhere. Subtracting its mean gives it a zero level set.
    points = jax.random.uniform(key, (1, config.vae.input_points, 6), minval=-1)
    field, _ = Networks.from_config(config).vae.bind({"params": params["vae"]})(points, points[..., :3], key)
    params["vae"]["to_field"]["bias"] -= jnp.mean(field)
    return params
