"""Fine-tunes the bundled `nano` with a loss on its decoded field. First encode the dataset with `--model nano`."""

from ml_collections import ConfigDict

from axolotl_jax.configs import nano


def get_config() -> ConfigDict:
    """Returns the `nano` training config with the released weights as initialization, and the field loss."""
    config = nano.get_config()
    config.initial_model = "nano"
    config.field_weight = 10.0
    config.field_queries = 640
    config.condition_dropout = 0.0
    config.optimiser.learning_rate = 1e-3
    config.optimiser.muon_rate = 0.005
    config.optimiser.warmup_steps = 20
    config.optimiser.decay_share = 0.9
    config.steps = 1600
    return config
