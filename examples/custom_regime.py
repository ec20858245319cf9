"""A custom observation regime: horizontal scan lines, as from a spinning lidar, and no images.

axolotl train --config examples/custom_regime.py --config.dataset=dataset --workdir run
"""

import numpy as np
from ml_collections import ConfigDict

from axolotl_jax import Observation
from axolotl_jax.configs import tiny
from axolotl_jax.research import AugmentedObject, RegimeConfig, register_regime


@register_regime("scan_lines")
def sample_scan_lines(
    rng: np.random.Generator, augmented: AugmentedObject, view_count: int, config: RegimeConfig
) -> Observation:
    """Returns the surface points in evenly spaced horizontal bands. All randomness must come from `rng`."""
    spacing = rng.uniform(0.15, 0.4)
    phases = (augmented.points[:, 1] / spacing + rng.random()) % 1
    return Observation(points=augmented.points[phases < 0.25])


def get_config() -> ConfigDict:
    """Returns the `tiny` config in which half of the samples are scan lines: the paper's three regimes weigh 1 each."""
    config = tiny.get_config()
    config.regimes.custom = {"scan_lines": 3.0}
    return config
