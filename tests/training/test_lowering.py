"""Lowers the full-size train step for GPUs and TPUs, and checks the logic of their kernels, all on a CPU."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import dispatch
from jax._src.cudnn import fused_attention_stablehlo

from axolotl_jax import configs
from axolotl_jax.models import attention_kernels
from axolotl_jax.models.backend import kernel_backend_override
from axolotl_jax.models.chunked_attention import chunked_attention
from axolotl_jax.models.grouped_matmul import grouped_matmul, make_tile_layout
from axolotl_jax.models.token_masks import PrefixMask, to_boolean_mask
from axolotl_jax.sharding import make_abstract_mesh
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.step import trace_train_step

# The kernels that must be multiplied in float32: the MoE router, the camera embedding and the point embedding.
FLOAT32_KERNEL_TYPES = ("2048x8xf32", "6x1024xf32", "51x1024xf32")


@pytest.mark.parametrize(("platform", "attention_kernel"), [("tpu", "splash_mha"), ("cuda", "__cudnn$fmha")])
def test_train_step_lowers_at_full_size_on_64_devices(monkeypatch, platform, attention_kernel):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    # That set is for cuDNN calls that XLA must partition. These calls are inside `shard_map`, and need no devices.
    monkeypatch.setattr(dispatch, "prim_requires_devices_during_lowering", set())
    config = configs.load_config(TrainConfig, "paper_tpu", {"ema_decay": "0.999", "micro_batch": "8"})
    config = replace(config, rematerialization="keep_products")
    with kernel_backend_override(platform):
        traced = trace_train_step(config, make_abstract_mesh(64, replicas=2, fsdp=8, tensor=2))
        stablehlo = traced.lower(lowering_platforms=(platform,)).as_text(debug_info=platform == "tpu")
    assert attention_kernel in stablehlo
    assert ("ragged_dot" in stablehlo) == (platform == "tpu")
    assert "tf.aliasing_output" in stablehlo or "jax.buffer_donor" in stablehlo
    # The attention logits are not materialized: no tensor is 4,097 queries (or that, padded) by a full set of keys.
    assert not re.search(r"tensor<(\d+x)+4(097|098|224)x(4097|4098|4224|9244|9344|9600)x(f32|bf16)>", stablehlo)
    # The points and the context are each sorted once, outside the blocks, of which there are three stages.
    assert len(re.findall(r"call @argsort", stablehlo)) == 2

    matmul_lines = [line for line in stablehlo.splitlines() if "stablehlo.dot_general" in line]
    for kernel_type in FLOAT32_KERNEL_TYPES:
        matching_lines = [line for line in matmul_lines if f"tensor<{kernel_type}>" in line]
        assert matching_lines
        assert all("HIGHEST" in line and "bf16" not in line for line in matching_lines)
    assert sum("bf16" in line for line in matmul_lines) > 0.8 * len(matmul_lines)


@pytest.mark.parametrize(
    ("fused_attention", "key_counts"),
    [
        pytest.param(partial(attention_kernels.splash_attention, interpret=True), [150, 4, 0], id="splash"),
        pytest.param(partial(attention_kernels.cudnn_attention, implementation="xla"), [201, 4, 0], id="cudnn"),
        pytest.param(partial(attention_kernels.cudnn_attention, implementation="xla"), None, id="cudnn_unmasked"),
    ],
)
def test_fused_attention_matches_reference_output_and_gradients(rng, monkeypatch, fused_attention, key_counts):
    """The cuDNN kernel itself needs a GPU. This checks its wrapper: padding and sequence lengths."""
    monkeypatch.setattr(attention_kernels, "SPLASH_BLOCK_SIZES", (128,))
    qkv = [rng.normal(size=(3, 2, length, 64)).astype(np.float32) for length in (131, 201, 201)]
    key_mask = key_counts and PrefixMask(jnp.array(key_counts))
    cotangents = rng.normal(size=qkv[0].shape)

    def compute_output_and_gradients(attention_fn, mask):
        output, vjp_fn = jax.vjp(lambda *operands: attention_fn(*operands, mask), *qkv)
        return output, *vjp_fn(jnp.asarray(cotangents, jnp.float32))

    reference_attention = partial(chunked_attention, bias=None, sink_logit=-1e30)
    actual = jax.jit(partial(compute_output_and_gradients, fused_attention))(key_mask)
    expected = jax.jit(partial(compute_output_and_gradients, reference_attention))(to_boolean_mask(key_mask, 201))
    jax.tree.map(partial(np.testing.assert_allclose, atol=3e-5), actual, expected)


@pytest.mark.parametrize("backend", ["cpu", "cuda", "tpu"])
def test_grouped_matmul_matches_row_products_output_and_gradients(rng, backend):
    rows = rng.normal(size=(100, 8)).astype(np.float32)
    kernels = rng.normal(size=(4, 8, 5)).astype(np.float32)

    def multiply_in_tiles(rows, kernels, row_groups):
        layout = make_tile_layout(row_groups, len(kernels))
        tiles = rows.at[layout.slot_rows].get(mode="fill", fill_value=0)
        return grouped_matmul(tiles, kernels, layout).reshape(-1, 5)[layout.row_slots]

    def multiply_each_row(rows, kernels, row_groups):
        return jnp.einsum("ri,rio->ro", rows, kernels[row_groups])

    actual_fn, expected_fn = (
        jax.jit(jax.value_and_grad(lambda *operands, fn=fn: jnp.sin(fn(*operands)).sum(), argnums=(0, 1)))
        for fn in (multiply_in_tiles, multiply_each_row)
    )
    # Tiles have 32 rows, so the last distribution needs the most of them.
    for group_sizes in ([50, 0, 3, 47], [0, 0, 100, 0], [33, 33, 33, 1]):
        operands = (rows, kernels, rng.permutation(np.arange(4).repeat(group_sizes)))
        with kernel_backend_override(backend):
            actual = actual_fn(*operands)
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), actual, expected_fn(*operands))
