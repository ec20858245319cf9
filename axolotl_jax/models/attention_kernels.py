"""Fused attention kernels: Splash (TPU) and cuDNN (NVIDIA GPUs). Each runs on one device's shard."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Float

from axolotl_jax.arrays import pad_to_multiple
from axolotl_jax.models.backend import get_kernel_backend
from axolotl_jax.models.rematerialization import PRODUCT_CHECKPOINT_NAME
from axolotl_jax.models.token_masks import PrefixMask, TokenMask, to_boolean_mask

MIN_FUSED_SEQUENCE_LENGTH = 128
FUSED_HEAD_DIM_MULTIPLE = 64
MAX_CUDNN_HEAD_DIM = 128
SPLASH_BLOCK_SIZES = (512, 384)


def select_fused_kernel(
    queries: Float[jax.Array, "batch heads queries channels"],
    keys: Float[jax.Array, "batch heads keys channels"],
    mask: TokenMask | None,
) -> Callable[..., jax.Array] | None:
    """Returns the backend's fused (flash) attention kernel, or None if none supports these operands."""
    head_dim = queries.shape[-1]
    if min(queries.shape[2], keys.shape[2]) < MIN_FUSED_SEQUENCE_LENGTH or head_dim % FUSED_HEAD_DIM_MULTIPLE:
        return None
    backend = get_kernel_backend()
    if backend == "tpu":
        return splash_attention
    is_half_precision = queries.dtype in (jnp.bfloat16, jnp.float16)
    is_mask_supported = mask is None or isinstance(mask, PrefixMask)
    if backend == "cuda" and is_half_precision and is_mask_supported and head_dim <= MAX_CUDNN_HEAD_DIM:
        return cudnn_attention
    return None


def splash_attention(
    queries: Float[jax.Array, "batch heads queries channels"],
    keys: Float[jax.Array, "batch heads keys channels"],
    values: Float[jax.Array, "batch heads keys channels"],
    mask: TokenMask | None,
    interpret: bool = False,
) -> Float[jax.Array, "batch heads queries channels"]:
    """Returns attention computed by the Pallas Splash kernel for TPUs.

    `mask` is expressed with segment IDs: valid keys are in the segment of the queries, and masked or padded keys are
    in another. `interpret` runs the kernel in the Pallas interpreter, which needs no TPU.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, head_count, query_count, head_dim = queries.shape
    key_mask = jnp.ones(keys.shape[::2], bool) if mask is None else to_boolean_mask(mask, keys.shape[2])
    query_block_size = _select_splash_block_size(query_count)
    key_block_size = _select_splash_block_size(keys.shape[2])
    queries = pad_to_multiple(queries * head_dim**-0.5, query_block_size, axis=2)
    keys = pad_to_multiple(keys, key_block_size, axis=2)
    values = pad_to_multiple(values, key_block_size, axis=2)
    key_mask = pad_to_multiple(jnp.asarray(key_mask), key_block_size, axis=1)
    block_sizes = splash.BlockSizes(
        block_q=query_block_size,
        block_kv=key_block_size,
        block_kv_compute=key_block_size,
        block_q_dkv=query_block_size,
        block_kv_dkv=key_block_size,
        block_kv_dkv_compute=key_block_size,
        block_q_dq=query_block_size,
        block_kv_dq=key_block_size,
    )
    full_mask = splash.MultiHeadMask([splash.FullMask((queries.shape[2], keys.shape[2]))] * head_count)
    kernel = splash.make_splash_mha_single_device(
        full_mask, block_sizes=block_sizes, residual_checkpoint_name=PRODUCT_CHECKPOINT_NAME, interpret=interpret
    )

    # The kernel requires at least one valid key. Samples with none attend to key 0, and their output is set to zero.
    has_valid_key = key_mask.any(1)
    nonempty_mask = key_mask.at[:, 0].set(key_mask[:, 0] | ~has_valid_key)
    segment_ids = splash.SegmentIds(jnp.ones(queries.shape[::2], jnp.int32), nonempty_mask.astype(jnp.int32))
    output = jax.vmap(kernel)(queries, keys, values, segment_ids)
    return output[:, :, :query_count] * has_valid_key[:, None, None, None]


def cudnn_attention(
    queries: Float[jax.Array, "batch heads queries channels"],
    keys: Float[jax.Array, "batch heads keys channels"],
    values: Float[jax.Array, "batch heads keys channels"],
    mask: PrefixMask | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Float[jax.Array, "batch heads queries channels"]:
    """Returns attention computed by cuDNN's fused kernel, or by its XLA equivalent if `implementation` is "xla".

    cuDNN does no work on the keys beyond `mask.lengths`. JAX differentiates it only for sequences of even length, so
    an odd one gets one more token, which is excluded in the same way.
    """
    batch_size, _, query_count, _ = queries.shape
    key_count = keys.shape[2]
    key_counts = None
    if mask is not None:
        # `where` also zeroes the gradients of the skipped keys, which cuDNN never writes.
        is_valid = to_boolean_mask(mask, key_count)[:, None, :, None]
        keys = jnp.where(is_valid, keys, 0)
        values = jnp.where(is_valid, values, 0)
        key_counts = jnp.maximum(mask.lengths, 1)  # A sample with no valid key attends to one value of zero.
    elif key_count % 2:
        key_counts = jnp.full(batch_size, key_count, jnp.int32)
    queries, keys, values = (pad_to_multiple(array.swapaxes(1, 2), 2, axis=1) for array in (queries, keys, values))
    output = jax.nn.dot_product_attention(
        queries, keys, values, key_value_seq_lengths=key_counts, implementation=implementation
    )
    return output[:, :query_count].swapaxes(1, 2)


def _select_splash_block_size(sequence_length: int) -> int:
    """Returns the block size that needs the least padding."""
    return min(SPLASH_BLOCK_SIZES, key=lambda block_size: -sequence_length % block_size)
