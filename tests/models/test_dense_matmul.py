from functools import partial

import jax
import numpy as np

from axolotl_jax.models import dense_matmul
from axolotl_jax.models.backend import kernel_backend_override


def test_cpu_dense_dot_general_matches_autodiff(rng, monkeypatch):
    monkeypatch.setattr(dense_matmul, "MIN_CUSTOM_VJP_CHANNEL_COUNT", 1)
    x = rng.normal(size=(2, 3, 4)).astype(np.float32)
    kernel = rng.normal(size=(4, 4)).astype(np.float32)

    @partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(matmul_fn):
        output, vjp_fn = jax.vjp(matmul_fn, x, kernel)
        return output, *vjp_fn(output)

    with kernel_backend_override("cpu"):
        actual_arrays = compute_output_and_gradients(dense_matmul.dense_dot_general)
    for actual, expected in zip(actual_arrays, compute_output_and_gradients(jax.numpy.matmul), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
