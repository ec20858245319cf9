"""Compares one train step on a simulated mesh of all four axes with the same step on one device.

The device count is fixed when JAX starts, so a test runs this file as a script in a subprocess.
"""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from axolotl_jax import configs, sharding
from axolotl_jax.arrays import count_elements
from axolotl_jax.models import layers
from axolotl_jax.training import step
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.state import create_train_state, get_state_shapes
from axolotl_jax.training.step import get_batch_shapes, jit_train_step, list_step_buckets

DEVICE_COUNT = 16
MIN_FSDP_ELEMENT_COUNT = 64
# With a large epsilon, Adam's first update is proportional to the gradient.
OVERRIDES = {
    "optimiser.epsilon": "1.0",
    "optimiser.learning_rate": "1.0",
    "batch_size": "16",
    "model.conditioner.views": "2",
}
# The accumulation is outside the model, so one block suffices for it.
ACCUMULATION_OVERRIDES = {"micro_batch": "4", "model.dit.depth": "1", "model.conditioner.points": "None"}


@pytest.mark.parametrize("case_name", ["view_buckets", "micro_batches"])
@pytest.mark.slow
def test_sharded_train_step_matches_single_device(case_name):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(DEVICE_COUNT), "JAX_PLATFORMS": "cpu"}
    process = subprocess.run([sys.executable, __file__, case_name], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    metrics_error, updates_error = json.loads(process.stdout)
    assert metrics_error < 1e-4
    assert updates_error < 1e-3


@pytest.fixture(scope="module")
def state_shapes():
    return get_state_shapes(configs.load_config(TrainConfig, "tiny"))


@pytest.mark.parametrize(("fsdp", "tensor", "max_fraction"), [(4, 1, 0.3), (1, 2, 0.65), (2, 2, 0.35)])
def test_state_shardings_divide_state_between_devices(monkeypatch, state_shapes, fsdp, tensor, max_fraction):
    monkeypatch.setattr(sharding, "MIN_FSDP_ELEMENT_COUNT", MIN_FSDP_ELEMENT_COUNT)
    shardings = sharding.make_state_shardings(state_shapes, sharding.make_abstract_mesh(4, 1, fsdp, tensor))
    shard_sizes = jax.tree.map(lambda leaf, layout: math.prod(layout.shard_shape(leaf.shape)), state_shapes, shardings)
    assert sum(jax.tree.leaves(shard_sizes)) <= max_fraction * count_elements(state_shapes)


@pytest.mark.parametrize(("fsdp", "expected_shared"), [(1, False), (2, True)])
def test_replicas_share_view_bucket_if_branches_have_collectives(monkeypatch, state_shapes, fsdp, expected_shared):
    monkeypatch.setattr(step, "compute_generator_loss", lambda *_, grouping: (0.0, {}))
    monkeypatch.setattr(step, "list_step_buckets", lambda *_: [(1,), (6,)])
    config = replace(configs.load_config(TrainConfig, "tiny"), batch_size=4, micro_batch=2)
    state = jax.eval_shape(partial(create_train_state, config), {"dit": {"out": state_shapes.params["dit"]["out"]}})
    mesh = sharding.make_abstract_mesh(2 * fsdp, fsdp=fsdp)
    program = str(jax.make_jaxpr(partial(step.train_step, config, mesh))(state, get_batch_shapes(config), 1))
    assert " cond[" in program
    assert (" pmax[" in program.partition(" cond[")[0]) == expected_shared


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def run_step(config, mesh):
    """Returns the flattened metrics and parameter updates of one step on a fixed random state and batch."""
    rng = np.random.default_rng(0)

    def sample_input(leaf):
        values = rng.random(leaf.shape)
        return (
            values > 0.3 if leaf.dtype == bool else (values * (255 if leaf.dtype == np.uint8 else 1)).astype(leaf.dtype)
        )

    batch = jax.tree.map(sample_input, get_batch_shapes(config))
    batch.conditions.view_mask[:9, 1:] = False
    shapes = get_state_shapes(config)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), shapes.params)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)._replace(params=params)
    shardings = sharding.make_state_shardings(state, mesh)
    step_fn = jit_train_step(config, mesh, shardings)
    state, metrics = step_fn(jax.device_put(state, shardings), sharding.shard_batch(batch, mesh, config.batch_size), 1)
    return flatten_tree(metrics), flatten_tree(state.params) - flatten_tree(params)


def print_errors(case_name):
    """Prints the relative errors of the sharded step. With "view_buckets", only that step treats the model as wide."""
    sharding.MIN_FSDP_ELEMENT_COUNT = MIN_FSDP_ELEMENT_COUNT
    overrides = OVERRIDES | (ACCUMULATION_OVERRIDES if case_name == "micro_batches" else {})
    config = configs.load_config(TrainConfig, "tiny", overrides)
    expected_metrics, expected_updates = run_step(config, sharding.make_device_mesh(devices=jax.devices()[:1]))
    mesh = sharding.make_device_mesh(replicas=2, fsdp=2, tensor=2)
    if case_name == "view_buckets":
        layers.MIN_WIDE_NETWORK_WIDTH = config.model.dit.width
        config = replace(config, rematerialization="keep_products")
        assert list_step_buckets(config, mesh) == [(2, 1), (2, 2)]
    actual_metrics, actual_updates = run_step(config, mesh)
    metrics_error = (abs(actual_metrics - expected_metrics) / (abs(expected_metrics) + 1e-6)).max()
    updates_error = abs(actual_updates - expected_updates).max() / abs(expected_updates).max()
    print(json.dumps([float(metrics_error), float(updates_error)]))


if __name__ == "__main__":
    print_errors(sys.argv[1])
