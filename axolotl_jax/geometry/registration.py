"""Rigid registration by iterative closest point (ICP)."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Float

from axolotl_jax.arrays import Array, exact_einsum
from axolotl_jax.geometry.nearest_neighbors import BoundingVolumeHierarchy, PointTiles, query_bvh

# ICP stops when an iteration reduces the RMS distance by no more than this, as in Open3D.
ICP_CONVERGENCE_TOLERANCE = 1e-6


@partial(jax.jit, static_argnames="max_iterations")
def icp(source: Float[Array, "n 3"], target: Float[Array, "m 3"], max_iterations: int = 50) -> Float[jax.Array, "3 4"]:
    """Returns the rigid transform [R | t] that aligns `source` with `target`.

    This is point-to-point ICP from the identity, for at most `max_iterations` iterations.
    """
    target_bvh = BoundingVolumeHierarchy.from_tiles(PointTiles.from_points(target))
    target = jnp.asarray(target)
    # A rigid transform keeps tiles compact, so the source is sorted only once.
    source_indices = PointTiles.from_points(source).indices

    def should_continue(state: tuple[jax.Array, ...]) -> jax.Array:
        iteration, _, _, improvement = state
        return (iteration < max_iterations) & (improvement > ICP_CONVERGENCE_TOLERANCE)

    def run_iteration(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        iteration, transform, previous_rms, _ = state
        queries = PointTiles(transform_points(source, transform)[source_indices].swapaxes(1, 2), source_indices)
        distances, target_indices = query_bvh(target_bvh, queries, len(source))
        rms = jnp.sqrt(jnp.mean(distances**2))
        return iteration + 1, fit_rigid_transform(source, target[target_indices]), rms, previous_rms - rms

    initial_state: tuple[jax.Array, ...] = (jnp.int32(0), jnp.eye(3, 4), jnp.float32(jnp.inf), jnp.float32(jnp.inf))
    return jax.lax.while_loop(should_continue, run_iteration, initial_state)[1]


def fit_rigid_transform(source: Float[Array, "n 3"], target: Float[Array, "n 3"]) -> Float[jax.Array, "3 4"]:
    """Returns the least-squares [R | t] from `source` to the corresponding `target` points (Kabsch), with det R = 1."""
    source_mean = source.mean(0)
    target_mean = target.mean(0)
    covariance = exact_einsum("nt,ns->ts", target - target_mean, source - source_mean)
    u, _, vt = jnp.linalg.svd(covariance)
    signs = jnp.array([1, 1, jnp.sign(jnp.linalg.det(u) * jnp.linalg.det(vt))])
    rotation = exact_einsum("tk,ks->ts", u * signs, vt)
    return jnp.column_stack([rotation, target_mean - exact_einsum("ts,s->t", rotation, source_mean)])


def transform_points(points: Float[Array, "n 3"], transform: Float[Array, "3 4"]) -> Float[jax.Array, "n 3"]:
    """Returns R · p + t for each p in `points`, where `transform` is [R | t]."""
    return exact_einsum("ts,ns->nt", transform[:, :3], points) + transform[:, 3]
