from dataclasses import replace

import jax
import numpy as np
import pytest

from axolotl_jax.models import chunked_attention, compiler_options
from axolotl_jax.models.backend import kernel_backend_override
from axolotl_jax.models.dit import Context, Dit
from axolotl_jax.models.rematerialization import REMATERIALIZATION_MODES, rematerialization_override
from axolotl_jax.models.variants import NANO, PAPER, TINY
from benchmarks.step_flops import count_flops


def test_keep_products_saves_less_than_none_and_recomputes_no_product(monkeypatch):
    monkeypatch.setattr(chunked_attention, "MAX_LOGITS_PER_CHUNK", 100)
    dit = Dit(replace(TINY.dit, depth=1))
    inputs = (np.zeros((1, 16, 4), np.float32), np.zeros(1, np.float32), Context(np.zeros((1, 20, 32), np.float32)))
    variables = {"params": jax.eval_shape(dit.init, jax.random.key(0), *inputs)["params"]}

    def compute_vjp(variables):
        return jax.vjp(lambda variables: dit.apply(variables, *inputs)[0].sum(), variables)[1]

    flops = {}
    saved_sizes = {}
    for mode in REMATERIALIZATION_MODES:
        with rematerialization_override(mode), kernel_backend_override("plain"):
            saved_sizes[mode] = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(compute_vjp, variables)))
            jaxpr = jax.make_jaxpr(lambda variables: compute_vjp(variables)(1.0))(variables)
        flops[mode] = count_flops(jaxpr, branch_index=0, query_count=17).total()
    assert flops["none"] == flops["keep_products"] < 0.85 * flops["all"]
    assert saved_sizes["none"] > saved_sizes["keep_products"] > saved_sizes["all"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the options are those of XLA's CPU backend")
@pytest.mark.parametrize(("config", "expected_uses_ynnpack"), [(PAPER, False), (NANO, True)])
def test_compiler_options_disable_ynnpack_only_for_wide_networks(monkeypatch, config, expected_uses_ynnpack):
    monkeypatch.setattr(compiler_options, "is_cpu_limited_to_avx2", lambda: True)
    matrix = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    options = compiler_options.get_compiler_options(config.dit.width)
    hlo = jax.jit(jax.numpy.matmul, compiler_options=options).lower(matrix, matrix).compile().as_text()
    assert ("ynn_fusion" in hlo) == expected_uses_ynnpack
