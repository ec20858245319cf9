"""The autoencoder of `small`."""

from ml_collections import ConfigDict

from axolotl_jax.configs import small


def get_config() -> ConfigDict:
    """Returns the `small` training config for the autoencoder stage."""
    config = small.get_config()
    config.stage = "autoencoder"
    config.batch_size = 32
    config.field_queries = 4096
    config.time_budget_seconds = 150
    config.loader_workers = 10
    return config
