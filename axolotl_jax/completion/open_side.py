"""Finds the side on which a vertical plane cuts off a point cloud, and a mirror plane that continues the cloud there.

Only horizontal directions are tested: a cloud that is open below rests on the ground, and one that is open above is
usually a container. Constant lengths are relative to half the cloud's longest side. This step is not in the paper.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial import ConvexHull, cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.geometry import Frame

# In sparser clouds, such as the vertices of a coarse mesh, irregular sampling looks like a cut.
MIN_POINT_COUNT = 4096
MAX_POINT_COUNT = 32768
CANDIDATE_COUNT = 16
NEIGHBOR_COUNT = 12
SPACING_PROBE_COUNT = 256

# The rim is the points within this distance of the cut, or within the point spacing if that is larger.
RIM_DEPTH = 0.012
MIN_RIM_POINT_COUNT = 40
# Up to a cut the points have a constant density. A corner has fewer near its extreme, and the edge of a wall more.
# The rim is compared with the slab behind it, and its outer quarter with itself, within this range and sampling noise.
DENSITY_RATIO_RANGE = (0.95, 1.2)
DENSITY_NOISE_SIGMAS = 2.5
# At a cut the surface runs toward the plane: this fraction of the rim's normals is at least 41° from the plane's.
MIN_TRANSVERSE_FRACTION = 0.42
MAX_TRANSVERSE_COSINE = 0.75
# The rim's standard deviation across its long axis, which is lower at the sharp edge of a sheet.
MIN_RIM_WIDTH = 0.085

# The missing length, as a fraction of the observed length: the values that are tested, and the prior. The prior decides
# if several fit the points, as for a box. Its weight is relative to the logarithm of the error.
EXTENSION_FRACTIONS = np.linspace(0.15, 0.85, 141)
EXPECTED_EXTENSION_FRACTION = 0.47
MIN_EXTENSION_FRACTION = 0.02
EXTENSION_PRIOR_WEIGHT = 3.0
# The error of a mirror plane is the mean distance from the cloud of the reflections of points this close to the cut.
MIRROR_PROBE_DEPTH = 0.04
MIRROR_PROBE_COUNT = 256
MAX_PROBE_DISTANCE = 0.1
MIN_MIRROR_ERROR = 0.002
MAX_MIRROR_ERROR = 0.012


class OpenSide(NamedTuple):
    """The vertical plane `x @ direction == offset`, beyond which a cloud is missing.

    Attributes:
        direction: The horizontal unit vector that points away from the cloud.
        offset: The maximum of `x @ direction` over the cloud.
        missing_length: The estimated extent of the object beyond the plane.
        reflection: The object's mirror symmetry that maps the cloud's other end beyond the plane, if it has one.
    """

    direction: Float[np.ndarray, "3"]
    offset: float
    missing_length: float
    reflection: Frame | None

    def extend_points(self, points: Points) -> Points:
        """Returns `points` and their reflections beyond the plane or, without a `reflection`, a translated copy.

        The bounding box of the result is an estimate of the object's.
        """
        if self.reflection is None:
            return np.concatenate([points, points + self.missing_length * self.direction])
        reflected_points = self.reflection.to_model(points).astype(points.dtype)
        return np.concatenate([points, reflected_points[reflected_points @ self.direction > self.offset]])


def find_open_side(points: Points, center: Float[np.ndarray, "3"] | None = None) -> OpenSide | None:
    """Returns the side on which the +Y-up cloud `points` has been cut off, or None if there is none.

    If the `center` of the object's bounding box is known, a mirror plane must pass through it.
    """
    samples = _sample_distinct_points(points)
    if len(samples) < MIN_POINT_COUNT or not np.ptp(samples, axis=0).all():
        return None
    cloud = _IndexedCloud.from_points(samples)
    direction = max(cloud.list_hull_directions(), key=cloud.compute_cut_score)
    if not cloud.compute_cut_score(direction):
        return None
    heights = cloud.tree.data @ direction
    offset = heights.max()
    length = np.ptp(heights)
    fractions = EXTENSION_FRACTIONS if center is None else np.array([1 - 2 * (offset - center @ direction) / length])
    reflections = [Frame.from_mirror_plane(direction, offset - (1 - fraction) * length / 2) for fraction in fractions]
    errors = cloud.compute_mirror_errors(heights > offset - MIRROR_PROBE_DEPTH * cloud.half_size, reflections)
    costs = np.log(errors + MIN_MIRROR_ERROR) + EXTENSION_PRIOR_WEIGHT * abs(fractions - EXPECTED_EXTENSION_FRACTION)
    best_index = costs.argmin()
    if (
        errors[best_index] > MAX_MIRROR_ERROR
        or not MIN_EXTENSION_FRACTION < fractions[best_index] <= EXTENSION_FRACTIONS[-1]
    ):
        return OpenSide(direction, offset, EXPECTED_EXTENSION_FRACTION * length, None)
    return OpenSide(direction, offset, fractions[best_index] * length, reflections[best_index])


@dataclass(frozen=True, eq=False)
class _IndexedCloud:
    """The k-d tree of shuffled points, half their longest side, and the side of a square of surface per point."""

    tree: cKDTree
    half_size: float
    spacing: float

    @classmethod
    def from_points(cls, points: Points) -> _IndexedCloud:
        """Returns the index of `points`, which must be distinct and in random order."""
        tree = cKDTree(points, balanced_tree=False)
        radii, _ = tree.query(points[:SPACING_PROBE_COUNT], [NEIGHBOR_COUNT])
        return cls(tree, np.ptp(tree.data, axis=0).max() / 2, np.median(radii) * np.sqrt(np.pi / NEIGHBOR_COUNT))

    def list_hull_directions(self) -> Float[np.ndarray, "candidates 3"]:
        """Returns the outward normals of the longest edges of the points' convex hull, seen from above."""
        # The option QJ perturbs the points, so that collinear ones have a hull too.
        hull = ConvexHull(self.tree.data[:, ::2], qhull_options="QJ")
        edge_lengths = np.linalg.norm(np.subtract(*hull.points[hull.simplices.T]), axis=1)
        return np.insert(hull.equations[np.argsort(-edge_lengths)[:CANDIDATE_COUNT], :2], 1, 0, axis=1)

    def compute_cut_score(self, direction: Float[np.ndarray, "3"]) -> int:
        """Returns the number of points at which the surface runs into a cut normal to `direction`, or 0 for no cut."""
        points = self.tree.data
        heights = points @ direction
        depths = (heights.max() - heights) / max(RIM_DEPTH * self.half_size, self.spacing)
        rim = points[depths < 1]
        inner_count = np.count_nonzero((depths >= 1) & (depths < 3))
        if len(rim) < MIN_RIM_POINT_COUNT or not inner_count:
            return 0
        outer_count = int(np.count_nonzero(depths < 0.25))
        has_constant_density = _is_count_near(len(rim), inner_count / 2) and _is_count_near(outer_count, len(rim) / 4)
        if not has_constant_density or np.linalg.eigvalsh(np.cov(rim.T))[1] < (MIN_RIM_WIDTH * self.half_size) ** 2:
            return 0
        neighbors = points[self.tree.query(rim, NEIGHBOR_COUNT)[1]]
        offsets = neighbors - neighbors.mean(1, keepdims=True)
        normals = np.linalg.eigh(offsets.mT @ offsets)[1][..., 0]
        transverse_count = int(np.count_nonzero(abs(normals @ direction) < MAX_TRANSVERSE_COSINE))
        return transverse_count if transverse_count >= MIN_TRANSVERSE_FRACTION * len(rim) else 0

    def compute_mirror_errors(
        self, probe_mask: Bool[np.ndarray, " points"], reflections: list[Frame]
    ) -> Float[np.ndarray, " reflections"]:
        """Returns for each of `reflections` the reflected probes' mean distance, beyond that due to sampling."""
        probes = self.tree.data[probe_mask][:MIRROR_PROBE_COUNT]
        max_distance = MAX_PROBE_DISTANCE * self.half_size
        reflected_probes = np.stack([reflection.to_model(probes) for reflection in reflections])
        distances, _ = self.tree.query(reflected_probes, distance_upper_bound=max_distance)
        return (np.minimum(distances, max_distance).mean(1) - self.spacing / 2).clip(0) / self.half_size


def _sample_distinct_points(points: Points) -> Points:
    """Returns at most `MAX_POINT_COUNT` of `points` in random order, without duplicates, which bias the normals."""
    samples = np.random.default_rng(0).choice(points, min(len(points), MAX_POINT_COUNT), replace=False)
    # One scalar key per point sorts several times as fast as rows do. Irrational weights keep grid points distinct.
    _, first_indices = np.unique((samples * [1, np.e, np.pi]).sum(1), return_index=True)
    return samples[np.sort(first_indices)]


def _is_count_near(count: int, expected_count: float) -> bool:
    """Returns whether the Poisson-distributed `count` is within `DENSITY_RATIO_RANGE` of `expected_count`."""
    tolerance = DENSITY_NOISE_SIGMAS * np.sqrt(expected_count)
    min_ratio, max_ratio = DENSITY_RATIO_RANGE
    return min_ratio * expected_count - tolerance <= count <= max_ratio * expected_count + tolerance
