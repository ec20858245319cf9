"""LoRA fine-tuning of Hunyuan3D-2.1 on one 40 GB GPU. The layers that the paper adds are trained in full.

LoRA lacks the capacity to relearn the image conditioning, so `warm_start` makes the initial model equal to Hunyuan3D.
`axolotl export` merges the LoRA weights. The learning rate and the step count have not been tuned.
"""

from ml_collections import ConfigDict

from axolotl_jax.configs import paper


def get_config() -> ConfigDict:
    """Returns the `paper` training config with rank-32 LoRA and a batch size for one GPU."""
    config = paper.get_config()
    config.adapter_rank = 32
    config.model.conditioner.warm_start = True
    config.optimiser.learning_rate = 1e-4
    config.steps = 20_000
    config.batch_size = 8
    config.micro_batch = 1
    config.fsdp = 1
    config.loader_workers = 2
    config.validate_every = 1000
    return config
