"""Registers a generated mesh to the observed points, for models whose output is upright but in a canonical frame."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from axolotl_jax.arrays import Points, tile_rows
from axolotl_jax.completion.constraints import is_free_space
from axolotl_jax.geometry import Frame, nearest
from axolotl_jax.geometry.registration import icp, transform_points
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.observation import Observation
from axolotl_jax.observation.downsampling import downsample_points

CANDIDATE_ROTATIONS = Rotation.from_euler("y", np.arange(0, 360, 20)[:, None], degrees=True).as_matrix()
# The observation's frame is fitted to the points, which may cover only a small part of the shape.
CANDIDATE_SCALES = np.geomspace(0.75, 4, 25)
# Along each axis, the bounding boxes of the points and the mesh are aligned at their minimum, center or maximum.
CANDIDATE_ALIGNMENTS = np.array(list(itertools.product((0, 0.5, 1), repeat=3)))
SURFACE_SAMPLE_COUNT = 32768
COARSE_POINT_COUNT = 64
ICP_POINT_COUNT = 512
ICP_CANDIDATE_COUNT = 40
ICP_ITERATION_COUNT = 20
FREE_SPACE_SAMPLE_COUNT = 2048
# The cost, as a distance, of the entire surface lying in observed free space.
FREE_SPACE_PENALTY = 0.2


class _Similarity(NamedTuple):
    """The similarity transform `points @ linear + translation`."""

    linear: Float[np.ndarray, "3 3"]
    translation: Float[np.ndarray, "3"]

    def transform_points(self, points: Points) -> Points:
        return points @ self.linear + self.translation


def register_mesh_to_points(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], observation: Observation
) -> Frame:
    """Returns the similarity transform from the frame of `observation`, which must have points, to the mesh's frame.

    A grid search over rotations about +Y, scales and bounding box alignments ranks the candidates by their mean
    point-to-surface distance. ICP refines the best of them.
    """
    assert observation.points is not None
    surface = sample_surface(np.random.default_rng(0), vertices[faces], SURFACE_SAMPLE_COUNT).points.astype(np.float32)
    points = tile_rows(downsample_points(observation.points, ICP_POINT_COUNT), ICP_POINT_COUNT)

    candidates = _make_candidates(points, surface)
    coarse_points = np.concatenate(
        [candidate.transform_points(points[:COARSE_POINT_COUNT]) for candidate in candidates]
    )
    coarse_costs = np.array(nearest(coarse_points, surface)[0]).reshape(len(candidates), -1).mean(1)
    # Compare distances in the observation's units, so that shrinking the points does not lower the cost.
    coarse_costs /= [np.linalg.norm(candidate.linear[0]) for candidate in candidates]

    refined_candidates = [
        _refine_candidate(candidates[index], points, surface, observation)
        for index in np.argsort(coarse_costs)[:ICP_CANDIDATE_COUNT]
    ]
    _, mesh_to_points = min(refined_candidates, key=lambda cost_and_transform: cost_and_transform[0])
    scale = float(np.linalg.norm(mesh_to_points.linear[0]))
    return Frame(mesh_to_points.translation, 1 / scale, mesh_to_points.linear / scale)


def _make_candidates(points: Points, surface: Points) -> list[_Similarity]:
    """Returns the grid of initial transforms from `points` to `surface`."""
    surface_min = surface.min(0)
    surface_max = surface.max(0)
    candidates = []
    for rotation, scale in itertools.product(CANDIDATE_ROTATIONS, CANDIDATE_SCALES):
        linear = rotation / scale
        transformed_points = points @ linear
        min_offset = surface_min - transformed_points.min(0)
        max_offset = surface_max - transformed_points.max(0)
        translations = (1 - CANDIDATE_ALIGNMENTS) * min_offset + CANDIDATE_ALIGNMENTS * max_offset
        candidates += [_Similarity(linear, translation) for translation in translations]
    return candidates


def _refine_candidate(
    candidate: _Similarity, points: Points, surface: Points, observation: Observation
) -> tuple[float, _Similarity]:
    """Refines `candidate` with ICP. Returns its cost and its inverse, which maps `surface` to `points`."""
    initial_points = candidate.transform_points(points)
    rigid_transform = np.asarray(icp(initial_points, surface, max_iterations=ICP_ITERATION_COUNT))
    inverse_linear = np.linalg.inv(candidate.linear @ rigid_transform[:, :3].T)
    inverse_translation = -transform_points(candidate.translation[None], rigid_transform)[0] @ inverse_linear
    distances, _ = nearest(transform_points(initial_points, rigid_transform), surface)
    cost = float(distances.mean() * np.linalg.norm(inverse_linear[0]))
    if observation.cameras is not None:
        registered_surface = surface[:FREE_SPACE_SAMPLE_COUNT] @ inverse_linear + inverse_translation
        cost += FREE_SPACE_PENALTY * is_free_space(observation, registered_surface).mean()
    return cost, _Similarity(inverse_linear, np.asarray(inverse_translation))
