"""Masked and padded inputs do not affect the prediction, in the paper's architecture and in the anchored one."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import pytest

from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.geometry.cameras import sample_trellis_cameras
from axolotl_jax.models.config import ConditionerConfig
from axolotl_jax.models.inputs import Conditions, to_conditions
from axolotl_jax.models.networks import Networks, init_generator
from axolotl_jax.models.variants import NANO, TINY
from axolotl_jax.observation import Observation
from axolotl_jax.rendering import render_mesh


class CompiledModel(NamedTuple):
    config: ConditionerConfig
    encode_conditions: Callable
    predict: Callable


@pytest.fixture(scope="module", params=["tiny", "nano"])
def model(request):
    config = TINY if request.param == "tiny" else replace(NANO, dit=replace(NANO.dit, depth=1))
    params = jax.jit(init_generator, static_argnums=0)(config, jax.random.key(0))
    # Biases are initialized to zero, which would hide a bug in the unconditional branch.
    params = jax.tree.map(lambda leaf: leaf + 0.01, jax.device_get(params))
    networks = Networks.from_config(config)
    latents = jax.random.normal(jax.random.key(1), (1, config.dit.tokens, config.dit.channels))

    @jax.jit
    def encode_conditions(conditions):
        batch = jax.tree.map(lambda leaf: leaf[None], conditions)
        return networks.conditioner.apply({"params": params["conditioner"]}, batch)

    @jax.jit
    def predict(context):
        dit = networks.dit.bind({"params": params["dit"]})
        context_cache = dit.precompute_context(context) if context else None
        return dit.predict(latents, np.array([0.3], np.float32), context_cache)[0]

    return CompiledModel(config.conditioner, encode_conditions, predict)


@pytest.fixture(scope="module")
def observation():
    cameras = sample_trellis_cameras(np.random.default_rng(0), 2, 64)
    occlusion_mask = np.zeros((2, 64, 64), bool)
    occlusion_mask[0, :30, :40] = True
    dense_observation = Observation.from_renders(render_mesh(make_demo_mesh(), cameras, 64), cameras, occlusion_mask)
    return dense_observation.replace(points=dense_observation.points[::8][:100])


@pytest.fixture(scope="module")
def context(model, observation):
    return model.encode_conditions(to_conditions(observation, model.config))


def test_dit_ignores_masked_tokens(model, context):
    assert not context.mask.all()
    expected = model.predict(context)
    nan_context = context._replace(tokens=np.where(context.mask[..., None], context.tokens, np.nan))
    np.testing.assert_array_equal(model.predict(nan_context), expected)
    unmasked_context = context._replace(mask=np.ones_like(context.mask))
    assert abs(model.predict(unmasked_context) - expected).max() > 1e-4


def test_prediction_ignores_padded_views_and_points(rng, model, observation, context):
    padded = to_conditions(observation, model.config, pad_views=True)
    padded.images[2:] = rng.integers(256, size=padded.images[2:].shape)
    padded.points[~padded.point_mask] = 0.5
    np.testing.assert_allclose(model.predict(model.encode_conditions(padded)), model.predict(context), atol=2e-5)


def test_zero_context_gives_unconditional_prediction(model, context):
    expected = model.predict(None)
    np.testing.assert_allclose(model.predict(context._replace(tokens=0 * context.tokens)), expected, atol=2e-5)
    assert abs(model.predict(context) - expected).max() > 1e-3


def test_empty_conditions_give_unconditional_prediction(model):
    empty_context = model.encode_conditions(Conditions.make_empty(model.config, 2))
    np.testing.assert_allclose(model.predict(empty_context), model.predict(None), atol=2e-5)
