"""The `clouds` sweep: occluded views, and dense point clouds with a cut or with holes.

The ground-truth frame is withheld, the up axis is given, and there is no ICP. Sizes and sampling are those of `quick`.
"""

from dataclasses import asdict

from ml_collections import ConfigDict

from axolotl_jax.configs import quick
from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS, assign_positions
from axolotl_jax.eval.dense_clouds import DenseCloudConfig
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config with the scenarios `one_view`, `six_views`, `cut` and `holes`."""
    scenarios = {
        name: Scenario(view_count, true_frame=False, column=title)
        for name, (view_count, title) in VIEW_SETTINGS.items()
    }
    scenarios["cut"] = Scenario(true_frame=False, cloud=DenseCloudConfig(cut_fractions=(0.2, 0.45)), column="Cut")
    scenarios["holes"] = Scenario(true_frame=False, cloud=DenseCloudConfig(hole_count=5), column="Holes")
    config = quick.get_config().unlock()
    config.scenarios = {name: asdict(scenario) for name, scenario in assign_positions(scenarios).items()}
    return config.lock()
