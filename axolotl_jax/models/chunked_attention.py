"""The portable attention kernel. It materializes the logits of one chunk of queries at a time, in both passes.

Keys are transposed once for all chunks, because a CPU is slow at a product that contracts the last axis of its right
operand, or the first axis of a large left one.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Array, pad_to_multiple
from axolotl_jax.models.backend import get_kernel_backend
from axolotl_jax.models.rematerialization import mark_as_product

type Queries = Float[jax.Array, "batch heads queries channels"]
type Keys = Float[jax.Array, "batch heads keys channels"]
type TransposedKeys = Float[jax.Array, "batch heads channels keys"]
type KeyMask = Bool[Array, "batch keys"] | None
type Logits = Float[jax.Array, "#batch heads queries keys"]
type Chunks = Float[jax.Array, "chunks batch heads queries columns"]

# Attention logits per head that are materialized at once. Longer query sequences are split into chunks.
MAX_LOGITS_PER_CHUNK = 2**22
# The same limit on a CPU, for which the logits fit in its L3 cache.
CPU_MAX_LOGITS_PER_CHUNK = 2**21
# With more logits per head than this fraction of that limit, a CPU processes the heads sequentially.
CPU_BATCHED_HEADS_FRACTION = 0.25

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


def chunked_attention(
    queries: Queries, keys: Keys, values: Keys, mask: KeyMask, bias: Logits | None, sink_logit: float
) -> Queries:
    """Returns attention computed on chunks of `queries`. The parameters are those of `attention.compute_attention`."""
    batch_size, head_count, query_count, head_dim = queries.shape
    is_cpu = get_kernel_backend() == "cpu"
    max_logit_count = CPU_MAX_LOGITS_PER_CHUNK if is_cpu else MAX_LOGITS_PER_CHUNK
    max_chunk_size = max(max_logit_count // keys.shape[2], 1)
    chunk_count = -(-query_count // max_chunk_size)
    if query_count <= max_chunk_size * (CPU_BATCHED_HEADS_FRACTION if is_cpu else 1):
        return mark_as_product(_attend(queries, keys.mT, values, mask, bias, sink_logit)[0])

    if is_cpu and batch_size * head_count > 1:

        def flatten_heads(
            array: Float[Array, "#batch heads rows columns"],
        ) -> Float[jax.Array, "batch*heads 1 1 rows columns"]:
            matrix_shape = array.shape[2:]
            return jnp.broadcast_to(array, (batch_size, head_count, *matrix_shape)).reshape(-1, 1, 1, *matrix_shape)

        head_inputs = jax.tree.map(flatten_heads, {"queries": queries, "keys": keys, "values": values, "bias": bias})
        head_inputs["mask"] = None if mask is None else mask.repeat(head_count, 0)[:, None]
        head_outputs = jax.lax.map(lambda inputs: chunked_attention(**inputs, sink_logit=sink_logit), head_inputs)
        return head_outputs.reshape(queries.shape)

    def split_into_chunks(array: Float[jax.Array, "#batch heads queries columns"]) -> Chunks:
        padded = pad_to_multiple(array, chunk_count, axis=2)
        return jnp.moveaxis(padded.reshape(*padded.shape[:2], chunk_count, -1, padded.shape[-1]), 2, 0)

    query_chunks, bias_chunks = jax.tree.map(split_into_chunks, (queries, bias))
    chunk_outputs = _attend_in_chunks(query_chunks, keys, values, mask, bias_chunks, sink_logit)
    return jnp.moveaxis(chunk_outputs, 0, 2).reshape(batch_size, head_count, -1, head_dim)[:, :, :query_count]


def _compute_logits(queries: Queries, transposed_keys: TransposedKeys, mask: KeyMask, bias: Logits | None) -> Logits:
    logits = _einsum("bhqc,bhck->bhqk", queries * queries.shape[-1] ** -0.5, transposed_keys)
    if bias is not None:
        logits += bias
    return logits if mask is None else jnp.where(mask[:, None, None], logits, -jnp.inf)


def _attend(
    queries: Queries,
    transposed_keys: TransposedKeys,
    values: Keys,
    mask: KeyMask,
    bias: Logits | None,
    sink_logit: float,
) -> tuple[Queries, Float[jax.Array, "batch heads queries 1"]]:
    """Returns the attention output, and the logarithm of each query's softmax denominator."""
    logits = _compute_logits(queries, transposed_keys, mask, bias)
    max_logits = jax.lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True), sink_logit))
    weights = jnp.exp(logits - max_logits)
    denominator = weights.sum(-1, keepdims=True) + jnp.exp(sink_logit - max_logits)
    numerator = _einsum("bhqk,bhkc->bhqc", weights.astype(values.dtype), values)
    return (numerator / denominator).astype(values.dtype), max_logits + jnp.log(denominator)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend_in_chunks(
    query_chunks: Chunks, keys: Keys, values: Keys, mask: KeyMask, bias_chunks: Chunks | None, sink_logit: float
) -> Chunks:
    return _attend_in_chunks_fwd(query_chunks, keys, values, mask, bias_chunks, sink_logit)[0]


def _attend_in_chunks_fwd(
    query_chunks: Chunks, keys: Keys, values: Keys, mask: KeyMask, bias_chunks: Chunks | None, sink_logit: float
) -> tuple[Chunks, tuple]:
    transposed_keys = keys.mT
    outputs, log_denominators = jax.lax.map(
        lambda chunk: _attend(chunk[0], transposed_keys, values, mask, chunk[1], sink_logit),
        (query_chunks, bias_chunks),
    )
    outputs = mark_as_product(outputs)
    return outputs, (keys, values, mask, (query_chunks, bias_chunks, outputs, mark_as_product(log_denominators)))


def _attend_in_chunks_bwd(
    _sink_logit: float, residuals: tuple, cotangent_chunks: Chunks
) -> tuple[Chunks, Keys, Keys, None, Chunks | None]:
    """Returns the VJP as FlashAttention does, which recomputes the logits but not the softmax sums or the output."""
    keys, values, mask, chunks = residuals
    scale = keys.shape[-1] ** -0.5
    transposed_keys = keys.mT
    transposed_values = values.mT

    def accumulate_chunk(totals: tuple[Keys, Keys], inputs: tuple) -> tuple[tuple[Keys, Keys], tuple]:
        key_gradients, value_gradients = totals
        (queries, bias, outputs, log_denominators), cotangents = inputs
        weights = jnp.exp(_compute_logits(queries, transposed_keys, mask, bias) - log_denominators)
        mean_weight_gradients = (cotangents.astype(jnp.float32) * outputs).sum(-1, keepdims=True)
        logit_gradients = weights * (_einsum("bhqc,bhck->bhqk", cotangents, transposed_values) - mean_weight_gradients)
        scaled_gradients = (logit_gradients * scale).astype(keys.dtype)
        key_gradients += _einsum("bhqc,bhqk->bhck", queries, scaled_gradients)
        value_gradients += _einsum("bhqc,bhqk->bhck", cotangents, weights.astype(values.dtype))
        query_gradients = _einsum("bhqk,bhkc->bhqc", scaled_gradients, keys).astype(queries.dtype)
        bias_gradients = None
        if bias is not None:
            bias_gradients = logit_gradients if len(bias) > 1 else logit_gradients.sum(0, keepdims=True)
        return (key_gradients, value_gradients), (query_gradients, bias_gradients)

    zeros = jnp.zeros(transposed_keys.shape, jnp.float32)
    (key_gradients, value_gradients), (query_gradients, bias_gradients) = jax.lax.scan(
        accumulate_chunk, (zeros, zeros), (chunks, cotangent_chunks)
    )
    return (
        query_gradients,
        key_gradients.mT.astype(keys.dtype),
        value_gradients.mT.astype(values.dtype),
        None,
        bias_gradients,
    )


_attend_in_chunks.defvjp(_attend_in_chunks_fwd, _attend_in_chunks_bwd)
