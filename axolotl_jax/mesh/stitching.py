"""Closes a mesh without changing its faces: joins patches to its boundary loops, and fills the loops that remain.

A bridge is a new edge between a boundary vertex of the mesh and one of a patch. Any set of bridges divides the
boundaries into closed polygons, and triangulating those leaves no boundary. The result is therefore closed even where
the loops of the mesh and of the patches do not correspond one to one. Lengths are in the model frame.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import cKDTree

from axolotl_jax.mesh.fairing import fair_vertices
from axolotl_jax.mesh.holes import find_plane_axes
from axolotl_jax.mesh.topology import (
    EdgeTable,
    Faces,
    Vertices,
    compute_areas,
    compute_vertex_normals,
    find_boundary_loops,
    split_into_simple_cycles,
)
from axolotl_jax.mesh.triangulation import Edge, Triangle, list_polygon_edges, refine_triangulation, triangulate_polygon

MAX_BRIDGE_LENGTH = 0.1
# The length of a unit normal in nearest-neighbor searches, which keeps the two sides of a thin wall apart.
NORMAL_WEIGHT = 0.02
MIN_FILL_EDGE_LENGTH = 0.03
# A polygon gets interior vertices if its area exceeds this multiple of its perimeter times its mean edge length.
MIN_REFINED_WIDTH_RATIO = 0.3


class Patch(NamedTuple):
    """An open mesh to be joined to another. Not every vertex has to be used."""

    vertices: Vertices
    faces: Faces


class StitchedMesh(NamedTuple):
    """The result of `stitch_patch`."""

    vertices: Vertices  # Those of the mesh, then those of the patch, then those of the fills.
    new_faces: Faces


def append_normals(
    points: Float[np.ndarray, "points 3"], normals: Float[np.ndarray, "points 3"], weight: float = NORMAL_WEIGHT
) -> Float[np.ndarray, "points 6"]:
    """Returns the coordinates in which `points` are near each other only if their unit `normals` agree too."""
    return np.concatenate([points, weight * normals], 1)


def stitch_patch(
    vertices: Vertices, faces: Faces, patch: Patch, open_edges: Int[np.ndarray, "edges 2"]
) -> StitchedMesh:
    """Returns the faces that close the consistently wound mesh (`vertices`, `faces`), including those of `patch`.

    A polygon that contains one of `open_edges`, whose lower vertex index is first, is left open.
    """
    patch_faces = patch.faces + len(vertices)
    vertices = np.concatenate([vertices, patch.vertices])
    all_faces = np.concatenate([faces, patch_faces])
    normals = compute_vertex_normals(vertices, all_faces)
    polygons = _bridge_loops(find_boundary_loops(faces), find_boundary_loops(patch_faces), vertices, normals)

    is_polygon_vertex = np.zeros(len(vertices), bool)
    is_polygon_vertex[[vertex for polygon in polygons for vertex in polygon]] = True
    edges = EdgeTable.from_faces(all_faces).edges
    existing_edges: set[Edge] = set(map(tuple, edges[is_polygon_vertex[edges].all(1)].tolist()))
    existing_edges.update(edge for polygon in polygons for edge in list_polygon_edges(polygon))
    open_edge_set = set(map(tuple, open_edges.tolist()))
    fill_faces: list[Triangle] = []
    free_vertex_indices: list[int] = []
    for polygon in polygons:
        if not open_edge_set.isdisjoint(list_polygon_edges(polygon)):
            continue
        polygon_faces, new_vertices = _fill_polygon(polygon, vertices, normals, existing_edges)
        existing_edges.update(edge for face in polygon_faces for edge in list_polygon_edges(face))
        fill_faces += polygon_faces
        if len(new_vertices):
            # A planar boundary is a cut or a missing flat side, which fairing would inflate.
            if find_plane_axes(vertices[polygon]) is None:
                free_vertex_indices += range(len(vertices), len(vertices) + len(new_vertices))
            vertices = np.concatenate([vertices, new_vertices])

    new_faces = np.concatenate([patch_faces, np.array(fill_faces, int).reshape(-1, 3)])
    free_mask = np.isin(np.arange(len(vertices)), free_vertex_indices)
    return StitchedMesh(fair_vertices(vertices, np.concatenate([faces, new_faces]), free_mask), new_faces)


def _fill_polygon(
    polygon: list[int], vertices: Vertices, normals: Float[np.ndarray, "vertices 3"], existing_edges: set[Edge]
) -> tuple[list[Triangle], Float[np.ndarray, "new_vertices 3"]]:
    """Returns `(faces, new_vertices)` of a disk bounded by `polygon`. A narrow polygon gets no new vertices."""
    faces = triangulate_polygon(polygon, vertices, normals, existing_edges)
    side_lengths = np.linalg.norm(vertices[polygon] - vertices[np.roll(polygon, 1)], axis=1)
    edge_length = max(side_lengths.mean(), MIN_FILL_EDGE_LENGTH)
    area = compute_areas(vertices[np.array(faces)]).sum()
    is_wide = area > MIN_REFINED_WIDTH_RATIO * side_lengths.sum() * edge_length
    return refine_triangulation(faces, vertices, edge_length if is_wide else np.inf, existing_edges)


def _bridge_loops(
    mesh_loops: list[list[int]],
    patch_loops: list[list[int]],
    vertices: Vertices,
    normals: Float[np.ndarray, "vertices 3"],
) -> list[list[int]]:
    """Returns the polygons that result from bridging the mutual nearest neighbors of the two sets of loops."""
    loops = mesh_loops + patch_loops
    if not mesh_loops or not patch_loops:
        return loops
    # A node is one occurrence of a vertex in a loop.
    node_vertices = np.concatenate(loops)
    loop_sizes = np.array([len(loop) for loop in loops])
    loop_ends = np.cumsum(loop_sizes)
    next_nodes = np.arange(len(node_vertices)) + 1
    next_nodes[loop_ends - 1] -= loop_sizes

    # A vertex that two loops share has no unique successor, so it gets no bridge.
    is_unique = np.bincount(node_vertices)[node_vertices] == 1
    is_mesh_node = np.arange(len(node_vertices)) < loop_ends[len(mesh_loops) - 1]
    mesh_nodes = np.flatnonzero(is_mesh_node)
    patch_nodes = np.flatnonzero(~is_mesh_node)
    node_normals = normals[node_vertices]
    features = append_normals(vertices[node_vertices], node_normals)
    distances, nearest_indices = cKDTree(features[patch_nodes]).query(features[mesh_nodes])
    nearest_nodes = patch_nodes[nearest_indices]
    is_bridged = (
        (cKDTree(features[mesh_nodes]).query(features[nearest_nodes])[1] == mesh_nodes)
        & (distances < MAX_BRIDGE_LENGTH)
        & ((node_normals[mesh_nodes] * node_normals[nearest_nodes]).sum(1) > 0)
        & is_unique[mesh_nodes]
        & is_unique[nearest_nodes]
    )
    partners = np.arange(len(node_vertices))
    partners[mesh_nodes[is_bridged]] = nearest_nodes[is_bridged]
    partners[nearest_nodes[is_bridged]] = mesh_nodes[is_bridged]

    polygons: list[list[int]] = []
    is_visited = np.zeros(len(node_vertices), bool)
    for node in range(len(node_vertices)):
        walk: list[int] = []
        while not is_visited[node]:
            is_visited[node] = True
            walk += [node] if partners[node] == node else [node, partners[node]]
            node = next_nodes[partners[node]]
        polygons += split_into_simple_cycles(node_vertices[walk].tolist())
    return polygons
