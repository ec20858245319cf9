"""The methods that a sweep can evaluate: a model, a baseline, or meshes that an external program has written."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import trimesh
from PIL import Image

from axolotl_jax.completion.model import Model, load
from axolotl_jax.errors import InputError
from axolotl_jax.eval.baselines import BASELINES, PredictedShape, import_open3d
from axolotl_jax.eval.case_files import CaseFiles
from axolotl_jax.eval.cases import EvalCase
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import EvalObject
from axolotl_jax.eval.export_inputs import check_export_matches_config
from axolotl_jax.eval.protocol import rank_views
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.images import IMAGE_SUFFIXES, read_oriented_rgba
from axolotl_jax.io.mesh_reader import MESH_SUFFIXES, read_mesh
from axolotl_jax.observation import FREE, OBJECT, Observation

# The white background of an image from a diffusion model is slightly below 255.
MIN_BACKGROUND_INTENSITY = 245


@dataclass(frozen=True)
class EvalMethod:
    """A completion method under evaluation.

    Attributes:
        name: The name in reports.
        predict: Maps a case to a shape in the model frame. An `InputError` counts as a failure of that case.
        identity: JSON-serializable settings. A sweep resumes only if they are unchanged.
        case_files: The index of the per-case files that `predict` reads, if any.
    """

    name: str
    predict: Callable[[EvalCase], PredictedShape]
    identity: dict[str, Any]
    case_files: CaseFiles | None = None

    @classmethod
    def from_baseline(cls, name: str, config: SweepConfig) -> EvalMethod:
        """Returns the baseline `name`, which is a key of `BASELINES`."""
        _check_not_round_trip(name, config)
        if name == "poisson":
            import_open3d()
        return cls(name, BASELINES[name], {"baseline": name})

    @classmethod
    def from_predictions(cls, directory: Path, config: SweepConfig, eval_objects: Sequence[EvalObject]) -> EvalMethod:
        """Returns a method that reads each prediction from `directory/SCENARIO/OBJECT.SUFFIX`."""
        _check_not_round_trip(str(directory), config)
        check_export_matches_config(directory, config)
        mesh_files = CaseFiles.from_directory(directory, MESH_SUFFIXES, list(config.scenarios), eval_objects)

        def read_prediction(case: EvalCase) -> PredictedShape:
            mesh = read_mesh(mesh_files.get_path(case.scenario_name, case.eval_object))
            return case.world_frame.to_model(mesh.triangles)

        return cls(str(directory), read_prediction, {"predictions": str(directory.resolve())}, mesh_files)

    @classmethod
    def from_model(
        cls,
        name: str,
        config: SweepConfig,
        eval_objects: Sequence[EvalObject],
        completed_views_directory: Path | None = None,
    ) -> EvalMethod:
        """Returns a method that runs the model `name` with the sampling overrides of `config`.

        `completed_views_directory` is for single-image models. It holds the best view of each occluded case of
        `eval_objects`, with the occluded pixels inpainted.
        """
        model = config.sampling.apply_to(load(name))
        if not config.round_trip:
            model.check_can_complete()
        completed_views = None
        if completed_views_directory:
            max_view_count = model.config.conditioner.views
            if max_view_count > 1:
                raise InputError(f"{name}: takes {max_view_count} views; `completed_views` is for single-image models")
            completed_views = _index_completed_views(completed_views_directory, config, eval_objects)

        @functools.cache
        def copy_model_to_device(device: Any) -> Model:
            return Model(model.config, jax.device_put(model.params, device))

        def predict_shape(case: EvalCase) -> PredictedShape:
            device_model = copy_model_to_device(jax.config.jax_default_device)  # type: ignore[attr-defined]
            if config.round_trip:
                return _reconstruct_ground_truth(device_model, case)
            return _complete_case(device_model, case, completed_views)

        identity = {
            "model": asdict(model.config),
            "weights": model.weights_fingerprint,
            "completed_views": bool(completed_views),
        }
        return cls(name, predict_shape, identity, completed_views)


def _index_completed_views(
    directory: Path, config: SweepConfig, eval_objects: Sequence[EvalObject]
) -> CaseFiles | None:
    """Returns the index of the images in `directory`, or None if no scenario of `config` has occluded views."""
    check_export_matches_config(directory, config)
    occluded_scenario_names = [
        name
        for name, scenario in config.scenarios.items()
        if scenario.occluders and scenario.given != "points" and not scenario.cloud
    ]
    if not occluded_scenario_names:
        return None
    return CaseFiles.from_directory(directory, IMAGE_SUFFIXES, occluded_scenario_names, eval_objects)


def _complete_case(model: Model, case: EvalCase, completed_views: CaseFiles | None) -> PredictedShape:
    """Returns the triangles of the completion of `case`. A model that takes fewer views receives the best first."""
    observation = case.observation
    if observation.view_count > model.config.conditioner.views:
        observation = observation.select_views(rank_views(observation))
    if completed_views and case.scenario_name in completed_views.scenario_names:
        observation = _replace_first_view(observation, completed_views.get_path(case.scenario_name, case.eval_object))
    model_input = observation if case.scenario.true_frame else Capture.from_observation(observation, case.world_frame)
    result = model.complete(model_input, case.seed, up="+y", colour=False)
    return case.world_frame.to_model(result.mesh.triangles)


def _replace_first_view(observation: Observation, image_path: Path) -> Observation:
    """Returns `observation` with the image and labels of its first view taken from `image_path`.

    The object mask is the image's alpha channel or, if the image is fully opaque, its non-white pixels.
    """
    assert observation.images is not None and observation.labels is not None
    rgba = read_oriented_rgba(image_path)
    height, width = rgba.shape[:2]
    if height != width:
        raise InputError(
            f"must be square, like the view that it completes, got {width}×{height} pixels", path=image_path
        )
    rgba = np.asarray(Image.fromarray(rgba).resize(observation.labels.shape[1:], Image.Resampling.BICUBIC))
    rgb = rgba[..., :3]
    alpha = rgba[..., 3]
    object_mask = alpha > 127 if alpha.min() < 255 else rgb.min(-1) < MIN_BACKGROUND_INTENSITY

    images = observation.images.copy()
    images[0] = rgb
    labels = observation.labels.copy()
    labels[0] = np.where(object_mask, OBJECT, FREE)
    return replace(observation, images=images, labels=labels)


def _reconstruct_ground_truth(model: Model, case: EvalCase) -> PredictedShape:
    """Returns the triangles of the ground truth of `case` after encoding and decoding by the autoencoder of `model`."""
    mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(case.ground_truth.triangles), process=False)
    return np.asarray(model.decode(model.encode(mesh, case.seed)).triangles)


def _check_not_round_trip(method_name: str, config: SweepConfig) -> None:
    if config.round_trip:
        raise InputError(f"{method_name}: has no autoencoder; a round trip requires a `model`")
