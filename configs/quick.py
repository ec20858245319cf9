"""The `quick` sweep: the paper's occluded scenarios, with a tenth of its surface samples and no ICP.

The ground-truth frame is provided, and the model uses its default sampling settings.
"""

from ml_collections import ConfigDict

from axolotl_jax.configs import to_config_dict
from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the default sweep config."""
    scenarios = {name: Scenario(view_count, column=title) for name, (view_count, title) in VIEW_SETTINGS.items()}
    return to_config_dict(SweepConfig(scenarios, samples=100_000, icp=False, image_size=256))
