"""Compiles the train step for a cluster of NVIDIA GPUs that need not be present. Requires JAX's CUDA plugin."""

from importlib import metadata
from typing import Any

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from axolotl_jax.errors import InputError
from axolotl_jax.models.backend import kernel_backend_override
from axolotl_jax.sharding import MESH_AXES, make_abstract_mesh
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.planner import DeviceSpec
from axolotl_jax.training.step import trace_train_step

CUDA_PLUGIN_ENTRY_POINT_PREFIX = "xla_cuda"
# XLA's description of an A100, as a text protobuf. The device changes which kernels XLA selects, but hardly the sizes
# of the buffers between them, so only the memory size is that of the planned GPU.
TARGET_CONFIG_TEMPLATE = """
platform_name: "CUDA"
device_description_str: "NVIDIA A100-SXM4-80GB"
dnn_version_info {{ major: 9 minor: 30 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 8 }}
  device_memory_size: {memory_bytes}
  memory_bandwidth: 2039000000000
  l2_cache_size: 41943040
  clock_rate_ghz: 1.41
  core_count: 108
  fpus_per_core: 64
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""


def compile_for_gpus(config: TrainConfig, device_spec: DeviceSpec, device_count: int) -> Any:
    """Returns the train step as a `jax.stages.Compiled` for `device_count` GPUs. Nothing is allocated.

    cuDNN cannot be compiled without a device, so the program has the chunked attention kernel, which needs more memory.
    Without a GPU driver, `JAX_SKIP_CUDA_CONSTRAINTS_CHECK` must be set before JAX initializes its backends.

    Raises:
        InputError: If `device_spec` is not an NVIDIA GPU, or if the CUDA plugin is not installed.
    """
    if device_spec.kernel_backend != "cuda":
        raise InputError("supports only NVIDIA GPUs as `devices`", parameter="compile")
    plugin_names = metadata.entry_points(group="jax_plugins").names
    if not any(name.startswith(CUDA_PLUGIN_ENTRY_POINT_PREFIX) for name in plugin_names):
        reason = "requires JAX's CUDA plugin, but no GPU: pip install 'axolotl-jax[cuda]'"
        raise InputError(reason, parameter="compile")
    target_config = TARGET_CONFIG_TEMPLATE.format(memory_bytes=int(device_spec.memory_gib * 2**30))
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target_config, topology=f"1x1x{device_count}"
    )
    layout = make_abstract_mesh(device_count, config.replicas or 1, config.fsdp, config.tensor)
    mesh = Mesh(np.reshape(topology.devices, layout.axis_sizes), MESH_AXES, layout.axis_types)
    with kernel_backend_override("plain"):
        return trace_train_step(config, mesh).lower().compile()


def get_compiled_memory_bytes(compiled: Any) -> int:
    """Returns the memory per device of a `jax.stages.Compiled`: its arguments, outputs and temporaries."""
    analysis = compiled.memory_analysis()
    interface_bytes = analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return interface_bytes + analysis.temp_size_in_bytes
