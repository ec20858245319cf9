"""The paper's Table 4: the occluded scenarios. Pass `--model` once for the full model and once for each ablation."""

from ml_collections import ConfigDict

from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS, make_paper_sweep
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config of Table 4."""
    return make_paper_sweep(
        {name: Scenario(view_count, column=title) for name, (view_count, title) in VIEW_SETTINGS.items()}
    )
