"""Marching cubes over a sparse set of cells. Positive values are inside, and face normals point outward.

The case table is derived rather than listed. On an ambiguous cube face, the two inside corners are connected. Both
cubes that share the face make the same choice, so the surface has no cracks.

The id of a grid edge is 3 × the flat index of its start node + its axis.
"""

import functools
import itertools

import numpy as np
from jaxtyping import Bool, Float, Int, Integer, Shaped

CORNER_OFFSETS = np.array(list(itertools.product((0, 1), repeat=3)))
# The difference in corner index between neighbors along x, y and z.
CORNER_STRIDES = (4, 2, 1)
CUBE_EDGES = [(corner, corner + stride) for stride in CORNER_STRIDES for corner in range(8) if not corner & stride]
EDGE_STARTS = np.array(CUBE_EDGES)[:, 0]
EDGE_AXES = np.repeat(np.arange(3), 4)


def find_surface_cells(values: Float[np.ndarray, "x y z"]) -> Int[np.ndarray, "cells 3"]:
    """Returns the coordinates of the cells of the dense grid `values` whose corners differ in sign."""
    # Each byte holds eight nodes along z.
    inside = np.packbits(values > 0, 2)
    next_inside = inside << 1 | np.roll(inside, -1, 2) >> 7
    any_inside = inside | next_inside
    all_inside = inside & next_inside
    for lower, upper in (np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:]):
        any_inside = any_inside[lower] | any_inside[upper]
        all_inside = all_inside[lower] & all_inside[upper]
    is_cell = np.packbits(np.arange(1, values.shape[2] + 1) < values.shape[2])
    has_sign_change = any_inside & ~all_inside & is_cell
    byte_indices = np.flatnonzero(has_sign_change > 0)
    bits = np.unpackbits(has_sign_change.take(byte_indices).view(np.uint8)).view(bool)
    byte_ranks, bit_indices = np.divmod(np.flatnonzero(bits), 8)
    x, y, z_byte = np.unravel_index(byte_indices[byte_ranks], has_sign_change.shape)
    return np.stack([x, y, 8 * z_byte + bit_indices], -1)


def marching_cubes(
    values: Float[np.ndarray, "x y z"], cells: Int[np.ndarray, "cells 3"]
) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
    """Extracts the zero level set of `values` within `cells`. Only the corners of those cells are read.

    Returns:
        `(vertices, faces)`. The vertices are welded, and in grid coordinates.
    """
    strides = _get_strides(values)
    flat_values = values.ravel()
    first_nodes = cells @ strides
    cases = np.zeros(len(cells), np.uint8)
    for corner, offset in enumerate(CORNER_OFFSETS @ strides):
        cases |= (flat_values.take(first_nodes + offset) > 0).view(np.uint8) << corner
    return _triangulate_cells(values, first_nodes, cases)


def triangulate_crossed_edges(
    values: Float[np.ndarray, "x y z"], edge_ids: Int[np.ndarray, " edges"]
) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
    """Returns the result of `marching_cubes` for some closed components of the zero level set of `values`.

    `edge_ids` are all the grid edges that those components cross, each once. Only their endpoints are read.
    """
    start_nodes, axes = np.divmod(edge_ids[:, None], 3)
    # A grid edge is a different one of `CUBE_EDGES` in each of the four cells around it.
    cube_edges = 4 * axes + np.arange(4)
    start_offsets = (CORNER_OFFSETS @ _get_strides(values))[EDGE_STARTS]
    first_nodes, cell_indices = _find_unique_values((start_nodes - start_offsets[cube_edges]).ravel())
    # The set of a cell's crossed edges and their directions determines its case.
    edge_bits = _to_directed_edge_bits(cube_edges, values.take(start_nodes) > 0)
    cell_masks = np.bincount(cell_indices, edge_bits.ravel())
    starts_inside, ends_inside = np.arange(256)[:, None] >> np.transpose(CUBE_EDGES)[:, None] & 1
    case_masks = (_to_directed_edge_bits(np.arange(12), starts_inside) * (starts_inside != ends_inside)).sum(1)
    case_order = np.argsort(case_masks)
    return _triangulate_cells(values, first_nodes, case_order[np.searchsorted(case_masks[case_order], cell_masks)])


def extract_closed_surface(
    values: Float[np.ndarray, "x y z"], cell_size: float, origin: float, outside_value: float = -1
) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
    """Returns `(vertices, faces)` of the zero level set of a dense grid, closed where it reaches the grid's boundary.

    Args:
        values: The field at the nodes.
        cell_size: The distance between adjacent nodes.
        origin: The coordinate of the first node along each axis.
        outside_value: The negative value that is assumed one cell outside the grid.
    """
    padded_values = np.pad(values, 1, constant_values=outside_value)
    vertices, faces = marching_cubes(padded_values, find_surface_cells(padded_values))
    return (vertices - 1) * cell_size + origin, faces


def get_corner_values(
    values: Shaped[np.ndarray, "x y z"], cells: Int[np.ndarray, "cells 3"]
) -> Shaped[np.ndarray, "cells 8"]:
    """Returns the `values` at the corners of each of `cells`, in the order of `CORNER_OFFSETS`."""
    return values[tuple(np.moveaxis(cells[:, None] + CORNER_OFFSETS, -1, 0))]


def compute_euler_characteristics(is_inside: Bool[np.ndarray, "cells 8"]) -> Float[np.ndarray, " cells"]:
    """Returns each cell's term of the Euler characteristic of a closed surface, given which corners are inside.

    The characteristic is the vertex count minus half the face count, and four cells share each vertex.
    """
    cases = np.packbits(is_inside, 1, bitorder="little")[:, 0]
    face_counts = (_build_case_table()[:, :, 0] >= 0).sum(1)[cases]
    vertex_counts = np.not_equal(*is_inside.T[np.transpose(CUBE_EDGES)]).sum(0)
    return vertex_counts / 4 - face_counts / 2


def _to_directed_edge_bits(cube_edges: Int[np.ndarray, "..."], starts_inside: np.ndarray) -> Int[np.ndarray, "..."]:
    return 1 << 2 * cube_edges + starts_inside


def _get_strides(values: Float[np.ndarray, "x y z"]) -> Int[np.ndarray, " 3"]:
    return np.array([values.shape[1] * values.shape[2], values.shape[2], 1])


def _triangulate_cells(
    values: Float[np.ndarray, "x y z"], first_nodes: Int[np.ndarray, " cells"], cases: Integer[np.ndarray, " cells"]
) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
    """Returns `(vertices, faces)` of the cells whose corner 0 has the flat index `first_nodes`, given their `cases`."""
    strides = _get_strides(values)
    flat_values = values.ravel()
    cell_edges = _build_case_table().reshape(256, -1).take(cases, 0)
    is_used = cell_edges >= 0
    corner_counts = (_build_case_table() >= 0).sum((1, 2)).take(cases)

    # Triangle corners on the same grid edge become one vertex.
    edge_id_offsets = (CORNER_OFFSETS @ strides)[EDGE_STARTS] * 3 + EDGE_AXES
    edge_ids, faces = _find_unique_values(
        (3 * first_nodes).repeat(corner_counts) + edge_id_offsets.take(cell_edges[is_used])
    )
    start_nodes = edge_ids // 3
    axes = edge_ids - 3 * start_nodes
    start_values = flat_values.take(start_nodes).astype(np.float32)
    end_values = flat_values.take(start_nodes + strides.take(axes)).astype(np.float32)
    vertices = np.stack(np.unravel_index(start_nodes, values.shape), -1, dtype=float)
    # Clipping keeps vertices off the nodes, where several would coincide and a mesh reader would merge them.
    vertices[np.arange(len(axes)), axes] += np.clip(start_values / (start_values - end_values), 0.01, 0.99)
    return vertices, faces.reshape(-1, 3)


def _find_unique_values(
    values: Int[np.ndarray, " count"],
) -> tuple[Int[np.ndarray, " unique"], Int[np.ndarray, " count"]]:
    """Returns `np.unique(values, return_inverse=True)`, for non-negative `values` that leave room for an index.

    Sorting each value with its index in the low bits is several times as fast as the argsort that NumPy uses.
    """
    index_bit_count = len(values).bit_length()
    keys = values << index_bit_count | np.arange(len(values))
    keys.sort()
    sorted_values = keys >> index_bit_count
    is_first = np.ones(len(values), bool)
    is_first[1:] = sorted_values[1:] != sorted_values[:-1]
    inverse = np.empty(len(values), int)
    inverse[keys & (1 << index_bit_count) - 1] = np.cumsum(is_first) - 1
    return sorted_values.compress(is_first), inverse


@functools.cache
def _build_case_table() -> Int[np.ndarray, "256 5 3"]:
    table = np.full((256, 5, 3), -1, np.int8)
    for case in range(256):
        triangles = [triangle for loop in _find_edge_loops(case) for triangle in _triangulate_loop(loop)]
        table[case, : len(triangles)] = np.reshape(triangles, (-1, 3))
    return table


@functools.cache
def _build_cube_faces() -> list[list[tuple[int, int]]]:
    """Returns the (start corner, edge index) pairs of each cube face, counterclockwise as seen from outside."""
    cube_faces = []
    for axis, is_upper in itertools.product(range(3), (False, True)):
        u = CORNER_STRIDES[(axis + 1) % 3]
        v = CORNER_STRIDES[(axis + 2) % 3]
        origin = CORNER_STRIDES[axis] if is_upper else 0
        offsets = (0, u, u + v, v) if is_upper else (0, v, u + v, u)
        corners = [origin + offset for offset in offsets]
        corner_pairs = zip(corners, corners[1:] + corners[:1], strict=True)
        cube_faces.append(
            [(start, CUBE_EDGES.index((min(start, end), max(start, end)))) for start, end in corner_pairs]
        )
    return cube_faces


def _find_edge_loops(case: int) -> list[list[int]]:
    """Returns the closed curves, as edge indices, where the surface meets the faces of a cube with sign bits `case`."""
    next_edges = {}
    for cube_face in _build_cube_faces():
        inside = [case >> corner & 1 for corner, _ in cube_face]
        crossings = [(cube_face[i][1], inside[i]) for i in range(4) if inside[i] != inside[(i + 1) % 4]]
        for i, (edge, starts_inside) in enumerate(crossings):
            if not starts_inside:
                next_edges[edge] = crossings[i - 1][0]
    loops = []
    while next_edges:
        loop = [min(next_edges)]
        while (edge := next_edges.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        loops.append(loop)
    return loops


def _triangulate_loop(loop: list[int]) -> list[tuple[int, int, int]]:
    """Returns a triangle fan over `loop` with no diagonal in a cube face, where the adjacent cube could repeat it."""
    face_edge_sets = [{edge for _, edge in cube_face} for cube_face in _build_cube_faces()]

    def has_diagonal_in_face(fan: list[int]) -> bool:
        return any({fan[0], edge} <= face_edges for edge in fan[2:-1] for face_edges in face_edge_sets)

    rotations = (loop[start:] + loop[:start] for start in range(len(loop)))
    apex, *boundary = next(fan for fan in rotations if not has_diagonal_in_face(fan))
    return [(apex, first, second) for first, second in itertools.pairwise(boundary)]
