"""Evaluation cases. A case is one object in one scenario; its random draws depend only on the seed and the object."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError
from axolotl_jax.eval.case_files import CaseFiles
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import EvalObject
from axolotl_jax.eval.dense_clouds import sample_dense_cloud
from axolotl_jax.eval.metrics import select_outer_triangles
from axolotl_jax.eval.protocol import Scenario, degrade_observation, render_observation, sample_cameras
from axolotl_jax.geometry import Frame
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import Observation
from axolotl_jax.perception.depth import (
    RELATIVE_DEPTH_SUFFIXES,
    DepthMaps,
    align_depth_scale_shift,
    load_depth_model,
    read_relative_depth,
)


@dataclass(frozen=True, eq=False)
class EvalCase:
    """One object in one scenario. All geometry is in the model frame.

    Attributes:
        eval_object: The object.
        scenario_name: The key of `scenario` in the sweep's config.
        scenario: The test condition.
        ground_truth: The object's mesh.
        clean_observation: The rendered observation, before any corruption. For a dense cloud, the figure's camera.
        observation: The input of the evaluated method.
        world_frame: The frame in which the method receives the case: the identity if `scenario.true_frame` is set,
            and otherwise a random translation and scale.
        hidden_fraction: The fraction of the object's pixels that are occluded, or of a cloud's points that are removed.
        seed: The seed for the method, and for sampling points on its prediction.
        recall_points: For a dense cloud, the points on which each recall metric is measured.
        true_normals: For a dense cloud, the face normal of each point. The Poisson baseline uses only their signs.
    """

    eval_object: EvalObject
    scenario_name: str
    scenario: Scenario
    ground_truth: TexturedMesh
    clean_observation: Observation
    observation: Observation
    world_frame: Frame
    hidden_fraction: float
    seed: int
    recall_points: dict[str, Points] = field(default_factory=dict)
    true_normals: Points | None = None


@dataclass(frozen=True)
class DepthPredictor:
    """The source of predicted depth: a monocular depth model, or files of depth maps.

    Attributes:
        name: The name of the model, or `files`. A sweep resumes only if it is unchanged.
        predict: Maps `(scenario_name, eval_object, observation)` to one relative depth map for each view.
        case_files: The index of the depth maps, if they are read from files.
    """

    name: str
    predict: Callable[[str, EvalObject, Observation], DepthMaps]
    case_files: CaseFiles | None = None

    @classmethod
    def from_source(cls, source: str, config: SweepConfig, eval_objects: Sequence[EvalObject]) -> DepthPredictor:
        """Returns the predictor for `source`: a directory of depth maps, or the name or directory of a depth model."""
        scenario_names = [name for name, scenario in config.scenarios.items() if scenario.predicted_depth]
        if not scenario_names:
            raise InputError("`depth` requires a sweep with predicted depth, such as table2; no scenario here has it")
        if not Path(source).is_dir() or Path(source, "config.json").is_file():
            return cls._from_model(source)
        case_files = CaseFiles.from_directory(Path(source), RELATIVE_DEPTH_SUFFIXES, scenario_names, eval_objects)

        def read_depths(scenario_name: str, eval_object: EvalObject, observation: Observation) -> DepthMaps:
            return read_relative_depth(case_files.get_path(scenario_name, eval_object), observation.view_count)

        return cls("files", read_depths, case_files)

    @classmethod
    def _from_model(cls, model_name: str) -> DepthPredictor:
        depth_model = load_depth_model(model_name)
        model_lock = threading.Lock()

        def predict_depths(scenario_name: str, eval_object: EvalObject, observation: Observation) -> DepthMaps:
            assert observation.images is not None
            with model_lock:
                return depth_model(observation.images)

        return cls(model_name, predict_depths)


def sample_cases(
    eval_object: EvalObject, mesh: TexturedMesh, config: SweepConfig, depth_predictor: DepthPredictor | None
) -> Iterator[EvalCase]:
    """Yields the case of `eval_object`, whose normalized mesh is `mesh`, for each scenario of `config`.

    Scenarios with the same number of views have the same cameras. If `depth_predictor` is None, the cases of scenarios
    with predicted depth have images only.
    """
    get_outer_triangles = functools.cache(lambda: select_outer_triangles(mesh.triangles))
    for scenario_name, scenario in config.scenarios.items():
        rng = np.random.default_rng([config.seed, *eval_object.compute_seed(mesh), scenario.views])
        corruption_rng, method_rng = rng.spawn(2)
        recall_points: dict[str, Points] = {}
        true_normals = None
        if scenario.cloud:
            points, true_normals, recall_points = sample_dense_cloud(rng, get_outer_triangles(), scenario.cloud)
            observation = Observation(points=points)
            clean_observation = replace(observation, cameras=sample_cameras(rng, scenario, config.image_size))
            hidden_fraction = 1 - len(points) / scenario.cloud.point_count
        else:
            clean_observation, hidden_fraction = render_observation(rng, mesh, scenario, config.image_size)
            observation = clean_observation
            modalities = scenario.given
            if scenario.predicted_depth and depth_predictor:
                observation = _replace_with_predicted_depth(observation, scenario_name, eval_object, depth_predictor)
            elif scenario.predicted_depth:
                modalities = "images"
            observation = degrade_observation(corruption_rng, observation, replace(scenario, given=modalities))

        seed = int(method_rng.integers(2**31))
        world_frame = Frame()
        if not scenario.true_frame:
            world_frame = Frame(center=method_rng.uniform(-2, 2, 3), scale=2 ** method_rng.uniform(-1, 1))
        yield EvalCase(
            eval_object=eval_object,
            scenario_name=scenario_name,
            scenario=scenario,
            ground_truth=mesh,
            clean_observation=clean_observation,
            observation=observation,
            world_frame=world_frame,
            hidden_fraction=hidden_fraction,
            seed=seed,
            recall_points=recall_points,
            true_normals=true_normals,
        )


def _replace_with_predicted_depth(
    observation: Observation, scenario_name: str, eval_object: EvalObject, depth_predictor: DepthPredictor
) -> Observation:
    """Returns `observation` with the depth of `depth_predictor`, aligned to its rendered depth in scale and shift."""
    assert observation.depths is not None
    relative_depths = depth_predictor.predict(scenario_name, eval_object, observation)
    return observation.replace_depths(align_depth_scale_shift(relative_depths, observation.depths))
