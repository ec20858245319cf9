"""Completes an observation for one seed, as a sequence of stages that `generate_mesh` calls in order."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Points, PyTree
from axolotl_jax.completion.constraints import FieldConstraints
from axolotl_jax.completion.correction import correct_field, correct_fine_features
from axolotl_jax.completion.latents import DecodedLatents, sample_latents, sample_noise
from axolotl_jax.completion.meshing import MeshArrays, decode_mesh, extract_grid_mesh
from axolotl_jax.completion.open_side import find_open_side
from axolotl_jax.completion.refinement import PaddedConstraints, refine_latents
from axolotl_jax.completion.registration import register_mesh_to_points
from axolotl_jax.completion.smoothing import (
    ENSEMBLE_TRANSFORMS,
    TransformedSample,
    average_samples,
    smooth_unobserved_field,
)
from axolotl_jax.completion.surface_fitting import fit_surface
from axolotl_jax.completion.symmetry import find_symmetries, remove_duplicate_symmetries
from axolotl_jax.errors import NoSurfaceError
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.isosurface import FieldGrid
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.inputs import to_conditions
from axolotl_jax.models.networks import Networks
from axolotl_jax.observation import Observation
from axolotl_jax.observation.downsampling import downsample_points

# Grid resolutions, in cells per axis.
SYMMETRY_GRID_RESOLUTION = 24
REGISTRATION_RESOLUTION = 128
# Nodes with a lower field value are far enough outside that they need no free-space constraint.
NEAR_SURFACE_THRESHOLD = -0.6
MAX_SEED_POINT_COUNT = 1024
MAX_FITTED_POINT_COUNT = 65536
FREE_SPACE_PROBE_COUNT = 32768
# The Gaussian sigmas of the correction passes before the grid is upsampled.
COARSE_CORRECTION_SIGMAS = (0.08, 0.05, 0.03)


class GeneratedMesh(NamedTuple):
    """A completion in the frame of its observation.

    Attributes:
        vertices: The vertices of a watertight mesh.
        faces: Its triangles.
        symmetries: The reflections and rotations under which the object was assumed to be symmetric.
        complaints: A message for each stage that failed, and one if the mesh is clipped by the grid.
    """

    vertices: Points
    faces: np.ndarray
    symmetries: tuple[Frame, ...]
    complaints: tuple[str, ...]


def generate_mesh(
    config: ModelConfig, params: PyTree, observation: Observation, seed: int, is_exact_frame: bool
) -> GeneratedMesh:
    """Returns one completion of `observation`.

    Args:
        config: The model. A stage that `config.sampling` disables returns its input.
        params: The parameters of `vae`, `conditioner` and `dit`.
        observation: The views and points, in the model frame.
        seed: Seeds the noise and all other random sampling.
        is_exact_frame: Whether the model frame is the object's true bounding box and not an estimate.

    Raises:
        NoSurfaceError: If the sampled field has no zero crossing.
    """
    stages = CompletionStages(config, params, seed)
    observation, cut_reflections = stages.mirror_across_cut(observation, is_exact_frame)
    latents = stages.sample_latents(observation)
    registration = stages.register_observation(latents, observation)
    registered = observation.transform_to_frame(registration) if registration else observation
    symmetries = stages.find_symmetries(latents, registered, is_exact_frame or registration is not None)
    mirrored_observation = stages.add_mirrored_views(observation, symmetries)
    if mirrored_observation is not observation:
        latents = stages.sample_latents(mirrored_observation)
    latents = stages.steer_latents(latents, mirrored_observation, registered, symmetries)
    ensemble = stages.sample_ensemble(mirrored_observation)
    refined_latents = stages.refine_latents(latents, registered, symmetries)
    mesh, complaints = stages.extract_mesh(refined_latents, latents, ensemble, registered, symmetries)
    vertices, faces = stages.fit_surface(mesh, registered)
    complaints += _describe_clipping(mesh[0], config.sampling.bound)
    world_vertices = (registration or Frame()).to_world(vertices)
    return GeneratedMesh(world_vertices, faces, remove_duplicate_symmetries(cut_reflections + symmetries), complaints)


@dataclass(frozen=True, eq=False)
class CompletionStages:
    """The stages of `generate_mesh`, for one model and seed. Each stage is deterministic given `seed`."""

    config: ModelConfig
    params: PyTree
    seed: int

    def mirror_across_cut(self, observation: Observation, is_exact_frame: bool) -> tuple[Observation, list[Frame]]:
        """Returns `(observation, reflections)`, with the points that continue a cut cloud of a symmetric object."""
        if not self.config.sampling.symmetry or observation.view_count or observation.points is None:
            return observation, []
        open_side = find_open_side(observation.points, np.zeros(3) if is_exact_frame else None)
        if open_side is None or open_side.reflection is None:
            return observation, []
        return replace(observation, points=open_side.extend_points(observation.points)), [open_side.reflection]

    def sample_latents(
        self, observation: Observation, steering_constraints: PaddedConstraints | None = None
    ) -> DecodedLatents:
        """Returns latents that the flow model samples for `observation`, optionally steered by constraints."""
        config = self.config
        # Mirrored views make the view count vary. Padding avoids one compilation per count.
        conditions = to_conditions(
            observation.select_first_views(config.conditioner.views),
            config.conditioner,
            pad_views=config.sampling.symmetry and observation.view_count > 0,
        )
        batch = jax.tree.map(lambda leaf: leaf[None], conditions)
        noise = sample_noise(np.uint32(self.seed % 2**32), (1, config.dit.tokens, config.dit.channels))
        scaled_noise = np.asarray(noise) * np.float32(config.sampling.temperature)
        tokens = sample_latents(config, self.params, batch, scaled_noise, steering_constraints)
        return DecodedLatents(config, self.params["vae"], tokens)

    def register_observation(self, latents: DecodedLatents, observation: Observation) -> Frame | None:
        """Returns the transform from the frame of `observation` to that of `latents`, or None if they are the same.

        They differ for a model that takes neither points nor cameras, which generates in its canonical frame.
        """
        if self.config.conditioner.uses_points or self._uses_cameras(observation) or not observation.point_count:
            return None
        sampling = replace(
            self.config.sampling, resolution=min(self.config.sampling.resolution, REGISTRATION_RESOLUTION)
        )
        return register_mesh_to_points(*decode_mesh(latents.field, sampling, None), observation)

    def find_symmetries(self, latents: DecodedLatents, observation: Observation, is_exact_frame: bool) -> list[Frame]:
        """Returns the symmetries that are consistent with `observation` and with the shape of `latents`."""
        sampling = self.config.sampling
        if not sampling.symmetry or not observation.point_count:
            return []
        grid = latents.compute_grid(SYMMETRY_GRID_RESOLUTION).upsample_grid()
        constraints = self._make_grid_constraints(grid, observation)
        if sampling.correction:
            grid = correct_field(grid, constraints, COARSE_CORRECTION_SIGMAS[:2])
        return find_symmetries(observation, grid, constraints.surface, is_exact_frame)

    def add_mirrored_views(self, observation: Observation, symmetries: list[Frame]) -> Observation:
        """Returns `observation` with its copies under `symmetries`, or itself if the model cannot use them."""
        has_unused_view_slots = observation.view_count < self.config.conditioner.views
        if symmetries and self._uses_cameras(observation) and has_unused_view_slots:
            return observation.add_mirrored_views(symmetries)
        return observation

    def steer_latents(
        self, latents: DecodedLatents, observation: Observation, registered: Observation, symmetries: list[Frame]
    ) -> DecodedLatents:
        """Returns latents sampled again with steering, or `latents` if `sampling.steering_steps` is 0.

        The model is conditioned on `observation`, and steered toward `registered`, which is in the frame of `latents`.
        """
        if not self.config.sampling.steering_steps:
            return latents
        return self.sample_latents(observation, self._make_padded_constraints(latents, registered, symmetries))

    def sample_ensemble(self, observation: Observation) -> list[TransformedSample]:
        """Returns `sampling.ensemble_size` - 1 further samples for `observation`, each with its own noise."""
        sampling = self.config.sampling
        if not sampling.correction or sampling.refinement_steps or sampling.steering_steps:
            return []
        transforms = ENSEMBLE_TRANSFORMS[: sampling.ensemble_size - 1]
        if observation.view_count and not self._uses_cameras(observation):
            transforms = (Frame(),) * len(transforms)  # The images alone determine the orientation of a sample.
        seeds = self._make_rng().integers(2**31, size=len(transforms)).tolist()
        return [
            TransformedSample(
                transform, replace(self, seed=seed).sample_latents(observation.transform_to_frame(transform))
            )
            for transform, seed in zip(transforms, seeds, strict=True)
        ]

    def refine_latents(
        self, latents: DecodedLatents, observation: Observation, symmetries: list[Frame]
    ) -> DecodedLatents:
        """Returns `latents` after `sampling.refinement_steps` of optimization against `observation`."""
        step_count = self.config.sampling.refinement_steps
        if not step_count:
            return latents
        vae = Networks.from_config(self.config).vae
        constraints = self._make_padded_constraints(latents, observation, symmetries)
        _, refinement_key = jax.random.split(jax.random.key(self.seed))
        tokens = refine_latents(vae, self.params["vae"], latents.tokens, constraints, refinement_key, step_count)
        return DecodedLatents(self.config, self.params["vae"], tokens)

    def extract_mesh(
        self,
        refined_latents: DecodedLatents,
        sampled_latents: DecodedLatents,
        ensemble: list[TransformedSample],
        observation: Observation,
        symmetries: list[Frame],
    ) -> tuple[MeshArrays, tuple[str, ...]]:
        """Returns `(mesh, complaints)` for `refined_latents`, whose field is corrected if `sampling.correction` is set.

        Contradictory views can remove the entire surface. The mesh is then that of `sampled_latents`, with a complaint.
        """
        sampling = self.config.sampling
        try:
            if sampling.correction:
                return self._extract_corrected_mesh(refined_latents, ensemble, observation, symmetries), ()
            return self._extract_uncorrected_mesh(refined_latents, observation), ()
        except NoSurfaceError as error:
            if not (sampling.correction or sampling.refinement_steps):
                raise
            complaint = f"Fitting the sample to the observation failed, so the mesh is the model's raw sample: {error}."
            return self._extract_uncorrected_mesh(sampled_latents, observation), (complaint,)

    def fit_surface(self, mesh: MeshArrays, observation: Observation) -> MeshArrays:
        """Returns `mesh` with its vertices on the points of `observation`, and not below its ground plane."""
        sampling = self.config.sampling
        if not (sampling.correction and sampling.surface_fitting and observation.point_count):
            return mesh
        is_depth_map = observation.depths is not None and bool(observation.depths.any())
        vertices, faces = fit_surface(*mesh, self._shuffle_points(observation), is_depth_map)
        if observation.ground is not None:
            vertices -= np.outer(observation.compute_ground_heights(vertices).clip(max=0), observation.ground[:3])
        return vertices, faces

    def _extract_corrected_mesh(
        self,
        latents: DecodedLatents,
        ensemble: list[TransformedSample],
        observation: Observation,
        symmetries: list[Frame],
    ) -> MeshArrays:
        """Returns the mesh of `latents` after averaging their field with `ensemble`, and correcting it on a grid."""
        sampling = self.config.sampling
        half_resolution = sampling.resolution // 2
        grid = average_samples(latents.compute_grid(half_resolution + half_resolution % 2), ensemble)
        constraints = self._make_grid_constraints(grid, observation).add_mirrored_points(self._make_rng(), symmetries)
        grid = smooth_unobserved_field(grid, constraints.surface, sampling.smoothing)
        grid = correct_field(grid, constraints, COARSE_CORRECTION_SIGMAS).upsample_grid()
        if sampling.surface_fitting and observation.point_count:
            points = self._shuffle_points(observation)
            grid = correct_fine_features(grid, constraints, observation, points, self.config.vae.truncation)
        node_mask = grid.values > NEAR_SURFACE_THRESHOLD
        node_positions = grid.get_node_positions(node_mask)
        grid.values[node_mask] = self._clip_to_ground(grid.values[node_mask], node_positions, observation)
        return extract_grid_mesh(grid, constraints.surface if observation.point_count else None)

    def _extract_uncorrected_mesh(self, latents: DecodedLatents, observation: Observation) -> MeshArrays:
        """Returns the mesh of `latents`, clipped to the ground plane of `observation`."""
        field = latents.field
        seed_points = None
        if observation.points is not None:
            seed_points = downsample_points(observation.points, MAX_SEED_POINT_COUNT)

        def evaluate_clipped_field(points: Points) -> Float[np.ndarray, " points"]:
            return self._clip_to_ground(field(points), points, observation)

        return decode_mesh(evaluate_clipped_field, self.config.sampling, seed_points)

    def _make_padded_constraints(
        self, latents: DecodedLatents, observation: Observation, symmetries: list[Frame]
    ) -> PaddedConstraints:
        """Returns the constraints of `observation` and their copies under `symmetries`, for optimizing `latents`."""
        probe_points = self._make_rng().uniform(-1, 1, (FREE_SPACE_PROBE_COUNT, 3))
        constraints = FieldConstraints.from_observation(self._make_rng(), observation, probe_points)
        constraints = constraints.add_mirrored_points(self._make_rng(), symmetries)
        return PaddedConstraints.from_constraints(constraints, latents.field)

    def _make_grid_constraints(self, grid: FieldGrid, observation: Observation) -> FieldConstraints:
        """Returns the constraints of `observation`, probing free space at the nodes in or near the shape."""
        probe_points = grid.get_node_positions(grid.values > NEAR_SURFACE_THRESHOLD)
        return FieldConstraints.from_observation(self._make_rng(), observation, probe_points)

    def _clip_to_ground(
        self, values: Float[np.ndarray, " points"], points: Points, observation: Observation
    ) -> Float[np.ndarray, " points"]:
        """Returns the field `values` at `points`, intersected with the half-space above the ground plane."""
        return np.minimum(values, observation.compute_ground_heights(points) / self.config.vae.truncation)

    def _shuffle_points(self, observation: Observation) -> Points:
        """Returns at most `MAX_FITTED_POINT_COUNT` of the points of `observation`, in random order."""
        if observation.points is None:
            return np.zeros((0, 3))
        point_count = min(observation.point_count, MAX_FITTED_POINT_COUNT)
        return self._make_rng().choice(observation.points, point_count, replace=False)

    def _uses_cameras(self, observation: Observation) -> bool:
        return self.config.conditioner.uses_cameras and observation.cameras is not None

    def _make_rng(self) -> np.random.Generator:
        """Returns a new generator in its initial state, so that no stage depends on which others ran."""
        return np.random.default_rng(self.seed)


def _describe_clipping(vertices: Points, bound: float) -> tuple[str, ...]:
    """Returns a complaint if `vertices` extend beyond the grid's `bound`, where the mesh is closed by a flat cap."""
    if abs(vertices).max() <= bound:
        return ()
    return ("The mesh is cut off at the boundary of the model frame; pass an `extent` that contains the object.",)
