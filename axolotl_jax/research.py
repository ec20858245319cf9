"""The library layer for research: networks, data, losses, the sampler, training and plugins. See docs/research.md."""

from axolotl_jax.completion.latents import sample_latents
from axolotl_jax.configs import load_config
from axolotl_jax.data_pipeline.augmented_object import AugmentedObject
from axolotl_jax.data_pipeline.loader import FlowSample
from axolotl_jax.data_pipeline.regimes import RegimeConfig
from axolotl_jax.models.conditioning import drop_conditions, encode_conditions
from axolotl_jax.models.dit import Context
from axolotl_jax.models.flow_matching import compute_flow_matching_loss
from axolotl_jax.models.inputs import Conditions, to_conditions
from axolotl_jax.models.networks import Networks, init_autoencoder, init_generator
from axolotl_jax.models.spatial_attention import TokenPositions
from axolotl_jax.plugins import CONDITION_ENCODERS, CUSTOM_REGIMES, LOSS_TERMS
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.dashboards import Dashboard
from axolotl_jax.training.data import TrainingData
from axolotl_jax.training.loop import TrainResult, train
from axolotl_jax.training.losses import LossInputs, compute_generator_loss

register_loss_term = LOSS_TERMS.register
"""Decorates a function from `LossInputs` to a scalar. `TrainConfig.loss_terms` gives its weight."""
register_regime = CUSTOM_REGIMES.register
"""Decorates a function from `(rng, augmented, view_count, config)` to an `Observation`. See `RegimeConfig.custom`."""
register_condition_encoder = CONDITION_ENCODERS.register
"""Decorates a Flax module, with the fields `width` and `dtype`, that maps `Conditions` to a `Context`."""

__all__ = [
    "AugmentedObject",
    "Conditions",
    "Context",
    "Dashboard",
    "FlowSample",
    "LossInputs",
    "Networks",
    "RegimeConfig",
    "TokenPositions",
    "TrainConfig",
    "TrainResult",
    "TrainingData",
    "compute_flow_matching_loss",
    "compute_generator_loss",
    "drop_conditions",
    "encode_conditions",
    "init_autoencoder",
    "init_generator",
    "load_config",
    "register_condition_encoder",
    "register_loss_term",
    "register_regime",
    "sample_latents",
    "to_conditions",
    "train",
]
