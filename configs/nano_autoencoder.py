"""The autoencoder of the bundled `nano`."""

from ml_collections import ConfigDict

from axolotl_jax.configs import nano


def get_config() -> ConfigDict:
    """Returns the `nano` training config for the autoencoder stage."""
    config = nano.get_config()
    config.stage = "autoencoder"
    config.batch_size = 12
    config.checkpoint_every = 500
    return config
