"""The settings that the sweeps of the paper's tables share: sizes, alignment, and sampling without post-processing."""

from dataclasses import replace

from ml_collections import ConfigDict

from axolotl_jax.configs import to_config_dict
from axolotl_jax.eval.config import SamplingOverrides, SweepConfig
from axolotl_jax.eval.protocol import Scenario

# The view count and the table heading, by scenario name.
VIEW_SETTINGS = {"one_view": (1, "Single-view"), "six_views": (6, "Multi-view")}
PAPER_SAMPLING = SamplingOverrides(
    steps=50,
    guidance=5.0,
    refinement_steps=0,
    steering_steps=0,
    symmetry=False,
    correction=False,
    denoising=False,
    seeds=1,
)


def assign_positions(scenarios: dict[str, Scenario]) -> dict[str, Scenario]:
    """Returns `scenarios` with their order stored in `position`, because a `ConfigDict` sorts its keys."""
    return {name: replace(scenario, position=index) for index, (name, scenario) in enumerate(scenarios.items())}


def make_paper_sweep(scenarios: dict[str, Scenario], icp: bool = True) -> ConfigDict:
    """Returns a sweep over `scenarios` with the paper's settings. `icp` selects the scores after ICP alignment."""
    return to_config_dict(
        SweepConfig(
            assign_positions(scenarios),
            samples=1_000_000,
            icp=icp,
            image_size=512,
            sampling=PAPER_SAMPLING,
            own_boxes=True,
        )
    )
