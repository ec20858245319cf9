"""Convex collision geometry: a decomposition that keeps the support polygon, and separation of neighboring bodies.

Lengths are in the model frame, with +Z up, unless stated otherwise.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import trimesh
from jaxtyping import Float, Int
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist

from axolotl_jax.arrays import Points
from axolotl_jax.mesh.decimation import decimate_to_tolerance, from_manifold, to_manifold

COLLISION_MESH_TOLERANCE = 0.006
COACD_CONCAVITY_THRESHOLD = 0.05
MIN_HULL_THICKNESS = 1e-3
# A mesh that fills more than this fraction of its convex hull is not decomposed.
CONVEX_VOLUME_FRACTION = 0.995
# PhysX limits a hull to 64 vertices on a GPU, and to 255 on a CPU.
MAX_PART_VERTEX_COUNT = 64
MAX_SINGLE_HULL_VERTEX_COUNT = 255
# Comparing each vertex of the mesh's convex hull with each of its faces takes quadratic time and memory.
MAX_OUTER_POINT_COUNT = 2000
HULL_TOLERANCE = 1e-4
# The support vertices are those that touch the floor when the body is tilted by these angles, in any azimuth.
SUPPORT_TILT_DEGREES = (0, 1, 3, 8)
SUPPORT_AZIMUTH_COUNT = 12
# A hull that keeps less than this fraction of its volume when it is separated from another body is removed.
MIN_TRIMMED_VOLUME_FRACTION = 0.01


def compute_collision_hulls(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], max_hull_count: int
) -> list[trimesh.Trimesh]:
    """Returns at most `max_hull_count` convex hulls that approximate a watertight mesh, and rest on a floor as it does.

    Decomposition and simplification shrink a shape, which narrows its base. Therefore the vertices of the mesh's own
    convex hull are restored afterward, and simplification keeps the support vertices.
    """
    outer_hull = ConvexHull(vertices)
    is_convex = trimesh.Trimesh(vertices, faces, process=False).volume > CONVEX_VOLUME_FRACTION * outer_hull.volume
    outer_points = _limit_outer_points(vertices[outer_hull.vertices])
    outer_hull = ConvexHull(outer_points)
    point_sets = [outer_points]
    if max_hull_count > 1 and not is_convex:
        point_sets = _decompose_with_coacd(vertices, faces, max_hull_count)

    is_support = np.zeros(len(outer_points), bool)
    is_support[(outer_points @ _make_support_directions().T).argmax(0)] = True
    part_indices = np.argmin([_compute_hull_distances(points, outer_points) for points in point_sets], 0)
    max_vertex_count = MAX_PART_VERTEX_COUNT if len(point_sets) > 1 else MAX_SINGLE_HULL_VERTEX_COUNT
    hulls = []
    for part_index, points in enumerate(point_sets):
        is_in_part = part_indices == part_index
        points = np.concatenate([_clamp_to_hull(points, outer_hull), outer_points[is_in_part]])
        support_points = outer_points[is_in_part & is_support]
        hulls.append(_simplify_hull(_extrude_if_planar(points), support_points, max_vertex_count))
    return hulls


def separate_hulls(hulls_by_body: Sequence[Sequence[trimesh.Trimesh]]) -> list[list[trimesh.Trimesh]]:
    """Returns the hulls of each body, trimmed so that those of different bodies do not intersect.

    A hull can exceed its mesh and reach into a neighbor, which a simulator would push away in its first steps. The
    hulls may have any unit, but must share one coordinate frame.
    """
    hulls: dict[tuple[int, int], trimesh.Trimesh] = {
        (body_index, hull_index): hull
        for body_index, body_hulls in enumerate(hulls_by_body)
        for hull_index, hull in enumerate(body_hulls)
    }
    bounds = np.array([hull.bounds for hull in hulls.values()])
    for (first_key, first_bounds), (second_key, second_bounds) in itertools.combinations(
        zip(list(hulls), bounds, strict=True), 2
    ):
        is_disjoint = (first_bounds[0] >= second_bounds[1]).any() or (second_bounds[0] >= first_bounds[1]).any()
        if first_key[0] == second_key[0] or is_disjoint or not hulls.keys() >= {first_key, second_key}:
            continue
        trimmed_hulls = _trim_to_separating_plane(hulls[first_key], hulls[second_key])
        for key, trimmed_hull in zip((first_key, second_key), trimmed_hulls, strict=True):
            if trimmed_hull is None:
                del hulls[key]
            else:
                hulls[key] = trimmed_hull
    return [[hull for key, hull in hulls.items() if key[0] == index] for index in range(len(hulls_by_body))]


def _trim_to_separating_plane(first: trimesh.Trimesh, second: trimesh.Trimesh) -> list[trimesh.Trimesh | None]:
    """Returns both hulls, cut midway along the face normal of least penetration. A hull that vanishes is None."""
    manifolds = [to_manifold(hull.vertices, hull.faces) for hull in (first, second)]
    if (manifolds[0] ^ manifolds[1]).is_empty():
        return [first, second]
    normals = np.concatenate([first.face_normals, -second.face_normals])
    normals = normals[normals.any(1)]
    first_maxima = (first.vertices @ normals.T).max(0)
    second_minima = (second.vertices @ normals.T).min(0)
    index = (first_maxima - second_minima).argmin()
    offset = (first_maxima[index] + second_minima[index]) / 2
    trimmed_hulls: list[trimesh.Trimesh | None] = []
    for manifold, sign in zip(manifolds, (-1, 1), strict=True):
        trimmed = manifold.trim_by_plane(tuple(sign * normals[index]), sign * offset)
        has_volume = trimmed.volume() > MIN_TRIMMED_VOLUME_FRACTION * manifold.volume()
        trimmed_hulls.append(trimesh.Trimesh(*from_manifold(trimmed.hull()), process=False) if has_volume else None)
    return trimmed_hulls


def _decompose_with_coacd(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], max_hull_count: int
) -> list[Points]:
    """Returns the vertices of each of at most `max_hull_count` convex parts of a watertight mesh."""
    import coacd

    coacd.set_log_level("off")
    decomposition = coacd.run_coacd(
        coacd.Mesh(*decimate_to_tolerance(vertices, faces, COLLISION_MESH_TOLERANCE)),
        COACD_CONCAVITY_THRESHOLD,
        max_hull_count,
        preprocess_mode="off",
        mcts_nodes=10,
        mcts_iterations=40,
        mcts_max_depth=2,
    )
    point_sets = [hull_vertices for hull_vertices, _ in decomposition if len(hull_vertices) > 2]
    # CoACD merges only hulls that touch, so it can exceed the limit. Merge the pair with the nearest centroids.
    while len(point_sets) > max_hull_count:
        hull_count = len(point_sets)
        centroids = np.array([points.mean(0) for points in point_sets])
        distances = cdist(centroids, centroids) + np.tril(np.full((hull_count, hull_count), np.inf))
        first_index, second_index = divmod(int(distances.argmin()), hull_count)
        point_sets[first_index] = np.concatenate([point_sets[first_index], point_sets.pop(second_index)])
    return point_sets


def _limit_outer_points(points: Points) -> Points:
    """Returns the hull vertices `points` or, if there are too many, those extreme in a support or random direction."""
    if len(points) <= MAX_OUTER_POINT_COUNT:
        return points
    random_directions = np.random.default_rng(0).normal(size=(MAX_OUTER_POINT_COUNT, 3))
    directions = np.concatenate([_make_support_directions(), random_directions])
    return points[np.unique([(points @ direction).argmax() for direction in directions])]


def _make_support_directions() -> Float[np.ndarray, "directions 3"]:
    """Returns unit vectors in a cone around -Z."""
    azimuths = np.linspace(0, 2 * np.pi, SUPPORT_AZIMUTH_COUNT, endpoint=False)
    tilts, azimuths = (grid.ravel() for grid in np.meshgrid(np.radians(SUPPORT_TILT_DEGREES), azimuths))
    return np.column_stack([np.sin(tilts) * np.cos(azimuths), np.sin(tilts) * np.sin(azimuths), -np.cos(tilts)])


def _compute_hull_distances(hull_points: Points, query_points: Points) -> Float[np.ndarray, " query_points"]:
    """Returns the largest signed distance of each of `query_points` to a face plane of the hull of `hull_points`."""
    equations = ConvexHull(_extrude_if_planar(hull_points)).equations
    return (query_points @ equations[:, :3].T + equations[:, 3]).max(1)


def _clamp_to_hull(points: Points, hull: ConvexHull) -> Points:
    """Returns `points`, each projected onto the face plane of `hull` that it is farthest outside of, if any."""
    distances = points @ hull.equations[:, :3].T + hull.equations[:, 3]
    return points - distances.max(1, keepdims=True).clip(0) * hull.equations[distances.argmax(1), :3]


def _simplify_hull(points: Points, required_points: Points, max_vertex_count: int) -> trimesh.Trimesh:
    """Returns the convex hull of `required_points` and of the `points` that greedily reduce its error the most."""
    principal_axes = np.linalg.svd(points - points.mean(0), full_matrices=False)[2]
    projections = points @ principal_axes.T
    extreme_points = points[[*projections.argmin(0), *projections.argmax(0)]]
    selected_points = np.unique(np.concatenate([required_points, extreme_points]), axis=0)
    while len(selected_points) < max_vertex_count:
        distances = _compute_hull_distances(selected_points, points)
        if distances.max() < HULL_TOLERANCE:
            break
        selected_points = np.vstack([selected_points, points[distances.argmax()]])
        points = points[distances > 0]
    return trimesh.convex.convex_hull(_extrude_if_planar(selected_points))


def _extrude_if_planar(points: Points) -> Points:
    """Returns `points`, extruded by `MIN_HULL_THICKNESS` if they are thinner. Simulators reject zero-volume hulls."""
    normal = np.linalg.svd(points - points.mean(0), full_matrices=False)[2][2]
    if np.ptp(points @ normal) > MIN_HULL_THICKNESS / 2:
        return points
    return np.concatenate([points + sign * MIN_HULL_THICKNESS / 2 * normal for sign in (-1, 1)])
