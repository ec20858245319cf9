"""The matrix product of a dense layer, with a backward pass whose operand layouts suit a CPU.

Autodiff computes the input gradient by contracting the last axis of the kernel. Eigen packs such an operand slowly:
the product runs at 70% of the forward rate for 1,024 rows, and at 50% for 256. Autodiff also computes the kernel
gradient transposed, which costs a strided copy.
"""

from typing import Any

import jax
from jaxtyping import Float

from axolotl_jax.models.backend import dot_general, get_kernel_backend

type Inputs = Float[jax.Array, "rows inputs"]
type Outputs = Float[jax.Array, "rows outputs"]
type Kernel = Float[jax.Array, "inputs outputs"]

# A kernel with fewer inputs and outputs in total keeps the derivatives of autodiff.
MIN_CUSTOM_VJP_CHANNEL_COUNT = 2048


def dense_dot_general(x: Float[jax.Array, "... inputs"], kernel: Kernel, *args: Any, **kwargs: Any) -> jax.Array:
    """Returns `x @ kernel` in the dtype of `x`. This is the `dot_general` of `flax.linen.Dense`."""
    if get_kernel_backend() != "cpu" or sum(kernel.shape) < MIN_CUSTOM_VJP_CHANNEL_COUNT:
        return dot_general(x, kernel, *args, **kwargs)
    return _multiply_with_custom_vjp(x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], kernel.shape[1])


def multiply_matrices(x: Inputs, kernel: Kernel) -> Outputs:
    """Returns `x @ kernel` in the dtype of `x`."""
    return dot_general(x, kernel, (((1,), (0,)), ((), ())))


def multiply_by_transpose(y: Outputs, kernel: Kernel) -> Inputs:
    """Returns `y @ kernel.T`, computed as `(kernel @ y.T).T`."""
    # The barriers keep XLA from folding the transposes into the product.
    return jax.lax.optimization_barrier(multiply_matrices(kernel, jax.lax.optimization_barrier(y.T))).T


def _multiply_fwd(x: Inputs, kernel: Kernel) -> tuple[Outputs, tuple[Inputs, Kernel]]:
    return multiply_matrices(x, kernel), (x, kernel)


def _multiply_bwd(residuals: tuple[Inputs, Kernel], cotangents: Outputs) -> tuple[Inputs, Kernel]:
    x, kernel = residuals
    return multiply_by_transpose(cotangents, kernel), dot_general(x, cotangents, (((0,), (0,)), ((), ())))


_multiply_with_custom_vjp = jax.custom_vjp(multiply_matrices)
_multiply_with_custom_vjp.defvjp(_multiply_fwd, _multiply_bwd)
