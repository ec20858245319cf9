"""The three networks of a model. Its parameters are a dictionary with the keys `vae`, `conditioner` and `dit`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from axolotl_jax.arrays import PyTree
from axolotl_jax.models.conditioner import Conditioner
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.dit import Dit
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.vae import ShapeVae


class Networks(NamedTuple):
    """The unbound Flax modules of a model."""

    vae: ShapeVae
    conditioner: Conditioner
    dit: Dit

    @classmethod
    def from_config(cls, config: ModelConfig) -> Networks:
        """Returns the modules that `config` describes, each with its compute dtype."""
        conditioner_dtype = "float32" if config.conditioner.full_precision else config.dtype
        return cls(
            ShapeVae(config.vae, config.dtype),
            Conditioner(config.conditioner, config.dit.context_width, conditioner_dtype),
            Dit(config.dit, config.dtype),
        )


def init_autoencoder(config: ModelConfig, key: jax.Array) -> PyTree:
    """Returns randomly initialized parameters of the VAE, under the key `vae`."""
    surface = jnp.zeros((1, config.vae.input_points, 6))
    queries = jnp.zeros((1, 1, 3))
    return {"vae": Networks.from_config(config).vae.init(key, surface, queries, key)["params"]}


def init_generator(config: ModelConfig, key: jax.Array) -> PyTree:
    """Returns randomly initialized parameters under the keys `conditioner` and `dit`, which are trained jointly."""
    networks = Networks.from_config(config)
    conditioner_key, dit_key = jax.random.split(key)
    conditions = jax.tree.map(lambda leaf: leaf[None], Conditions.make_empty(config.conditioner, view_count=1))
    context, conditioner_variables = networks.conditioner.init_with_output(conditioner_key, conditions)
    latents = jnp.zeros((1, config.dit.tokens, config.dit.channels))
    dit_variables = networks.dit.init(dit_key, latents, jnp.zeros(1), context)
    return {"conditioner": conditioner_variables["params"], "dit": dit_variables["params"]}
