"""The paper's training run (Section 4.1): 500,000 steps on eight A100s, with two shapes per GPU.

It is initialized from Hunyuan3D-2.1 and VecSetX, which are downloaded on first use; docs/weights.md has their licenses.
Encode the dataset with `hunyuan3d-vae`.
"""

from ml_collections import ConfigDict

from axolotl_jax.configs import to_config_dict
from axolotl_jax.data_pipeline.records import PrepareConfig
from axolotl_jax.data_pipeline.regimes import RegimeConfig
from axolotl_jax.models.variants import PAPER
from axolotl_jax.training.config import OptimizerConfig, TrainConfig


def get_config() -> ConfigDict:
    """Returns the paper's training config."""
    return to_config_dict(
        TrainConfig(
            model=PAPER,
            prepare=PrepareConfig(
                views=150,
                image_size=512,
                resolution=256,
                surface_points=124_928,
                queries=65_536,
                validation_share=0.001,
            ),
            regimes=RegimeConfig(single_view_edits=False),
            optimiser=OptimizerConfig(learning_rate=1e-5),
            initial_model="hunyuan3d-2.1",
            initial_encoders=("vecsetx",),
            steps=500_000,
            batch_size=16,
            keep_every=50_000,
            fsdp=0,
            loader_workers=8,
        )
    )
