"""Overfits a few shapes from random weights, in minutes on a CPU. docs/training.md has the expected loss curve."""

from ml_collections import ConfigDict

from axolotl_jax.configs import nano, paper


def get_config() -> ConfigDict:
    """Returns the `nano` training config with a shallower DiT, no augmentation and no validation split."""
    config = nano.get_config()
    config.autoencoder = "nano"
    config.prepare.placements.count = 1
    config.prepare.validation_share = 0.0
    config.regimes = paper.get_config().regimes
    config.model.dit.depth = 3
    config.model.conditioner.carving = 0
    config.steps = 200
    config.batch_size = 8
    config.log_every = 20
    config.validate_every = 50
    return config
