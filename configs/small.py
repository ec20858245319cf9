"""The flow model of `small`, for one GPU and 16 cores. Its `autoencoder` is an exported `small_autoencoder` run.

scripts/train_small.sh runs both stages.
"""

from dataclasses import replace

from ml_collections import ConfigDict

from axolotl_jax.configs import nano_clouds, to_config_dict
from axolotl_jax.data_pipeline.records import PrepareConfig
from axolotl_jax.data_pipeline.regimes import RegimeConfig
from axolotl_jax.models.variants import SMALL
from axolotl_jax.schema import parse_dataclass
from axolotl_jax.training.config import OptimizerConfig, TrainConfig


def get_config() -> ConfigDict:
    """Returns the training config of the flow model of `small`, whose data are those of `nano_clouds`."""
    nano_config = nano_clouds.get_config()
    return to_config_dict(
        TrainConfig(
            model=replace(SMALL, dtype="bfloat16"),
            prepare=replace(parse_dataclass(PrepareConfig, nano_config.prepare.to_dict()), views=24),
            regimes=parse_dataclass(RegimeConfig, nano_config.regimes.to_dict()),
            optimiser=OptimizerConfig(
                learning_rate=1e-3, muon_rate=0.005, weight_decay=0.1, warmup_steps=100, decay_share=0.7
            ),
            licence="Apache-2.0",
            cache_latents=False,
            condition_dropout=0.0,
            field_weight=10.0,
            field_queries=1536,
            steps=100_000,
            time_budget_seconds=900,
            batch_size=48,
            loader_workers=14,
            checkpoint_every=2000,
            log_every=200,
            validate_every=0,
        )
    )
