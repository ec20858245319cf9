from dataclasses import replace
from functools import partial

import cv2
import jax
import numpy as np
import pytest

from axolotl_jax import configs
from axolotl_jax.errors import InputError
from axolotl_jax.models.backend import kernel_backend_override
from axolotl_jax.models.conditioning import drop_conditions, encode_conditions
from axolotl_jax.models.config import RecenteringConfig
from axolotl_jax.models.dit import Context
from axolotl_jax.models.inputs import Conditions, recenter_image, to_conditions
from axolotl_jax.models.networks import Networks
from axolotl_jax.models.spatial_attention import apply_rope_3d
from axolotl_jax.models.vae import ShapeVae
from axolotl_jax.models.variants import HUNYUAN, OMNI, TINY
from axolotl_jax.observation import OBJECT, Observation
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.weights.upstream_configs import parse_vae_config


def trace_conditioner(config):
    conditions = jax.tree.map(lambda leaf: leaf[None], Conditions.make_empty(config.conditioner, 1))
    variables = jax.eval_shape(Networks.from_config(config).conditioner.init, jax.random.key(0), conditions)
    params = {"conditioner": variables["params"]}
    return params, jax.jit(partial(encode_conditions, config)).trace(params, conditions)


def test_full_precision_conditioner_lowers_to_exact_float32_for_tpu():
    with kernel_backend_override("tpu"):
        _, traced = trace_conditioner(replace(TINY, dtype="bfloat16"))
        lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    matmul_lines = [line for line in lines if "stablehlo.dot_general" in line]
    assert matmul_lines
    assert all("HIGHEST" in line and "bf16" not in line for line in matmul_lines)


def test_without_points_passes_image_tokens_to_dit_without_fusion():
    params, _ = trace_conditioner(configs.load_config(TrainConfig, "without_points").model)
    assert set(params["conditioner"]) == {"camera_code", "image_encoder"}


@pytest.mark.parametrize(("config", "expected_count"), [(TINY, 0), (OMNI, 2058)])
def test_drop_conditions_retains_only_omni_point_tokens(config, expected_count):
    context = drop_conditions(config.conditioner, Context(np.ones((2, 3000, 1))), np.array([True, False]))
    assert context.tokens[1].all()
    assert np.flatnonzero(context.tokens[0]).tolist() == list(range(3000 - expected_count, 3000))


@pytest.mark.parametrize(("config", "interpolation"), [(HUNYUAN, cv2.INTER_AREA), (OMNI, cv2.INTER_CUBIC)])
def test_to_conditions_resizes_crop_as_upstream_model_does(rng, config, interpolation):
    rgba = rng.integers(1, 256, (64, 64, 4), np.uint8)
    recentering = RecenteringConfig(size=56)
    conditioner = replace(config.conditioner, images=TINY.conditioner.images, recentring=recentering)
    observation = Observation(images=rgba[None], labels=np.full((1, 64, 64), OBJECT, np.uint8))
    expected = recenter_image(rgba, recentering, interpolation)
    np.testing.assert_array_equal(to_conditions(observation, conditioner).images[0], expected)


def test_vae_with_sharp_edge_points_is_parsed_and_refuses_encoding():
    vae = ShapeVae(parse_vae_config({"pc_sharpedge_size": 5120}))
    with pytest.raises(InputError, match="5120 points on sharp edges"):
        vae.apply({"params": {}}, np.zeros((1, 8, 6)), method="encode")


def test_rope_on_accelerator_matches_cpu_without_permutation_matrix(rng):
    inputs = (rng.normal(size=(1, 2, 5, 8)).astype(np.float32), rng.uniform(-1, 1, (1, 5, 3)).astype(np.float32))
    apply_rope = jax.jit(partial(apply_rope_3d, bandwidths=(0.1, 0.5)))
    with kernel_backend_override("cuda"):
        actual = apply_rope(*inputs)
        assert "8x8xf32" not in apply_rope.lower(*inputs).as_text()
    np.testing.assert_allclose(actual, apply_rope(*inputs), atol=1e-4)
