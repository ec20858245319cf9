"""Table 4's ablation of the point conditioning."""

from ml_collections import ConfigDict

from axolotl_jax.configs import paper


def get_config() -> ConfigDict:
    """Returns the `paper` training config without the point encoder and the fusion layers (Section 4.5.1)."""
    config = paper.get_config()
    config.model.conditioner.points = None
    config.model.conditioner.fusion_width = None
    config.initial_encoders = ()
    return config
