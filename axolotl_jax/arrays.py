"""Array types, shared constants, and the padding that lets inputs of many sizes share one compiled program."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

type Array = jax.Array | np.ndarray
type PyTree = Any
type Points = Float[np.ndarray, "points 3"]

# Per-channel statistics that normalize RGB values in [0, 1] for ImageNet-pretrained networks.
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def get_bucket_size(count: int, min_size: int = 1024) -> int:
    """Returns the smallest padded size of the form `min_size` × 4ⁿ that is at least `count`."""
    size = min_size
    while size < count:
        size *= 4
    return size


def pad_rows(array: Shaped[Array, "rows ..."], size: int) -> Shaped[np.ndarray, "size ..."]:
    """Returns a host copy of `array`, zero-padded along its first axis to length `size`."""
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def pad_to_multiple(array: Shaped[jax.Array, "..."], multiple: int, axis: int) -> Shaped[jax.Array, "..."]:
    """Returns `array`, zero-padded at the end of `axis` to a length that `multiple` divides."""
    return jnp.pad(array, [(0, -size % multiple if index == axis else 0) for index, size in enumerate(array.shape)])


def tile_rows(array: Shaped[Array, "rows ..."], size: int) -> Shaped[np.ndarray, "size ..."]:
    """Returns a host copy of `array`, repeated cyclically along its first axis to length `size`.

    Unlike zero padding, this adds no new points to a point set.
    """
    return np.resize(np.asarray(array), (size, *array.shape[1:]))


def exact_einsum(subscripts: str, *operands: Array) -> jax.Array:
    """Returns the einsum of `operands` in full float32. By default a TPU multiplies in bfloat16 and an A100 in TF32."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def count_elements(tree: PyTree) -> int:
    """Returns the total number of elements of the arrays, or array shapes, in `tree`."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def merge_params(params: PyTree, overrides: PyTree) -> PyTree:
    """Returns the union of two nested dictionaries. A leaf of `overrides` replaces the leaf of `params` at its path."""
    if not isinstance(overrides, dict):
        return overrides
    return params | {name: merge_params(params.get(name, {}), subtree) for name, subtree in overrides.items()}
