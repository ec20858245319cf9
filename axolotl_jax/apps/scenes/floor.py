"""Estimates one floor from the ground planes that were detected around each object."""

from collections.abc import Sequence

import numpy as np

from axolotl_jax.arrays import Points
from axolotl_jax.completion.model import Result
from axolotl_jax.io.scene_file import Floor
from axolotl_jax.mesh.topology import normalize_vectors
from axolotl_jax.scene.orientation import PARALLEL_COSINE

# Two ground planes agree if their normals are this close, and their heights differ by less than this distance in the
# model frame, whose side is 2.
SAME_PLANE_COSINE = np.cos(np.radians(5))
SAME_PLANE_DISTANCE = 0.1
# An instance is the supporting surface if this fraction of its points is at most `SURFACE_HEIGHT` above the floor.
SURFACE_POINT_FRACTION = 0.9
SURFACE_HEIGHT = 0.005  # In the model frame.


def get_ground_plane(result: Result) -> Floor | None:
    """Returns the plane that `result` rests on, with its point under the object. None if there is none, or a wall."""
    ground = result.observation.ground
    if ground is None or ground[1] < PARALLEL_COSINE:
        return None
    normal = np.asarray(ground[:3], float)
    return Floor(result.frame.to_world(-float(ground[3]) * normal), normal @ result.frame.rotation)


def estimate_floor(results: Sequence[Result]) -> Floor:
    """Returns the ground plane that most `results` agree on, or the lowest in a tie.

    If none has a ground plane, returns the plane through the lowest vertex, normal to their mean up direction.
    """
    planes = [(plane, result.frame.scale) for result in results if (plane := get_ground_plane(result))]
    up_direction = normalize_vectors(np.sum([result.frame.rotation[1] for result in results], 0))
    if not planes:
        vertices = np.concatenate([result.mesh.vertices for result in results])
        return Floor(vertices[(vertices @ up_direction).argmin()], up_direction)

    def average_agreeing_planes(reference: Floor) -> tuple[int, Floor]:
        agreeing_planes = [
            plane
            for plane, scale in planes
            if plane.normal @ reference.normal > SAME_PLANE_COSINE
            and abs((plane.point - reference.point) @ reference.normal) * scale < SAME_PLANE_DISTANCE
        ]
        point, normal = np.mean(agreeing_planes, 0)
        return len(agreeing_planes), Floor(point, normalize_vectors(normal))

    candidates = [average_agreeing_planes(plane) for plane, _ in planes]
    _, floor = max(candidates, key=lambda candidate: (candidate[0], -candidate[1].point @ up_direction))
    return floor


def is_supporting_surface(result: Result, floor: Floor) -> bool:
    """Returns whether the observed points of `result` lie on or below `floor`, as those of a labeled table do."""
    heights = (get_observed_points(result) - floor.point) @ floor.normal
    return bool((heights * result.frame.scale < SURFACE_HEIGHT).mean() > SURFACE_POINT_FRACTION)


def get_observed_points(result: Result) -> Points:
    """Returns the observed points of `result` in world coordinates or, if it has only silhouettes, its vertices."""
    if not result.observation.point_count:
        return np.asarray(result.mesh.vertices)
    assert result.observation.points is not None
    return result.frame.to_world(result.observation.points)
