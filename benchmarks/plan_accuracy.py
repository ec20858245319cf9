"""Compares `axolotl plan` with XLA's memory analysis on simulated CPU devices. The train step is compiled, not run.

AXOLOTL_KERNELS=plain JAX_NUM_CPU_DEVICES=8 python -m benchmarks.plan_accuracy
"""

from dataclasses import replace

import jax

from axolotl_jax import configs
from axolotl_jax.sharding import make_device_mesh
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.gpu_compilation import get_compiled_memory_bytes
from axolotl_jax.training.planner import parse_devices, plan_training
from axolotl_jax.training.step import trace_train_step

# XLA:CPU upcasts bfloat16 for matrix products, so its bfloat16 memory use does not predict an accelerator's.
FLOAT32_OVERRIDES = {"model.dtype": "float32"}
SMALL_DIT_OVERRIDES = {"model.dit.width": "1024", "model.dit.depth": "9", "model.dit.expert_blocks": "2"}
# The config name, the device count and the config overrides.
CASES = [
    ("paper", 8, FLOAT32_OVERRIDES),
    ("paper", 8, FLOAT32_OVERRIDES | {"tensor": "2"}),
    ("paper", 1, FLOAT32_OVERRIDES | {"micro_batch": "2", "ema_decay": "0.999"}),
    ("paper", 4, FLOAT32_OVERRIDES | SMALL_DIT_OVERRIDES),
    ("paper", 8, FLOAT32_OVERRIDES | {"stage": "autoencoder"}),
    ("adapter", 1, FLOAT32_OVERRIDES),
    ("nano", 1, {"micro_batch": "None"}),
    ("nano_autoencoder", 1, {"micro_batch": "None"}),
]


def main() -> None:
    """Prints the planned and the compiled memory requirement for each of the `CASES`."""
    for config_name, device_count, overrides in CASES:
        config = configs.load_config(TrainConfig, config_name, overrides)
        plan = plan_training(config, *parse_devices(f"cpu:{device_count}"))
        mesh = make_device_mesh(config.replicas, config.fsdp, config.tensor, jax.devices()[:device_count])
        traced = trace_train_step(replace(config, rematerialization=plan.rematerialization), mesh)
        compiled_bytes = get_compiled_memory_bytes(traced.lower().compile())
        planned_bytes = plan.memory_per_device
        print(
            f"{planned_bytes / 2**30:7.2f} GiB planned, {compiled_bytes / 2**30:7.2f} by XLA, "
            f"{planned_bytes / compiled_bytes:.2f}×: {config_name} on {device_count}, "
            f"{plan.rematerialization}, {overrides}",
            flush=True,
        )


if __name__ == "__main__":
    main()
