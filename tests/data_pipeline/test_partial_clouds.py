"""The `clouds` regime, wide placements, and the ranges of the data configs."""

from dataclasses import replace

import numpy as np
import pytest

from axolotl_jax.configs import load_config
from axolotl_jax.data_pipeline.augmentation import PlacementConfig, sample_placement
from axolotl_jax.data_pipeline.augmented_object import AugmentedObject
from axolotl_jax.data_pipeline.corruptions import CorruptionConfig
from axolotl_jax.data_pipeline.partial_clouds import CloudConfig, sample_partial_cloud
from axolotl_jax.data_pipeline.regimes import RegimeConfig, sample_observation
from axolotl_jax.errors import InputError
from axolotl_jax.training.config import TrainConfig

INTACT = CloudConfig(
    cut_probability=0, hole_probabilities=(0, 0), underside_probability=0, noise_probability=0, sparse_probability=0
)
CUBE_CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T * 2.0 - 1


@pytest.fixture
def sphere_points(rng):
    points = rng.normal(size=(20_000, 3)).astype(np.float32)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("overrides", "expected_fraction"),
    [
        ({}, 1),
        # The area of a spherical cap is proportional to its height.
        ({"cut_probability": 1, "retained_extent": (0.6, 0.6)}, 0.6),
        ({"hole_probabilities": (1, 0), "max_hole_count": 1, "hole_radii": (0.8, 0.8)}, 1 - 0.8**2 / 4),
        ({"sparse_probability": 1, "sparse_point_counts": (2000, 2000)}, 0.1),
    ],
)
def test_sample_partial_cloud_retains_expected_area(rng, sphere_points, overrides, expected_fraction):
    actual = sample_partial_cloud(rng, sphere_points, sphere_points, replace(INTACT, **overrides))
    assert len(actual) / len(sphere_points) == pytest.approx(expected_fraction, abs=0.01)


def test_clouds_regime_has_no_views_and_no_view_corruptions(rng, sphere_points):
    augmented = AugmentedObject({}, None, sphere_points, sphere_points, None)
    config = RegimeConfig(
        0, 0, 0, clouds=1, partial_clouds=INTACT, views_alone_share=1, faults=CorruptionConfig(noisy=1)
    )
    observation = sample_observation(rng, augmented, 6, config)
    assert observation.view_count == 0
    np.testing.assert_array_equal(observation.points, sphere_points)


def test_wide_placement_stays_in_cube_and_exceeds_loose_shift(rng):
    frames = [sample_placement(rng, CUBE_CORNERS, 0, PlacementConfig(2, wide_probability=1)) for _ in range(50)]
    corners = np.stack([frame.to_model(CUBE_CORNERS) for frame in frames])
    assert all(0.42 <= frame.scale <= 0.85 for frame in frames)
    assert abs(corners).max() <= 1
    assert abs(corners.mean(1)).max() > 0.4


def test_placements_without_wide_probability_match_release(rng):
    config = PlacementConfig(8, 0.3, 0.12, 0.5)
    actual = [sample_placement(rng, CUBE_CORNERS, 0, config).scale for _ in range(4)]
    assert actual == pytest.approx([0.8185626, 1.0, 1.0, 1.0])
    assert config.cache_key_values == (8, 0.3, 0.12, 0.5)
    assert replace(config, wide_probability=0.1).cache_key_values != config.cache_key_values


@pytest.mark.parametrize(
    ("field_name", "text"),
    [
        ("prepare.camera_distances", "(8, 3)"),
        ("regimes.dropout_threshold", "(0.8, 0.3)"),
        ("regimes.edit_box_side", "(1, 0.3)"),
        ("regimes.faults.point_counts", "(100, 10)"),
        ("regimes.masks.strokes", "(3, 1)"),
        ("regimes.partial_clouds.hole_radii", "(0.4, 0.1)"),
    ],
)
def test_load_config_rejects_range_with_minimum_above_maximum(field_name, text):
    with pytest.raises(InputError, match=f"{field_name.rpartition('.')[2]}.* min <= max"):
        load_config(TrainConfig, "tiny", {field_name: text})
