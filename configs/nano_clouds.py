"""The last training stage of the bundled `nano`, which adds cut and holed clouds. docs/nano.md has the commands."""

from dataclasses import asdict

from ml_collections import ConfigDict

from axolotl_jax.configs import nano_further
from axolotl_jax.data_pipeline.augmentation import PlacementConfig

PLACEMENT_CONFIG = PlacementConfig(
    count=24, free_turn_share=0.3, tipped_share=0.12, loose_share=0.5, wide_probability=0.22
)
REGIME_WEIGHTS = {"occluders": 0.53, "clouds": 0.35, "sparse_views": 0.06, "point_dropout": 0.03, "editing": 0.03}


def get_config() -> ConfigDict:
    """Returns `nano_further` with the `clouds` regime, and with latents that each step encodes."""
    config = nano_further.get_config()
    config.prepare.views = 12
    config.prepare.validation_share = 0.04
    config.prepare.placements.update(asdict(PLACEMENT_CONFIG))
    config.regimes.update(REGIME_WEIGHTS)
    config.regimes.single_view_share = 0.65
    config.model.flow.pure_noise_share = 0.5
    config.autoencoder = "nano"
    config.cache_latents = False
    return config
