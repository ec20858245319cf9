"""Coarse-to-fine evaluation of an expensive scalar field that is positive inside and saturates at about ±1.

`extract_isosurface` evaluates the field only along its zero level set. `FieldGrid` caches it on a dense grid, where it
can be interpolated and modified cheaply.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from axolotl_jax.arrays import Points
from axolotl_jax.errors import NoSurfaceError
from axolotl_jax.geometry.marching_cubes import CORNER_OFFSETS, CUBE_EDGES, triangulate_crossed_edges

type ScalarField = Callable[[Points], Float[np.ndarray, " points"]]
type _GridCoordinates = Int[np.ndarray, "count 3"]

# The offsets to a node's six neighbors.
NEIGHBOR_OFFSETS = np.concatenate([-np.eye(3, dtype=int), np.eye(3, dtype=int)])
# For each axis, the four of those offsets that are perpendicular to it.
PERPENDICULAR_OFFSETS = np.array([NEIGHBOR_OFFSETS[NEIGHBOR_OFFSETS[:, axis] == 0] for axis in range(3)])
# A local maximum of the coarse grid above this value may indicate a small component between its nodes.
MIN_SEED_PEAK_VALUE = -0.8

# The coarsest level of a `FieldGrid` has at least this many cells per axis.
MIN_COARSE_RESOLUTION = 12
# A `FieldGrid` interpolates new nodes instead of evaluating them where the field is assumed to be smooth: below
# FAR_OUTSIDE_THRESHOLD at the first refinement, and beyond ±SURFACE_BAND_THRESHOLD at later ones.
FAR_OUTSIDE_THRESHOLD = -0.9
SURFACE_BAND_THRESHOLD = 0.6


@dataclass(frozen=True, eq=False)
class FieldGrid:
    """A scalar field on a regular grid over [-bound, bound]³. It is itself a `ScalarField`."""

    values: Float[np.ndarray, "nodes nodes nodes"]
    """The field at the nodes."""
    bound: float
    """The coordinate of the outermost nodes."""

    @classmethod
    def from_field(
        cls, field: ScalarField, resolution: int, bound: float, known_grid: FieldGrid | None = None
    ) -> FieldGrid:
        """Returns a grid of `field` with at least `resolution` cells across ±`bound`.

        It is built from coarse to fine, and `field` is evaluated only where a surface may be. `known_grid`, an earlier
        result for the same `field` and `bound`, is reused if it is one of those levels.
        """
        if known_grid is not None and len(known_grid.values) == resolution + 1:
            return known_grid
        if resolution < 2 * MIN_COARSE_RESOLUTION:
            grid = cls(np.zeros((resolution + 1,) * 3, np.float32), bound)
            query_mask = np.ones(grid.values.shape, bool)
        else:
            grid = cls.from_field(field, -(-resolution // 2), bound, known_grid).upsample_grid()
            if resolution < 4 * MIN_COARSE_RESOLUTION:
                query_mask = ndimage.maximum_filter(grid.values, 3) > FAR_OUTSIDE_THRESHOLD
            else:
                query_mask = abs(grid.values) < SURFACE_BAND_THRESHOLD
            query_mask[::2, ::2, ::2] = False
        if query_mask.any():
            grid.values[query_mask] = field(grid.get_node_positions(query_mask))
        _check_finite(grid.values)
        return grid

    @property
    def cell_size(self) -> float:
        """The distance between adjacent nodes."""
        return 2 * self.bound / (len(self.values) - 1)

    def __call__(self, points: Float[np.ndarray, "*points 3"]) -> Float[np.ndarray, " *points"]:
        """Returns the trilinear interpolation at `points`, which are clamped to the grid."""
        grid_coordinates = np.moveaxis(points + self.bound, -1, 0) / self.cell_size
        return ndimage.map_coordinates(self.values, grid_coordinates, order=1, mode="nearest")

    def get_node_positions(self, node_mask: Bool[np.ndarray, "nodes nodes nodes"]) -> Points:
        """Returns the positions of the nodes where `node_mask` is True, in the order of `values[node_mask]`."""
        return (np.argwhere(node_mask) * self.cell_size - self.bound).astype(np.float32)

    def find_nearest_nodes(self, points: Points) -> Int[np.ndarray, "points 3"]:
        """Returns the indices of the node nearest to each of `points`."""
        return np.round((points + self.bound) / self.cell_size).astype(int).clip(0, len(self.values) - 1)

    def upsample_grid(self) -> FieldGrid:
        """Returns the grid at twice the resolution. Interpolation is cubic, so that coarse cells leave no facets."""
        values = self.values
        for _ in range(3):
            padded = np.concatenate([values[:1], values, values[-1:]])
            upsampled = np.empty((2 * len(values) - 1, *values.shape[1:]), np.float32)
            upsampled[::2] = values
            upsampled[1::2] = (9 * (values[:-1] + values[1:]) - padded[:-3] - padded[3:]) / 16
            values = np.ascontiguousarray(np.moveaxis(upsampled, 0, -1))
        return replace(self, values=values)


def extract_isosurface(
    field: ScalarField, resolution: int, bound: float, seed_points: Points | None = None
) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
    """Extracts the zero level set of `field` as a watertight mesh, by surface following and marching cubes.

    A breadth-first search from seed cells visits the edges whose endpoints differ in sign, until the surface closes.
    Each connected component that has a seed is exactly what marching cubes on the dense grid would give.

    Args:
        field: The scalar field, positive inside.
        resolution: The number of cells per axis.
        bound: The grid spans [-bound, bound]³.
        seed_points: Points known to be near the surface, which add to the seeds found on a coarse grid.

    Returns:
        `(vertices, faces)`.

    Raises:
        NoSurfaceError: If `field` has no zero crossing, or has a non-finite value.
    """
    grid = _LazyGrid(field, resolution, bound)
    seed_cells = _find_coarse_seed_cells(grid, stride=int(np.clip(resolution // 32, 1, 6)))
    if seed_points is not None:
        seed_nodes = np.round((seed_points.clip(-bound, bound) + bound) / grid.cell_size).astype(int) + 1
        seed_cells = np.concatenate([seed_cells, (seed_nodes[:, None] - CORNER_OFFSETS).reshape(-1, 3)])
    edge_ids = _find_connected_edges(grid, seed_cells.clip(0, grid.size - 2))
    if not len(edge_ids):
        raise NoSurfaceError("the model's field has no surface: it is outside everywhere")
    if (grid.values[1:-1, 1:-1, 1:-1] >= 0).all():
        raise NoSurfaceError("the model's field has no surface: it is inside everywhere")
    vertices, faces = triangulate_crossed_edges(grid.values, edge_ids)
    return grid.to_positions(vertices), faces


class _LazyGrid:
    """A grid that evaluates `field` on demand. A border of outside nodes closes a surface that reaches `bound`."""

    def __init__(self, field: ScalarField, resolution: int, bound: float) -> None:
        self.field = field
        self.bound = bound
        self.cell_size = 2 * bound / resolution
        self.size = resolution + 3
        self.values = np.zeros((self.size,) * 3, np.float32)
        self.is_cached = np.zeros(self.values.size, bool)
        self.strides = np.array([self.size**2, self.size, 1])

    def to_positions(self, grid_coordinates: Float[np.ndarray, "count 3"]) -> Points:
        return (grid_coordinates - 1) * self.cell_size - self.bound

    def unravel_indices(self, flat_indices: Int[np.ndarray, " count"]) -> _GridCoordinates:
        return np.stack(np.unravel_index(flat_indices, self.values.shape), -1)

    def evaluate_nodes(self, nodes: Int[np.ndarray, "*nodes 3"]) -> Float[np.ndarray, " *nodes"]:
        """Returns the field at `nodes`, evaluating those that are not cached."""
        return self.evaluate_flat_indices(nodes @ self.strides)

    def evaluate_flat_indices(self, flat_indices: Int[np.ndarray, " *nodes"]) -> Float[np.ndarray, " *nodes"]:
        """Returns `evaluate_nodes` of the nodes at `flat_indices`."""
        flat_values = self.values.ravel()
        new_indices = np.unique(flat_indices[~self.is_cached[flat_indices]])
        new_nodes = self.unravel_indices(new_indices)
        is_interior = ((new_nodes > 0) & (new_nodes < self.size - 1)).all(1)
        flat_values[new_indices] = -1
        self.is_cached[new_indices] = True
        if is_interior.any():
            positions = self.to_positions(new_nodes[is_interior]).astype(np.float32)
            flat_values[new_indices[is_interior]] = self.field(positions)
        _check_finite(flat_values[new_indices])
        return flat_values[flat_indices]


def _check_finite(values: Float[np.ndarray, "..."]) -> None:
    if not np.isfinite(values).all():
        raise NoSurfaceError("the model's field has NaN or infinite values")


def _find_coarse_seed_cells(grid: _LazyGrid, stride: int) -> _GridCoordinates:
    """Returns cells on the surface, by bisecting the sign changes among every `stride`-th node of `grid`."""
    axis_indices = np.append(np.arange(0, grid.size - 1, stride), grid.size - 1)
    nodes = np.stack(np.meshgrid(axis_indices, axis_indices, axis_indices, indexing="ij"), -1)
    values = grid.evaluate_nodes(nodes)
    inside_groups = []
    outside_groups = []
    # Inside nodes are never on the border, so `np.roll` does not wrap around for them.
    for offset in NEIGHBOR_OFFSETS:
        has_sign_change = (values > 0) & (np.roll(values, offset, (0, 1, 2)) <= 0)
        inside_groups.append(nodes[has_sign_change])
        outside_groups.append(np.roll(nodes, offset, (0, 1, 2))[has_sign_change])
    is_coarse_peak = (values == ndimage.maximum_filter(values, 3)) & (values > MIN_SEED_PEAK_VALUE) & (values <= 0)
    coarse_peaks = nodes[is_coarse_peak]
    fine_peaks = _ascend_field(grid, coarse_peaks, step_count=2 * stride)
    is_peak_inside = grid.evaluate_nodes(fine_peaks) > 0
    inside_nodes = np.concatenate([*inside_groups, fine_peaks[is_peak_inside]])
    outside_nodes = np.concatenate([*outside_groups, coarse_peaks[is_peak_inside]])

    while (abs(inside_nodes - outside_nodes) > 1).any():
        midpoints = (inside_nodes + outside_nodes) // 2
        is_inside = grid.evaluate_nodes(midpoints)[:, None] > 0
        inside_nodes = np.where(is_inside, midpoints, inside_nodes)
        outside_nodes = np.where(is_inside, outside_nodes, midpoints)
    return np.minimum(inside_nodes, outside_nodes)


def _ascend_field(grid: _LazyGrid, nodes: _GridCoordinates, step_count: int) -> _GridCoordinates:
    """Returns `nodes` after `step_count` steps of hill climbing over their six neighbors in `grid`."""
    for _ in range(step_count):
        candidates = np.concatenate([nodes[:, None], nodes[:, None] + NEIGHBOR_OFFSETS], 1).clip(0, grid.size - 1)
        nodes = candidates[np.arange(len(nodes)), grid.evaluate_nodes(candidates).argmax(1)]
    return nodes


def _find_connected_edges(grid: _LazyGrid, seed_cells: _GridCoordinates) -> Int[np.ndarray, " edges"]:
    """Returns the ids of the edges that the surface crosses and connects to `seed_cells`, by breadth-first search."""
    corners = (seed_cells @ grid.strides)[:, None] + CORNER_OFFSETS @ grid.strides
    starts_inside, ends_inside = (grid.evaluate_flat_indices(corners) > 0).T[np.transpose(CUBE_EDGES)]
    frontier = _to_edge_ids(grid, *corners.T[np.transpose(CUBE_EDGES)][:, starts_inside != ends_inside])
    levels = [frontier[:0], frontier]
    while len(levels[-1]):
        # Adjacency is symmetric, so a visited neighbor is in one of the last two levels.
        adjacent_edges = _find_adjacent_edges(grid, levels[-1])
        levels.append(np.setdiff1d(adjacent_edges, np.concatenate(levels[-2:]), assume_unique=True))
    return np.concatenate(levels)


def _find_adjacent_edges(grid: _LazyGrid, edge_ids: Int[np.ndarray, " edges"]) -> Int[np.ndarray, " adjacent"]:
    """Returns the edges at which the surface leaves the four cell faces around each of the crossed `edge_ids`.

    Marching cubes connects the inside corners of an ambiguous face. If the neighbor of an edge's outside node is
    inside, the surface therefore leaves between those two, and the face's fourth corner is not evaluated.
    """
    start_nodes, axes = np.divmod(edge_ids, 3)
    endpoints = np.stack([start_nodes, start_nodes + grid.strides[axes]])
    inside_nodes, outside_nodes = np.where(grid.values.take(start_nodes) > 0, endpoints, endpoints[::-1]).repeat(4, 1)
    offsets = (PERPENDICULAR_OFFSETS @ grid.strides)[axes].ravel()
    third_corners = outside_nodes + offsets
    fourth_corners = inside_nodes + offsets
    is_third_inside = grid.evaluate_flat_indices(third_corners) > 0
    # The surface leaves between the first inside corner, in the order third, fourth, first, and the one before it.
    candidates = np.where(is_third_inside, third_corners, fourth_corners)
    is_candidate_inside = grid.evaluate_flat_indices(candidates) > 0
    next_inside_nodes = np.where(is_candidate_inside, candidates, inside_nodes)
    next_outside_nodes = np.select([is_third_inside, is_candidate_inside], [outside_nodes, third_corners], candidates)
    return _to_edge_ids(grid, next_inside_nodes, next_outside_nodes)


def _to_edge_ids(
    grid: _LazyGrid, first_nodes: Int[np.ndarray, " edges"], second_nodes: Int[np.ndarray, " edges"]
) -> Int[np.ndarray, " unique"]:
    """Returns the unique ids of the edges between the flat indices `first_nodes` and `second_nodes`."""
    axes = (abs(first_nodes - second_nodes)[:, None] == grid.strides).argmax(1)
    return np.unique(3 * np.minimum(first_nodes, second_nodes) + axes)
