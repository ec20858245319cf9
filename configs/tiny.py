"""A smoke test that runs every stage in seconds, with seeded random encoders and no download. It learns no shapes."""

from ml_collections import ConfigDict

from axolotl_jax.configs import to_config_dict
from axolotl_jax.data_pipeline.records import PrepareConfig
from axolotl_jax.models.variants import TINY
from axolotl_jax.training.config import RANDOM_AUTOENCODER, OptimizerConfig, TrainConfig


def get_config() -> ConfigDict:
    """Returns the training config of the `tiny` model."""
    return to_config_dict(
        TrainConfig(
            model=TINY,
            prepare=PrepareConfig(views=12, image_size=64, resolution=48, surface_points=4096, queries=2048),
            autoencoder=RANDOM_AUTOENCODER,
            random_encoders=True,
            optimiser=OptimizerConfig(learning_rate=3e-3, warmup_steps=2),
            steps=60,
            batch_size=8,
            field_queries=256,
            checkpoint_every=20,
            log_every=1,
            validate_every=30,
            validation_objects=2,
        )
    )
