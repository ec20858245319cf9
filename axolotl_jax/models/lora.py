"""The linear layer of transformer blocks, and low-rank adaptation (LoRA) of those in the DiT."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Float

from axolotl_jax.arrays import PyTree
from axolotl_jax.models.dense_matmul import dense_dot_general
from axolotl_jax.models.rematerialization import mark_as_product
from axolotl_jax.parameter_roles import LORA_PARAM_NAMES, is_lora_target


class Linear(nn.Dense):
    """A dense layer that adds the LoRA update x·A·B if its parameters include `LORA_PARAM_NAMES`."""

    dot_general: Callable[..., jax.Array] = dense_dot_general

    def __call__(self, x: Float[jax.Array, "... inputs"]) -> Float[jax.Array, "... outputs"]:
        y = super().__call__(x)
        if self.has_variable("params", LORA_PARAM_NAMES[0]):
            lora_a, lora_b = (self.variables["params"][name].astype(y.dtype) for name in LORA_PARAM_NAMES)
            hidden = mark_as_product(x.astype(y.dtype) @ lora_a)
            y += dense_dot_general(hidden, lora_b, (((hidden.ndim - 1,), (0,)), ((), ())))
        return mark_as_product(y)


def add_lora_params(params: PyTree, rank: int, key: jax.Array) -> PyTree:
    """Returns `params` with LoRA matrices of `rank` on the linear layers of the DiT's blocks.

    B is initialized to zero, so the model's output is unchanged. The routed experts get no LoRA matrices.
    """
    lora_a_name, lora_b_name = LORA_PARAM_NAMES
    flat_params = flatten_dict(params)
    for index, (path, kernel) in enumerate(sorted(flat_params.items())):
        if is_lora_target(path):
            layer_path = path[:-1]
            block_count, input_width, output_width = kernel.shape
            noise = jax.random.normal(jax.random.fold_in(key, index), (block_count, input_width, rank))
            flat_params[*layer_path, lora_a_name] = noise * input_width**-0.5
            flat_params[*layer_path, lora_b_name] = jnp.zeros((block_count, rank, output_width))
    return unflatten_dict(flat_params)


def merge_lora_params(params: PyTree) -> PyTree:
    """Returns equivalent parameters with each LoRA product A·B added to its kernel. Computes on the host."""
    flat_params = flatten_dict(params)
    layer_paths = [path[:-1] for path in flat_params if path[-1] == LORA_PARAM_NAMES[0]]
    for layer_path in layer_paths:
        lora_a, lora_b = (flat_params.pop((*layer_path, name)) for name in LORA_PARAM_NAMES)
        flat_params[*layer_path, "kernel"] = flat_params[*layer_path, "kernel"] + np.matmul(lora_a, lora_b)
    return unflatten_dict(flat_params)
