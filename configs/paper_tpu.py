"""The paper's model on a TPU v5p-128 slice, with one shape on each of its 64 chips.

The batch size is four times the paper's, so the run has a quarter of the steps at twice the learning rate. This is the
usual square-root scaling for Adam, and has not been tuned.
"""

from ml_collections import ConfigDict

from axolotl_jax.configs import paper


def get_config() -> ConfigDict:
    """Returns the `paper` training config scaled to a batch size of 64."""
    config = paper.get_config()
    config.batch_size = 64
    config.steps = 125_000
    config.optimiser.learning_rate = 2e-5
    config.loader_workers = 16
    return config
