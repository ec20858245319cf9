"""End-to-end completion with the bundled model."""

import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree

import axolotl_jax as ax
from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.completion import batching, latents
from axolotl_jax.errors import NoSurfaceError
from axolotl_jax.eval import score
from axolotl_jax.eval.metrics import sample_outer_surface
from axolotl_jax.eval.protocol import Scenario, render_observation
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.point_metrics import score_points
from axolotl_jax.observation import OBJECT

Z_UP_ROTATION = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
SAMPLE_COUNT = 100_000


def compute_f_score(result, frame=None):
    """Returns the F-score of `result` against the demo mesh, which `frame` places in the world."""
    triangles = (frame or Frame()).to_world(make_demo_mesh().triangles)
    ground_truth = trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles))
    return score(result.mesh, ground_truth, icp=False, samples=SAMPLE_COUNT)["f_score"]


@pytest.fixture(scope="module")
def observation():
    scenario = Scenario(views=2, true_frame=False)
    return render_observation(np.random.default_rng(0), make_demo_mesh(), scenario, 256)[0]


@pytest.fixture(scope="module")
def seed_0_result(nano_model, observation):
    return nano_model.complete(observation)


@pytest.fixture(scope="module")
def seed_1_result(nano_model, observation):
    return nano_model.complete(observation, seed=1)


@pytest.fixture(scope="module")
def two_seed_result(nano_model, observation):
    return nano_model.with_sampling(seeds=2).complete(observation)


@pytest.fixture(scope="module")
def points_only_result(nano_model, observation):
    return nano_model.complete(ax.Capture(points=observation.points))


def test_complete_returns_watertight_mesh_in_world_frame(nano_model, observation):
    frame = Frame(np.array([4e5, -5e6, 30]), 1 / 250, Z_UP_ROTATION)
    result = nano_model.complete(ax.Capture.from_observation(observation, frame))
    assert result.up == "+z"
    assert result.mesh.is_watertight
    assert compute_f_score(result, frame) > 0.65
    assert result.fit.open_edges == 0
    assert 0.1 < result.fit.point_distance < 0.02 * 250
    assert min(result.fit.silhouette_overlap) > 0.85


def test_correction_and_refinement_reduce_point_distance(nano_model, observation, seed_0_result):
    uncorrected_model = nano_model.with_sampling(correction=False, resolution=64)
    uncorrected_fit = uncorrected_model.complete(observation).fit
    refined_fit = uncorrected_model.with_sampling(refinement_steps=20).complete(observation).fit
    corrected_fit = seed_0_result.fit
    assert corrected_fit.point_distance < refined_fit.point_distance < 0.8 * uncorrected_fit.point_distance
    assert corrected_fit.close_share > 0.95


@pytest.mark.slow
def test_complete_samples_seeds_in_one_batch(monkeypatch, nano_model, observation, two_seed_result):
    batch_sizes = []
    sample_latents = latents._sample_latents

    def record_batch_size(config, params, conditions, noise, *args):
        batch_sizes.append(len(noise))
        return sample_latents(config, params, conditions, noise, *args)

    monkeypatch.setattr(latents, "_sample_latents", record_batch_size)
    monkeypatch.setattr(batching, "get_max_batch_size", lambda: 4)
    actual = nano_model.with_sampling(seeds=2).complete(observation)
    assert set(batch_sizes) == {2}
    assert actual.mesh.volume == pytest.approx(two_seed_result.mesh.volume, rel=1e-3)
    assert actual.spread.mean() == pytest.approx(two_seed_result.spread.mean(), rel=0.05)


def test_complete_is_deterministic_for_same_seed(nano_model, observation, seed_0_result):
    np.testing.assert_array_equal(nano_model.complete(observation).mesh.vertices, seed_0_result.mesh.vertices)


def test_complete_depends_on_seed(seed_0_result, seed_1_result):
    assert seed_1_result.mesh.volume != seed_0_result.mesh.volume


def test_complete_decimates_to_face_limit(nano_model, observation):
    result = nano_model.complete(observation, faces=2000)
    assert 1500 < len(result.mesh.faces) <= 2000
    assert result.mesh.is_watertight
    assert result.fit.close_share > 0.9


def test_complete_selects_best_fitting_seed(two_seed_result, seed_0_result, seed_1_result):
    expected = max(seed_0_result.fit.selection_score, seed_1_result.fit.selection_score)
    assert two_seed_result.fit.selection_score == expected
    assert two_seed_result.fit.close_share > 0.9
    assert not two_seed_result.fit.complaints


def test_spread_is_higher_at_unobserved_vertices(observation, two_seed_result):
    distances, _ = cKDTree(observation.points).query(two_seed_result.mesh.vertices)
    is_unobserved = distances > 0.1
    assert two_seed_result.spread[is_unobserved].mean() > 1.2 * two_seed_result.spread[~is_unobserved].mean()


def test_complete_reports_poor_fit_when_views_are_inconsistent(nano_model, observation):
    labels = np.stack([observation.labels[0], np.roll(observation.labels[1], 128, 0)])
    result = nano_model.complete(observation.replace(labels=labels))
    assert result.mesh.is_watertight
    assert np.isfinite(result.mesh.vertices).all()
    assert "does not fit" in result.fit.complaints[0]


def test_complete_improves_on_input_points_without_views(observation, points_only_result, rng):
    ground_truth_points = sample_outer_surface(rng, make_demo_mesh().triangles, SAMPLE_COUNT)
    input_f_score = score_points(observation.points, ground_truth_points, icp=False)["f_score"]
    assert compute_f_score(points_only_result) > input_f_score


def test_complete_ignores_distant_outliers(nano_model, observation, points_only_result):
    points = np.concatenate([observation.points, [[40, 0, 0], [0, -9, 3]]])
    result = nano_model.complete(ax.Capture(points=points))
    np.testing.assert_array_equal(result.mesh.vertices, points_only_result.mesh.vertices)


def test_complete_returns_rgbd_result_in_camera_frame(nano_model, observation):
    camera = observation.cameras[0]
    capture = ax.Capture.from_rgbd(
        observation.images[0], observation.depths[0], observation.labels[0] == OBJECT, camera.intrinsics
    )
    result = nano_model.complete(capture)
    assert result.up == "-y"
    assert np.linalg.norm(result.mesh.centroid @ camera.rotations.T + camera.centers) < 0.5


def test_decode_reconstructs_encoded_mesh_in_world_frame(nano_model):
    inverted_torus = trimesh.creation.torus(30, 12).apply_translation([500, -40, 7])
    inverted_torus.invert()
    latents = nano_model.encode(inverted_torus)
    assert latents.tokens.shape == (nano_model.config.vae.tokens, nano_model.config.vae.channels)
    assert score(nano_model.decode(latents), inverted_torus, icp=False, samples=SAMPLE_COUNT)["f_score"] > 0.97


def test_fast_preset_only_reduces_step_count(nano_model):
    assert nano_model.with_sampling("fast").config == nano_model.config
    assert nano_model.with_sampling(steps=50).with_sampling("fast", guidance=3).config.sampling.steps == 17


@pytest.mark.parametrize(
    "overrides", [{"preset": "slow"}, {"preset": "fast", "steps": 9}, {"guidance_interval": (0.6, 0.2)}]
)
def test_with_sampling_rejects_invalid_overrides(nano_model, overrides):
    with pytest.raises(ax.InputError):
        nano_model.with_sampling(**overrides)


def test_observed_mask_excludes_unobserved_side(nano_model):
    sphere_points = trimesh.creation.icosphere(5).vertices
    result = nano_model.complete(ax.Observation(points=np.float32(sphere_points[sphere_points[:, 2] > -0.3])))
    vertex_z = result.mesh.vertices[:, 2]
    assert result.observed[vertex_z > 0.5].mean() > 0.9
    assert not result.observed[vertex_z < -0.4].any()


def test_complete_complains_when_extent_cuts_off_points(nano_model, observation):
    extent = np.array([[-0.5, -0.5, -0.5], [0.5, 0.5, 0.5]])
    result = nano_model.complete(ax.Capture(points=observation.points, extent=extent))
    assert "outside the given `extent`" in result.complaints[0]


def test_complete_reports_failed_correction(nano_model, observation, monkeypatch):
    def raise_no_surface(*_):
        raise NoSurfaceError("the field is empty")

    monkeypatch.setattr("axolotl_jax.completion.pipeline.extract_grid_mesh", raise_no_surface)
    result = nano_model.complete(observation)
    assert result.mesh.is_watertight
    assert "the field is empty" in result.complaints[0]


def test_complete_accepts_resolution_whose_half_is_odd(nano_model, observation):
    assert nano_model.with_sampling(resolution=38).complete(observation).mesh.is_watertight
