"""Outlier removal for point clouds: distant clusters, and scattered points that lie on no surface."""

from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage
from scipy.spatial import cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.subsampling import subsample_points
from axolotl_jax.mesh.topology import label_graph_components
from axolotl_jax.scene.clustering import compute_principal_variances
from axolotl_jax.scene.point_filters import PointFilter, PointPredicate

MAX_OUTLIER_POINT_COUNT = 200_000
# The clustering grid's cell count across the central points, and in total.
CLUSTER_CORE_RESOLUTION = 12
CLUSTER_GRID_SIZE = 96
# A point cloud is collinear if its second singular value is below this fraction of its first.
MIN_SINGULAR_VALUE_RATIO = 1e-4
# The density filter uses the first of these resolutions at which the median point has enough neighbors.
DENSITY_RESOLUTIONS = (48, 24, 12)
MIN_MEDIAN_NEIGHBOR_COUNT = 24
# A point is an outlier if its neighbor count is below this fraction of the median.
MIN_RELATIVE_DENSITY = 0.015

# Sparse points sample a surface if the variance of their neighborhoods along the normal is below this fraction of the
# total. It is about 0.15 for points that are scattered through a volume.
MAX_SURFACE_VARIATION = 0.07
SURFACE_NEIGHBOR_COUNT = 12
MIN_SPARSE_SURFACE_POINT_COUNT = 50
MAX_SPARSE_POINT_COUNT = 50_000
# A point is isolated if the radius of its neighborhood exceeds the median radius of its neighbors by this factor.
MAX_RADIUS_RATIO = 2

# Clusters are separate objects if they are further apart than this many times the size of the larger one.
MIN_SEPARATION_RATIO = 4
SEPARATION_GRID_SIZE = 48
# A cluster with a smaller fraction of the points is scatter, and neither an object nor a part of one.
MIN_CLUSTER_FRACTION = 0.005


def find_inliers(points: Points) -> Bool[np.ndarray, " points"]:
    """Returns True for each point of a cloud that is not an outlier. The cloud's density may be uneven.

    `make_outlier_filter` compares each point's density with the median, so it also rejects the sparse parts of a
    surface of which one part was scanned closely. Those are restored if they connect to the rest.
    """
    inlier_mask = make_outlier_filter(points).compute_mask(points)
    rejected_points = points[~inlier_mask]
    if len(rejected_points) < MIN_SPARSE_SURFACE_POINT_COUNT:
        return inlier_mask
    samples = subsample_points(rejected_points, MAX_SPARSE_POINT_COUNT)
    tree = cKDTree(samples)
    is_on_surface = _find_connected_surface(tree, subsample_points(points[inlier_mask], MAX_SPARSE_POINT_COUNT))
    if is_on_surface.sum() >= MIN_SPARSE_SURFACE_POINT_COUNT:
        inlier_mask[~inlier_mask] = is_on_surface[tree.query(rejected_points)[1]]
    return inlier_mask


def find_separate_clusters(points: Points) -> list[Int[np.ndarray, " cluster_points"]]:
    """Returns the indices of each cluster of `points`, the largest first, if they are too far apart to be one object.

    Otherwise the list is empty.
    """
    samples = subsample_points(points, MAX_OUTLIER_POINT_COUNT)
    box = np.quantile(samples, [MIN_CLUSTER_FRACTION, 1 - MIN_CLUSTER_FRACTION], axis=0)
    cell_size = np.ptp(box, axis=0).max() / SEPARATION_GRID_SIZE
    if not cell_size:
        return []
    grid_shape = np.full(3, 2 * SEPARATION_GRID_SIZE)
    cell_indices = _compute_flat_cell_indices(
        points, box.mean(0) - SEPARATION_GRID_SIZE * cell_size, cell_size, grid_shape
    )
    occupancy = np.bincount(cell_indices, minlength=grid_shape.prod()).reshape(grid_shape) > 0
    labels = ndimage.label(occupancy, np.ones((3, 3, 3)))[0].ravel()[cell_indices]
    point_counts = np.bincount(labels)
    cluster_labels = [
        label
        for label in np.argsort(-point_counts)
        if point_counts[label] >= max(MIN_CLUSTER_FRACTION * len(points), SURFACE_NEIGHBOR_COUNT)
    ]
    if len(cluster_labels) < 2 or point_counts[cluster_labels].sum() < len(points) / 2:
        return []
    clusters = [np.flatnonzero(labels == label) for label in cluster_labels]
    boxes = np.array([np.percentile(points[indices], [1, 99], axis=0) for indices in clusters])
    # A limit of 0 would make every pair of repeated points a separate object.
    max_distance = MIN_SEPARATION_RATIO * max(np.ptp(boxes, axis=1).max(), cell_size)
    distances = np.linalg.norm(boxes.mean(1) - boxes[0].mean(0), axis=1)
    separate_clusters = [indices for indices, is_far in zip(clusters, distances > max_distance, strict=True) if is_far]
    if not separate_clusters:
        return []
    is_near_largest = np.linalg.norm(points - boxes[0].mean(0), axis=1) <= max_distance
    return [np.flatnonzero(is_near_largest), *separate_clusters]


def make_outlier_filter(points: Points) -> PointFilter:
    """Returns a filter that rejects the distant clusters and the low-density outliers of `points`."""
    points = subsample_points(points, MAX_OUTLIER_POINT_COUNT)
    is_in_main_cluster = make_cluster_filter(points)
    is_dense = make_density_filter(points[is_in_main_cluster(points)])
    return PointFilter((is_in_main_cluster, is_dense))


def make_cluster_filter(points: Points) -> PointPredicate:
    """Returns a predicate that rejects the clusters far from the central `points`, which would enlarge the frame.

    Raises:
        InputError: If `points` are nearly all coincident or collinear.
    """
    box_min, box_max = np.percentile(points, [2, 98], axis=0)
    extent = (box_max - box_min).max()
    if not extent:
        raise InputError("nearly all points coincide: their extent between the 2nd and 98th percentiles is 0")
    core_points = points[((points >= box_min - extent / 3) & (points <= box_max + extent / 3)).all(1)]
    singular_values = np.linalg.svd(core_points - core_points.mean(0), compute_uv=False)
    if len(singular_values) < 2 or singular_values[1] < MIN_SINGULAR_VALUE_RATIO * singular_values[0]:
        raise InputError(
            f"the points lie on one line: their width is below {MIN_SINGULAR_VALUE_RATIO:g} of their length"
        )
    center = (box_min + box_max) / 2

    def compute_cell_indices(query_points: Points) -> tuple[Int[np.ndarray, " points"], ...]:
        coordinates = (query_points - center) * (CLUSTER_CORE_RESOLUTION / extent) + CLUSTER_GRID_SIZE / 2
        return tuple(coordinates.clip(0, CLUSTER_GRID_SIZE - 1).astype(int).T)

    occupancy = np.zeros((CLUSTER_GRID_SIZE,) * 3, bool)
    occupancy[compute_cell_indices(points)] = True
    cluster_labels, _ = ndimage.label(occupancy, np.ones((3, 3, 3)))
    keep_mask = np.isin(cluster_labels, np.unique(cluster_labels[compute_cell_indices(core_points)]))
    return lambda query_points: keep_mask[compute_cell_indices(query_points)]


def make_density_filter(points: Points) -> PointPredicate:
    """Returns a predicate that rejects positions with far fewer neighbors than the median of `points`.

    It accepts every position if `points` are too sparse to estimate a density.
    """
    origin = points.min(0)
    extents = np.ptp(points, axis=0)
    robust_extent = np.ptp(np.percentile(points, [2, 98], axis=0), axis=0).max()
    for resolution in DENSITY_RESOLUTIONS:
        cell_size = max(robust_extent / resolution, extents.max() / 200)
        grid_shape = (extents / cell_size).astype(int) + 3
        compute_indices = partial(_compute_flat_cell_indices, origin=origin, cell_size=cell_size, grid_shape=grid_shape)
        cell_indices = compute_indices(points)
        point_counts = np.bincount(cell_indices, minlength=grid_shape.prod()).reshape(grid_shape).astype(np.float32)
        neighbor_counts = (27 * ndimage.uniform_filter(point_counts, 3, mode="constant")).round().ravel() - 1
        median_count = np.median(neighbor_counts[cell_indices])
        if median_count >= MIN_MEDIAN_NEIGHBOR_COUNT:
            keep_mask = neighbor_counts >= max(2, MIN_RELATIVE_DENSITY * median_count)
            return lambda query_points: keep_mask[compute_indices(query_points)]
    return lambda query_points: np.ones(len(query_points), bool)


def _find_connected_surface(tree: cKDTree, dense_points: Points) -> Bool[np.ndarray, " points"]:
    """Returns True for each point of `tree` that is on a surface whose neighborhood graph reaches `dense_points`."""
    points = tree.data
    distances, neighbor_indices = tree.query(points, SURFACE_NEIGHBOR_COUNT)
    radii = distances[:, -1]
    variances = compute_principal_variances(points[neighbor_indices])
    variations = variances[:, 0] / np.maximum(variances.sum(1), np.finfo(float).tiny)
    is_flat = np.median(variations[neighbor_indices], axis=1) < MAX_SURFACE_VARIATION
    is_surface = is_flat & (radii < MAX_RADIUS_RATIO * np.median(radii[neighbor_indices], axis=1))

    # Edges and corners are not flat, so they are reached through the flat points next to them.
    is_covered = np.zeros(len(points), bool)
    is_covered[neighbor_indices[is_surface]] = True
    edges = np.stack(np.broadcast_arrays(np.arange(len(points))[:, None], neighbor_indices), -1).reshape(-1, 2)
    # An edge must be short for both of its ends, or a scattered point would connect to any surface that it faces.
    is_short = distances.ravel() < MAX_RADIUS_RATIO * radii[edges].min(1)
    labels = label_graph_components(len(points), edges[is_covered[edges].all(1) & is_short])
    touches_dense_points = is_surface & (cKDTree(dense_points).query(points)[0] < radii)
    is_large = np.bincount(labels, is_surface)[labels] >= MIN_SPARSE_SURFACE_POINT_COUNT
    return np.isin(labels, labels[touches_dense_points]) & is_large


def _compute_flat_cell_indices(
    points: Points, origin: Float[np.ndarray, "3"], cell_size: float, grid_shape: Int[np.ndarray, "3"]
) -> Int[np.ndarray, " points"]:
    """Returns the flat index of each point's cell, in a grid with one cell of padding below `origin`."""
    cell_indices = ((points - origin) / cell_size + 1).clip(0, grid_shape - 1).astype(int)
    return np.ravel_multi_index(tuple(cell_indices.T), grid_shape)
