"""The public completion API: `load(name).complete(capture)`."""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import trimesh
from jaxtyping import Bool, Float, Int
from trimesh.visual import ColorVisuals

from axolotl_jax.arrays import Points, PyTree, get_bucket_size, tile_rows
from axolotl_jax.completion.batching import map_in_batches
from axolotl_jax.completion.fit_metrics import SURFACE_SAMPLE_COUNT, FitMetrics, compute_fit_metrics
from axolotl_jax.completion.frame_estimation import describe_points_outside_extent, estimate_frame
from axolotl_jax.completion.input_checks import check_model_inputs, describe_unused_inputs
from axolotl_jax.completion.latents import Latents, encode_mesh, make_latent_field
from axolotl_jax.completion.mesh_inputs import read_kept_mesh, transfer_colors
from axolotl_jax.completion.meshing import MeshArrays, check_resolution_fits_memory, decode_mesh
from axolotl_jax.completion.pipeline import generate_mesh
from axolotl_jax.completion.symmetry import describe_symmetries
from axolotl_jax.completion.vertex_colors import compute_observed_mask, compute_vertex_colors
from axolotl_jax.errors import InputError, NoSurfaceError
from axolotl_jax.geometry import Frame, nearest
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.mesh_reader import MeshLike, get_triangles, read_mesh
from axolotl_jax.mesh.assembly import SourceMesh
from axolotl_jax.mesh.decimation import decimate_to_face_count
from axolotl_jax.mesh.repair import RepairReport, describe_boundaries, repair_mesh
from axolotl_jax.mesh.sampling import sample_surface_points
from axolotl_jax.models.config import PRESETS, ModelConfig, SamplingConfig
from axolotl_jax.models.networks import Networks
from axolotl_jax.observation import Observation
from axolotl_jax.scene import Scene, observe_capture
from axolotl_jax.schema import parse_dataclass
from axolotl_jax.weights.model_directory import License, Weights, write_weights
from axolotl_jax.weights.registry import load_weights

FINGERPRINT_ELEMENT_COUNT = 1024


@dataclass(frozen=True, eq=False)
class Result:
    """A completed shape.

    Attributes:
        mesh: The watertight mesh, in the input's world frame and units.
        observation: The views and points that the model was conditioned on, in the model frame.
        frame: The transform from the world frame to the model frame.
        up: The world axis nearest to the up direction, which is `frame.rotation[1]`.
        views: The names of the capture's views that the model was conditioned on.
        notes: Warnings about parts of the input that were not used.
        assumed: Messages that say which parts of `frame` were estimated, and which symmetries were assumed.
        spread: With several seeds, each vertex's mean distance to the other seeds' meshes, in world units.
        symmetries: The reflections and rotations of the model frame under which the object was assumed to be symmetric.
        stage_complaints: A message for each stage that failed or cut off the mesh.
        repair: With `keep_input`, the numbers of kept and added faces, and the holes that remain open.
        input_points: A capture's selected points before outlier removal, in the model frame.
        dropped_point_count: The number of a capture's selected points that were removed as outliers.
    """

    mesh: trimesh.Trimesh
    observation: Observation
    frame: Frame
    up: str = "+y"
    views: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    spread: Float[np.ndarray, " vertices"] | None = None
    symmetries: tuple[Frame, ...] = ()
    stage_complaints: tuple[str, ...] = ()
    repair: RepairReport | None = None
    input_points: Points | None = None
    dropped_point_count: int = 0

    @property
    def complaints(self) -> tuple[str, ...]:
        """Every reason to distrust `mesh`, as the commands print them. It is empty for a good result."""
        return self.stage_complaints + self.fit.complaints

    @cached_property
    def fit(self) -> FitMetrics:
        """The agreement between `mesh` and `observation`, with the points that were removed as outliers."""
        points = self.observation.points if self.input_points is None else self.input_points
        return compute_fit_metrics(*self.in_model_frame, replace(self.observation, points=points), self.frame.scale)

    @cached_property
    def observed(self) -> Bool[np.ndarray, " vertices"]:
        """True for each vertex that was measured, and False for each that the model inferred."""
        return compute_observed_mask(*self.in_model_frame, self.observation)

    @property
    def in_model_frame(self) -> MeshArrays:
        """The `(vertices, faces)` of `mesh` in the model frame."""
        return self.frame.to_model(self.mesh.vertices), np.asarray(self.mesh.faces)


class _ModelInput(NamedTuple):
    """An observation, the transform from the world to its frame, and the scene that it shows, if it is a capture's."""

    observation: Observation
    frame: Frame
    input_view_count: int
    scene: Scene | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """A model's config and parameters, as returned by `load`."""

    config: ModelConfig
    params: PyTree
    license: License = License()
    provenance: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def weights_fingerprint(self) -> str:
        """The SHA-256 of the first `FINGERPRINT_ELEMENT_COUNT` elements of each parameter array."""
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(self.params):
            # An array caches its transfer to the host, so a temporary copy is transferred instead.
            values = np.asarray(jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf)
            digest.update(values.ravel()[:FINGERPRINT_ELEMENT_COUNT].tobytes())
        return digest.hexdigest()

    def save(self, directory: str | Path) -> None:
        """Writes a float32 model directory that `load` reads, with the current sampling settings and a model card."""
        write_weights(Path(directory), Weights(self.config, self.params, self.license, self.provenance), "float32")

    def with_sampling(self, preset: str | None = None, **overrides: Any) -> Model:
        """Returns a model with the same parameters and different sampling settings.

        Args:
            preset: A key of `PRESETS`. It has no effect unless it reduces the model's step count.
            **overrides: Fields of `SamplingConfig`.
        """
        if preset is not None and preset not in PRESETS:
            raise InputError(f"unknown preset {preset!r}; expected one of {', '.join(PRESETS)}")
        if preset and "steps" in overrides:
            raise InputError(f"preset {preset!r} sets the steps, so it conflicts with steps={overrides['steps']}")
        if preset and PRESETS[preset]["steps"] < self.config.sampling.steps:
            overrides = PRESETS[preset] | overrides
        sampling = parse_dataclass(SamplingConfig, asdict(self.config.sampling) | overrides)
        return replace(self, config=replace(self.config, sampling=sampling))

    def complete(
        self,
        source: Capture | Observation,
        seed: int = 0,
        up: str | None = None,
        front: str | None = None,
        faces: int | None = None,
        colour: bool = True,
        keep_input: bool = False,
    ) -> Result:
        """Returns the complete shape of the object in `source`.

        Args:
            source: A `Capture`, whose model frame is estimated, or an `Observation`, which is in the model frame.
            seed: The first random seed. With `sampling.seeds` above 1, the best fit of consecutive seeds is returned.
            up: A capture's vertical world axis, such as "+z". Estimated if None.
            front: The world axis that a capture's object faces. Estimated if None.
            faces: The maximum face count, or None for no decimation.
            colour: Whether to color the vertices from the views, or from the input mesh.
            keep_input: Whether to keep the faces, UVs, materials and textures of a mesh, and only fill its holes.

        Raises:
            InputError: If `source` is inconsistent or lacks an input that the model requires.
            NoSurfaceError: If no seed produces a surface.
        """
        self.check_can_complete()
        kept_mesh = read_kept_mesh(source, faces) if keep_input else None
        model_input = self._prepare_input(source, seed, up, front)
        errors = []

        def complete_with_seed(seed_offset: int) -> Result | None:
            try:
                return self._complete_with_seed(model_input, (seed + seed_offset) % 2**31, faces)
            except NoSurfaceError as error:
                errors.append(error)
                return None

        results = list(filter(None, map_in_batches(complete_with_seed, range(self.config.sampling.seeds))))
        if not results:
            raise errors[0]

        result = _select_best_result(results)
        if kept_mesh is not None:
            return _restore_input_faces(result, kept_mesh, colour)
        if colour:
            point_colors = None if model_input.scene is None else model_input.scene.point_colors
            vertex_colors = compute_vertex_colors(*result.in_model_frame, model_input.observation, point_colors)
            if isinstance(source, Capture) and source.mesh_path:
                vertex_colors = transfer_colors(read_mesh(source.mesh_path), result.mesh.vertices, result.frame)
            if vertex_colors is not None:
                result.mesh.visual = ColorVisuals(vertex_colors=vertex_colors)
        return result

    def check_can_complete(self) -> None:
        """Raises `InputError` if the model has no DiT, or if its `resolution` exceeds the available memory."""
        if "dit" not in self.params:
            raise InputError("this model is an autoencoder alone; completion requires a trained flow model (dit)")
        check_resolution_fits_memory(self.config.sampling.resolution, self.config.sampling.correction)

    def encode(self, mesh: MeshLike, seed: int = 0) -> Latents:
        """Returns the latents of `mesh`, a mesh or a mesh file that is +Y up, at any position and scale."""
        return encode_mesh(self.config, self.params["vae"], get_triangles(mesh), seed)

    def decode(self, latents: Latents) -> trimesh.Trimesh:
        """Returns the watertight mesh of `latents`, at the position and scale of the mesh that was encoded."""
        expected_shape = (self.config.vae.tokens, self.config.vae.channels)
        if np.shape(latents.tokens) != expected_shape:
            raise InputError(f"latents.tokens must have shape {expected_shape}, got {np.shape(latents.tokens)}")
        check_resolution_fits_memory(self.config.sampling.resolution, correction=False)
        latent_field = make_latent_field(
            Networks.from_config(self.config).vae, self.params["vae"], latents.tokens[None]
        )
        vertices, faces = decode_mesh(latent_field, self.config.sampling, None)
        return _make_trimesh(latents.frame.to_world(vertices), faces)

    def _prepare_input(
        self, source: Capture | Observation, seed: int, up: str | None, front: str | None
    ) -> _ModelInput:
        """Returns `source` as a validated observation in the model frame. The arguments are those of `complete`."""
        conditioner = self.config.conditioner
        denoising = self.config.sampling.denoising
        if isinstance(source, Observation):
            source.validate()
            model_input = _ModelInput(source.denoise_depths() if denoising else source, Frame(), source.view_count)
        elif isinstance(source, Capture):
            scene, frame, observation = observe_capture(
                source,
                up,
                front,
                denoising=denoising,
                view_count=conditioner.views,
                image_size=conditioner.images.image_size,
                estimate_frame=partial(estimate_frame, self.config, self.params, seed=seed),
            )
            model_input = _ModelInput(observation, frame, len(source.views), scene)
        else:
            raise TypeError(
                f"source must be a Capture or an Observation, got {type(source).__name__}; see axolotl_jax.read"
            )
        check_model_inputs(model_input.observation, conditioner)
        return model_input

    def _complete_with_seed(self, model_input: _ModelInput, seed: int, max_face_count: int | None) -> Result:
        """Returns the uncolored completion of `model_input` for one `seed`."""
        observation, frame, input_view_count, scene = model_input
        conditioner = self.config.conditioner
        is_exact_frame = scene is None or scene.extent is not None
        vertices, faces, symmetries, complaints = generate_mesh(
            self.config, self.params, observation, seed, is_exact_frame
        )
        if max_face_count:
            vertices, faces = decimate_to_face_count(vertices, faces, max_face_count)
        result = Result(
            mesh=_make_trimesh(frame.to_world(vertices), faces),
            observation=observation.select_first_views(conditioner.views),
            frame=frame,
            notes=describe_unused_inputs(observation, conditioner, input_view_count),
            assumed=describe_symmetries(symmetries, frame),
            symmetries=symmetries,
            stage_complaints=complaints,
        )
        if scene is None:
            return result
        return replace(
            result,
            up=scene.orientation.up,
            views=tuple(view.name for view in scene.views[: conditioner.views]),
            notes=scene.notes + result.notes,
            assumed=scene.assumed + result.assumed,
            stage_complaints=describe_points_outside_extent(scene) + complaints,
            input_points=None if scene.input_points is None else frame.to_model(scene.input_points).astype(np.float32),
            dropped_point_count=scene.dropped_point_count,
        )


def load(model: str | Path = "nano", dtype: str | None = None) -> Model:
    """Returns a model for inference.

    Args:
        model: A model's name or directory, a work directory as `RUN[@STEP]`, or a Hub repository as `OWNER/NAME`.
        dtype: Overrides the compute dtype: "float32", "bfloat16" or "float16".
    """
    weights = load_weights(model)
    if dtype:
        config = parse_dataclass(ModelConfig, asdict(weights.config) | {"dtype": dtype})
        weights = replace(weights, config=config)
    if "vae" not in weights.params:
        raise InputError(f"{model}: contains only an encoder; use it in a training config's initial_encoders")
    return Model(weights.config, weights.to_inference_params(), weights.license, weights.provenance)


def _restore_input_faces(result: Result, input_mesh: SourceMesh, colour: bool) -> Result:
    """Returns `result` with the faces of `input_mesh`, whose holes are closed with parts of `result.mesh`."""
    mesh, report = repair_mesh(input_mesh, result.mesh)
    if not colour:
        mesh.visual = ColorVisuals()
    complaints = (describe_boundaries(report.open_boundaries),) if report.open_boundaries else ()
    return replace(result, mesh=mesh, spread=None, repair=report, stage_complaints=result.stage_complaints + complaints)


def _select_best_result(results: list[Result]) -> Result:
    """Returns the result with the highest selection score, with `spread` set if there are several `results`."""
    if len(results) == 1:
        return results[0]
    best_result, *other_results = sorted(results, key=lambda result: -result.fit.selection_score)
    frame = best_result.frame
    vertex_count = len(best_result.mesh.vertices)
    padded_vertices = tile_rows(frame.to_model(best_result.mesh.vertices), get_bucket_size(vertex_count))
    rng = np.random.default_rng(0)
    distances = []
    for result in other_results:
        surface_points = sample_surface_points(rng, frame.to_model(result.mesh.triangles), SURFACE_SAMPLE_COUNT)
        distances.append(nearest(padded_vertices, surface_points)[0])
    return replace(best_result, spread=np.mean(distances, 0)[:vertex_count] / frame.scale)


def _make_trimesh(vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"]) -> trimesh.Trimesh:
    """Returns a `Trimesh` whose vertices are neither merged nor reordered."""
    return trimesh.Trimesh(vertices, faces, process=False)
