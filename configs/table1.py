"""The paper's Table 1: one view and six views, without and with occluders."""

from ml_collections import ConfigDict

from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS, make_paper_sweep
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config of Table 1."""
    scenarios = {}
    for name, (view_count, title) in VIEW_SETTINGS.items():
        scenarios[f"{name}_clear"] = Scenario(view_count, occluders=0, section=title, column="Without occlusion")
        scenarios[name] = Scenario(view_count, section=title, column="With occlusion")
    return make_paper_sweep(scenarios)
