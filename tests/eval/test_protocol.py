import itertools
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from axolotl_jax import configs
from axolotl_jax.data_pipeline.sources import MeshSource
from axolotl_jax.errors import InputError
from axolotl_jax.eval.baselines import BASELINES
from axolotl_jax.eval.cases import sample_cases
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import EvalObject
from axolotl_jax.eval.methods import _replace_first_view
from axolotl_jax.eval.protocol import Scenario, rank_views
from axolotl_jax.geometry.cameras import sample_trellis_cameras
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import OBJECT, UNKNOWN
from axolotl_jax.observation.noise import CameraNoise, perturb_cameras
from axolotl_jax.perception.depth import align_depth_scale_shift, read_relative_depth

SPHERE_MESH = TexturedMesh.from_triangles(trimesh.creation.icosphere(2).triangles)
SPHERE_OBJECT = EvalObject(MeshSource("ball.glb", Path()), key="ball", category="")


def sample_sphere_case(**scenario_fields):
    config = SweepConfig({"scenario": Scenario(**scenario_fields)}, samples=1000, icp=False, image_size=64)
    (case,) = sample_cases(SPHERE_OBJECT, SPHERE_MESH, config, None)
    return case


def observe_sphere(**scenario_fields):
    return sample_sphere_case(**scenario_fields).observation


@pytest.fixture(scope="module")
def clean_observation():
    """Six views of the sphere, without occluders or noise."""
    return observe_sphere(views=6, occluders=0)


@pytest.mark.parametrize("config_name", ["table1", "table2", "table3", "table4", "table5", "figure6"])
def test_paper_sweep_config_uses_paper_settings(config_name):
    config = configs.load_config(SweepConfig, config_name)
    assert config.sampling.steps == 50
    assert config.sampling.guidance == 5
    assert config.sampling.refinement_steps == 0
    assert config.samples == 1_000_000
    assert config.own_boxes
    assert config.icp == (config_name != "table5")
    assert all(scenario.true_frame for scenario in config.scenarios.values())


def test_paper_sweep_config_orders_scenarios_as_in_paper():
    assert list(configs.load_config(SweepConfig, "table1").scenarios)[:2] == ["one_view_clear", "one_view"]
    assert list(configs.load_config(SweepConfig, "table2").scenarios) == ["predicted_depth", "noisy_cameras"]


def test_occlusion_masks_are_nested_as_occluder_count_grows():
    occlusion_masks = [observe_sphere(views=6, occluders=count).labels == UNKNOWN for count in (0, 3, 5, 7)]
    assert not occlusion_masks[0].any()
    for smaller_mask, larger_mask in itertools.pairwise(occlusion_masks):
        assert (larger_mask >= smaller_mask).all()
        assert larger_mask.sum() > smaller_mask.sum()


def test_rank_views_selects_best_view_by_equation_6(clean_observation):
    occluded_observation = observe_sphere(views=6)
    full_masks = clean_observation.labels == OBJECT
    occluded_pixel_counts = (full_masks & (occluded_observation.labels == UNKNOWN)).sum((1, 2))
    occluded_fractions = occluded_pixel_counts / full_masks.sum((1, 2))
    expected = (full_masks.mean((1, 2)) * (1 - occluded_fractions)).argmax()
    assert rank_views(occluded_observation)[0] == expected


def test_point_limit_retains_evenly_spaced_depth_pixels(clean_observation):
    observation = observe_sphere(views=6, occluders=0, most_points=256)
    assert observation.point_count == (observation.depths > 0).sum() == 256
    distances, _ = cKDTree(observation.points).query(clean_observation.points)
    assert distances.max() < 0.25
    np.testing.assert_array_equal(observation.replace_depths(observation.depths).points, observation.points)


def test_depth_noise_is_relative_to_longest_side(clean_observation):
    observation = observe_sphere(views=6, occluders=0, depth_noise=0.01)
    depth_errors = (observation.depths - clean_observation.depths)[clean_observation.depths > 0]
    assert depth_errors.std() == pytest.approx(0.02, rel=0.05)


def test_outliers_change_configured_fraction_of_depths(clean_observation):
    observation = observe_sphere(views=6, occluders=0, outlier_share=0.2)
    is_outlier = (observation.depths != clean_observation.depths)[clean_observation.depths > 0]
    assert is_outlier.mean() == pytest.approx(0.2, abs=0.02)


def test_camera_noise_changes_poses_without_moving_points(clean_observation):
    observation = observe_sphere(views=6, occluders=0, camera_noise=CameraNoise(10))
    np.testing.assert_array_equal(observation.points, clean_observation.points)
    assert observation.depths is None
    assert not np.allclose(observation.cameras.poses, clean_observation.cameras.poses, atol=0.01)


def test_perturb_cameras_applies_configured_magnitudes(rng):
    cameras = sample_trellis_cameras(rng, 2000, 64)
    perturbed = perturb_cameras(rng, cameras, CameraNoise(10, 0.1, 0.05))
    angles = Rotation.from_matrix(perturbed.rotations @ cameras.rotations.swapaxes(1, 2)).magnitude()
    translations = (np.linalg.inv(perturbed.poses) - np.linalg.inv(cameras.poses))[:, :3, 3]
    assert np.sqrt(np.mean(np.degrees(angles) ** 2)) == pytest.approx(10, rel=0.06)
    assert np.sqrt(np.mean(np.linalg.norm(translations, axis=1) ** 2)) == pytest.approx(0.4, rel=0.06)
    assert abs(perturbed.intrinsics / cameras.intrinsics - 1).max() == pytest.approx(0.05, abs=0.001)


@pytest.mark.parametrize("is_inverse_depth", [False, True])
def test_align_depth_recovers_depth_from_any_scale_shift_and_resolution(rng, tmp_path, is_inverse_depth):
    expected = rng.uniform(3, 5, (1, 16, 16)).astype(np.float32)
    prediction = (7 * (1 / expected if is_inverse_depth else expected) - 2).repeat(2, 1).repeat(2, 2)
    # Background pixels must not affect the fit.
    expected[:, :4] = 0
    prediction[:, :8] = 99
    np.savez(tmp_path / "depth.npz", depth=prediction)
    actual = align_depth_scale_shift(read_relative_depth(tmp_path / "depth.npz", 1), expected)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_align_depth_rejects_nan(rng):
    depths = rng.uniform(3, 5, (1, 16, 16)).astype(np.float32)
    with pytest.raises(InputError, match="NaN"):
        align_depth_scale_shift(np.full((1, 32, 32), np.nan, np.float32), depths)


def test_read_relative_depth_rejects_wrong_view_count(tmp_path):
    np.savez(tmp_path / "depth.npz", depth=np.ones((1, 32, 32), np.float32))
    with pytest.raises(InputError, match=r"\(6, height, width\)"):
        read_relative_depth(tmp_path / "depth.npz", 6)


def test_completed_view_replaces_labels_of_occluded_view(tmp_path):
    unoccluded_observation = observe_sphere(views=1, occluders=0)
    occluded_observation = observe_sphere(views=1)
    assert (occluded_observation.labels != unoccluded_observation.labels).any()
    Image.fromarray(unoccluded_observation.images[0]).save(tmp_path / "view.png")
    actual = _replace_first_view(occluded_observation, tmp_path / "view.png")
    np.testing.assert_array_equal(actual.labels, unoccluded_observation.labels)


@pytest.mark.parametrize("baseline_name", list(BASELINES))
def test_baseline_reconstructs_fully_observed_sphere(baseline_name):
    if baseline_name == "poisson":
        pytest.importorskip("open3d", exc_type=ImportError)
    vertices = BASELINES[baseline_name](sample_sphere_case(views=24, occluders=0)).reshape(-1, 3)
    radius_errors = abs(np.linalg.norm(vertices, axis=1) - 1)
    tolerance = 0.08 if baseline_name == "carving" else 0.03
    assert np.percentile(radius_errors, 95) < tolerance
    assert np.ptp(vertices, axis=0) == pytest.approx([2, 2, 2], abs=0.1)
