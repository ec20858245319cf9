from dataclasses import replace

import jax
import numpy as np
import pytest

from axolotl_jax import configs
from axolotl_jax.training.config import OptimizerConfig, TrainConfig
from axolotl_jax.training.optimizer import apply_rate_multipliers, compute_rate_factor
from axolotl_jax.training.startup import transfer_state
from axolotl_jax.training.state import create_train_state


@pytest.mark.parametrize(
    ("schedule", "completed_steps", "budget_fraction", "expected"),
    [
        ("wsd", 4, 0.0, 0.25),
        ("wsd", 30, 0.4, 1.0),
        ("wsd", 90, 0.6, 0.2),
        ("wsd", 30, 0.9, 0.2),
        ("constant", 99, 0.0, 1.0),
        ("linear", 40, 0.0, 0.75),
        ("cosine", 40, 0.0, (1 + np.cos(np.pi / 4)) / 2),
        ("cosine", 40, 0.6, 0.5),
    ],
)
def test_compute_rate_factor_follows_steps_or_time_budget(schedule, completed_steps, budget_fraction, expected):
    config = OptimizerConfig(learning_rate=1.0, warmup_steps=20, decay_share=0.5, schedule=schedule)
    assert compute_rate_factor(config, 100, completed_steps, budget_fraction) == pytest.approx(expected, abs=1e-6)


def test_apply_rate_multipliers_multiplies_all_matching_patterns():
    config = OptimizerConfig(learning_rate=1.0, rate_multipliers={"dit": 2, "*/bias": 3})
    updates = {"dit": {"bias": 1, "kernel": 1}, "dit_2": {"bias": 1, "kernel": 1}}
    expected = {"dit": {"bias": 6, "kernel": 2}, "dit_2": {"bias": 3, "kernel": 1}}
    assert apply_rate_multipliers(config, updates) == expected


def test_transfer_state_keeps_moments_and_initializes_those_of_unfrozen_params():
    config = configs.load_config(TrainConfig, "tiny")
    params = {"dit": {"bias": np.ones(2, np.float32), "kernel": np.ones(2, np.float32)}}
    source = jax.tree.map(lambda leaf: leaf + 7, create_train_state(replace(config, frozen_params=("*/bias",)), params))
    state = transfer_state(replace(config, ema_decay=0.9), source)
    moments = state.optimiser[1][0].mu["dit"]
    assert (moments["kernel"][0], moments["bias"][0], state.average["dit"]["bias"][0]) == (7, 0, 8)
