"""Triangulation of a polygon in space, and its refinement to a uniform edge length (after Liepa, 2003).

No edge that the surrounding mesh already has is created again, because it would become non-manifold.
"""

import math

import numpy as np
from jaxtyping import Float

from axolotl_jax.mesh.topology import Vertices, normalize_vectors

type Edge = tuple[int, int]
type Triangle = tuple[int, int, int]

# The dynamic program is cubic, so a polygon with more vertices is first split along chords.
MAX_POLYGON_SIZE = 160
# The weights of a triangle's area and squared edge lengths, relative to its deviation from the vertex normals.
AREA_WEIGHT = 0.3
EDGE_LENGTH_WEIGHT = 0.003
DUPLICATE_EDGE_COST = 1e6
MAX_REFINEMENT_ROUND_COUNT = 8
MAX_FLIP_PASS_COUNT = 10
SPLIT_LENGTH_RATIO = 1.5


def sort_edge(start: int, end: int) -> Edge:
    """Returns the undirected edge between two vertex indices, with the lower index first."""
    return (start, end) if start < end else (end, start)


def list_polygon_edges(polygon: list[int] | Triangle) -> list[Edge]:
    """Returns the undirected edges of `polygon`."""
    return [sort_edge(polygon[index - 1], vertex) for index, vertex in enumerate(polygon)]


def triangulate_polygon(
    polygon: list[int], vertices: Vertices, normals: Float[np.ndarray, "vertices 3"], existing_edges: set[Edge]
) -> list[Triangle]:
    """Returns the triangulation of `polygon` that best agrees with its vertex `normals`, with a small area.

    Area alone would close a hole across the edge of a thin wall with a narrow strip, and leave a notch in the wall.
    A diagonal is in `existing_edges` only if every triangulation has such a diagonal.
    """
    size = len(polygon)
    points = vertices[polygon]
    point_normals = normals[polygon]
    if size > MAX_POLYGON_SIZE:
        half_size = size // 2
        chord_lengths = np.linalg.norm(points - np.roll(points, -half_size, 0), axis=1)
        is_duplicate = [sort_edge(polygon[i], polygon[(i + half_size) % size]) in existing_edges for i in range(size)]
        rotated = np.roll(polygon, -np.lexsort((chord_lengths, is_duplicate))[0]).tolist()
        halves = (rotated[: half_size + 1], [*rotated[half_size:], rotated[0]])
        return [face for half in halves for face in triangulate_polygon(half, vertices, normals, existing_edges)]

    perimeter = np.linalg.norm(points - np.roll(points, 1, 0), axis=1).sum()
    # At this scale, the triangles of a circle have a mean area of 1.
    points = points * np.sqrt(4 * np.pi * (size - 2)) / perimeter
    is_existing = np.array([[sort_edge(start, end) in existing_edges for end in polygon] for start in polygon])
    edge_costs = DUPLICATE_EDGE_COST * is_existing + EDGE_LENGTH_WEIGHT * ((points[:, None] - points) ** 2).sum(2)
    costs = np.zeros((size, size))
    apexes = np.zeros((size, size), int)
    for span in range(2, size):
        starts = np.arange(size - span)[:, None]
        ends = starts + span
        apex_candidates = starts + np.arange(1, span)
        cross_products = np.cross(points[apex_candidates] - points[starts], points[ends] - points[starts])
        mean_normals = (point_normals[starts] + point_normals[apex_candidates] + point_normals[ends]) / 3
        deviations = 1 - (normalize_vectors(cross_products) * mean_normals).sum(2)
        areas = np.linalg.norm(cross_products, axis=2) / 2
        totals = costs[starts, apex_candidates] + costs[apex_candidates, ends] + deviations + AREA_WEIGHT * areas
        costs[starts, ends] = totals.min(1, keepdims=True) + edge_costs[starts, ends]
        apexes[starts, ends] = starts + 1 + totals.argmin(1, keepdims=True)

    faces = []
    chords = [(0, size - 1)]
    while chords:
        start, end = chords.pop()
        if end - start > 1:
            apex = apexes[start, end]
            faces.append((polygon[start], polygon[apex], polygon[end]))
            chords += [(start, apex), (apex, end)]
    return faces


def refine_triangulation(
    faces: list[Triangle], vertices: Vertices, edge_length: float, existing_edges: set[Edge]
) -> tuple[list[Triangle], Float[np.ndarray, "new_vertices 3"]]:
    """Splits and flips the interior edges of the disk `faces` until they are about `edge_length` long.

    An interior edge that is in `existing_edges` is split regardless of its length.

    Returns:
        `(faces, new_vertices)`. The indices of `new_vertices` start at `len(vertices)`.
    """
    positions = {index: vertices[index].tolist() for face in faces for index in face}
    new_positions: list[list[float]] = []
    # Maps each half-edge to the third vertex of its face.
    apexes: dict[Edge, int] = {}

    def add_faces(*new_faces: Triangle) -> None:
        for a, b, c in new_faces:
            apexes.update({(a, b): c, (b, c): a, (c, a): b})

    def list_interior_edges() -> list[Edge]:
        return [(a, b) for a, b in apexes if a < b and (b, a) in apexes]

    def compute_angle(a: int, b: int, apex: int) -> float:
        first, second, opposite = (math.dist(positions[i], positions[j]) for i, j in ((apex, a), (apex, b), (a, b)))
        cosine = (first**2 + second**2 - opposite**2) / max(2 * first * second, 1e-30)
        return math.acos(min(max(cosine, -1), 1))

    def flip_to_delaunay() -> None:
        for _ in range(MAX_FLIP_PASS_COUNT):
            has_flipped = False
            for a, b in list_interior_edges():
                c, d = apexes[a, b], apexes[b, a]
                is_duplicate = c == d or (c, d) in apexes or (d, c) in apexes or sort_edge(c, d) in existing_edges
                if not is_duplicate and compute_angle(a, b, c) + compute_angle(a, b, d) > math.pi + 1e-6:
                    del apexes[a, b], apexes[b, a]
                    add_faces((a, d, c), (b, c, d))
                    has_flipped = True
            if not has_flipped:
                return

    add_faces(*faces)
    for _ in range(MAX_REFINEMENT_ROUND_COUNT):
        lengths = {(a, b): math.dist(positions[a], positions[b]) for a, b in list_interior_edges()}
        min_length = max(SPLIT_LENGTH_RATIO * edge_length, max(lengths.values(), default=0) / 2)
        split_edges = [edge for edge, length in lengths.items() if length > min_length or edge in existing_edges]
        if not split_edges:
            break
        for a, b in split_edges:
            midpoint = len(vertices) + len(new_positions)
            positions[midpoint] = [(start + end) / 2 for start, end in zip(positions[a], positions[b], strict=True)]
            new_positions.append(positions[midpoint])
            c, d = apexes.pop((a, b)), apexes.pop((b, a))
            add_faces((a, midpoint, c), (midpoint, b, c), (b, midpoint, d), (midpoint, a, d))
        flip_to_delaunay()
    return [(a, b, c) for (a, b), c in apexes.items() if a < b and a < c], np.reshape(new_positions, (-1, 3))
