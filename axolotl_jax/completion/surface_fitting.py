"""Fits a mesh to observed points, subdividing it where the points hold more detail. This step is not in the paper.

Each iteration matches points to vertices, and moves the vertices along their normals by the distances d that minimize

    Σ over matches (d − offset)² / noise²  +  Σ over vertices (curvature² + anchor · d²) / prior²

where `offset` is the point's height above the vertex's tangent plane. The mesh therefore interpolates clean points,
averages noisy ones, and is smoothed where there are none. Its topology does not change, and the cost is linear in the
number of vertices and points.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial import cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.completion.point_statistics import PointStatistics
from axolotl_jax.mesh.subdivision import split_edges
from axolotl_jax.mesh.topology import Faces, compute_vertex_normals, normalize_vectors

type VertexValues = Float[np.ndarray, " vertices"]

# Lengths are in the model frame. Each level after the first starts by subdividing the mesh.
ITERATIONS_PER_LEVEL = (4, 1, 1)
MAX_MATCH_DISTANCE = 0.07
# A match's weight halves at this offset plus three times the noise, so that outliers have little effect.
OUTLIER_OFFSET = 0.025
# The point nearest to a probe this far above a vertex lies on the outermost layer of points there. The first
# iteration starts farther from the points, so its probes are higher.
FIRST_PROBE_HEIGHT = 0.025
PROBE_HEIGHT = 0.006
# A point belongs to the far side of a wall if it is this far, plus four times the noise, below the outermost layer.
LAYER_TOLERANCE = 0.004
# Its depth must also exceed this fraction of its distance to that layer's point, which a concave crease does not.
LAYER_MIN_SLOPE = 0.4
MIN_WALL_THICKNESS = 0.004
# The standard deviation of the prior on the mean curvature.
CURVATURE_STD = 6.0
MIN_NOISE_STD = 0.0003
# Noisier depth comes from a sensor, whose errors are correlated over many pixels, so its matches count for much less.
SENSOR_NOISE_STD = 0.0007
MAX_DISPLACEMENT = 0.02
# The k-d trees may return a neighbor that is farther than the nearest by this fraction, which is faster.
NEIGHBOR_TOLERANCE = 0.1
# The edges of a vertex are split if it has a match whose offset exceeds both of these.
SPLIT_MIN_OFFSET = 0.003
SPLIT_MIN_NOISE_MULTIPLE = 4.0
# At a lower weight the residuals are sensor noise that was smoothed away, and not detail.
SPLIT_MIN_MATCH_WEIGHT = 0.01
# Anchor weights, relative to the curvature term. An unobserved vertex is smoothed in the first iteration only.
OBSERVED_ANCHOR_WEIGHT = 0.002
SMOOTHING_ANCHOR_WEIGHT = 0.05
FIXED_ANCHOR_WEIGHT = 2.0
RELAXATION_RATE = 0.8
MAX_SOLVER_ITERATIONS = 30


class _Matches(NamedTuple):
    """Vertices, each with the offset along its normal at which a point asks for it. A vertex may appear repeatedly."""

    vertex_indices: Int[np.ndarray, " matches"]
    offsets: Float[np.ndarray, " matches"]


def fit_surface(vertices: Points, faces: Faces, points: Points, is_depth_map: bool) -> tuple[Points, Faces]:
    """Returns `(vertices, faces)` of a watertight mesh after fitting it to the shuffled `points`.

    `is_depth_map` says that the points are back-projected pixels, whose noise is correlated.
    """
    target = _FittingTarget.from_points(points)
    match_weight = min((SENSOR_NOISE_STD / target.noise_std) ** 6, 1.0) if is_depth_map else 1.0
    unobserved_weights = target.compute_unobserved_weights(vertices)
    anchor_weight = SMOOTHING_ANCHOR_WEIGHT
    probe_height = FIRST_PROBE_HEIGHT
    for level, iteration_count in enumerate(ITERATIONS_PER_LEVEL):
        laplacian = _make_laplacian(faces, len(vertices))
        for _ in range(iteration_count):
            normals = compute_vertex_normals(vertices, faces)
            # Averaging keeps the normals of adjacent vertices from crossing, which would fold the mesh.
            normals = normalize_vectors(normals + 0.5 * (laplacian @ normals))
            if level == 0:
                vertices = _relax_tangentially(vertices, normals, laplacian)
            matches = target.match_points(vertices, normals, probe_height)
            anchor_weights = OBSERVED_ANCHOR_WEIGHT + anchor_weight * unobserved_weights
            displacements = _solve_displacements(
                vertices, normals, laplacian, matches, match_weight, target.noise_std, anchor_weights
            )
            vertices = vertices + normals * displacements[:, None]
            anchor_weight = FIXED_ANCHOR_WEIGHT
            probe_height = PROBE_HEIGHT

        residuals = abs(matches.offsets - displacements[matches.vertex_indices])
        min_residual = max(SPLIT_MIN_OFFSET, SPLIT_MIN_NOISE_MULTIPLE * target.noise_std)
        split_mask = np.bincount(matches.vertex_indices[residuals > min_residual], minlength=len(vertices)) > 0
        if level == len(ITERATIONS_PER_LEVEL) - 1 or match_weight < SPLIT_MIN_MATCH_WEIGHT or not split_mask.any():
            break
        channels, faces = split_edges(np.column_stack([vertices, unobserved_weights]), faces, split_mask)
        vertices = channels[:, :3]
        unobserved_weights = channels[:, 3]
    return vertices, faces


@dataclass(frozen=True, eq=False)
class _FittingTarget:
    """Observed `points`, their k-d tree, their noise, and the distance within which they support a surface."""

    points: Points
    tree: cKDTree
    noise_std: float
    support_radius: float

    @classmethod
    def from_points(cls, points: Points) -> _FittingTarget:
        """Returns the target for the shuffled `points`."""
        tree = cKDTree(points, balanced_tree=False)
        statistics = PointStatistics.from_tree(tree)
        # In the tree's order, consecutive queries visit the same nodes.
        points = tree.data[tree.indices]
        noise_std = max(statistics.noise_std, MIN_NOISE_STD)
        return cls(points, cKDTree(points, balanced_tree=False), noise_std, statistics.support_radius)

    def compute_unobserved_weights(self, vertices: Points) -> VertexValues:
        """Returns 0 for `vertices` within `support_radius` of a point, rising to 1 at twice that distance."""
        distances, _ = self.tree.query(vertices, distance_upper_bound=2 * self.support_radius, workers=-1)
        return (distances / self.support_radius - 1).clip(0, 1)

    def match_points(self, vertices: Points, normals: Points, probe_height: float) -> _Matches:
        """Returns the matches between the points and `vertices`, probing at `probe_height` along their `normals`.

        A point matches its nearest vertex, unless it lies below another layer of points there. It is then on the far
        side of a thin wall, and matches the vertices that have it as their outermost point.
        """
        vertex_tree = cKDTree(vertices, balanced_tree=False, compact_nodes=False)
        distances, nearest_vertex_indices = vertex_tree.query(
            self.points, eps=NEIGHBOR_TOLERANCE, distance_upper_bound=MAX_MATCH_DISTANCE, workers=-1
        )
        has_nearest_vertex = np.isfinite(distances)
        nearest_vertex_indices *= has_nearest_vertex
        offsets = np.vecdot(self.points - vertices[nearest_vertex_indices], normals[nearest_vertex_indices])

        probes = vertices + probe_height * normals
        distances, outer_indices = self.tree.query(
            probes, eps=NEIGHBOR_TOLERANCE, distance_upper_bound=MAX_MATCH_DISTANCE, workers=-1
        )
        has_outer_point = np.isfinite(distances)
        outer_indices *= has_outer_point
        outer_vectors = self.points[outer_indices] - vertices
        outer_offsets = np.vecdot(outer_vectors, normals)

        layer_separations = outer_offsets[nearest_vertex_indices] - offsets - LAYER_TOLERANCE - 4 * self.noise_std
        outer_distances = np.linalg.norm(self.points[outer_indices[nearest_vertex_indices]] - self.points, axis=1)
        is_below = has_outer_point[nearest_vertex_indices] & (layer_separations > LAYER_MIN_SLOPE * outer_distances)
        is_matched = has_nearest_vertex & ~is_below
        has_outer_point &= np.vecdot(outer_vectors, outer_vectors) - outer_offsets**2 < self.support_radius**2
        is_across_wall = has_outer_point & (np.vecdot(normals, normals[nearest_vertex_indices[outer_indices]]) < -0.5)
        matches_outer_point = is_across_wall & ~is_matched[outer_indices]
        # The two sides of a wall with a single layer of points must not cross.
        is_too_thin = is_across_wall & is_matched[outer_indices] & (outer_offsets > -MIN_WALL_THICKNESS)
        return _Matches(
            np.concatenate(
                [nearest_vertex_indices[is_matched], np.flatnonzero(matches_outer_point), np.flatnonzero(is_too_thin)]
            ),
            np.concatenate(
                [
                    offsets[is_matched],
                    outer_offsets[matches_outer_point],
                    outer_offsets[is_too_thin] + MIN_WALL_THICKNESS,
                ]
            ),
        )


def _make_laplacian(faces: Faces, vertex_count: int) -> sparse.csr_array:
    """Returns the uniform Laplacian of a watertight mesh: the mean of a vertex's neighbors minus the vertex."""
    sources = faces.ravel()
    weights = 1 / np.bincount(sources, minlength=vertex_count)[sources]
    averaging = sparse.csr_array((weights, (sources, np.roll(faces, 1, 1).ravel())), shape=(vertex_count,) * 2)
    return averaging - sparse.eye_array(vertex_count, format="csr")


def _relax_tangentially(vertices: Points, normals: Points, laplacian: sparse.csr_array) -> Points:
    """Returns `vertices` moved within their tangent planes toward their neighbors' mean, which removes slivers."""
    steps = laplacian @ vertices
    return vertices + RELAXATION_RATE * (steps - normals * np.vecdot(steps, normals)[:, None])


def _solve_displacements(
    vertices: Points,
    normals: Points,
    laplacian: sparse.csr_array,
    matches: _Matches,
    match_weight: float,
    noise_std: float,
    anchor_weights: VertexValues,
) -> VertexValues:
    """Returns the distances along `normals` that minimize the module's energy, by conjugate gradients."""
    # On a surface of mean curvature H, the Laplacian's normal component is H · edge_length² / 2.
    steps = laplacian @ vertices
    curvatures = np.vecdot(steps, normals)
    squared_edge_lengths = laplacian @ np.vecdot(vertices, vertices) - 2 * np.vecdot(steps, vertices)
    prior_std = CURVATURE_STD * np.median(squared_edge_lengths) / 2

    vertex_indices, offsets = matches
    weights = match_weight * (prior_std / noise_std) ** 2 / (1 + (offsets / (OUTLIER_OFFSET + 3 * noise_std)) ** 4)
    diagonal = np.bincount(vertex_indices, weights, len(vertices)) + anchor_weights
    transposed = laplacian.T
    targets = np.bincount(vertex_indices, weights * offsets, len(vertices)) - transposed @ curvatures
    system = LinearOperator(laplacian.shape, lambda x: diagonal * x + transposed @ (laplacian @ x), dtype=float)
    preconditioner = sparse.diags_array(1 / (diagonal + 1))
    displacements, _ = cg(system, targets, rtol=1e-3, maxiter=MAX_SOLVER_ITERATIONS, M=preconditioner)
    return displacements.clip(-MAX_DISPLACEMENT, MAX_DISPLACEMENT)
