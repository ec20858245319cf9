"""The paper's Table 2: one unoccluded view with depth predicted by `--depth`, without and with camera noise."""

from ml_collections import ConfigDict

from axolotl_jax.configs._paper_sweeps import make_paper_sweep
from axolotl_jax.eval.protocol import Scenario
from axolotl_jax.observation.noise import CameraNoise


def get_config() -> ConfigDict:
    """Returns the sweep config of Table 2."""
    noise = CameraNoise(rotation=10, translation=0.1, focal=0.05)
    return make_paper_sweep(
        {
            "predicted_depth": Scenario(1, occluders=0, predicted_depth=True, column="Without camera noise"),
            "noisy_cameras": Scenario(
                1, occluders=0, predicted_depth=True, camera_noise=noise, column="With camera noise"
            ),
        }
    )
