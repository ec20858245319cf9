"""The inputs and the point-to-surface metrics of the `clouds` sweep."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

from axolotl_jax.configs import load_config
from axolotl_jax.data_pipeline.sources import MeshSource
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import EvalObject
from axolotl_jax.eval.dense_clouds import DenseCloudConfig, sample_dense_cloud
from axolotl_jax.eval.methods import EvalMethod
from axolotl_jax.eval.scoring import evaluate_object
from axolotl_jax.eval.surface_metrics import SurfaceIndex, score_surfaces

CUBE = trimesh.creation.box([2, 2, 2])
SQUARE = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], float)[[[0, 1, 2], [0, 2, 3]]]


@pytest.mark.parametrize("subdivision_count", [0, 7])
def test_surface_index_matches_analytic_distance_for_large_and_small_faces(rng, subdivision_count):
    mesh = CUBE.subdivide(iterations=subdivision_count) if subdivision_count else CUBE
    points = rng.uniform([-0.9, -0.9, 0.99], [0.9, 0.9, 1.01], (500, 3))
    actual = SurfaceIndex(mesh.triangles).compute_distances(points)
    assert np.percentile(abs(actual.distances - abs(points[:, 2] - 1)), 99) < 2e-4
    np.testing.assert_allclose(actual.normals, [[0, 0, 1]] * 500, atol=1e-9)


def test_score_surfaces_matches_closed_form_for_tilted_square():
    """After a rotation by 60° about x, the points within 0.01 of the other square are those with |y| sin 60° < 0.01."""
    rotation = trimesh.transformations.rotation_matrix(np.pi / 3, [1, 0, 0])[:3, :3]
    scores = score_surfaces(SurfaceIndex(SQUARE @ rotation.T), SurfaceIndex(SQUARE[:, ::-1]))
    assert scores["normal_consistency"] == pytest.approx(0.5)
    assert scores["f_score_fine"] == pytest.approx(0.01 / np.sin(np.pi / 3), abs=0.003)


def test_sample_dense_cloud_cuts_one_end_along_x_or_z(rng):
    cut_axes = set()
    for _ in range(8):
        cloud = sample_dense_cloud(rng, CUBE.triangles, DenseCloudConfig(5000, cut_fractions=(0.25, 0.25)))
        extents = np.ptp(cloud.points, axis=0)
        assert sorted(extents) == pytest.approx([1.5, 2, 2], abs=0.01)
        assert cloud.recall_points.keys() == {"cut_recall", "detail_recall"}
        assert len(cloud.points) + len(cloud.recall_points["cut_recall"]) == 5000
        cut_axes.add(extents.argmin())
    assert cut_axes == {0, 2}


def test_sample_dense_cloud_removes_area_of_ball(rng):
    """A ball of radius r that is centered on the unit sphere contains the area πr², which is r²/4 of the total."""
    sphere = trimesh.creation.icosphere(3)
    cloud = sample_dense_cloud(rng, sphere.triangles, DenseCloudConfig(hole_count=1, hole_radius=0.4))
    assert len(cloud.recall_points["hole_recall"]) / 50_000 == pytest.approx(0.04, abs=0.003)


def test_clouds_sweep_scores_inflated_cube_at_each_threshold(tmp_path):
    """Each point of the true cube is 0.04 from the prediction: within the cut's threshold, and outside the others."""
    CUBE.export(tmp_path / "cube.ply")
    eval_object = EvalObject(MeshSource("cube.ply", tmp_path / "cube.ply"), "cube", "")
    config = load_config(SweepConfig, "clouds", {"pictures": "0"})
    assert list(config.scenarios) == ["one_view", "six_views", "cut", "holes"]
    config = replace(config, scenarios={name: config.scenarios[name] for name in ("cut", "holes")})

    def predict_inflated_cube(case):
        assert case.observation.view_count == 0
        assert case.world_frame.scale != 1
        return np.asarray(CUBE.triangles) * 1.04

    method = EvalMethod("inflated", predict_inflated_cube, {})
    cut_scores, hole_scores = (result.scores for result, _ in evaluate_object(method, eval_object, config, None))
    names = ("cut_recall", "hole_recall", "detail_recall", "f_score_fine")
    assert [cut_scores[name] for name in names] == [1, None, 0, 0]
    assert [hole_scores[name] for name in names] == [None, 0, 0, 0]
