"""Test-time optimization of sampled latents against the observation's constraints. This step is not in the paper.

The decoder is a differentiable field, so the gradient does not pass through the DiT.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Array, PyTree, tile_rows
from axolotl_jax.completion.constraints import SURFACE_MARGIN, FieldConstraints
from axolotl_jax.geometry.isosurface import ScalarField
from axolotl_jax.models.vae import ShapeVae

# Both sizes are per constraint type.
BATCH_SIZE = 384
PADDED_POINT_COUNT = 4096
LEARNING_RATE = 0.12
# The weight of the mean squared distance from the sampled latents.
PRIOR_WEIGHT = 0.1

type _LoopState = tuple[Float[jax.Array, "1 tokens channels"], PyTree]


class PaddedConstraints(NamedTuple):
    """`FieldConstraints` with a static shape, for `jax.jit`.

    Attributes:
        points: The points of each constraint type, truncated or tiled to `PADDED_POINT_COUNT`.
        weights: 1 for each type that has points, and 0 for the others.
    """

    points: Float[Array, "types points 3"]
    weights: Float[Array, " types"]

    @classmethod
    def from_constraints(cls, constraints: FieldConstraints, field: ScalarField) -> PaddedConstraints:
        """Returns padded `constraints`, keeping the free-space points at which the sampled `field` is highest.

        This is hard negative mining: most free space is far from the shape and contributes no gradient.
        """
        if len(constraints.free_space):
            hardest_indices = np.argsort(-field(constraints.free_space))[: PADDED_POINT_COUNT // 2]
            constraints = constraints._replace(free_space=constraints.free_space[hardest_indices])
        padded_points = [tile_rows(points[:PADDED_POINT_COUNT], PADDED_POINT_COUNT) for points in constraints]
        weights = np.array([len(points) > 0 for points in constraints], np.float32)
        return cls(np.array(padded_points), weights)


@partial(jax.jit, static_argnames=("vae", "step_count"))
def refine_latents(
    vae: ShapeVae,
    params: PyTree,
    initial_latents: Float[Array, "1 tokens channels"],
    constraints: PaddedConstraints,
    key: jax.Array,
    step_count: int,
) -> Float[jax.Array, "1 tokens channels"]:
    """Returns `initial_latents` after `step_count` Adam steps on `constraints`. `key` samples the minibatches."""
    import optax  # Slow to import, and most completions do not refine.

    hinge_margin = SURFACE_MARGIN / vae.config.truncation / 2

    def compute_loss(latents: Float[jax.Array, "1 tokens channels"], batch_key: jax.Array) -> Float[jax.Array, ""]:
        network = vae.bind({"params": params})
        points = jax.random.choice(batch_key, constraints.points, (BATCH_SIZE,), axis=1).reshape(1, -1, 3)
        field_values = network.query_field(network.decode(latents), points)
        surface_values, inside_values, outside_values, free_space_values = field_values.reshape(-1, BATCH_SIZE)
        # L1 and hinge losses, which are robust to a few outliers among the measurements.
        errors = (
            jnp.abs(surface_values),
            jax.nn.relu(hinge_margin - inside_values),
            jax.nn.relu(hinge_margin + outside_values),
            jax.nn.relu(hinge_margin + free_space_values),
        )
        constraint_loss = (constraints.weights * jnp.stack(errors).mean(1)).sum()
        return constraint_loss + PRIOR_WEIGHT * jnp.mean((latents - initial_latents) ** 2)

    optimizer = optax.adam(optax.linear_schedule(LEARNING_RATE, 0.1 * LEARNING_RATE, step_count), eps=1e-5)

    def run_step(state: _LoopState, batch_key: jax.Array) -> tuple[_LoopState, None]:
        latents, optimizer_state = state
        update, optimizer_state = optimizer.update(jax.grad(compute_loss)(latents, batch_key), optimizer_state)
        return (latents + update, optimizer_state), None

    initial_state = (jnp.asarray(initial_latents), optimizer.init(initial_latents))
    (refined_latents, _), _ = jax.lax.scan(run_step, initial_state, jax.random.split(key, step_count))
    return refined_latents
