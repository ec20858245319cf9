"""Edge topology of a welded mesh that need not be manifold: winding, boundaries and boundary loops."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

type Vertices = Float[np.ndarray, "vertices 3"]
type Faces = Int[np.ndarray, "faces 3"]

# A larger fin is taken to be a modeled double-sided face. This is a fraction of the mesh's area.
MAX_FIN_AREA_FRACTION = 0.002


class EdgeTable(NamedTuple):
    """The undirected edges of a mesh. Half-edge 3·f + c goes from corner c of face f to its next corner."""

    edges: Int[np.ndarray, "edges 2"]  # The lower vertex index is first.
    face_counts: Int[np.ndarray, " edges"]
    edge_indices: Int[np.ndarray, " half_edges"]
    directions: Int[np.ndarray, " half_edges"]  # 1 if the half-edge starts at the lower vertex index, and -1 otherwise.

    @classmethod
    def from_faces(cls, faces: Faces) -> EdgeTable:
        """Returns the edge table of `faces`."""
        starts = faces.ravel().astype(np.int64)
        ends = np.roll(faces, -1, 1).ravel().astype(np.int64)
        keys = np.minimum(starts, ends) << 32 | np.maximum(starts, ends)
        unique_keys, edge_indices, face_counts = np.unique(keys, return_inverse=True, return_counts=True)
        edges = np.stack([unique_keys >> 32, unique_keys & 0xFFFFFFFF], 1)
        return cls(edges, face_counts, edge_indices, np.where(starts < ends, 1, -1))

    @property
    def boundary_mask(self) -> Bool[np.ndarray, " edges"]:
        """True for each edge with an odd number of faces. A closed mesh has none, whether or not it is manifold."""
        return self.face_counts % 2 == 1


def describe_topology(faces: Faces) -> str:
    """Returns "open" if `faces` have a boundary, and otherwise "watertight" or "closed, non-manifold"."""
    table = EdgeTable.from_faces(faces)
    if table.boundary_mask.any():
        return "open"
    return "watertight" if (table.face_counts == 2).all() else "closed, non-manifold"


def label_graph_components(node_count: int, edges: Int[np.ndarray, "edges 2"]) -> Int[np.ndarray, " nodes"]:
    """Returns the connected component label of each of `node_count` nodes of the undirected graph `edges`."""
    adjacency = sparse.coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    return sparse.csgraph.connected_components(adjacency, directed=False)[1]


def compute_area_vectors(triangles: Float[np.ndarray, "faces 3 3"]) -> Float[np.ndarray, "faces 3"]:
    """Returns the normal of each of `triangles`, with the triangle's area as its length."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2


def compute_areas(triangles: Float[np.ndarray, "faces 3 3"]) -> Float[np.ndarray, " faces"]:
    """Returns the area of each of `triangles`."""
    return np.linalg.norm(compute_area_vectors(triangles), axis=1)


def normalize_vectors(vectors: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 3"]:
    """Returns `vectors` with unit length. A zero vector remains zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)


def compute_vertex_normals(vertices: Vertices, faces: Faces) -> Float[np.ndarray, "vertices 3"]:
    """Returns the area-weighted unit normal of each of `vertices`, or zero if none of `faces` uses it."""
    corner_normals = compute_area_vectors(vertices[faces]).repeat(3, 0)
    sums = [np.bincount(faces.ravel(), coordinates, len(vertices)) for coordinates in corner_normals.T]
    return normalize_vectors(np.stack(sums, 1))


def find_distinct_faces(faces: Faces) -> Bool[np.ndarray, " faces"]:
    """Returns True for each of `faces` that has three distinct vertices. Welding collapses the others."""
    return (faces != np.roll(faces, 1, 1)).all(1)


def orient_faces(faces: Faces) -> Faces:
    """Returns `faces` with the winding that the majority of each edge-connected component has.

    A component that is not orientable is unchanged.
    """
    face_count = len(faces)
    table = EdgeTable.from_faces(faces)
    half_edges = np.flatnonzero(table.face_counts[table.edge_indices] == 2)
    first, second = half_edges[np.argsort(table.edge_indices[half_edges])].reshape(-1, 2).T
    # In the orientation double cover, node f is face f as it is, and node f + face_count is that face reversed.
    offsets = (table.directions[first] == table.directions[second]) * face_count
    links = np.stack([first // 3, second // 3 + offsets], 1)
    labels = label_graph_components(2 * face_count, np.concatenate([links, (links + face_count) % (2 * face_count)]))
    own_labels, reversed_labels = labels.reshape(2, -1)
    # The fraction breaks ties.
    votes = np.bincount(own_labels, minlength=2 * face_count) + np.linspace(0, 0.5, 2 * face_count)
    return np.where((votes[reversed_labels] > votes[own_labels])[:, None], faces[:, ::-1], faces)


def find_boundary_loops(faces: Faces) -> list[list[int]]:
    """Returns the boundary of `faces` as simple cycles of vertex indices, wound like the faces that would fill them.

    Opposite half-edges cancel, so a non-manifold edge of a closed surface is not on the boundary.
    """
    table = EdgeTable.from_faces(faces)
    net_directions = np.bincount(table.edge_indices, table.directions)
    reversed_edges = np.where(net_directions[:, None] > 0, table.edges[:, ::-1], table.edges)
    successors = defaultdict(list)
    for start, end in reversed_edges.repeat(abs(net_directions).astype(int), 0).tolist():
        successors[start].append(end)
    loops = []
    # Every vertex has as many incoming as outgoing edges, so a walk can end only where it started.
    for vertex in list(successors):
        walk: list[int] = []
        while successors[vertex]:
            walk.append(vertex)
            vertex = successors[vertex].pop()
        loops += split_into_simple_cycles(walk)
    return loops


def split_into_simple_cycles(closed_walk: Iterable[int]) -> list[list[int]]:
    """Returns the cycles of at least three distinct vertices that result from splitting at each repeated vertex."""
    cycles = []
    path: list[int] = []
    path_indices: dict[int, int] = {}
    for vertex in closed_walk:
        if vertex in path_indices:
            cycle = path[path_indices[vertex] :]
            del path[path_indices[vertex] :]
            for cycle_vertex in cycle:
                del path_indices[cycle_vertex]
            cycles.append(cycle)
        path_indices[vertex] = len(path)
        path.append(vertex)
    return [cycle for cycle in (*cycles, path) if len(cycle) >= 3]


def find_fins(vertices: Vertices, faces: Faces) -> Bool[np.ndarray, " faces"]:
    """Returns a mask of the small pairs of coincident `faces` that are attached to a surface along one edge.

    Decimation leaves such fins in scans. They enclose no volume, and make that edge non-manifold.
    """
    _, triple_indices, triple_counts = np.unique(np.sort(faces, 1), axis=0, return_inverse=True, return_counts=True)
    is_paired = triple_counts[triple_indices] == 2
    table = EdgeTable.from_faces(faces)
    face_counts = table.face_counts[table.edge_indices].reshape(-1, 3)
    paired_counts = np.bincount(table.edge_indices, is_paired.repeat(3))[table.edge_indices].reshape(-1, 3)
    is_attached_once = ((face_counts == 2).sum(1) == 2) & (paired_counts == 2).all(1)
    areas = compute_areas(vertices[faces])
    return is_paired & is_attached_once & (areas < MAX_FIN_AREA_FRACTION * areas.sum())
