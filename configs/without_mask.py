"""Table 4's ablation of the attention mask. Occluded pixels are still gray, but their patches are attended to."""

from ml_collections import ConfigDict

from axolotl_jax.configs import paper


def get_config() -> ConfigDict:
    """Returns the `paper` training config without the attention mask."""
    config = paper.get_config()
    config.model.conditioner.masking = False
    return config
