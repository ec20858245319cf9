"""Sample averaging, smoothing and tunnel filling, on analytic fields."""

from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
from scipy import ndimage

from axolotl_jax.completion.constraints import FieldConstraints
from axolotl_jax.completion.correction import correct_fine_features
from axolotl_jax.completion.pipeline import CompletionStages
from axolotl_jax.completion.smoothing import (
    ENSEMBLE_TRANSFORMS,
    TransformedSample,
    average_samples,
    smooth_unobserved_field,
)
from axolotl_jax.completion.tunnels import fill_narrow_tunnels
from axolotl_jax.geometry.isosurface import FieldGrid
from axolotl_jax.geometry.marching_cubes import (
    compute_euler_characteristics,
    extract_closed_surface,
    find_surface_cells,
    get_corner_values,
)
from axolotl_jax.models.variants import NANO
from axolotl_jax.observation import Observation

TRUNCATION = 0.12
BOUND = 1.06


def make_grid(sdf_fn, resolution=48):
    positions = np.moveaxis(np.mgrid[(slice(-BOUND, BOUND, (resolution + 1) * 1j),) * 3], 0, -1)
    return FieldGrid((sdf_fn(positions) / TRUNCATION).clip(-1, 1).astype(np.float32), BOUND)


def extract_mesh(grid):
    return trimesh.Trimesh(*extract_closed_surface(grid.values, grid.cell_size, -grid.bound), process=False)


def make_sphere_grid(center, radius, resolution):
    return make_grid(lambda points: radius - np.linalg.norm(points - center, axis=-1), resolution)


def make_drilled_box_grid(hole_radius):
    def compute_sdf(points):
        return np.minimum(0.3 - abs(points).max(-1), np.linalg.norm(points[..., :2], axis=-1) - hole_radius)

    return make_grid(compute_sdf, 96)


def make_constant_predicate(value):
    return lambda points: np.full(len(points), value)


def test_average_samples_maps_each_sample_back_and_averages():
    center = np.array([0.3, 0.1, -0.2])

    def make_sample(transform):
        grid = make_sphere_grid(transform.to_model(center), 0.44, 24)
        return TransformedSample(transform, SimpleNamespace(compute_grid={24: grid}.get))

    mesh = extract_mesh(average_samples(make_sphere_grid(center, 0.4, 48), list(map(make_sample, ENSEMBLE_TRANSFORMS))))
    np.testing.assert_allclose(np.linalg.norm(mesh.vertices - center, axis=1), 0.43, atol=0.004)


def test_smoothing_removes_high_frequencies_only_far_from_points():
    grid = make_grid(lambda points: 0.6 + 0.02 * np.sin(30 * points[..., 0]) - np.linalg.norm(points, axis=-1))
    vertices = extract_mesh(grid).vertices
    actual = smooth_unobserved_field(grid, vertices[vertices[:, 2] > 0], 0.065)
    np.testing.assert_allclose(actual(vertices[vertices[:, 2] > 0]), 0, atol=0.01)
    smoothed_vertices = extract_mesh(actual).vertices
    radii = np.linalg.norm(smoothed_vertices[smoothed_vertices[:, 2] < -0.3], axis=1)
    assert radii.std() < 0.4 * np.linalg.norm(vertices, axis=1).std()
    assert radii.mean() == pytest.approx(0.6, abs=0.003)


def test_smoothing_preserves_thin_wall():
    grid = make_grid(lambda points: 0.03 - abs(np.linalg.norm(points, axis=-1) - 0.6))
    actual = extract_mesh(smooth_unobserved_field(grid, np.zeros((0, 3)), 0.065))
    assert actual.euler_number == 4
    assert actual.volume > 0.65 * extract_mesh(grid).volume


@pytest.mark.parametrize("rod_radius", [0.03, 0.04, 0.05])
def test_smoothing_preserves_thin_rod(rod_radius):
    def compute_sdf(points):
        rod_sdf = np.minimum(rod_radius - np.linalg.norm(points[..., :2], axis=-1), 0.9 - abs(points[..., 2]))
        return np.maximum(rod_sdf, 0.3 - np.linalg.norm(points, axis=-1))

    actual = extract_mesh(smooth_unobserved_field(make_grid(compute_sdf), np.zeros((0, 3)), 0.065))
    assert actual.body_count == 1
    assert actual.extents[2] > 1.6


def test_ensemble_does_not_transform_images_without_cameras(monkeypatch):
    monkeypatch.setattr(CompletionStages, "sample_latents", lambda _, observation: observation)
    observation = Observation(images=np.zeros((1, 8, 8, 3), np.uint8), labels=np.ones((1, 8, 8), np.uint8))
    rotations = [sample.transform.rotation for sample in CompletionStages(NANO, {}, 0).sample_ensemble(observation)]
    np.testing.assert_array_equal(rotations, [np.eye(3)] * 3)


def test_euler_characteristics_sum_to_that_of_extracted_mesh(rng):
    values = np.pad(ndimage.gaussian_filter(rng.normal(size=(14, 14, 14)), 0.6), 1, constant_values=-1)
    actual = compute_euler_characteristics(get_corner_values(values > 0, find_surface_cells(values))).sum()
    assert actual == extract_mesh(FieldGrid(values, 1)).euler_number


@pytest.mark.parametrize(
    ("hole_radius", "is_known_empty", "expected_genus"), [(0.015, False, 0), (0.015, True, 1), (0.1, False, 1)]
)
def test_fill_narrow_tunnels_fills_only_narrow_unknown_hole(hole_radius, is_known_empty, expected_genus):
    actual = fill_narrow_tunnels(make_drilled_box_grid(hole_radius), make_constant_predicate(is_known_empty))
    assert extract_mesh(actual).euler_number == 2 - 2 * expected_genus


@pytest.mark.parametrize(("observed_radius", "expected_surface_count"), [(0, 2), (0.1, 1)])
def test_fill_narrow_tunnels_seals_only_unobserved_cavity(observed_radius, expected_surface_count):
    def compute_sdf(points):
        hole_sdf = np.maximum(np.linalg.norm(points[..., :2], axis=-1) - 0.015, -points[..., 2])
        return np.minimum(0.05 - abs(np.linalg.norm(points, axis=-1) - 0.3), hole_sdf)

    actual = fill_narrow_tunnels(
        make_grid(compute_sdf, 96), lambda points: np.linalg.norm(points, axis=1) < observed_radius
    )
    assert extract_mesh(actual).body_count == expected_surface_count


def test_fill_narrow_tunnels_does_not_join_adjacent_parts():
    grid = make_grid(lambda points: np.minimum(0.3 - abs(points).max(-1), abs(points[..., 0]) - 0.015), 96)
    np.testing.assert_array_equal(fill_narrow_tunnels(grid, make_constant_predicate(False)).values, grid.values)


@pytest.mark.parametrize(("noise_std", "expected_genus"), [(0, 1), (0.005, 0)])
def test_correct_fine_features_keeps_narrow_hole_only_in_clean_points(rng, noise_std, expected_genus):
    grid = make_drilled_box_grid(0.015)
    points = trimesh.sample.sample_surface(extract_mesh(grid), 20_000, seed=0)[0]
    points = np.float32(points + rng.normal(0, noise_std, points.shape))
    observation = Observation(points=points)
    constraints = FieldConstraints.from_observation(rng, observation, np.zeros((0, 3)))
    actual = correct_fine_features(grid, constraints, observation, points, TRUNCATION)
    assert extract_mesh(actual).euler_number == 2 - 2 * expected_genus
