"""The train state, and the partition of its parameters into trainable and frozen ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from axolotl_jax.arrays import PyTree, merge_params
from axolotl_jax.models.lora import add_lora_params
from axolotl_jax.models.networks import init_autoencoder, init_generator
from axolotl_jax.parameter_roles import LORA_PARAM_NAMES, is_encoder_param, list_matching_patterns
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.optimizer import make_optimizer


class TrainState(NamedTuple):
    """The float32 state of a run. The field names are the item names of its checkpoints, and must not be renamed.

    Attributes:
        params: All the parameters, including frozen ones.
        optimiser: The optimizer state of the trainable parameters.
        average: The exponential moving average (EMA) of the trainable parameters, or None if `ema_decay` is 0.
    """

    params: PyTree
    optimiser: optax.OptState
    average: PyTree | None

    @property
    def eval_params(self) -> PyTree:
        """`params`, with the EMA in place of the trainable parameters if there is one."""
        return merge_params(self.params, self.average or {})


def init_params(config: TrainConfig, key: jax.Array) -> PyTree:
    """Returns random parameters for `config.stage`, with the LoRA adapters and the VAE if the loss uses them."""
    init_fn = init_generator if config.stage == "flow" else init_autoencoder
    params = init_fn(config.model, key)
    if config.adapter_rank:
        params = add_lora_params(params, config.adapter_rank, key)
    if config.uses_frozen_vae:
        params = params | init_autoencoder(config.model, key)
    return params


def create_train_state(config: TrainConfig, params: PyTree) -> TrainState:
    """Returns the state at step 0: `params`, a new optimizer state and, if it is enabled, the EMA."""
    trainable_params = get_trainable_params(config, params)
    ema_params = jax.tree.map(jnp.copy, trainable_params) if config.ema_decay else None
    optimizer_state = make_optimizer(config.optimiser).init(trainable_params)
    return TrainState(params, optimizer_state, ema_params)


def get_state_shapes(config: TrainConfig) -> TrainState:
    """Returns the train state of `config` as a tree of `jax.ShapeDtypeStruct`, without allocating it."""
    return jax.eval_shape(lambda: create_train_state(config, init_params(config, jax.random.key(0))))


def get_trainable_params(config: TrainConfig, params: PyTree) -> PyTree:
    """Returns the subtree of `params` that the optimizer updates."""

    def is_trainable(path: tuple[str, ...]) -> bool:
        if list_matching_patterns(path, config.frozen_params):
            return False
        if path[0] == "vae":
            return config.stage == "autoencoder"
        if path[0] == "dit" and config.adapter_rank:
            return path[-1] in LORA_PARAM_NAMES
        return not (config.model.conditioner.frozen_encoders and is_encoder_param(path))

    return unflatten_dict({path: leaf for path, leaf in flatten_dict(params).items() if is_trainable(path)})
