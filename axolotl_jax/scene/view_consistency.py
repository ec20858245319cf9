"""Checks the multi-view consistency of masks, depths and poses, and diagnoses wrong pose conventions and units."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras
from axolotl_jax.geometry.cameras import back_project_depth, sample_image_at_points
from axolotl_jax.io.capture import View
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN
from axolotl_jax.scene.view_selection import DecodedView

type Poses = Float[np.ndarray, "views 4 4"]

SAMPLES_PER_VIEW = 200
# The label of a point that projects outside the image. It differs from FREE, OBJECT and UNKNOWN.
OUT_OF_VIEW = 3
# Tolerances as fractions of a mask's size: around the mask with depth, and around its bounding box without.
MASK_TOLERANCE = 0.03
BOX_TOLERANCE = 0.25
# The thresholds on the fields of `_ConsistencyScore`.
MIN_AGREEMENT = 0.85
MIN_AGREEMENT_GAIN = 0.15
MAX_FREE_SPACE_FRACTION = 0.5
MIN_DEPTH_MATCH_FRACTION = 0.2
# Views with depth disagree if the median free space fraction is above the first limit and fewer depths match than the
# second. Occluders that no mask marks raise only the former, and views of disjoint parts lower only the latter.
MAX_CONSENSUS_FREE_SPACE_FRACTION = 0.08
MIN_CONSENSUS_DEPTH_MATCH_FRACTION = 0.5
# A correction of views that nearly agree must raise the agreement and the depth match fraction by these amounts.
MIN_FINE_AGREEMENT_GAIN = 0.04
MIN_FINE_DEPTH_MATCH_GAIN = 0.3
# Rays are treated as parallel if the smallest eigenvalue of their normal equations is below this.
MIN_TRIANGULATION_EIGENVALUE = 0.02

FLIP_Y_AND_Z = np.diag([1.0, -1, -1, 1])
INVERTED_POSES_MESSAGE = "the poses appear to be inverted (world-to-camera for camera-to-world, or the reverse)"
CAMERA_AXES_MESSAGE = (
    "the poses appear to have the other camera axes (OpenCV's for OpenGL's, or the reverse); negate their y and z axes"
)
INVERTED_POSES_AND_AXES_MESSAGE = (
    f"{INVERTED_POSES_MESSAGE}, and to have the other camera axes (OpenCV's for OpenGL's, or the reverse)"
)
# Each entry is a diagnosis and the function that would correct the poses.
POSE_CORRECTIONS: tuple[tuple[str, Callable[[Poses], Poses]], ...] = (
    (CAMERA_AXES_MESSAGE, lambda poses: poses @ FLIP_Y_AND_Z),
    (INVERTED_POSES_MESSAGE, np.linalg.inv),
    (INVERTED_POSES_MESSAGE, lambda poses: np.linalg.inv(poses @ FLIP_Y_AND_Z) @ FLIP_Y_AND_Z),
    (INVERTED_POSES_AND_AXES_MESSAGE, lambda poses: np.linalg.inv(poses) @ FLIP_Y_AND_Z),
    (INVERTED_POSES_AND_AXES_MESSAGE, lambda poses: np.linalg.inv(poses @ FLIP_Y_AND_Z)),
)
DEPTH_UNIT_FACTORS = (1000, 0.001, 10, 0.1, 100, 0.01, 5, 0.2, 4, 0.25, 2, 0.5)
# Other depth factors are searched relative to the one that moves the observed surfaces to the object's center, and
# then relative to the best of those.
COARSE_FACTOR_RATIOS = np.geomspace(0.6, 1.05, 29)
FINE_FACTOR_RATIOS = np.geomspace(0.985, 1.015, 13)
# A fitted depth factor this close to one of `DEPTH_UNIT_FACTORS` is reported as that one.
UNIT_FACTOR_TOLERANCE = 0.015


def filter_consistent_views(
    views: Sequence[DecodedView], capture_views: Sequence[View]
) -> tuple[list[DecodedView], list[str]]:
    """Removes the few `views` that contradict all the others.

    Args:
        views: Decoded views with masks.
        capture_views: All views of their capture, in its order.

    Returns:
        `(consistent_views, warnings)`. If the other views disagree too, all are returned, with a warning.

    Raises:
        InputError: If another pose convention, pose order or depth scale would make the views consistent.
    """
    depth_views = [view for view in views if view.images.depth.any()]
    checked_views = depth_views if len(depth_views) > 1 else views
    if len(checked_views) < 2:
        return list(views), []
    scorer = _ConsistencyScorer(checked_views)
    poses = np.array([view.camera.poses for view in checked_views], np.float64)
    score = scorer.score_poses(poses)
    if score.agreement < 1 - MIN_FINE_AGREEMENT_GAIN and score.depth_match_fraction < 1 - MIN_FINE_DEPTH_MATCH_GAIN:
        _check_conventions(scorer, poses, _make_shifted_poses(checked_views, capture_views), score)

    is_outlier = score.free_space_fractions > MAX_FREE_SPACE_FRACTION
    remaining_score = score
    if is_outlier.any() and is_outlier.mean() < 0.5:
        remaining_views = list(itertools.compress(checked_views, ~is_outlier))
        remaining_score = _ConsistencyScorer(remaining_views).score_poses(poses[~is_outlier])
    if is_outlier.mean() >= 0.5 or _is_in_disagreement(remaining_score, scorer.has_depth):
        warning = (
            f"The views disagree: {score.free_space_fractions.mean():.0%} of a view's points fall outside the other "
            "views' masks. Check that each image has its own pose, and that all depth maps have the scale of the poses."
        )
        return list(views), [warning]
    outlier_views = list(itertools.compress(checked_views, is_outlier))
    warnings = [f"Skipped {view.name}, which is inconsistent with the other views." for view in outlier_views]
    return [view for view in views if not any(view is outlier for outlier in outlier_views)], warnings


def triangulate_rays(
    origins: Float[np.ndarray, "rays 3"], directions: Float[np.ndarray, "rays 3"]
) -> Float[np.ndarray, "3"] | None:
    """Returns the least-squares intersection of the lines through `origins`, or None if they are nearly parallel."""
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    projectors = np.eye(3) - directions[:, :, None] * directions[:, None]
    normal_matrix = projectors.sum(0)
    if np.linalg.eigvalsh(normal_matrix)[0] < MIN_TRIANGULATION_EIGENVALUE:
        return None
    return np.linalg.solve(normal_matrix, np.einsum("vij,vj->i", projectors, origins))


class _ConsistencyScore(NamedTuple):
    """The result of reprojecting each view's points into the other views.

    Attributes:
        agreement: The median over the views of the fraction that lands on the object's mask.
        free_space_fractions: For each view, the fraction that lands on free pixels.
        depth_match_fraction: The fraction of all points at which another view measured the same depth.
    """

    agreement: float
    free_space_fractions: Float[np.ndarray, " views"]
    depth_match_fraction: float

    @property
    def total(self) -> float:
        """The value that ranks candidate corrections."""
        return self.agreement + self.depth_match_fraction


class _ConsistencyScorer:
    """Precomputes the pose-independent data of `views`, so that many candidate poses can be scored."""

    def __init__(self, views: Sequence[DecodedView]) -> None:
        self.has_depth = all(view.images.depth.any() for view in views)
        self.intrinsics = [view.camera.intrinsics for view in views]
        self.depth_maps = [view.images.depth for view in views]
        self.label_maps = [_dilate_object_labels(view.images.labels, self.has_depth) for view in views]
        self.camera_points = np.array([_sample_camera_points(view, self.has_depth) for view in views])

    def score_poses(self, poses: Poses, depth_factor: float = 1) -> _ConsistencyScore:
        """Returns the consistency of the views under `poses`, with every depth multiplied by `depth_factor`.

        Without depth, each view contributes one point, on the ray through the centroid of its mask.
        """
        rays = self.camera_points @ poses[:, :3, :3].swapaxes(1, 2)
        origins = poses[:, :3, 3]
        if self.has_depth:
            points = origins[:, None] + depth_factor * rays
        else:
            central_rays = rays.mean(1)
            center = triangulate_rays(origins, central_rays)
            if center is None:
                return _ConsistencyScore(1, np.zeros(len(poses)), 0)
            center_depths = np.einsum("vi,vi->v", center - origins, poses[:, :3, 2])
            min_depth = 1e-3 * np.ptp(origins, axis=0).max() + 1e-12
            center_depths = np.where(center_depths > min_depth, center_depths, np.nan)
            points = (origins + central_rays * center_depths[:, None])[:, None]

        flat_points = points.reshape(-1, 3)
        # Both arrays are indexed by target view, source view and point.
        point_labels = np.zeros((len(poses), *points.shape[:2]), np.uint8)
        depth_matches = np.zeros(point_labels.shape, bool)
        tolerance = MASK_TOLERANCE * depth_factor * np.median(np.ptp(self.camera_points, axis=1).max(1))
        for index, camera in enumerate(map(Cameras, self.intrinsics, poses, strict=True)):
            labels, _ = sample_image_at_points(camera, flat_points, self.label_maps[index], OUT_OF_VIEW)
            measured_depths, point_depths = sample_image_at_points(camera, flat_points, self.depth_maps[index], 0)
            depth_errors = abs(depth_factor * measured_depths - point_depths)
            point_labels[index].flat = labels
            depth_matches[index].flat = (measured_depths > 0) & (depth_errors < tolerance)
            # A view does not vote on its own points.
            point_labels[index, index] = UNKNOWN
            depth_matches[index, index] = False

        object_counts = (point_labels == OBJECT).sum((0, 2))
        free_counts = (point_labels == FREE).sum((0, 2))
        out_of_view_counts = (point_labels == OUT_OF_VIEW).sum((0, 2))
        # A photograph may crop the object, so a point outside the image has a lower weight.
        total_counts = object_counts + free_counts + out_of_view_counts / 3 + 0.1
        return _ConsistencyScore(
            agreement=float(np.median((object_counts + 0.1) / total_counts)),
            free_space_fractions=free_counts / total_counts,
            depth_match_fraction=float(depth_matches.any(0).mean()),
        )


def _is_in_disagreement(score: _ConsistencyScore, has_depth: bool) -> bool:
    """Returns whether the typical view of `score` contradicts the others."""
    median_fraction = np.median(score.free_space_fractions)
    if has_depth and score.depth_match_fraction < MIN_CONSENSUS_DEPTH_MATCH_FRACTION:
        return bool(median_fraction > MAX_CONSENSUS_FREE_SPACE_FRACTION)
    return bool(median_fraction > (MAX_FREE_SPACE_FRACTION if has_depth else 1 - MIN_AGREEMENT))


def _make_shifted_poses(views: Sequence[DecodedView], capture_views: Sequence[View]) -> dict[str, Poses]:
    """Returns the poses of `views` if each had that of its neighbor in `capture_views`, by diagnosis."""
    capture_poses = np.array([view.camera.poses for view in capture_views], np.float64)
    indices_by_name = {view.name: index for index, view in enumerate(capture_views)}
    indices = [indices_by_name[view.name] for view in views]
    return {
        f"each image appears to have the pose of the {neighbor} one": np.roll(capture_poses, shift, 0)[indices]
        for neighbor, shift in (("previous", -1), ("next", 1))
    }


def _check_conventions(
    scorer: _ConsistencyScorer, poses: Poses, shifted_poses: dict[str, Poses], score: _ConsistencyScore
) -> None:
    """Raises `InputError` if a correction of the poses or of the depth scale clearly improves on `score`."""
    corrected_poses = [(message, correct_poses(poses)) for message, correct_poses in POSE_CORRECTIONS]
    if scorer.has_depth:
        corrected_poses += shifted_poses.items()
    candidates = [(message, scorer.score_poses(candidate)) for message, candidate in corrected_poses]
    # With parallel optical axes, a long flat object is consistent at many distances, so the scale is ambiguous.
    if scorer.has_depth and triangulate_rays(poses[:, :3, 3], poses[:, :3, 2]) is not None:
        factor = _fit_depth_factor(scorer, poses)
        candidates.append((_format_depth_scale_message(factor), scorer.score_poses(poses, factor)))
    message, best_score = max(candidates, key=lambda candidate: candidate[1].total)

    agreement_gain = best_score.agreement - score.agreement
    depth_match_gain = best_score.depth_match_fraction - score.depth_match_fraction
    # Views of disjoint parts of the object also have a low agreement. But they violate no free space, and no
    # correction makes their depths match.
    is_conclusive = (
        not scorer.has_depth
        or score.free_space_fractions.mean() > MAX_FREE_SPACE_FRACTION
        or depth_match_gain > MIN_DEPTH_MATCH_FRACTION
    )
    is_coarse_error = is_conclusive and agreement_gain > MIN_AGREEMENT_GAIN
    is_fine_error = agreement_gain > MIN_FINE_AGREEMENT_GAIN and depth_match_gain > MIN_FINE_DEPTH_MATCH_GAIN
    if best_score.agreement > MIN_AGREEMENT and (is_coarse_error or is_fine_error):
        raise InputError(
            f"the views agree on only {score.agreement:.0%} of the object's points, "
            f"and would on {best_score.agreement:.0%} after a correction: {message}"
        )


def _fit_depth_factor(scorer: _ConsistencyScorer, poses: Poses) -> float:
    """Returns the factor on all depths that makes the views most consistent under `poses`."""
    origins = poses[:, :3, 3]
    mean_rays = np.einsum("vij,vj->vi", poses[:, :3, :3], scorer.camera_points.mean(1))
    center = triangulate_rays(origins, mean_rays)
    factors = np.array(DEPTH_UNIT_FACTORS, float)
    if center is not None:
        center_factor = np.median(np.linalg.norm(center - origins, axis=1) / np.linalg.norm(mean_rays, axis=1))
        factors = np.concatenate([factors, center_factor * COARSE_FACTOR_RATIOS])

    def score_factor(factor: float) -> float:
        return scorer.score_poses(poses, factor).total

    fine_factors = max(factors, key=score_factor) * FINE_FACTOR_RATIOS
    scores = np.array([score_factor(factor) for factor in fine_factors])
    # The score has a plateau as wide as the depth tolerance, whose midpoint is the estimate.
    best_factor = float(np.median(fine_factors[scores > scores.max() - 0.01]))
    unit_factor = min(DEPTH_UNIT_FACTORS, key=lambda factor: abs(np.log(best_factor / factor)))
    return unit_factor if abs(best_factor / unit_factor - 1) < UNIT_FACTOR_TOLERANCE else best_factor


def _dilate_object_labels(
    labels: UInt8[np.ndarray, "height width"], has_depth: bool
) -> UInt8[np.ndarray, "height width"]:
    """Returns a copy of `labels` with the object's mask dilated or, without depth, grown to a padded bounding box."""
    object_mask = (labels == OBJECT).view(np.uint8)
    left, top, width, height = cv2.boundingRect(object_mask)
    margin = int((MASK_TOLERANCE if has_depth else BOX_TOLERANCE) * max(width, height)) + 1
    labels = labels.copy()
    if has_depth:
        labels[cv2.dilate(object_mask, np.ones((2 * margin + 1,) * 2, np.uint8)) > 0] = OBJECT
    else:
        labels[max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin] = OBJECT
    return labels


def _sample_camera_points(view: DecodedView, has_depth: bool) -> Float[np.ndarray, "samples 3"]:
    """Returns `SAMPLES_PER_VIEW` object points of `view` in camera coordinates, at depth 1 unless `has_depth`."""
    depth = view.images.depth if has_depth else (view.images.labels == OBJECT).view(np.uint8)
    points = back_project_depth(Cameras(view.camera.intrinsics, np.eye(4)), depth)
    return points[np.linspace(0, len(points) - 1, SAMPLES_PER_VIEW).astype(int)]


def _format_depth_scale_message(factor: float) -> str:
    """Returns the diagnosis for depths that are consistent after multiplication by `factor`."""
    correction = f"{float(f'{1 / factor:.3g}'):g}"
    error = f"{float(f'{factor:.3g}'):g} times too small" if factor > 1 else f"{correction} times too large"
    return f"the depth appears to be in the wrong unit, {error}; multiply `depth_scale` by {correction}"
