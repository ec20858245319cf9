"""Runs one method on the cases of one object, and returns the scores and a comparison figure for each."""

import io
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import tile_rows
from axolotl_jax.errors import InputError, MissingExtraError, MissingPredictionError
from axolotl_jax.eval.baselines import PredictedShape, downsample_observed_points, get_max_point_count
from axolotl_jax.eval.cases import DepthPredictor, EvalCase, sample_cases
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import EvalObject
from axolotl_jax.eval.methods import EvalMethod
from axolotl_jax.eval.metrics import FAILURE_DISTANCE, select_outer_triangles, transform_shape
from axolotl_jax.eval.surface_metrics import (
    SURFACE_METRIC_NAMES,
    PointCloudIndex,
    SurfaceIndex,
    score_recalls,
    score_surfaces,
)
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.point_metrics import METRIC_NAMES, estimate_icp_transform, score_points
from axolotl_jax.geometry.registration import transform_points
from axolotl_jax.io.mesh_reader import check_triangles
from axolotl_jax.mesh.sampling import sample_surface_points
from axolotl_jax.visualization.figures import render_comparison_figure

# Metric values by name. A metric that does not apply to a case is None.
type CaseScores = Mapping[str, float | None]

DISTANCE_METRIC_NAMES = ("chamfer", "accuracy", "completeness")
FAILURE_SCORES: CaseScores = {name: FAILURE_DISTANCE if name in DISTANCE_METRIC_NAMES else 0.0 for name in METRIC_NAMES}
FIGURE_PANEL_SIZE = 144
JPEG_QUALITY = 85


@dataclass(frozen=True)
class CaseResult:
    """The result of one method on one case. The field names are stored in the progress directory of a sweep.

    Attributes:
        name: The name of the object.
        scenario: The name of the scenario.
        scores: Each metric as `SweepConfig.icp` selects it, and `METRIC_NAMES` also with `_icp` and `_no_icp`.
        baseline: The scores of the observed points, without completion or alignment.
        hidden_share: The fraction of the object's pixels that are occluded.
        seconds: The duration of the prediction.
        failure: The error message, or an empty string if the method succeeded.
        category: The category of the object.
        missing_path: The expected path of the prediction, if the failure is that it does not exist.
    """

    name: str
    scenario: str
    scores: CaseScores
    baseline: CaseScores
    hidden_share: float
    seconds: float
    failure: str
    category: str = ""
    missing_path: str = ""


class GroundTruth(NamedTuple):
    """The outer surface of an object, as samples and as an index for point-to-surface distances."""

    points: Float[np.ndarray, "points 3"]
    surface: SurfaceIndex


def upgrade_case_result(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored `fields` of a `CaseResult` in the current format. 0.1.0 stored no `missing_path`."""
    failure = fields["failure"]
    missing_path = failure.removeprefix("missing: ") if failure.startswith("missing: ") else ""
    return {"missing_path": missing_path, **fields, "scores": upgrade_case_scores(fields["scores"], bool(failure))}


def upgrade_case_scores(scores: Mapping[str, Any], is_failure: bool) -> dict[str, Any]:
    """Returns stored `scores` with `FAILURE_DISTANCE` for the distances of a failure, which 0.1.0 stored as None."""
    return {
        name: FAILURE_DISTANCE if is_failure and name.startswith(DISTANCE_METRIC_NAMES) else value
        for name, value in scores.items()
    }


def evaluate_object(
    method: EvalMethod, eval_object: EvalObject, config: SweepConfig, depth_predictor: DepthPredictor | None
) -> Iterator[tuple[CaseResult, bytes]]:
    """Yields `(result, figure)` of `method` on `eval_object`, for each scenario of `config`.

    `figure` is a JPEG image, or empty if `config.pictures` is 0.

    Raises:
        InputError: The object is unusable. An `InputError` from `method` is recorded in the result instead.
    """
    mesh = eval_object.load_mesh(config.up)
    rng = np.random.default_rng([config.seed, *eval_object.compute_seed(mesh)])
    triangles = select_outer_triangles(mesh.triangles)
    truth = GroundTruth(sample_surface_points(rng, triangles, config.samples), SurfaceIndex(triangles))
    for case in sample_cases(eval_object, mesh, config, depth_predictor):
        result, shape = _evaluate_case(method, case, truth, config)
        yield result, _render_jpeg_figure(case, shape) if config.pictures else b""


def _evaluate_case(
    method: EvalMethod, case: EvalCase, truth: GroundTruth, config: SweepConfig
) -> tuple[CaseResult, PredictedShape | None]:
    """Returns the result of `method` on `case`, and the shape that was scored, which is None after a failure."""
    shape: PredictedShape | None
    prediction_seconds = 0.0
    failure = ""
    missing_path = ""
    start_time = time.monotonic()
    try:
        prediction = method.predict(case)
        prediction_seconds = time.monotonic() - start_time
        shape = _normalize_prediction(prediction, config)
        scores = _score_prediction(shape, case, truth, config)
    except MemoryError, MissingExtraError:
        raise  # A limit of this machine is not a failure of the method.
    except InputError as error:
        shape = None
        failure = str(error)
        if isinstance(error, MissingPredictionError):
            missing_path = str(error.path)
        surface_scores = dict.fromkeys(["f_score_fine", "normal_consistency", *case.recall_points], 0.0)
        scores = _merge_scores(FAILURE_SCORES, FAILURE_SCORES, surface_scores, config)
    result = CaseResult(
        name=case.eval_object.name,
        scenario=case.scenario_name,
        scores=scores,
        baseline=_score_observed_points(case, truth.points),
        hidden_share=case.hidden_fraction,
        seconds=prediction_seconds,
        failure=failure,
        missing_path=missing_path,
    )
    return result, shape


def _normalize_prediction(shape: PredictedShape, config: SweepConfig) -> PredictedShape:
    """Returns the validated `shape`, normalized by its own bounding box if `config.own_boxes` is set."""
    if shape.ndim == 3:
        check_triangles(shape, "the prediction")
    if config.own_boxes:
        return Frame.from_bounding_box(shape.reshape(-1, 3)).to_model(shape)
    return shape


def _score_prediction(shape: PredictedShape, case: EvalCase, truth: GroundTruth, config: SweepConfig) -> CaseScores:
    """Returns every metric of the triangles or points `shape`."""
    is_mesh = shape.ndim == 3
    if is_mesh:
        shape = select_outer_triangles(shape)
        points = sample_surface_points(np.random.default_rng(case.seed), shape, config.samples)
    else:
        points = tile_rows(shape.astype(np.float32), get_max_point_count(case))
    transform = estimate_icp_transform(points, truth.points)
    unaligned_scores = score_points(points, truth.points, icp=False)
    aligned_scores = score_points(transform_points(points, transform), truth.points, icp=False)
    if config.icp:
        shape = transform_shape(shape, transform)
    index = SurfaceIndex(shape) if is_mesh else PointCloudIndex(shape)
    surface_scores = score_surfaces(index, truth.surface) | score_recalls(index, case.recall_points)
    return _merge_scores(unaligned_scores, aligned_scores, surface_scores, config)


def _merge_scores(
    unaligned_scores: CaseScores, aligned_scores: CaseScores, surface_scores: CaseScores, config: SweepConfig
) -> CaseScores:
    """Returns the `scores` of a `CaseResult`."""
    scores_by_suffix = {
        "": aligned_scores if config.icp else unaligned_scores,
        "_icp": aligned_scores,
        "_no_icp": unaligned_scores,
    }
    merged = {name + suffix: value for suffix, scores in scores_by_suffix.items() for name, value in scores.items()}
    return merged | {name: surface_scores.get(name) for name in SURFACE_METRIC_NAMES}


def _score_observed_points(case: EvalCase, true_points: Float[np.ndarray, "points 3"]) -> CaseScores:
    """Returns the scores of the observed points of `case` against `true_points`, without ICP."""
    if not case.observation.point_count:
        return {name: None if name in DISTANCE_METRIC_NAMES else 0.0 for name in METRIC_NAMES}
    observed_points = tile_rows(downsample_observed_points(case), get_max_point_count(case))
    return score_points(observed_points, true_points, icp=False)


def _render_jpeg_figure(case: EvalCase, shape: PredictedShape | None) -> bytes:
    """Returns a JPEG of the input, `shape` and the ground truth of `case`, rendered with the unperturbed cameras."""
    observation = replace(case.observation, cameras=case.clean_observation.cameras)
    figure = render_comparison_figure(observation, shape, case.ground_truth, panel_size=FIGURE_PANEL_SIZE)
    buffer = io.BytesIO()
    figure.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
