"""Detects an object's mirror symmetries, so that its observed side can constrain an unobserved one.

A mirror plane is accepted only if the reflected points lie near the surface of an initial shape estimate and outside
observed free space. This step is not in the paper.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Points
from axolotl_jax.completion.constraints import is_free_space
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.isosurface import FieldGrid
from axolotl_jax.observation import Observation


class SymmetryLimits(NamedTuple):
    """A symmetry is accepted if the transformed points stay below both limits."""

    max_free_space_fraction: float
    max_mean_abs_field: float


EXACT_FRAME_LIMITS = SymmetryLimits(max_free_space_fraction=0.03, max_mean_abs_field=0.45)
# In an estimated frame a plane has more freedom to lie where no observation contradicts it, so it must fit better.
ESTIMATED_FRAME_LIMITS = SymmetryLimits(max_free_space_fraction=0.012, max_mean_abs_field=0.2)
# Without cameras no free space can contradict a plane, so the transformed points must lie on the surface.
POINT_CLOUD_LIMITS = SymmetryLimits(max_free_space_fraction=0.012, max_mean_abs_field=0.06)

SEARCH_POINT_COUNT = 256
VALIDATION_POINT_COUNT = 2048
# The coarse search grid: azimuths of a vertical plane's normal, and signed distances from the origin.
COARSE_AZIMUTHS = np.radians(np.arange(0, 180, 7.5))
COARSE_OFFSETS = np.linspace(-0.3, 0.3, 25)
# The fine search grid, relative to a coarse candidate.
FINE_AZIMUTHS = np.radians(np.linspace(-4.5, 4.5, 7))
FINE_OFFSETS = np.linspace(-0.025, 0.025, 11)
MAX_VERTICAL_PLANE_COUNT = 4
# Non-maximum suppression: the minimum angle between two vertical candidate planes.
SYMMETRY_MIN_ANGLE = np.radians(35)
FREE_SPACE_PENALTY = 4.0
# Objects tend to be modeled along the axes, and their mirror planes then pass through the origin of the exact frame.
AXIS_ALIGNED_BONUS = 0.02
CENTERED_BONUS = 0.1


def find_symmetries(
    observation: Observation, shape_estimate: FieldGrid, points: Points, is_exact_frame: bool
) -> list[Frame]:
    """Returns the accepted reflections in vertical or horizontal planes, then the rotations that pairs of them form.

    Args:
        observation: Defines the free space.
        shape_estimate: The field of an initial estimate of the shape.
        points: The observed points, shuffled.
        is_exact_frame: Whether the model frame is the object's true bounding box and not an estimate.
    """
    node_positions = shape_estimate.get_node_positions(np.ones(shape_estimate.values.shape, bool))
    free_mask = is_free_space(observation, node_positions).reshape(shape_estimate.values.shape)
    if len(points) < SEARCH_POINT_COUNT:
        return []
    cost_grid = replace(shape_estimate, values=abs(shape_estimate.values) + np.float32(FREE_SPACE_PENALTY) * free_mask)
    search = _MirrorPlaneSearch(cost_grid, points[:SEARCH_POINT_COUNT], is_exact_frame)
    validation_points = points[:VALIDATION_POINT_COUNT]
    limits = EXACT_FRAME_LIMITS if is_exact_frame else ESTIMATED_FRAME_LIMITS
    if observation.cameras is None or not free_mask.any():
        limits = POINT_CLOUD_LIMITS

    def filter_candidates(candidates: list[Frame]) -> list[Frame]:
        point_sets = np.stack([validation_points, *(candidate.to_model(validation_points) for candidate in candidates)])
        free_fractions = is_free_space(observation, point_sets.reshape(-1, 3)).reshape(len(point_sets), -1).mean(1)
        # Noise puts some of the untransformed points in free space, so their fraction is the baseline.
        avoids_free_space = free_fractions - free_fractions[0] < limits.max_free_space_fraction
        is_near_surface = abs(shape_estimate(point_sets)).mean(1) < limits.max_mean_abs_field
        return list(itertools.compress(candidates, (avoids_free_space & is_near_surface)[1:]))

    reflections = filter_candidates([*search.find_vertical_reflections(), search.find_horizontal_reflection()])
    rotations = [first.compose(second) for first, second in itertools.permutations(reflections, 2)]
    return reflections + filter_candidates(list(remove_duplicate_symmetries(rotations)))


def remove_duplicate_symmetries(symmetries: Sequence[Frame]) -> tuple[Frame, ...]:
    """Returns the first of each group of `symmetries` whose coarsely quantized matrices are equal."""
    distinct_symmetries: dict[bytes, Frame] = {}
    for symmetry in symmetries:
        distinct_symmetries.setdefault(np.round(1.4 * symmetry.rotation).astype(int).tobytes(), symmetry)
    return tuple(distinct_symmetries.values())


def describe_symmetries(symmetries: Sequence[Frame], frame: Frame) -> tuple[str, ...]:
    """Returns a message that lists the mirror planes of `symmetries` by their normals in the world of `frame`."""
    reflections = [symmetry.rotation for symmetry in symmetries if np.linalg.det(symmetry.rotation) < 0]
    if not reflections:
        return ()
    normals = [np.linalg.eigh(reflection)[1][:, 0] @ frame.rotation for reflection in reflections]
    normals_text = ", ".join("({:z.2f}, {:z.2f}, {:z.2f})".format(*normal) for normal in normals)
    return (f"The object is assumed to be mirror-symmetric along {normals_text}.",)


@dataclass(frozen=True, eq=False)
class _MirrorPlaneSearch:
    """A coarse-to-fine grid search for planes that minimize the mean of `cost_grid` at the reflected `points`."""

    cost_grid: FieldGrid
    points: Points
    is_exact_frame: bool

    def find_horizontal_reflection(self) -> Frame:
        """Returns the lowest-cost reflection in a horizontal plane."""
        normals = np.array([[0.0, 1, 0]])
        _, offsets = self._find_best_offsets(normals, COARSE_OFFSETS)
        return self._refine_plane(normals, offsets[0])

    def find_vertical_reflections(self) -> list[Frame]:
        """Returns at most `MAX_VERTICAL_PLANE_COUNT` reflections in vertical planes, by increasing coarse cost."""
        costs, offsets = self._find_best_offsets(_make_horizontal_normals(COARSE_AZIMUTHS), COARSE_OFFSETS)
        reflections = []
        for _ in range(MAX_VERTICAL_PLANE_COUNT):
            best_index = costs.argmin()
            if not np.isfinite(costs[best_index]):
                break
            azimuth = COARSE_AZIMUTHS[best_index]
            normals = _make_horizontal_normals(azimuth + FINE_AZIMUTHS)
            reflections.append(self._refine_plane(normals, offsets[best_index]))
            costs[abs(np.sin(COARSE_AZIMUTHS - azimuth)) < np.sin(SYMMETRY_MIN_ANGLE)] = np.inf
        return reflections

    def _refine_plane(self, normals: Float[np.ndarray, "normals 3"], coarse_offset: float) -> Frame:
        """Returns the lowest-cost reflection among `normals` and the offsets near `coarse_offset`."""
        costs, offsets = self._find_best_offsets(normals, coarse_offset + FINE_OFFSETS)
        best_index = costs.argmin()
        return Frame.from_mirror_plane(normals[best_index], offsets[best_index])

    def _find_best_offsets(
        self, normals: Float[np.ndarray, "normals 3"], offsets: Float[np.ndarray, " offsets"]
    ) -> tuple[Float[np.ndarray, " normals"], Float[np.ndarray, " normals"]]:
        """Returns, for each of `normals`, the minimum cost over `offsets` and the offset that attains it."""
        signed_distances = (normals @ self.points.T)[:, None] - offsets[:, None]
        reflected_points = self.points - 2 * signed_distances[..., None] * normals[:, None, None]
        costs = self.cost_grid(reflected_points).mean(-1)
        is_axis_aligned = abs(normals).max(1, keepdims=True) > 1 - 1e-6
        is_diagonal = abs(abs(normals[:, :1]) - abs(normals[:, 2:])) < 1e-6
        is_centered = (is_axis_aligned | is_diagonal) & (abs(offsets) < 1e-6) & self.is_exact_frame
        costs -= AXIS_ALIGNED_BONUS * is_axis_aligned + CENTERED_BONUS * is_centered
        return costs.min(1), offsets[costs.argmin(1)]


def _make_horizontal_normals(azimuths: Float[np.ndarray, " normals"]) -> Float[np.ndarray, "normals 3"]:
    """Returns the unit normals of vertical planes, at `azimuths` in radians from +X toward +Z."""
    return np.stack([np.cos(azimuths), 0 * azimuths, np.sin(azimuths)], -1)
