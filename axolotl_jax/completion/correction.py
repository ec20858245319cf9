"""Corrects a field on a grid to satisfy the observation, adding detail that a small model's latents cannot represent.

Each iteration computes the field's residual at every constraint point, interpolates the residuals over the grid by
normalized convolution with a Gaussian, and adds the result. A large sigma moves whole sides of the shape, and a small
one adds thin structures and edges. This step is not in the paper.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool
from scipy import ndimage
from scipy.spatial import cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.completion.constraints import FieldConstraints, is_free_space
from axolotl_jax.completion.point_statistics import PointStatistics
from axolotl_jax.completion.tunnels import fill_narrow_tunnels
from axolotl_jax.geometry.isosurface import FieldGrid
from axolotl_jax.observation import Observation

# The (min, max) field value for each constraint type, in the order of the fields of `FieldConstraints`.
FIELD_VALUE_RANGES = np.array([(0, 0), (0.06, np.inf), (-np.inf, -0.06), (-np.inf, -0.1)], np.float32)
SURFACE_CONSTRAINT_TYPE = 0
# The correction falls off where the constraint density is below this fraction of a fully sampled plane's.
FALLOFF_DENSITY = 0.05
# The Gaussian is truncated at this many standard deviations.
KERNEL_RADIUS_SIGMAS = 2.5
# With fewer surface points than this, their spacing sets a lower bound on sigma.
DENSE_POINT_COUNT = 8192
MAX_SIGMA_LOWER_BOUND = 0.1
# The sigma of the pass on the upsampled grid. With noisy points it would add small handles, so it is skipped.
FINE_CORRECTION_SIGMAS = (0.02,)
# A tunnel within this distance of clean points was observed, so it is not filled.
OBSERVED_TUNNEL_DISTANCE = 0.03
# A point lies on a thin structure if no adjacent node is deeper inside the solid than this.
THIN_STRUCTURE_MAX_DEPTH_CELLS = 0.7
# A shell around noisy points in front of the solid would reproduce the noise, so nodes within this distance count too.
NOISY_SEARCH_DISTANCE = 0.066
# The shell must reach a grid node from anywhere in the gaps between points.
SHELL_RADIUS_CELLS = 0.65
SHELL_RADIUS_SPACINGS = 1.2
SHELL_MAX_SPACING = 0.03
SHELL_MIN_POINT_COUNT = 6


def correct_field(grid: FieldGrid, constraints: FieldConstraints, sigmas: tuple[float, ...]) -> FieldGrid:
    """Returns `grid` with its values moved toward `constraints`. The input is not modified.

    Args:
        grid: The field, which is positive inside.
        constraints: The points at which the field's value is constrained.
        sigmas: The standard deviation of the Gaussian in each iteration, in the model frame.
    """
    points = np.concatenate(constraints)
    if not len(points):
        return grid
    constraint_types = np.repeat(np.arange(len(constraints)), list(map(len, constraints)))
    min_values, max_values = FIELD_VALUE_RANGES[constraint_types].T
    values = grid.values.copy()
    grid = replace(grid, values=values)
    node_indices = grid.find_nearest_nodes(points)

    # Each constraint type has a total weight of 1 at a node, regardless of its point density there.
    group_keys = np.ravel_multi_index(tuple(node_indices.T), values.shape) * len(constraints) + constraint_types
    _, group_indices, group_sizes = np.unique(group_keys, return_inverse=True, return_counts=True)

    for sigma in np.maximum(sigmas, _compute_min_sigma(constraints.surface)):
        sigma_cells = sigma / grid.cell_size
        point_values = grid(points)
        residuals = point_values.clip(min_values, max_values) - point_values
        active_mask = (residuals != 0) | (constraint_types == SURFACE_CONSTRAINT_TYPE)
        if not active_mask.any():
            break

        radius = int(KERNEL_RADIUS_SIGMAS * sigma_cells + 0.5)
        active_nodes = node_indices[active_mask]
        window_start = np.maximum(active_nodes.min(0) - radius, 0)
        window_stop = active_nodes.max(0) + radius + 1
        window = values[tuple(map(slice, window_start, window_stop, strict=True))]

        weights = 1 / group_sizes[group_indices[active_mask]]
        flat_indices = np.ravel_multi_index(tuple((active_nodes - window_start).T), window.shape)
        node_sums = np.array(
            [np.bincount(flat_indices, terms, window.size) for terms in (weights * residuals[active_mask], weights)],
            np.float32,
        )
        residual_sums, weight_sums = ndimage.gaussian_filter(
            node_sums.reshape(2, *window.shape), sigma_cells, mode="constant", radius=radius, axes=(1, 2, 3)
        )
        window += residual_sums / (weight_sums + np.float32(FALLOFF_DENSITY / (sigma_cells * np.sqrt(2 * np.pi))))
    return grid


def correct_fine_features(
    grid: FieldGrid, constraints: FieldConstraints, observation: Observation, points: Points, truncation: float
) -> FieldGrid:
    """Returns `grid` with the thin structures that `observation` shows, and without narrow tunnels that it does not.

    `points` is a shuffled subset of its points, and `truncation` the distance at which the field reaches 1.
    """
    tree = cKDTree(points, balanced_tree=False)
    statistics = PointStatistics.from_tree(tree)
    if not statistics.is_noisy:
        grid = correct_field(grid, constraints, FINE_CORRECTION_SIGMAS)
    grid = enclose_thin_structures(grid, points, statistics, truncation)

    def is_known_empty(positions: Points) -> Bool[np.ndarray, " points"]:
        empty_mask = is_free_space(observation, positions)
        if not statistics.is_noisy:
            distances, _ = tree.query(positions, distance_upper_bound=OBSERVED_TUNNEL_DISTANCE)
            empty_mask |= np.isfinite(distances)
        return empty_mask

    return fill_narrow_tunnels(grid, is_known_empty)


def enclose_thin_structures(
    grid: FieldGrid, points: Points, statistics: PointStatistics, truncation: float
) -> FieldGrid:
    """Returns the union of `grid` with a shell around those `points` that have no solid behind them.

    A wall or rod that is thinner than a cell has no inside node, so marching cubes would perforate it. The shell is
    the thinnest that it extracts without holes. `truncation` is the distance at which the field reaches 1.
    """
    if statistics.spacing > SHELL_MAX_SPACING:
        return grid
    radius = np.hypot(SHELL_RADIUS_CELLS * grid.cell_size, SHELL_RADIUS_SPACINGS * statistics.spacing)
    search_radius = max(round(NOISY_SEARCH_DISTANCE / grid.cell_size), 1) if statistics.is_noisy else 1
    neighborhood_maxima = replace(grid, values=ndimage.maximum_filter(grid.values, 2 * search_radius + 1))(points)
    points = points[neighborhood_maxima < THIN_STRUCTURE_MAX_DEPTH_CELLS * grid.cell_size / truncation]
    # Isolated points are outliers.
    neighbor_distances, _ = cKDTree(points).query(points, [SHELL_MIN_POINT_COUNT], distance_upper_bound=2 * radius)
    points = points[np.isfinite(neighbor_distances[:, 0])]
    if not len(points):
        return grid
    node_mask = np.zeros(grid.values.shape, bool)
    node_mask[tuple(grid.find_nearest_nodes(points).T)] = True
    node_mask = ndimage.maximum_filter(node_mask, 2 * int(radius / grid.cell_size + 1) + 1)
    distances, _ = cKDTree(points).query(grid.get_node_positions(node_mask), workers=-1)
    values = grid.values.copy()
    values[node_mask] = np.maximum(values[node_mask], (radius - distances) / truncation)
    return replace(grid, values=values)


def _compute_min_sigma(points: Points) -> float:
    """Returns half the median spacing of sparse `points`, or 0. A smaller sigma would leave a bump at each point."""
    if not 1 < len(points) < DENSE_POINT_COUNT:
        return 0
    distances, _ = cKDTree(points).query(points, 2)
    return min(float(np.median(distances[:, 1])) / 2, MAX_SIGMA_LOWER_BOUND)
