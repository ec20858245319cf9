"""The flow model of the bundled `nano`. First train `nano_autoencoder` and encode the dataset with it.

docs/nano.md has the commands, the training time and the scores.
"""

from ml_collections import ConfigDict

from axolotl_jax.configs import to_config_dict
from axolotl_jax.data_pipeline.augmentation import PlacementConfig
from axolotl_jax.data_pipeline.corruptions import CorruptionConfig
from axolotl_jax.data_pipeline.records import PrepareConfig
from axolotl_jax.data_pipeline.regimes import RegimeConfig
from axolotl_jax.models.variants import NANO
from axolotl_jax.training.config import OptimizerConfig, TrainConfig


def get_config() -> ConfigDict:
    """Returns the training config of the flow model of `nano`."""
    return to_config_dict(
        TrainConfig(
            model=NANO,
            prepare=PrepareConfig(
                views=32,
                image_size=112,
                resolution=128,
                surface_points=16384,
                queries=32768,
                validation_share=0.03,
                placements=PlacementConfig(count=24, free_turn_share=0.25, tipped_share=0.1, loose_share=0.4),
            ),
            regimes=RegimeConfig(
                occluders=0.75,
                sparse_views=0.12,
                point_dropout=0.08,
                editing=0.05,
                visibility="depth",
                single_view_share=0.6,
                points_alone_share=0.08,
                views_alone_share=0.08,
                faults=CorruptionConfig(
                    edge_points=0.03, misaligned=0.03, noisy=0.1, sparse=0.06, inexact_cameras=0.02, no_depth=0.03
                ),
            ),
            optimiser=OptimizerConfig(learning_rate=2e-3, muon_rate=0.01, weight_decay=0.02, decay_share=0.6),
            licence="Apache-2.0",
            condition_dropout=0.02,
            steps=3000,
            batch_size=16,
            micro_batch=1,
            checkpoint_every=100,
            validate_every=500,
        )
    )
