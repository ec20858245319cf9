"""Flow matching (rectified flow): the training loss, classifier-free guidance and the ODE solvers.

The probability path is x_t = t · data + (1 − t) · noise, so t = 0 is noise and t = 1 is data.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from axolotl_jax.models.config import FlowConfig, Solver

type LatentBatch = Float[jax.Array, "batch tokens channels"]
type Timesteps = Float[jax.Array, " batch"]
type VelocityFn = Callable[[LatentBatch, Timesteps], LatentBatch]

# The lower bound on 1 − t when a clean prediction is converted to a velocity.
MIN_REMAINING_TIME = 1e-4


def sample_timesteps(key: jax.Array, batch_size: int, config: FlowConfig) -> Timesteps:
    """Returns uniform or logit-normal training timesteps, each set to 0 with probability `config.pure_noise_share`."""
    timestep_key, pure_noise_key = jax.random.split(key)
    if config.logit_normal is None:
        timesteps = jax.random.uniform(timestep_key, (batch_size,))
    else:
        mean, std = config.logit_normal
        timesteps = jax.nn.sigmoid(mean + std * jax.random.normal(timestep_key, (batch_size,)))
    is_pure_noise = jax.random.bernoulli(pure_noise_key, config.pure_noise_share, (batch_size,))
    return jnp.where(is_pure_noise, 0, timesteps)


def predict_velocity[Aux](
    network: Callable[[LatentBatch, Timesteps], tuple[LatentBatch, Aux]],
    x: LatentBatch,
    t: Timesteps,
    config: FlowConfig,
) -> tuple[LatentBatch, Aux]:
    """Returns the velocity at `(x, t)` and the auxiliary output of `network`, for either `config.prediction`."""
    if config.prediction == "velocity":
        return network(x, t)
    # Scaling by t attenuates the input where it is mostly noise, so the network need not learn to ignore it.
    predicted_data, aux = network(x * t[:, None, None], t)
    return (predicted_data - x) / jnp.maximum(1 - t, MIN_REMAINING_TIME)[:, None, None], aux


def compute_flow_matching_loss[Aux](
    velocity_fn: Callable[[LatentBatch, Timesteps], tuple[LatentBatch, Aux]],
    data: LatentBatch,
    noise: LatentBatch,
    t: Timesteps,
    late_floor: float = 0.0,
) -> tuple[Float[jax.Array, ""], LatentBatch, Aux]:
    """Computes the mean squared error between the predicted velocity and `data - noise`.

    Args:
        velocity_fn: Maps `(x_t, t)` to a velocity and an auxiliary output.
        data: Clean latents.
        noise: Standard normal samples.
        t: One timestep per sample.
        late_floor: If positive, errors are scaled by min((1 − t) / `late_floor`, 1).

    Returns:
        `(loss, predicted_data, aux)`. `predicted_data` extrapolates the predicted velocity to t = 1.
    """
    broadcast_t = t[:, None, None]
    x_t = broadcast_t * data + (1 - broadcast_t) * noise
    velocity, aux = velocity_fn(x_t, t)
    weight = jnp.minimum((1 - broadcast_t) / late_floor, 1) if late_floor else 1
    loss = jnp.mean((weight * (velocity - (data - noise))) ** 2)
    predicted_data = x_t + (1 - broadcast_t) * velocity
    return loss, predicted_data, aux


def apply_classifier_free_guidance(
    conditional_fn: VelocityFn, unconditional_fn: VelocityFn, scale: float, interval: tuple[float, float] = (0, 1)
) -> VelocityFn:
    """Returns the velocity with classifier-free guidance (CFG): unconditional + scale · (conditional − unconditional).

    Outside the half-open timestep `interval`, or if `scale` is 1, only `conditional_fn` is evaluated.
    """
    if scale == 1:
        return conditional_fn

    def compute_velocity(x: LatentBatch, t: Timesteps) -> LatentBatch:
        conditional = conditional_fn(x, t)

        def compute_guided_velocity() -> LatentBatch:
            unconditional = unconditional_fn(x, t)
            return unconditional + scale * (conditional - unconditional)

        is_in_interval = (t[0] >= interval[0]) & (t[0] < interval[1])
        return jax.lax.cond(is_in_interval, compute_guided_velocity, lambda: conditional)

    return compute_velocity


def apply_steering(
    velocity_fn: VelocityFn, correct_fn: Callable[[LatentBatch], LatentBatch], start_time: float
) -> VelocityFn:
    """Returns a velocity that, from `start_time` on, points to `correct_fn` of the predicted clean latents."""

    def compute_velocity(x: LatentBatch, t: Timesteps) -> LatentBatch:
        velocity = velocity_fn(x, t)
        remaining_time = (1 - t)[:, None, None]

        def compute_steered_velocity() -> LatentBatch:
            return (correct_fn(x + remaining_time * velocity) - x) / remaining_time

        return jax.lax.cond(t[0] >= start_time, compute_steered_velocity, lambda: velocity)

    return compute_velocity


def solve_ode(
    velocity_fn: VelocityFn,
    noise: LatentBatch,
    step_count: int,
    solver: Solver = "euler",
    discontinuities: tuple[float, ...] = (),
) -> LatentBatch:
    """Returns the solution at t = 1 of dx/dt = velocity_fn(x, t).

    Args:
        velocity_fn: The velocity field.
        noise: The state at t = 0.
        step_count: The number of evenly spaced timesteps from 0 to 1 inclusive, as Hunyuan3D counts them.
            `velocity_fn` is evaluated at each but the last.
        solver: "euler", or "multistep" for the second-order Adams-Bashforth method, which costs no more.
        discontinuities: The timesteps at which `velocity_fn` is discontinuous. "multistep" restarts at each.
    """
    interval_count = step_count - 1

    def count_restarts(step_index: Int[jax.Array, ""]) -> Int[jax.Array, ""]:
        return (step_index / interval_count >= jnp.array([0, *discontinuities])).sum()

    def take_step(
        step_index: Int[jax.Array, ""], carry: tuple[LatentBatch, LatentBatch]
    ) -> tuple[LatentBatch, LatentBatch]:
        x, previous_velocity = carry
        velocity = velocity_fn(x, jnp.full(len(x), step_index / interval_count))
        step_velocity = velocity
        if solver == "multistep":
            is_continuous = count_restarts(step_index - 1) == count_restarts(step_index)
            step_velocity = velocity + jnp.where(is_continuous, (velocity - previous_velocity) / 2, 0)
        return x + step_velocity / interval_count, velocity

    latents, _ = jax.lax.fori_loop(0, interval_count, take_step, (noise, jnp.zeros_like(noise)))
    return latents
