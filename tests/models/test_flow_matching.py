import jax
import numpy as np
import pytest

from axolotl_jax.models.config import FlowConfig
from axolotl_jax.models.flow_matching import (
    apply_classifier_free_guidance,
    apply_steering,
    compute_flow_matching_loss,
    predict_velocity,
    sample_timesteps,
    solve_ode,
)


def make_oracle_velocity_fn(data):
    """Returns the velocity function of a network whose clean prediction is always `data`."""
    return lambda x, t: predict_velocity(lambda x, t: (data, None), x, t, FlowConfig(prediction="clean"))


def test_flow_matching_loss_is_zero_for_exact_clean_prediction(rng):
    data, noise = rng.normal(size=(2, 4, 3, 2)).astype(np.float32)
    loss, _, _ = compute_flow_matching_loss(make_oracle_velocity_fn(data), data, noise, np.array([0, 0.2, 0.5, 0.9]))
    assert loss < 1e-9


def test_solve_ode_reaches_exact_clean_prediction(rng):
    data, noise = rng.normal(size=(2, 4, 3, 2)).astype(np.float32)
    velocity_fn = make_oracle_velocity_fn(data)
    np.testing.assert_allclose(solve_ode(lambda x, t: velocity_fn(x, t)[0], noise, 4), data, atol=1e-5)


@pytest.mark.parametrize(("start_time", "expected_offset"), [(0.5, 1), (0.9, 0)])
def test_steering_applies_correction_only_from_start_time(rng, start_time, expected_offset):
    data, noise = rng.normal(size=(2, 1, 3, 2)).astype(np.float32)
    velocity_fn = apply_steering(lambda x, t: (data - x) / (1 - t), lambda x: x + 1, start_time)
    np.testing.assert_allclose(solve_ode(velocity_fn, noise, 5), data + expected_offset, atol=1e-5)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("multistep", 2)])
def test_solve_ode_converges_at_order_of_solver(solver, order):
    def compute_error(step_count):
        return abs(solve_ode(lambda x, t: x, np.ones((1, 1, 1), np.float32), step_count, solver).item() - np.e)

    assert compute_error(21) / compute_error(41) == pytest.approx(2**order, rel=0.05)


@pytest.mark.parametrize(
    ("solver", "interval", "discontinuities"),
    [("euler", (0.25, 0.75), (0.25, 0.75)), ("multistep", (0.25, 0.75), (0.25, 0.75)), ("multistep", (0, 0.5), (0.5,))],
)
def test_classifier_free_guidance_applies_only_within_interval(solver, interval, discontinuities):
    velocity_fn = apply_classifier_free_guidance(lambda x, t: 0 * x + 1, lambda x, t: 0 * x, 5, interval)
    actual = solve_ode(velocity_fn, np.zeros((1, 1, 1), np.float32), 9, solver, discontinuities).item()
    assert actual == 0.5 * 5 + 0.5 * 1


def test_sample_timesteps_follows_configured_distribution():
    config = FlowConfig(logit_normal=(-1, 1), pure_noise_share=0.2)
    timesteps = np.asarray(sample_timesteps(jax.random.key(0), 20_000, config))
    assert (timesteps == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert np.median(timesteps[timesteps > 0]) == pytest.approx(1 / (1 + np.e), abs=0.01)
