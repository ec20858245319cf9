"""Per-vertex attributes of a completed mesh that come from the observation: color, and whether it was observed."""

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from scipy.spatial import cKDTree

from axolotl_jax.observation import OBJECT, Observation
from axolotl_jax.rendering.vertex_colors import inpaint_vertex_colors, project_vertex_colors

# A vertex is observed if a point lies within this distance, in the model frame.
MAX_POINT_DISTANCE = 0.03
# The number of nearest points whose colors are averaged at a vertex.
COLOR_NEIGHBOR_COUNT = 4


def compute_vertex_colors(
    vertices: Float[np.ndarray, "vertices 3"],
    faces: Int[np.ndarray, "faces 3"],
    observation: Observation,
    point_colors: UInt8[np.ndarray, "points 3"] | None = None,
) -> UInt8[np.ndarray, "vertices 3"] | None:
    """Returns the sRGB color of each vertex, with the views' lighting baked in, or None if no color was observed.

    Colors come from `point_colors`, which belong to `observation.points`, or else from projecting the views onto the
    mesh. Unobserved vertices are inpainted.
    """
    if point_colors is not None:
        distances, indices = cKDTree(observation.points).query(
            vertices, COLOR_NEIGHBOR_COUNT, distance_upper_bound=MAX_POINT_DISTANCE
        )
        colors = point_colors.take(indices, 0, mode="clip").mean(1)
        valid_mask = distances[:, -1] < MAX_POINT_DISTANCE
    elif observation.images is not None and observation.cameras is not None:
        object_masks = np.asarray(observation.labels) == OBJECT
        colors, valid_mask = project_vertex_colors(
            vertices, faces, observation.images, object_masks, observation.cameras
        )
    else:
        return None
    return inpaint_vertex_colors(vertices, colors, valid_mask) if valid_mask.any() else None


def compute_observed_mask(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], observation: Observation
) -> Bool[np.ndarray, " vertices"]:
    """Returns True for each vertex near a point of `observation` or, if it has no points, visible in a view."""
    if observation.point_count:
        distances, _ = cKDTree(observation.points).query(vertices, distance_upper_bound=MAX_POINT_DISTANCE)
        return distances < MAX_POINT_DISTANCE
    if observation.images is None or observation.cameras is None:
        return np.zeros(len(vertices), bool)
    object_masks = np.asarray(observation.labels) == OBJECT
    _, visible_mask = project_vertex_colors(vertices, faces, observation.images, object_masks, observation.cameras)
    return visible_mask
