"""The paper's Figure 6: the same views with three, five and seven occluders."""

from ml_collections import ConfigDict

from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS, make_paper_sweep
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config of Figure 6."""
    scenarios = {
        f"{name}_{occluder_count}": Scenario(
            view_count, occluder_count, section=title, column=f"{occluder_count} occluders"
        )
        for name, (view_count, title) in VIEW_SETTINGS.items()
        for occluder_count in (3, 5, 7)
    }
    return make_paper_sweep(scenarios)
