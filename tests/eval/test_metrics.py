import jax
import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree

from axolotl_jax.errors import InputError
from axolotl_jax.eval import point_metrics, score
from axolotl_jax.geometry.point_metrics import score_points

SAMPLE_COUNT = 100_000


def make_sphere(radius):
    return trimesh.creation.icosphere(4, radius)


def translate_and_shrink(mesh):
    return mesh.copy().apply_scale(1e-3).apply_translation([4e5, -3e3, 7])


@pytest.mark.parametrize(("relative_distance", "expected_f_score"), [(0.03, 1), (0.1, 0)])
def test_score_measures_relative_distance_of_concentric_spheres(relative_distance, expected_f_score):
    scores = score(make_sphere(300 * (1 + relative_distance)), make_sphere(300), icp=False, samples=SAMPLE_COUNT)
    assert scores["f_score"] == expected_f_score
    assert scores["chamfer"] == pytest.approx(relative_distance, abs=1e-3)
    assert scores["accuracy"] == pytest.approx(relative_distance, abs=1e-3)


def test_solid_iou_equals_volume_ratio_of_nested_boxes():
    inner_box = trimesh.creation.box([0.99, 1.99, 1.99])
    outer_box = trimesh.creation.box([2, 2, 2])
    assert score(inner_box, outer_box, icp=False, samples=SAMPLE_COUNT)["solid_iou"] == pytest.approx(0.5, abs=0.005)


def test_score_matches_closed_form_for_in_plane_translation():
    """A square of side 2 is translated by 0.5, so a strip of width 1.5 + 0.05 lies within the F-score threshold.

    On the quarter of the area that does not overlap, the distance grows linearly from 0 to 0.5.
    """
    square = trimesh.Trimesh([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], [[0, 1, 2], [0, 2, 3]])
    scores = score(square.copy().apply_translation([0.5, 0, 0]), square, icp=False, samples=SAMPLE_COUNT)
    assert scores["f_score"] == pytest.approx(1.55 / 2, abs=0.005)
    assert scores["chamfer"] == pytest.approx(0.25 * 0.25, abs=0.005)


@pytest.mark.parametrize("icp", [False, True])
def test_score_is_invariant_to_common_scale_and_translation(icp):
    prediction = trimesh.creation.cone(1, 2)
    ground_truth = trimesh.creation.box([2, 1.1, 0.7])
    actual = score(translate_and_shrink(prediction), translate_and_shrink(ground_truth), icp, SAMPLE_COUNT)
    expected = score(prediction, ground_truth, icp, SAMPLE_COUNT)
    assert actual == pytest.approx(expected, abs=2e-3)


def test_score_ignores_scale_and_translation_of_prediction_with_own_boxes():
    ground_truth = trimesh.creation.box([2, 1.1, 0.7])
    scores = score(translate_and_shrink(ground_truth), ground_truth, icp=False, samples=SAMPLE_COUNT, own_boxes=True)
    assert scores["f_score"] == 1


def test_point_metrics_on_jitted_batch_matches_single_pairs(rng):
    predicted_points, true_points = rng.uniform(-0.4, 0.4, (2, 2, 3000, 3)).astype(np.float32) * [[[1]], [[2]]]
    batch_metrics = jax.jit(point_metrics)(predicted_points, true_points)
    for index in range(2):
        actual = {name: values[index] for name, values in batch_metrics.items()}
        expected = score_points(predicted_points[index], true_points[index], icp=False)
        assert actual == pytest.approx(expected, abs=1e-5)


def test_score_points_matches_scipy(rng):
    predicted_points, true_points = rng.uniform(-0.4, 0.4, (2, 3000, 3)).astype(np.float32)
    predicted_points[:, 0] += 0.2
    forward_distances, _ = cKDTree(true_points).query(predicted_points)
    backward_distances, _ = cKDTree(predicted_points).query(true_points)
    predicted_voxels = set(map(tuple, np.floor((predicted_points + 1) * 32)))
    true_voxels = set(map(tuple, np.floor((true_points + 1) * 32)))
    expected = {
        "precision": (forward_distances < 0.05).mean(),
        "recall": (backward_distances < 0.05).mean(),
        "chamfer": (forward_distances.mean() + backward_distances.mean()) / 2,
        "voxel_iou": len(predicted_voxels & true_voxels) / len(predicted_voxels | true_voxels),
    }
    scores = score_points(predicted_points, true_points, icp=False)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_score_compensates_translation_with_icp():
    ground_truth = trimesh.creation.box([2, 1.1, 0.7])
    prediction = ground_truth.copy().apply_translation([0.1, 0.1, 0.1])
    assert score(prediction, ground_truth, icp=False, samples=SAMPLE_COUNT)["f_score"] < 0.3
    assert score(prediction, ground_truth, samples=SAMPLE_COUNT)["f_score"] > 0.99


def test_score_ignores_interior_components_of_ground_truth():
    ground_truth = make_sphere(1) + make_sphere(0.7)
    assert score(make_sphere(1), ground_truth, icp=False, samples=SAMPLE_COUNT)["recall"] == 1


def test_score_rejects_empty_prediction():
    with pytest.raises(InputError, match="the prediction has no area"):
        score(trimesh.Trimesh(), make_sphere(1))


def test_score_rejects_ground_truth_with_nan():
    with pytest.raises(InputError, match="the truth has NaN"):
        score(make_sphere(1), trimesh.Trimesh(np.eye(3) * np.nan, [[0, 1, 2]], process=False))
