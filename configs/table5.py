"""The paper's Table 5: the cases of Table 1, without ICP."""

from ml_collections import ConfigDict

from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS, make_paper_sweep
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config of Table 5."""
    scenarios = {
        name + suffix: Scenario(view_count, occluder_count, section=section, column=title)
        for suffix, occluder_count, section in (("", 3, "With occlusion"), ("_clear", 0, "Without occlusion"))
        for name, (view_count, title) in VIEW_SETTINGS.items()
    }
    return make_paper_sweep(scenarios, icp=False)
