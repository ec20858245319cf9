"""Triangulates the concave polygons of mesh files. A triangle fan would cover their concavities."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import mapbox_earcut
import numpy as np
from jaxtyping import Bool, Float, Int

from axolotl_jax.errors import InputError


def triangulate_concave_polygons(
    vertices: Float[np.ndarray, "vertices 3"], polygons: Sequence[Sequence[int]]
) -> Iterator[tuple[int, Int[np.ndarray, "triangles 3"]]]:
    """Yields `(polygon_index, corner_indices)` for each concave one of `polygons`, which index `vertices`.

    A polygon of n corners gives n − 2 triangles with its winding, even if it is twisted or has repeated corners.
    """
    indices_by_corner_count = defaultdict(list)
    for polygon_index, polygon in enumerate(polygons):
        if len(polygon) > 3:
            indices_by_corner_count[len(polygon)].append(polygon_index)
    for polygon_indices in indices_by_corner_count.values():
        vertex_indices = np.array([polygons[index] for index in polygon_indices])
        check_vertex_indices(vertex_indices, len(vertices))
        corners = vertices[vertex_indices]
        with np.errstate(all="ignore"):  # A polygon with non-finite corners is not concave, and is rejected later.
            corners = corners - corners[:, :1]
            normals = np.cross(corners, np.roll(corners, -1, 1)).sum(1)
            concave_mask = _is_concave(corners, normals)
        for row in np.flatnonzero(concave_mask):
            outline = np.delete(corners[row], abs(normals[row]).argmax(), 1)
            yield polygon_indices[row], _triangulate_outline(outline)


def split_concave_polygons(
    vertices: Float[np.ndarray, "vertices 3"], polygons: Sequence[Sequence[int]]
) -> tuple[list[Sequence[int]], list[int]]:
    """Returns `polygons` with each concave one replaced by its triangles, and the source index of each result."""
    triangulations = dict(triangulate_concave_polygons(vertices, polygons))
    faces: list[Sequence[int]] = []
    source_indices = []
    for index, polygon in enumerate(polygons):
        polygon_faces = np.asarray(polygon)[triangulations[index]].tolist() if index in triangulations else [polygon]
        faces += polygon_faces
        source_indices += [index] * len(polygon_faces)
    return faces, source_indices


def check_vertex_indices(vertex_indices: Int[np.ndarray, " *any"], vertex_count: int) -> None:
    """Raises `InputError` if one of the zero-based `vertex_indices` is out of range."""
    if vertex_indices.size and not 0 <= vertex_indices.min() <= vertex_indices.max() < vertex_count:
        raise InputError(
            f"the faces have zero-based vertex indices from {vertex_indices.min():,} to {vertex_indices.max():,}, "
            f"but the vertex count is {vertex_count:,}"
        )


def _triangulate_outline(outline: Float[np.ndarray, "corners 2"]) -> Int[np.ndarray, "triangles 3"]:
    """Returns n − 2 triangles of ascending corner indices for the n corners of `outline`.

    Ear clipping omits triangles where the outline crosses itself or has collinear corners. So only its diagonals are
    used, and the regions that they leave are filled.
    """
    corner_count = len(outline)
    ears = mapbox_earcut.triangulate_float64(outline, np.array([corner_count], np.uint32)).reshape(-1, 3)
    later_neighbors = [{corner + 1} for corner in range(corner_count)]
    for first, second, third in np.sort(ears, 1).tolist():
        later_neighbors[first] |= {second, third}
        later_neighbors[second].add(third)
    sorted_neighbors = [sorted(neighbors) for neighbors in later_neighbors]
    triangles = []
    chords = [(0, corner_count - 1)]
    while chords:
        start, end = chords.pop()
        if end - start < 2:
            continue
        neighbors = sorted_neighbors[start]
        while neighbors[-1] >= end:
            neighbors.pop()
        apex = neighbors[-1]
        triangles.append((start, apex, end))
        chords += [(apex, end), (start, apex)]
    return np.array(triangles)


def _is_concave(
    polygons: Float[np.ndarray, "faces corners 3"], normals: Float[np.ndarray, "faces 3"]
) -> Bool[np.ndarray, " faces"]:
    """Returns whether each of `polygons` has a reflex corner. The length of `normals` is twice the area."""
    edges = np.roll(polygons, -1, 1) - polygons
    corner_convexities = np.einsum("fcx,fx->fc", np.cross(edges, np.roll(edges, -1, 1)), normals)
    return corner_convexities.min(1) < -1e-4 * (normals**2).sum(1)
