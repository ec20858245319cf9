from functools import partial

import jax
import numpy as np
import pytest

from axolotl_jax.models import chunked_attention
from axolotl_jax.models.attention import compute_attention


@pytest.mark.parametrize(
    ("backend", "limit_name"), [("cpu", "CPU_MAX_LOGITS_PER_CHUNK"), ("plain", "MAX_LOGITS_PER_CHUNK")]
)
def test_chunked_attention_matches_jax_outputs_and_gradients(rng, monkeypatch, backend, limit_name):
    monkeypatch.setenv("AXOLOTL_KERNELS", backend)
    monkeypatch.setattr(chunked_attention, limit_name, 100)
    queries = rng.normal(size=(2, 3, 37, 8)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, 3, 11, 8)).astype(np.float32)
    mask = (rng.random((2, 11)) < 0.5) | (np.arange(11) == 4)
    bias = rng.normal(size=(1, 3, 37, 11)).astype(np.float32)

    def compute_reference_attention(*inputs, mask, bias):
        transposed_inputs = (array.swapaxes(1, 2) for array in inputs)
        return jax.nn.dot_product_attention(*transposed_inputs, bias, mask[:, None, None]).swapaxes(1, 2)

    @partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(attention_fn):
        output, vjp_fn = jax.vjp(
            lambda *operands: attention_fn(*operands[:3], mask=mask, bias=operands[3]), queries, keys, values, bias
        )
        return output, *vjp_fn(output)

    actual_arrays = compute_output_and_gradients(compute_attention)
    expected_arrays = compute_output_and_gradients(compute_reference_attention)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
