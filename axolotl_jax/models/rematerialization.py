"""Rematerialization (gradient checkpointing) of transformer blocks, which trades time for memory."""

from typing import Any, Literal

import jax
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

# What the backward pass recomputes: nothing, everything but the matrix products, or the whole block.
type Rematerialization = Literal["none", "keep_products", "all"]

# From the fewest recomputed operations to the least memory.
REMATERIALIZATION_MODES: tuple[Rematerialization, ...] = ("none", "keep_products", "all")
PRODUCT_CHECKPOINT_NAME = "product"
CUDNN_FORWARD_PRIMITIVE_NAME = "dot_product_attention_fwd_wrapper"

# `with rematerialization_override("all")` sets the mode of every block that is traced. The value is part of the jit
# cache key.
rematerialization_override = jax.make_user_context()


def mark_as_product(x: jax.Array) -> jax.Array:
    """Returns `x`, named so that "keep_products" saves it for the backward pass."""
    return checkpoint_name(x, PRODUCT_CHECKPOINT_NAME)


def apply_rematerialization(block_cls: Any, mode: Rematerialization, prevent_cse: bool) -> Any:
    """Returns the module class `block_cls` under `nn.remat` with the policy of `mode`, or unchanged for "none"."""
    if mode == "none":
        return block_cls
    return nn.remat(block_cls, prevent_cse=prevent_cse, policy=_is_product if mode == "keep_products" else None)


def _is_product(primitive: Any, *_: Any, **params: Any) -> bool:
    if primitive.name == "name":
        return params["name"] == PRODUCT_CHECKPOINT_NAME
    return primitive.name == CUDNN_FORWARD_PRIMITIVE_NAME  # JAX gives the residuals of this kernel no name.
