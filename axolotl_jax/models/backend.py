"""Selects the backend of the attention and matrix multiplication kernels.

The selection is made in Python at trace time, because cuDNN attention cannot be traced where cuDNN is not installed.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from axolotl_jax.errors import InputError

KERNEL_BACKENDS = ("plain", "cpu", "cuda", "tpu")
MIN_CUDNN_COMPUTE_CAPABILITY = 8

# `with kernel_backend_override("tpu")` traces for a platform other than the local one. The value is part of the jit
# cache key.
kernel_backend_override = jax.make_user_context()


def get_kernel_backend() -> str:
    """Returns `kernel_backend_override` if set, else `AXOLOTL_KERNELS` if set, else the backend of the local device.

    The backends are "tpu", "cuda" (GPUs that support cuDNN attention), "cpu", and "plain" (portable reference kernels).

    Raises:
        InputError: If the requested backend is not in `KERNEL_BACKENDS`.
    """
    requested_backend = kernel_backend_override.value or os.environ.get("AXOLOTL_KERNELS")
    if requested_backend:
        if requested_backend not in KERNEL_BACKENDS:
            raise InputError(f"AXOLOTL_KERNELS={requested_backend}: must be plain, cpu, cuda or tpu")
        return requested_backend
    device = jax.local_devices()[0]
    is_nvidia_gpu = device.platform == "gpu" and "NVIDIA" in device.device_kind
    if is_nvidia_gpu and float(device.compute_capability) >= MIN_CUDNN_COMPUTE_CAPABILITY:
        return "cuda"
    return device.platform if device.platform in ("tpu", "cpu") else "plain"


def dot_general(
    lhs: Float[jax.Array, "..."], rhs: Float[jax.Array, "..."], *args: Any, **kwargs: Any
) -> Float[jax.Array, "..."]:
    """Returns `jax.lax.dot_general(lhs, rhs, ...)` in the dtype of `lhs`.

    XLA uses a CPU's native bfloat16 instructions, which are twice as fast, only if the requested output is float32.
    """
    kwargs["preferred_element_type"] = jnp.float32 if get_kernel_backend() == "cpu" else None
    return jax.lax.dot_general(lhs, rhs, *args, **kwargs).astype(lhs.dtype)
