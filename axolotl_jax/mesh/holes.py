"""Distinguishes the holes of a mesh from its intended boundaries, and caps them so that the mesh has an inside.

The generalized winding number would also fill a cup that is modeled as a single sheet, and depends on the winding of
the faces. Here each boundary is classified by its shape, and a flood fill of the capped mesh decides what is inside.
"""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import ConvexHull

from axolotl_jax.mesh.components import weld_vertices
from axolotl_jax.mesh.topology import (
    EdgeTable,
    Faces,
    Vertices,
    compute_area_vectors,
    compute_areas,
    find_distinct_faces,
    label_graph_components,
    normalize_vectors,
)

# A component is an open sheet if its caps would have more than this fraction of its own area.
MAX_CAP_AREA_FRACTION = 0.6
# An opening, such as the mouth of a cup, is a wide, planar and nearly convex boundary that ends a wall.
MIN_OPENING_AREA_FRACTION = 0.04
MAX_OPENING_PERIMETER_RATIO = 1.08  # To the perimeter of its convex hull.
MAX_OPENING_WALL_COSINE = 0.98  # Between the normals of its plane and of the adjacent faces.
MAX_PLANE_DEVIATION = 0.02  # As a fraction of the largest standard deviation.
# An opening faces upward, or sideways if it is round. A boundary that faces downward is a missing base.
MIN_VERTICAL_COSINE = 0.7
MIN_UPWARD_OPENING_EDGE_COUNT = 4
MIN_SIDEWAYS_OPENING_EDGE_COUNT = 8


def cap_holes(triangles: Float[np.ndarray, "faces 3 3"]) -> Float[np.ndarray, "capped_faces 3 3"]:
    """Returns `triangles`, normalized to [-1, 1]³ with +Y up, followed by a triangle fan over each hole.

    Open sheets and the openings of single-walled containers are not capped.
    """
    vertices, faces = weld_vertices(triangles)
    boundary_edges, hole_mask = classify_boundary_edges(vertices, faces)
    return np.concatenate([triangles, make_fans(vertices, boundary_edges[hole_mask])])


def make_fans(vertices: Vertices, boundary_edges: Int[np.ndarray, "edges 2"]) -> Float[np.ndarray, "edges 3 3"]:
    """Returns a triangle from each of `boundary_edges` to the centroid of the connected boundary that it is part of."""
    labels = label_graph_components(len(vertices), boundary_edges)[boundary_edges[:, 0]]
    endpoints = vertices[boundary_edges]
    sums = np.stack([np.bincount(labels, coordinates) for coordinates in endpoints.mean(1).T], 1)
    centroids = sums[labels] / np.bincount(labels)[labels, None]
    return np.concatenate([endpoints, centroids[:, None]], 1)


def classify_boundary_edges(
    vertices: Vertices, faces: Faces
) -> tuple[Int[np.ndarray, "edges 2"], Bool[np.ndarray, " edges"]]:
    """Returns `(boundary_edges, hole_mask)` of a welded mesh with +Y up.

    Each edge has the direction that a face across it would give it. The mask is False for intended boundaries.
    """
    faces = faces[find_distinct_faces(faces)]
    table = EdgeTable.from_faces(faces)
    half_edges = np.empty(len(table.edges), int)
    half_edges[table.edge_indices] = np.arange(faces.size)
    face_indices, corners = np.divmod(half_edges[table.boundary_mask], 3)
    edges = np.stack([faces[face_indices, (corners + 1) % 3], faces[face_indices, corners]], 1)
    if not len(edges):
        return edges, np.zeros(0, bool)
    triangles = vertices[faces]
    wall_normals = normalize_vectors(compute_area_vectors(triangles[face_indices]))
    face_areas = compute_areas(triangles)
    vertex_components = label_graph_components(len(vertices), table.edges)
    face_components = vertex_components[faces[:, 0]]
    component_areas = np.bincount(face_components, face_areas)
    edge_components = vertex_components[edges[:, 0]]
    cap_areas = compute_areas(make_fans(vertices, edges))
    area_fractions = cap_areas / component_areas[edge_components].clip(1e-30)
    hole_mask = np.bincount(edge_components, area_fractions)[edge_components] <= MAX_CAP_AREA_FRACTION

    moments = [np.bincount(face_components, face_areas * coordinates) for coordinates in triangles.mean(1).T]
    component_centroids = np.stack(moments, 1) / component_areas.clip(1e-30)[:, None]
    loop_labels = label_graph_components(len(vertices), edges)[edges[:, 0]]
    rim_mask = np.zeros(len(edges), bool)
    is_container = np.zeros(len(component_areas), bool)
    for label in np.flatnonzero(np.bincount(loop_labels, area_fractions * hole_mask) >= MIN_OPENING_AREA_FRACTION):
        indices = np.flatnonzero(loop_labels == label)
        normal = _find_rim_normal(vertices[edges[indices]], wall_normals[indices])
        if normal is None:
            continue
        rim_mask[indices] = True
        component = edge_components[indices[0]]
        upward_cosine = normal[1] * np.sign(normal @ (vertices[edges[indices[0], 0]] - component_centroids[component]))
        if upward_cosine > MIN_VERTICAL_COSINE:
            is_container[component] |= len(indices) >= MIN_UPWARD_OPENING_EDGE_COUNT
        elif upward_cosine > -MIN_VERTICAL_COSINE:
            is_container[component] |= len(indices) >= MIN_SIDEWAYS_OPENING_EDGE_COUNT
    # Every rim of a container stays open, so that a vertical pipe keeps both ends.
    return edges, hole_mask & ~(rim_mask & is_container[edge_components])


def find_plane_axes(points: Float[np.ndarray, "points 3"]) -> Float[np.ndarray, "3 3"] | None:
    """Returns the two in-plane axes and the normal of `points` as rows, or None if they do not span one plane."""
    _, deviations, axes = np.linalg.svd(points - points.mean(0), full_matrices=False)
    return axes if deviations[2] < MAX_PLANE_DEVIATION * deviations[0] < deviations[1] else None


def _find_rim_normal(
    segments: Float[np.ndarray, "edges 2 3"], wall_normals: Float[np.ndarray, "edges 3"]
) -> Float[np.ndarray, "3"] | None:
    """Returns the plane normal of the boundary `segments`, or None unless they are the planar, convex end of a wall."""
    points = segments.reshape(-1, 3)
    axes = find_plane_axes(points)
    if axes is None or abs(wall_normals @ axes[2]).mean() > MAX_OPENING_WALL_COSINE:
        return None
    perimeter = np.linalg.norm(segments[:, 1] - segments[:, 0], axis=1).sum()
    hull_perimeter = ConvexHull(points @ axes[:2].T).area
    return axes[2] if perimeter < MAX_OPENING_PERIMETER_RATIO * hull_perimeter else None
