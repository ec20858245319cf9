"""Accelerator specifications, and estimates of the memory and time that a training run requires on them."""

import math
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import AbstractMesh, Mesh

from axolotl_jax.arrays import PyTree, count_elements
from axolotl_jax.errors import InputError
from axolotl_jax.memory import get_available_memory_bytes
from axolotl_jax.models.backend import get_kernel_backend, kernel_backend_override
from axolotl_jax.models.grouped_matmul import compute_tile_shape
from axolotl_jax.models.layers import MLP_RATIO
from axolotl_jax.models.rematerialization import REMATERIALIZATION_MODES, Rematerialization
from axolotl_jax.parameter_roles import is_block_stack
from axolotl_jax.sharding import FSDP, count_batch_shards, make_abstract_mesh, make_state_shardings
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.cost_model import (
    FLOAT32_BYTES,
    estimate_activation_bytes,
    estimate_training_flops,
    get_compute_item_size,
)
from axolotl_jax.training.state import TrainState, get_state_shapes, get_trainable_params
from axolotl_jax.training.step import check_batch_size, count_batch_bytes, count_micro_batch_shards

# The model FLOPs utilization (MFU) from which the duration of a run is estimated.
ASSUMED_MFU = 0.45
# JAX preallocates 75% of a GPU's memory by default, and the TPU runtime reserves a small part of a TPU's.
GPU_USABLE_MEMORY_FRACTION = 0.75
DEFAULT_USABLE_MEMORY_FRACTION = 0.95
# `rematerialization="auto"` plans for this fraction of the usable memory, because the plan is an estimate.
AUTO_MEMORY_FRACTION = 0.8
# A grouped product holds one kernel per tile, and its backward pass also one gradient.
TILE_KERNEL_BUFFER_COUNT = 2
SECONDS_PER_DAY = 86400


class DeviceSpec(NamedTuple):
    """The memory and peak throughput of one device, from its data sheet or JAX's table of TPUs."""

    kernel_backend: str  # see `models.backend.get_kernel_backend`
    memory_gib: float
    teraflops: float  # dense, in bfloat16; 0 if unknown
    device_kind_pattern: str  # a regular expression for `jax.Device.device_kind`

    @property
    def usable_bytes(self) -> int:
        """The memory that JAX can allocate with its default settings."""
        fraction = GPU_USABLE_MEMORY_FRACTION if self.kernel_backend == "cuda" else DEFAULT_USABLE_MEMORY_FRACTION
        return int(self.memory_gib * 2**30 * fraction)


DEVICE_SPECS = {
    "a100-40": DeviceSpec("cuda", 40, 312, "A100.*40GB"),
    "a100-80": DeviceSpec("cuda", 80, 312, "A100.*80GB"),
    "h100": DeviceSpec("cuda", 79, 989, "H100.*HBM3"),
    "h200": DeviceSpec("cuda", 139, 989, "H200$"),
    "b200": DeviceSpec("cuda", 179, 2250, r"\bB200"),
    "v4": DeviceSpec("tpu", 32, 275, "TPU v4$"),
    "v5e": DeviceSpec("tpu", 16, 197, "TPU v5( lite|e)$"),
    "v5p": DeviceSpec("tpu", 95, 459, "TPU v5p?$"),
    "v6e": DeviceSpec("tpu", 32, 918, "TPU v6( lite|e)$"),
    # Each core of a TPU7x or TPU8i chip is one JAX device, with half of the chip's memory and throughput.
    "tpu7x": DeviceSpec("tpu", 95.9, 1155, "TPU7x?$"),
    "tpu8i": DeviceSpec("tpu", 143.8, 550, "TPU8i$"),
    "tpu8t": DeviceSpec("tpu", 215.1, 996, "TPU8t$"),
}
DEVICE_ALIASES = {"v7x": "tpu7x", "v5litepod": "v5e", "h100-80": "h100", "a100-40gb": "a100-40", "a100-80gb": "a100-80"}
# The slice names of these TPUs count cores, two per chip: v5p-128 is a slice of 64 chips.
DUAL_CORE_TPU_NAMES = ("v4", "v5p")


@dataclass(frozen=True)
class TrainingPlan:
    """The estimated requirements of a run. The field names are the keys of `axolotl plan --json`."""

    devices: int
    """Number of devices."""
    mesh: dict[str, int]
    """Size of each mesh axis."""
    parameters: int
    """Number of parameters, including frozen ones."""
    trainable_parameters: int
    """Number of trainable parameters."""
    flops_per_step: float
    """Model FLOPs of one step in which every sample has the maximum number of views."""
    memory: dict[str, int]
    """Bytes per device, by category."""
    memory_per_device: int
    """Total bytes per device."""
    usable_memory: int
    """Bytes that JAX can allocate on one device."""
    fits: bool
    """Whether `memory_per_device` is at most `usable_memory`."""
    days: float | None
    """Duration of the run at `ASSUMED_MFU`; None if the peak FLOP/s of the device is unknown."""
    rematerialization: Rematerialization
    """What the backward pass recomputes: the config's value, or the one that "auto" selects for these devices."""


def parse_devices(text: str) -> tuple[DeviceSpec, int, int]:
    """Parses `NAME[:COUNT]`, where NAME is a device (`h100:8`) or a TPU slice (`v5p-128:2`).

    Returns:
        `(device_spec, device_count, slice_count)`.
    """
    device_specs = DEVICE_SPECS | {"cpu": DeviceSpec("plain", psutil.virtual_memory().total / 2**30, 0, "")}
    name, _, count_text = text.lower().removeprefix("tpu-").partition(":")
    name = DEVICE_ALIASES.get(name, name)
    devices_per_unit = 1
    slice_match = re.fullmatch(r"((?:v|tpu)\w+)-(\d+)", name)
    if slice_match:
        name = DEVICE_ALIASES.get(slice_match[1], slice_match[1])
        cores_per_device = 2 if name in DUAL_CORE_TPU_NAMES else 1
        devices_per_unit = int(slice_match[2]) // cores_per_device
    if name not in device_specs or not re.fullmatch(r"([1-9]\d{0,5})?", count_text) or not devices_per_unit:
        raise InputError(
            f"devices must be NAME:COUNT, got {text!r}; "
            f"NAME is one of {', '.join(device_specs)}, or a TPU slice such as v5p-128"
        )
    unit_count = int(count_text or 1)
    slice_count = unit_count if slice_match else 1
    return device_specs[name], devices_per_unit * unit_count, slice_count


def get_peak_flops() -> float:
    """Returns the total peak FLOP/s of all JAX devices.

    For a device that is not in `DEVICE_SPECS`, it is measured with a large matrix multiplication.
    """
    device = jax.local_devices()[0]
    for device_spec in DEVICE_SPECS.values():
        if re.search(device_spec.device_kind_pattern, device.device_kind):
            return device_spec.teraflops * 1e12 * jax.device_count()
    is_cpu = device.platform == "cpu"
    matrix = jnp.ones((1024, 1024), jnp.float32) if is_cpu else jnp.ones((8192, 8192), jnp.bfloat16)
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    # All the CPU devices of a host share its cores.
    processor_count = jax.process_count() if is_cpu else jax.device_count()
    return 2 * len(matrix) ** 3 / min(durations) * processor_count


def plan_training(
    config: TrainConfig, device_spec: DeviceSpec, device_count: int, slice_count: int = 1
) -> TrainingPlan:
    """Returns the estimated memory and duration of `config` on `device_count` devices in `slice_count` TPU slices.

    Nothing is allocated or compiled.
    """
    mesh = make_abstract_mesh(device_count, config.replicas or slice_count, config.fsdp, config.tensor)
    check_batch_size(config, mesh)
    state = get_state_shapes(config)
    trainable_params = get_trainable_params(config, state.params)
    mode, memory = _plan_memory(config, state, mesh, device_spec.kernel_backend, device_spec.usable_bytes)
    total_bytes = sum(memory.values())
    flops_per_step = estimate_training_flops(config, config.model.conditioner.views) * config.batch_size
    flops_per_second = device_spec.teraflops * 1e12 * device_count * ASSUMED_MFU
    return TrainingPlan(
        devices=device_count,
        mesh=dict(mesh.shape),
        parameters=count_elements(state.params),
        trainable_parameters=count_elements(trainable_params),
        flops_per_step=flops_per_step,
        memory=memory,
        memory_per_device=total_bytes,
        usable_memory=device_spec.usable_bytes,
        fits=total_bytes <= device_spec.usable_bytes,
        days=flops_per_step * config.steps / flops_per_second / SECONDS_PER_DAY if flops_per_second else None,
        rematerialization=mode,
    )


def resolve_rematerialization(config: TrainConfig, state: TrainState, mesh: Mesh) -> Rematerialization:
    """Returns `config.rematerialization`, or for "auto" the mode that the plan selects for the devices of `mesh`.

    `state` is the train state, or its shapes. Call this before the state is allocated.
    """
    if memory_stats := jax.local_devices()[0].memory_stats():
        usable_bytes = memory_stats["bytes_limit"]
    else:
        usable_bytes = get_available_memory_bytes() // len(mesh.local_devices)
    return _plan_memory(config, state, mesh.abstract_mesh, get_kernel_backend(), usable_bytes)[0]


def _plan_memory(
    config: TrainConfig, state: TrainState, mesh: AbstractMesh, kernel_backend: str, usable_bytes: int
) -> tuple[Rematerialization, dict[str, int]]:
    """Returns the rematerialization mode, and the bytes per device by category that the step needs in that mode."""
    samples_per_device = (config.micro_batch or config.batch_size) // count_micro_batch_shards(config, mesh)
    gradient_buffer_count = 2 if config.micro_batch else 1  # Gradient accumulation adds a running sum.
    state_memory = {
        "parameters": _count_bytes_per_device(state.params, mesh),
        "optimiser": _count_bytes_per_device(state.optimiser, mesh),
        "average": _count_bytes_per_device(state.average, mesh),
        "gradients": _count_bytes_per_device(get_trainable_params(config, state.params), mesh) * gradient_buffer_count,
    }
    tile_kernel_bytes = _estimate_tile_kernel_bytes(config, samples_per_device, kernel_backend)
    for mode in REMATERIALIZATION_MODES if config.rematerialization == "auto" else (config.rematerialization,):
        activation_bytes = estimate_activation_bytes(config, mode, _is_attention_fused(config, kernel_backend))
        memory = state_memory | {
            "working_weights": _estimate_working_weight_bytes(config, mode, state.params, mesh) + tile_kernel_bytes,
            "activations": int(samples_per_device * activation_bytes),
            # The next batch is transferred during the current step.
            "batches": 2 * count_batch_bytes(config) // count_batch_shards(mesh),
        }
        if sum(memory.values()) <= AUTO_MEMORY_FRACTION * usable_bytes:
            break
    return mode, memory


def _is_attention_fused(config: TrainConfig, kernel_backend: str) -> bool:
    if config.model.dit.self_reach:  # The fused kernels do not take the distance bias of an anchored DiT.
        return False
    if kernel_backend == "cuda":
        return config.model.dtype != "float32"
    return kernel_backend == "tpu"


def _estimate_tile_kernel_bytes(config: TrainConfig, samples_per_device: int, kernel_backend: str) -> int:
    """Returns the bytes of the copies of expert kernels in one batched product of `grouped_matmul`."""
    dit = config.model.dit
    if config.stage != "flow" or not dit.expert_blocks or kernel_backend in ("cpu", "tpu"):
        return 0
    with kernel_backend_override(kernel_backend):
        tile_count, _ = compute_tile_shape(samples_per_device * (dit.tokens + 1) * dit.experts_per_token, dit.experts)
    kernel_bytes = MLP_RATIO * dit.width**2 * get_compute_item_size(config) // config.tensor
    return TILE_KERNEL_BUFFER_COUNT * tile_count * kernel_bytes


def _estimate_working_weight_bytes(
    config: TrainConfig, mode: Rematerialization, params: PyTree, mesh: AbstractMesh
) -> int:
    """Returns the bytes of the largest block's weights and gradients, between FSDP's all-gather and reduce-scatter.

    Without rematerialization, the gathered or converted weights of every block are also saved for the backward pass.
    """
    network_params = params.get("dit") or params["vae"]
    stacks = [stack for name, stack in network_params.items() if is_block_stack(name)]
    block_element_count = max(count_elements(stack) // len(jax.tree.leaves(stack)[0]) for stack in stacks)
    item_size = get_compute_item_size(config)
    is_sharded = mesh.shape[FSDP] > 1
    byte_count = block_element_count * (2 * item_size + FLOAT32_BYTES * is_sharded)
    if mode == "none" and (is_sharded or item_size != FLOAT32_BYTES):
        byte_count += count_elements(stacks) * item_size
    return byte_count // config.tensor


def _count_bytes_per_device(tree: PyTree, mesh: AbstractMesh) -> int:
    shardings = jax.tree.leaves(make_state_shardings(tree, mesh))
    return sum(
        math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf, sharding in zip(jax.tree.leaves(tree), shardings, strict=True)
    )
