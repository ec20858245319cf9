"""The paper's Table 3: occluded views with only 2,048 points."""

from ml_collections import ConfigDict

from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS, make_paper_sweep
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config of Table 3."""
    return make_paper_sweep(
        {
            name: Scenario(view_count, most_points=2048, column=title)
            for name, (view_count, title) in VIEW_SETTINGS.items()
        }
    )
