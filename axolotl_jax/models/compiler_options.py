"""XLA's options for the programs that run a network. They change its speed, and its results only by rounding."""

import functools

import numpy as np

from axolotl_jax.models.backend import get_kernel_backend
from axolotl_jax.models.layers import is_wide_network

# NumPy's names of the x86-64 levels that add AVX2 and AVX-512.
AVX2_LEVEL = "X86_V3"
AVX512_LEVEL = "X86_V4"


def get_compiler_options(width: int, is_training: bool = False) -> dict[str, str]:
    """Returns the `compiler_options` of `jax.jit` for a network with tokens of `width` channels.

    By default, XLA multiplies matrices on a CPU with YNNPACK. With AVX2, Eigen multiplies large ones about 1.5 times as
    fast. Newer CPUs keep the default, because only YNNPACK uses their bfloat16 instructions. Without YNNPACK, a softmax
    is twice as fast if XLA does not split its reductions into trees. With `is_training` they are still split, because
    a sequential float32 sum over all the elements of a gradient is inaccurate.

    On a GPU, XLA's own rematerialization pass is disabled. It adds up the memory of all the branches of a conditional,
    such as the train step's view buckets, and then recomputes values although the program fits.
    """
    if not is_wide_network(width):
        return {}
    backend = get_kernel_backend()
    if backend == "cpu" and is_cpu_limited_to_avx2():
        options = {"xla_cpu_experimental_ynn_fusion_type": ""}
        return options if is_training else options | {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
    return {"xla_disable_hlo_passes": "rematerialization"} if backend in ("cuda", "plain") else {}


@functools.cache
def is_cpu_limited_to_avx2() -> bool:
    """Returns whether this is an x86-64 CPU with AVX2 but without AVX-512, and so without bfloat16 instructions."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    levels = {*extensions["baseline"], *extensions.get("found", ())}
    return AVX2_LEVEL in levels and AVX512_LEVEL not in levels
