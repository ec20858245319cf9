"""Encoding and dropout of the conditions. The training loss and the sampler share these functions."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from axolotl_jax.arrays import Array, PyTree
from axolotl_jax.models.config import ConditionerConfig, ModelConfig
from axolotl_jax.models.dit import Context
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.networks import Networks
from axolotl_jax.models.omni import SIGNAL_TOKEN_COUNT


@jax.named_scope("encode_conditions")
def encode_conditions(config: ModelConfig, params: PyTree, conditions: Conditions) -> Context:
    """Returns the condition tokens of a batch of `conditions`. `params` has the key `conditioner`."""
    conditioner = Networks.from_config(config).conditioner
    # At the default precision, a float32 matrix multiplication uses bfloat16 on a TPU and TF32 on a GPU.
    with jax.default_matmul_precision("highest") if config.conditioner.full_precision else nullcontext():
        return conditioner.bind({"params": params["conditioner"]})(conditions)


def drop_conditions(config: ConditionerConfig, context: Context, drop_mask: Bool[Array, " #batch"]) -> Context:
    """Returns `context` with the unconditional input of classifier-free guidance where `drop_mask` is true.

    Every token is zeroed, except Hunyuan3D-Omni's point tokens, which are the last ones. If all are zeroed, they are
    also masked, which gives the same prediction and lets attention skip them.
    """
    token_count = context.tokens.shape[1]
    retained_count = config.omni_points.input_points + SIGNAL_TOKEN_COUNT if config.omni_points else 0
    is_dropped = drop_mask[:, None] & (np.arange(token_count) < token_count - retained_count)
    mask = context.mask if retained_count or context.mask is None else context.mask & ~is_dropped
    return context._replace(tokens=jnp.where(is_dropped[..., None], 0, context.tokens), mask=mask)


def make_unconditional_context(config: ConditionerConfig, context: Context) -> Context | None:
    """Returns `context` with every sample dropped, or None if that zeroes all tokens, which the DiT computes faster."""
    return drop_conditions(config, context, np.ones(1, bool)) if config.omni_points else None
