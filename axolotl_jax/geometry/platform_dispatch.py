"""Platform-specific execution of data-dependent loops: one fused kernel on a CPU, large batches on an accelerator."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Int, Shaped

from axolotl_jax.arrays import Array

# A scheduler such as Slurm may grant fewer cores than the machine has.
CPU_CORE_COUNT = os.process_cpu_count() or 1
# The ratio of an accelerator's batch size to the CPU's, which is chosen to fit the CPU cache.
ACCELERATOR_BATCH_MULTIPLIER = 32


def dispatch_by_platform(
    cpu_function: Callable[..., Any], accelerator_function: Callable[..., Any], *operands: Any
) -> Any:
    """Returns `cpu_function(*operands)`, run as one fused kernel, on a CPU, and otherwise `accelerator_function`'s.

    The two functions must compute the same result.
    """
    # Under a vectorizing `vmap` the loop would need a scatter, which a fused kernel cannot contain.
    cpu_kernel = jax.custom_batching.sequential_vmap(fuse_cpu_kernel(cpu_function))
    return jax.lax.platform_dependent(*operands, cpu=cpu_kernel, default=accelerator_function)


def fuse_cpu_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` compiled as one CPU kernel, which avoids the runtime's dispatch overhead for each operation.

    The metadata attributes are XLA internals, and affect only speed. XLA fuses a loop only if its body has few
    operations, so a long body must itself be fused first.
    """
    return lambda *operands: set_xla_metadata(
        jax.jit(function)(*operands), xla_cpu_small_call="true", inlineable="false"
    )


def call_with_platform_batch_size(function: Callable[..., Any], cpu_batch_size: int, *operands: Any) -> Any:
    """Returns `function(batch_size, *operands)`, where `batch_size` is `cpu_batch_size`, scaled up off the CPU."""
    return jax.lax.platform_dependent(
        *operands,
        cpu=partial(function, cpu_batch_size),
        default=partial(function, ACCELERATOR_BATCH_MULTIPLIER * cpu_batch_size),
    )


def get_platform_batch_size(cpu_batch_size: int) -> int:
    """Returns `cpu_batch_size`, scaled up if the default backend is an accelerator. For loops that run on the host."""
    return cpu_batch_size if jax.default_backend() == "cpu" else ACCELERATOR_BATCH_MULTIPLIER * cpu_batch_size


def get_thread_count(*operands: Any) -> int:
    """Returns the number of threads over which to split work on `operands`.

    A fused kernel uses one core, so this is `CPU_CORE_COUNT` on a CPU outside `jit`, and 1 otherwise.
    """
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands))
    return 1 if is_traced or jax.default_backend() != "cpu" else CPU_CORE_COUNT


def map_in_threads(function: Callable[..., Any], *sequences: Sequence[Any]) -> list[Any]:
    """Returns `list(map(function, *sequences))`, computed on up to `get_thread_count` threads."""
    thread_count = min(get_thread_count(sequences), len(sequences[0]))
    if thread_count == 1:
        return list(map(function, *sequences, strict=True))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(lambda *arguments: jax.block_until_ready(function(*arguments)), *sequences))


def reduce_in_kernel(
    operation: Callable[[jax.Array, jax.Array], jax.Array], array: Shaped[jax.Array, "rows ..."]
) -> Shaped[jax.Array, "..."]:
    """Returns the reduction of `array` over its first axis with `operation`, `jnp.minimum` or `jnp.maximum`.

    For use in a fused CPU kernel. XLA delegates a long reduction to a library that such a kernel cannot call, and
    splits one of over 32 rows into slow windows. Combining overlapping slices elementwise avoids both.
    """
    while len(array) > 32:
        slice_size = -(-len(array) // 8)
        starts = [min(index * slice_size, len(array) - slice_size) for index in range(8)]
        array = reduce(operation, [array[start : start + slice_size] for start in starts])
    return operation.reduce(array)  # type: ignore[attr-defined]


def compute_prefix_sums(values: Int[jax.Array, " count"]) -> Int[jax.Array, " count"]:
    """Returns the inclusive cumulative sum of `values`. On a CPU, a serial loop is several times as fast as XLA's."""

    def sum_serially(values: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda total, value: (total + value,) * 2, jnp.zeros((), values.dtype), values)[1]

    return dispatch_by_platform(sum_serially, jnp.cumsum, values)


def gather_rows(array: Shaped[Array, "rows ..."], indices: Int[jax.Array, " count"]) -> Shaped[jax.Array, "count ..."]:
    """Returns `array[indices]` for `indices` that are in bounds and non-negative.

    XLA does not vectorize a CPU loop that contains a gather. The barriers keep the arithmetic out of that loop.
    """
    indices = jax.lax.optimization_barrier(indices)
    rows = jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jax.lax.optimization_barrier(rows)


def set_row(
    array: Shaped[jax.Array, "rows ..."], index: Int[jax.Array, ""], row: Shaped[jax.Array, "..."]
) -> Shaped[jax.Array, "rows ..."]:
    """Returns `array.at[index].set(row)` for a non-negative `index` that is in bounds, without checking either."""
    return jax.lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def take_row(array: Shaped[jax.Array, "rows ..."], index: Int[jax.Array, ""]) -> Shaped[jax.Array, "..."]:
    """Returns `array[index]` for a non-negative `index`, without the cost of handling a negative one."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
