"""Degradations of real captures that the paper's tables omit. Sizes and sampling are those of `quick`."""

from dataclasses import asdict

from ml_collections import ConfigDict

from axolotl_jax.configs import quick
from axolotl_jax.configs._paper_sweeps import VIEW_SETTINGS, assign_positions
from axolotl_jax.eval.protocol import Scenario


def get_config() -> ConfigDict:
    """Returns the sweep config with five degradations, each for one view and for six."""
    scenarios: dict[str, Scenario] = {}
    for name, (view_count, title) in VIEW_SETTINGS.items():
        scenarios |= {
            f"{name}_withheld": Scenario(view_count, true_frame=False, section="True frame withheld", column=title),
            f"{name}_noisy": Scenario(
                view_count, depth_noise=0.01, outlier_share=0.02, section="1% depth noise and 2% outliers", column=title
            ),
            f"{name}_sparse": Scenario(view_count, most_points=256, section="256 points", column=title),
            f"{name}_points": Scenario(view_count, given="points", section="Points alone", column=title),
            f"{name}_images": Scenario(view_count, given="images", section="Images alone", column=title),
        }
    config = quick.get_config().unlock()
    config.scenarios = {name: asdict(scenario) for name, scenario in assign_positions(scenarios).items()}
    return config.lock()
