"""Adaptive subdivision of a triangle mesh that leaves no T-junctions."""

import numpy as np
from jaxtyping import Bool, Float, Int

# The triangles that replace a face, by its number of split edges. Indices 0 to 2 are its corners, and 3 + i is the
# midpoint of the edge from corner i to the next. The corners are rotated so that the split edges come first.
SPLIT_PATTERNS = (
    ((0, 1, 2),),
    ((0, 3, 2), (3, 1, 2)),
    ((0, 3, 2), (3, 1, 4), (3, 4, 2)),
    ((0, 3, 5), (3, 1, 4), (5, 4, 2), (3, 4, 5)),
)


def split_edges(
    vertices: Float[np.ndarray, "vertices channels"],
    faces: Int[np.ndarray, "faces 3"],
    vertex_mask: Bool[np.ndarray, " vertices"],
) -> tuple[Float[np.ndarray, "new_vertices channels"], Int[np.ndarray, "new_faces 3"]]:
    """Returns `(vertices, faces)` after splitting, at its midpoint, each edge with an endpoint in `vertex_mask`.

    Existing vertices keep their indices. Every channel of `vertices` is interpolated, so it may hold attributes too.
    """
    edges = np.sort(np.stack([faces, np.roll(faces, -1, 1)], -1).astype(np.int64), -1)
    is_split = vertex_mask[edges].any(-1)
    edge_keys, edge_indices = np.unique(edges[is_split] @ [len(vertices), 1], return_inverse=True)
    first_endpoints, second_endpoints = np.divmod(edge_keys, len(vertices))
    midpoints = (vertices[first_endpoints] + vertices[second_endpoints]) / 2
    midpoint_indices = np.zeros(faces.shape, np.int64)
    midpoint_indices[is_split] = len(vertices) + edge_indices

    first_split_edges = (is_split & ~np.roll(is_split, 1, 1)).argmax(1)
    corner_order = (first_split_edges[:, None] + np.arange(3)) % 3
    nodes = np.concatenate([np.take_along_axis(array, corner_order, 1) for array in (faces, midpoint_indices)], 1)
    split_counts = is_split.sum(1)
    new_faces = [
        nodes[split_counts == split_count][:, pattern].reshape(-1, 3)
        for split_count, pattern in enumerate(SPLIT_PATTERNS)
    ]
    return np.concatenate([vertices, midpoints]), np.concatenate(new_faces)
