from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from axolotl_jax import configs
from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.data_pipeline.augmentation import PlacementConfig, sample_placement
from axolotl_jax.data_pipeline.augmented_object import AugmentedObject
from axolotl_jax.data_pipeline.corruptions import CORRUPTIONS, CorruptionConfig
from axolotl_jax.data_pipeline.records import PrepareConfig, make_record
from axolotl_jax.data_pipeline.regimes import REGIMES, RegimeConfig, sample_observation
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import compute_pixel_indices
from axolotl_jax.models.inputs import to_conditions
from axolotl_jax.models.variants import NANO
from axolotl_jax.observation import OBJECT, UNKNOWN
from axolotl_jax.training.config import TrainConfig

IMAGE_SIZE = 128
POINT_COUNT = 8192
MAX_VIEW_COUNT = 6
RECORD_SIZES = {"views": 24, "image_size": IMAGE_SIZE, "resolution": 96, "surface_points": POINT_COUNT, "queries": 16}
ZERO_WEIGHTS = dict.fromkeys(REGIMES, 0)
EXPECTED_CORRUPTED_FIELDS = {
    "edge_points": {"depths", "points"},
    "misaligned": {"cameras", "points"},
    "noisy": {"depths", "points"},
    "sparse": {"depths", "points"},
    "inexact_cameras": {"cameras", "depths"},
    "no_depth": {"depths"},
    "inexact_frame": {"cameras", "depths", "points"},
    "unposed": {"cameras", "depths"},
}


@pytest.fixture(scope="module")
def record():
    return make_record(np.random.default_rng(0), make_demo_mesh(), PrepareConfig(**RECORD_SIZES))


def sample_observations(rng, record, sample_count, **overrides):
    """Yields `(augmented, observation)`. Regimes that `overrides` does not name have weight 0."""
    placement_config = PlacementConfig(count=8, free_turn_share=0.5, tipped_share=0.5, loose_share=0.5)
    regime_config = RegimeConfig(**ZERO_WEIGHTS | overrides)
    for _ in range(sample_count):
        frame = sample_placement(rng, record["surface"][:, :3], record["skin"], placement_config)
        augmented = AugmentedObject.from_record(record, frame)
        yield augmented, sample_observation(rng, augmented, MAX_VIEW_COUNT, regime_config)


def project_to_pixels(camera, points):
    """Returns `((rows, columns), depths)` of `points`, which are padded to one shape to avoid recompilation."""
    padded_points = np.resize(points, (POINT_COUNT, 3))
    pixels, _, depths = compute_pixel_indices(camera, padded_points, IMAGE_SIZE, IMAGE_SIZE)
    return tuple(np.asarray(indices)[: len(points)] for indices in pixels), np.asarray(depths)[: len(points)]


def match_unmasked_depth(augmented, observation, points):
    """Returns whether each of `points` is at the stored depth of an unmasked object pixel in some view."""
    view_indices = [(augmented.cameras.poses == pose).all((1, 2)).argmax() for pose in observation.cameras.poses]
    depth_maps = augmented.decode_views(np.array(view_indices)).depths * (observation.labels == OBJECT)
    is_matched = np.zeros(len(points), bool)
    for index, depth_map in enumerate(depth_maps):
        pixels, depths = project_to_pixels(observation.cameras[index], points)
        is_matched |= abs(depth_map[pixels] - depths) < 0.051
    return is_matched


def test_algorithm_1_keeps_only_points_unmasked_in_some_view(rng, record):
    point_counts = []
    for _, observation in sample_observations(
        rng, record, 12, sparse_views=1, image_masking=1, single_view_occlusion=1
    ):
        is_unmasked = np.zeros(observation.point_count, bool)
        for index, labels in enumerate(observation.labels):
            pixels, _ = project_to_pixels(observation.cameras[index], observation.points)
            is_unmasked |= labels[pixels] != UNKNOWN
        assert is_unmasked.all()
        point_counts.append(observation.point_count)
    assert np.mean(point_counts) > 0.05 * POINT_COUNT


@pytest.mark.parametrize(("regime", "min_recall"), [("sparse_views", 0.7), ("point_dropout", 0.2), ("occluders", 0.7)])
def test_depth_visibility_selects_points_at_depth_of_unmasked_pixels(rng, record, regime, min_recall):
    overrides = {regime: 1, "visibility": "depth", "image_masking": 1}
    selected_count = 0
    matching_count = 0
    for augmented, observation in sample_observations(rng, record, 12, **overrides):
        assert abs(augmented.points).max() < 1.02
        assert match_unmasked_depth(augmented, observation, observation.points).all()
        selected_count += observation.point_count
        matching_count += match_unmasked_depth(augmented, observation, augmented.points).sum()
    # The depth test must reject many surface points, and the regime must keep enough of the others. Back-facing
    # points near a silhouette match the depth but are not visible, and `point_dropout` removes visible points.
    assert 0.05 < matching_count / (12 * POINT_COUNT) < 0.8
    assert selected_count / matching_count > min_recall


def test_augmented_cameras_project_points_into_silhouette(rng, record):
    for augmented, observation in sample_observations(rng, record, 12, point_dropout=1):
        assert (np.linalg.det(observation.cameras.rotations) > 0.99).all()
        silhouette = ndimage.binary_dilation(observation.labels[0] == OBJECT)
        pixels, _ = project_to_pixels(observation.cameras[0], augmented.points)
        assert silhouette[pixels].mean() > 0.995


def test_editing_regime_masks_removed_box_in_all_views_but_first(rng, record):
    for augmented, observation in sample_observations(rng, record, 8, editing=1, single_view_share=0):
        assert (observation.labels[0] != UNKNOWN).all()
        # View each point as one 12-byte scalar, so that `isin` compares whole points.
        is_removed = ~np.isin(*(points.copy().view("V12")[:, 0] for points in (augmented.points, observation.points)))
        assert is_removed.any()
        removed_points = augmented.points[is_removed]
        is_in_box = (observation.points >= removed_points.min(0)) & (observation.points <= removed_points.max(0))
        assert not is_in_box.all(1).any()
        occlusion_mask = ndimage.binary_dilation(observation.labels[1] == UNKNOWN, np.ones((3, 3)))
        pixels, _ = project_to_pixels(observation.cameras[1], removed_points)
        assert occlusion_mask[pixels].all()


def test_sparse_views_regime_matches_paper_probabilities(rng, record):
    single_view_is_masked = []
    multi_view_is_masked = []
    for _, observation in sample_observations(rng, record, 300, sparse_views=1):
        is_masked = (observation.labels == UNKNOWN).any((1, 2))
        if observation.view_count == 1:
            single_view_is_masked.extend(is_masked)
        else:
            multi_view_is_masked.extend(is_masked)
    assert len(single_view_is_masked) / 300 == pytest.approx(0.5, abs=0.08)
    assert np.mean(single_view_is_masked) == pytest.approx(0.25 * 0.5, abs=0.07)
    assert np.mean(multi_view_is_masked) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(
    ("config", "expected_frequencies"),
    [(RegimeConfig(), [1 / 3, 1 / 3, 1 / 3, 0]), (RegimeConfig(2, 0, 1, 1), [0.5, 0, 0.25, 0.25])],
)
def test_sample_observation_matches_regime_and_view_count_distributions(rng, monkeypatch, config, expected_frequencies):
    def record_regime(index, rng, augmented, view_count, config):
        return SimpleNamespace(regime_index=index, view_count=view_count)

    for index, name in enumerate(REGIMES):
        monkeypatch.setitem(REGIMES, name, partial(record_regime, index))
    samples = [sample_observation(rng, None, MAX_VIEW_COUNT, config) for _ in range(4000)]
    regime_indices, view_counts = np.transpose([(sample.regime_index, sample.view_count) for sample in samples])
    np.testing.assert_allclose(np.bincount(regime_indices, minlength=4) / 4000, expected_frequencies, atol=0.025)
    np.testing.assert_allclose(np.bincount(view_counts) / 4000, [0, 0.5, 0.1, 0.1, 0.1, 0.1, 0.1], atol=0.025)


def test_sparse_views_regime_leaves_one_direction_unobserved(rng, record):
    for augmented, observation in sample_observations(rng, record, 20, sparse_views=1, single_view_share=0):
        view_directions = -observation.cameras.rotations[:, :, 2]
        assert (augmented.camera_directions @ view_directions.T <= 1e-6).all(1).any()


def test_point_dropout_regime_removes_end_that_no_camera_faces(rng, record):
    axes = np.concatenate([np.eye(3), -np.eye(3)])
    for augmented, observation in sample_observations(rng, record, 20, point_dropout=1, dropout_threshold=(0.6, 0.6)):
        projections = axes @ augmented.points.T
        max_observed_projections = (axes @ observation.points.T).max(1, initial=-9)
        is_end_removed = max_observed_projections <= projections.min(1) + 0.6001 * np.ptp(projections, axis=1)
        is_end_unobserved = (axes @ observation.cameras.rotations[:, :, 2].T >= -1e-6).all(1)
        assert (is_end_removed & is_end_unobserved).any()


@pytest.mark.parametrize("corruption", list(CORRUPTIONS))
def test_corruption_changes_only_expected_fields(record, corruption):
    def sample_with_corruptions(**probabilities):
        rng = np.random.default_rng(3)
        _, observation = next(
            sample_observations(rng, record, 1, occluders=1, faults=CorruptionConfig(**probabilities))
        )
        return observation

    def get_array(observation, field_name):
        value = getattr(observation, field_name)
        return getattr(value, "poses", value)

    clean = sample_with_corruptions()
    corrupted = sample_with_corruptions(**{corruption: 1})
    corrupted.validate()
    changed_fields = {
        name
        for name in ("images", "cameras", "depths", "points")
        if not np.array_equal(get_array(clean, name), get_array(corrupted, name))
    }
    assert changed_fields == EXPECTED_CORRUPTED_FIELDS[corruption]


def test_robust_config_gives_finite_conditions_across_camera_distances(rng):
    config = configs.load_config(TrainConfig, "robust")
    record = make_record(rng, make_demo_mesh(), replace(config.prepare, **RECORD_SIZES))
    augmented = AugmentedObject.from_record(record, Frame())
    distances = np.linalg.norm(augmented.cameras.centers, axis=1)
    assert 2.5 < distances.min() < 3.2 < 6.5 < distances.max() < 8
    for _ in range(40):
        observation = sample_observation(rng, augmented, MAX_VIEW_COUNT, config.regimes)
        assert all(np.isfinite(array).all() for array in to_conditions(observation, NANO.conditioner))
