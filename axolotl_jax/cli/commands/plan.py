"""Estimate the memory, FLOPs and duration of a training run on the given devices.

Allocates and downloads nothing. The exit status is 0 whether or not the run fits in device memory.

example:
  axolotl plan --config paper --devices a100-80:8
  axolotl plan --config paper_tpu --devices v5p-128
"""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

from axolotl_jax.cli.arguments import add_config_argument
from axolotl_jax.cli.reports import CommandOutput

BYTES_PER_GIB = 2**30


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl plan` to `parser`."""
    add_config_argument(parser)
    parser.add_argument(
        "--devices",
        default="a100-80:8",
        help="NAME:COUNT, such as h100:8 or v5e:256, or TPU slices, such as v5p-128 or v5p-128:2 (default: a100-80:8)",
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="also compile the step for NVIDIA GPUs and report XLA's memory figure; takes minutes, and requires the "
        "cuda extra but no GPU",
    )


def run_command(arguments: Namespace) -> CommandOutput:
    """Returns the fields of the `TrainingPlan` for the config and the devices, and `compiled_memory_per_device`."""
    from axolotl_jax.configs import load_config
    from axolotl_jax.training.config import TrainConfig
    from axolotl_jax.training.gpu_compilation import compile_for_gpus, get_compiled_memory_bytes
    from axolotl_jax.training.planner import ASSUMED_MFU, parse_devices, plan_training

    if arguments.compile:
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # That check fails without a GPU driver.
    config = load_config(TrainConfig, arguments.config, arguments.overrides)
    device_spec, device_count, slice_count = parse_devices(arguments.devices)
    plan = plan_training(config, device_spec, device_count, slice_count)
    compiled_bytes = None
    if arguments.compile:
        step_config = replace(config, rematerialization=plan.rematerialization)
        compiled_bytes = get_compiled_memory_bytes(compile_for_gpus(step_config, device_spec, device_count))
    messages = [
        f"Device mesh  {' × '.join(f'{axis} {size}' for axis, size in plan.mesh.items())}",
        f"Parameters   {plan.parameters:,} ({plan.trainable_parameters:,} trainable)",
        f"Per step     {plan.flops_per_step / 1e12:,.4g} TFLOP for {config.batch_size} samples with all views",
    ]
    if plan.days:
        messages.append(f"Duration     {plan.days:,.1f} days at {ASSUMED_MFU:.0%} model FLOPs utilization (MFU)")
    messages.append(f"Memory per device, with rematerialization={plan.rematerialization}")
    for category, byte_count in plan.memory.items():
        if byte_count:
            messages.append(f"  {category.replace('_', ' '):16}{byte_count / BYTES_PER_GIB:8.2f} GiB")
    messages.append(
        f"  {'total':16}{plan.memory_per_device / BYTES_PER_GIB:8.2f} GiB "
        f"of {plan.usable_memory / BYTES_PER_GIB:.1f} GiB usable"
    )
    if compiled_bytes:
        messages.append(f"  {'compiled by XLA':16}{compiled_bytes / BYTES_PER_GIB:8.2f} GiB, with chunked attention")
    if plan.fits:
        messages.append("The run fits in device memory.")
    else:
        messages.append(
            "The run does not fit in device memory. Try more devices, fsdp=0, a smaller micro_batch, or LoRA adapters."
        )
    return CommandOutput(asdict(plan) | {"compiled_memory_per_device": compiled_bytes}, "\n".join(messages))
