"""Table 4's ablation of the cameras. A learned embedding for each view replaces the Plücker rays."""

from ml_collections import ConfigDict

from axolotl_jax.configs import paper


def get_config() -> ConfigDict:
    """Returns the `paper` training config without camera conditioning."""
    config = paper.get_config()
    config.model.conditioner.camera_code = "per_view"
    return config
