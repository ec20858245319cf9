"""The upper bound of a model: its autoencoder's reconstruction of the ground truth. Sizes are those of `quick`."""

from dataclasses import asdict

from ml_collections import ConfigDict

from axolotl_jax.configs import quick
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config that scores the autoencoder only."""
    config = quick.get_config().unlock()
    config.round_trip = True
    config.scenarios = {"round_trip": asdict(Scenario(1, occluders=0, column="Round trip"))}
    return config.lock()
