"""The paper's metrics (section 4.2.2) on point clouds: F-score, Chamfer distance and voxel IoU.

Where the paper's definition is ambiguous, this is the only interpretation that is consistent with its results.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Array
from axolotl_jax.geometry import registration
from axolotl_jax.geometry.nearest_neighbors import compute_bidirectional_distances

type Scores = dict[str, float]
type _Voxels = Bool[jax.Array, "x y z"]

METRIC_NAMES = ("f_score", "precision", "recall", "chamfer", "voxel_iou", "accuracy", "completeness", "solid_iou")
F_SCORE_THRESHOLD = 0.05  # in the model frame
VOXEL_RESOLUTION = 64  # across [-1, 1]
# ICP runs on at most this many points of each cloud, taken at evenly spaced indices.
ICP_SOURCE_POINT_COUNT = 8192
ICP_TARGET_POINT_COUNT = 131_072


def point_metrics(
    predicted: Float[Array, "*batch n 3"], true: Float[Array, "*batch m 3"], icp: bool = False
) -> dict[str, Float[jax.Array, " *batch"]]:
    """Returns each metric of `METRIC_NAMES`, by name. It works under `jit` and on batches.

    Without `icp`, `chamfer`, `accuracy` and `completeness` are differentiable.

    Args:
        predicted: Samples of the predicted surface, in the model frame of the ground truth.
        true: Samples of the ground-truth surface, in the same frame.
        icp: Whether to align `predicted` with `true` by rigid ICP first.
    """
    if predicted.ndim > 2:
        return jax.vmap(partial(point_metrics, icp=icp))(predicted, true)
    if icp:
        predicted = registration.transform_points(predicted, estimate_icp_transform(predicted, true))
    return _compute_metrics(predicted, true, *compute_bidirectional_distances(predicted, true))


def chamfer_distance(
    first: Float[Array, "*batch n 3"], second: Float[Array, "*batch m 3"]
) -> Float[jax.Array, " *batch"]:
    """Returns the Chamfer distance: the mean of the two mean nearest-neighbor distances, which are not squared.

    It works under `jit` and `vmap` and on batches, and is differentiable in both arguments.
    """
    if first.ndim > 2:
        return jax.vmap(chamfer_distance)(first, second)
    return _average_distances(*compute_bidirectional_distances(first, second))


def score_points(predicted: Float[Array, "n 3"], true: Float[Array, "m 3"], icp: bool) -> Scores:
    """Returns `point_metrics(predicted, true, icp)` for one pair of clouds, as floats rounded to 6 decimals."""
    metrics = jax.device_get(point_metrics(predicted, true, icp))
    return {name: round(float(metrics[name]), 6) for name in METRIC_NAMES}


@jax.jit
def estimate_icp_transform(predicted: Float[Array, "n 3"], true: Float[Array, "m 3"]) -> Float[jax.Array, "3 4"]:
    """Returns the rigid transform [R | t] that aligns `predicted` with `true`."""

    def subsample_evenly(points: Array, max_count: int) -> Array:
        return points[np.linspace(0, len(points) - 1, min(len(points), max_count)).astype(int)]

    source = subsample_evenly(predicted, ICP_SOURCE_POINT_COUNT)
    target = subsample_evenly(true, ICP_TARGET_POINT_COUNT)
    return registration.icp(source, target)


@jax.jit
def _compute_metrics(
    predicted: Float[Array, "n 3"],
    true: Float[Array, "m 3"],
    distances_to_true: Float[jax.Array, " n"],
    distances_to_predicted: Float[jax.Array, " m"],
) -> dict[str, Float[jax.Array, ""]]:
    precision = (distances_to_true < F_SCORE_THRESHOLD).sum() / len(distances_to_true)
    recall = (distances_to_predicted < F_SCORE_THRESHOLD).sum() / len(distances_to_predicted)
    accuracy = distances_to_true.mean()
    completeness = distances_to_predicted.mean()
    predicted_voxels = _voxelize_points(predicted)
    true_voxels = _voxelize_points(true)
    return {
        "f_score": 2 * precision * recall / jnp.maximum(precision + recall, 1e-12),
        "precision": precision,
        "recall": recall,
        "chamfer": _average_distances(distances_to_true, distances_to_predicted),
        "voxel_iou": _compute_iou(predicted_voxels, true_voxels),
        "accuracy": accuracy,
        "completeness": completeness,
        "solid_iou": _compute_iou(_fill_interior(predicted_voxels), _fill_interior(true_voxels)),
    }


def _average_distances(forward: Float[jax.Array, " n"], backward: Float[jax.Array, " m"]) -> Float[jax.Array, ""]:
    return (forward.mean() + backward.mean()) / 2


def _voxelize_points(points: Float[Array, "n 3"]) -> _Voxels:
    """Returns the voxels that contain any of `points`, on a grid over [-1, 1]³ with a one-voxel border.

    A point within one voxel outside the cube counts in the cube's outermost voxel. More distant ones go in the border.
    """
    coordinates = (points + 1) * VOXEL_RESOLUTION / 2
    indices = jnp.where(
        coordinates < -1,
        -1,
        jnp.where(coordinates > VOXEL_RESOLUTION + 1, VOXEL_RESOLUTION, jnp.clip(coordinates, 0, VOXEL_RESOLUTION - 1)),
    )
    x, y, z = indices.astype(jnp.int32).T + 1
    grid_size = VOXEL_RESOLUTION + 2
    flat_indices = (x * grid_size + y) * grid_size + z
    return jnp.zeros(grid_size**3, bool).at[flat_indices].set(True).reshape(grid_size, grid_size, grid_size)


def _fill_interior(surface: _Voxels) -> _Voxels:
    """Returns the voxels that lie between `surface` voxels along all three axes, after a morphological closing.

    A hole that remains after the closing loses one row of voxels. With a flood fill it would lose the whole interior.
    """
    surface |= ~_dilate_voxels(~_dilate_voxels(surface, border_value=False), border_value=True)
    interior = jnp.ones_like(surface)
    for axis in range(3):
        indices = jax.lax.broadcasted_iota(jnp.int32, surface.shape, axis)
        first_indices = jnp.where(surface, indices, len(surface)).min(axis, keepdims=True)
        last_indices = jnp.where(surface, indices, -1).max(axis, keepdims=True)
        interior &= (indices >= first_indices) & (indices <= last_indices)
    return interior


def _dilate_voxels(voxels: _Voxels, border_value: bool) -> _Voxels:
    """Returns `voxels` dilated by a 3 × 3 × 3 cube, with `border_value` assumed outside the grid."""
    voxels = jnp.pad(voxels, 1, constant_values=border_value)
    for _ in range(3):
        # Without the barrier, XLA fuses the passes and recomputes each for every tap of the next.
        voxels = jax.lax.optimization_barrier(jnp.moveaxis(voxels[:-2] | voxels[1:-1] | voxels[2:], 0, -1))
    return voxels


def _compute_iou(first: _Voxels, second: _Voxels) -> Float[jax.Array, ""]:
    return (first & second).sum() / (first | second).sum()
