"""The last stages of completion on analytic shapes: point statistics, thin shells, components and surface fitting."""

import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree

from axolotl_jax.completion.correction import enclose_thin_structures
from axolotl_jax.completion.meshing import extract_grid_mesh
from axolotl_jax.completion.point_statistics import PointStatistics
from axolotl_jax.completion.surface_fitting import fit_surface
from axolotl_jax.geometry.isosurface import FieldGrid
from axolotl_jax.mesh.subdivision import split_edges

TRUNCATION = 0.12


def sample_directions(rng, count):
    vectors = rng.normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def make_grid(sdf_fn):
    return FieldGrid.from_field(lambda points: (sdf_fn(points) / TRUNCATION).clip(-1, 1), 96, 1.06)


def compute_radii(vertices):
    return np.linalg.norm(vertices, axis=1)


@pytest.fixture(scope="module")
def sphere():
    mesh = trimesh.creation.icosphere(4, 0.3)
    return np.array(mesh.vertices), np.array(mesh.faces)


def test_split_edges_preserves_surface(rng, sphere):
    vertices, faces = sphere
    actual = trimesh.Trimesh(*split_edges(vertices, faces, rng.random(len(vertices)) < 0.2), process=False)
    assert len(faces) < len(actual.faces) < 4 * len(faces)
    assert actual.is_watertight
    assert actual.is_winding_consistent
    assert actual.volume == pytest.approx(trimesh.Trimesh(vertices, faces).volume)


@pytest.mark.parametrize("noise_std", [0.002, 0.006])
def test_point_statistics_estimate_spacing_and_noise(rng, noise_std):
    points = 0.5 * sample_directions(rng, 10_000) + rng.normal(0, noise_std, (10_000, 3))
    actual = PointStatistics.from_tree(cKDTree(points))
    assert actual.spacing == pytest.approx(np.sqrt(np.pi / 10_000), rel=0.1)
    assert actual.noise_std == pytest.approx(noise_std, rel=0.2)


def test_point_statistics_do_not_count_thin_wall_as_noise(rng):
    points = sample_directions(rng, 10_000) * rng.choice([0.48, 0.5], (10_000, 1))
    assert PointStatistics.from_tree(cKDTree(points)).noise_std < 0.001


def test_fit_surface_subdivides_only_where_points_have_detail(rng, sphere):
    def compute_expected_radii(directions):
        return 0.31 + 0.006 * np.sin(40 * directions[:, 0]) * (directions[:, 2] > 0)

    directions = sample_directions(rng, 30_000)
    vertices, faces = fit_surface(*sphere, directions * compute_expected_radii(directions)[:, None], False)
    radii = compute_radii(vertices)
    assert np.quantile(abs(radii - compute_expected_radii(vertices / radii[:, None])), 0.9) < 0.002
    new_vertices = vertices[len(sphere[0]) :]
    assert len(new_vertices) > 100
    assert new_vertices[:, 2].min() > -0.05
    assert trimesh.Trimesh(vertices, faces, process=False).is_watertight


def test_fit_surface_averages_noise(rng, sphere):
    points = 0.31 * sample_directions(rng, 10_000) + rng.normal(0, 0.008, (10_000, 3))
    vertices, _ = fit_surface(*sphere, points, False)
    assert abs(compute_radii(vertices) - 0.31).mean() < 0.0015


def test_fit_surface_smooths_unobserved_side_without_shrinking_it(rng, sphere):
    vertices, faces = sphere
    rough_vertices = vertices * rng.uniform(0.99, 1.01, (len(vertices), 1))
    points = 0.3 * sample_directions(rng, 10_000)
    actual, _ = fit_surface(rough_vertices, faces, points[points[:, 2] > 0], False)
    unobserved_radii = compute_radii(actual[actual[:, 2] < -0.1])
    assert unobserved_radii.std() < 0.5 * compute_radii(rough_vertices).std()
    assert unobserved_radii.mean() == pytest.approx(0.3, abs=0.001)


def test_thin_wall_missing_from_field_is_fitted_on_both_sides(rng):
    points = rng.uniform(-0.3, 0.3, (12_000, 3))
    points[:, 2] = 0.004 + rng.choice([-0.007, 0.007], len(points))
    empty_grid = make_grid(lambda points: -compute_radii(points) - 0.05)
    grid = enclose_thin_structures(empty_grid, points, PointStatistics(0.008, 0), TRUNCATION)
    mesh = trimesh.Trimesh(*fit_surface(*extract_grid_mesh(grid, points), points, False), process=False)
    assert mesh.euler_number == 2
    is_interior = abs(mesh.vertices[:, :2]).max(1) < 0.25
    expected_heights = 0.004 + 0.007 * np.sign(mesh.vertex_normals[:, 2])
    assert np.quantile(abs(mesh.vertices[:, 2] - expected_heights)[is_interior], 0.95) < 0.002


def test_enclose_thin_structures_ignores_noisy_points_in_front_of_solid(rng):
    grid = make_grid(lambda points: 0.3 - compute_radii(points))
    points = 0.33 * sample_directions(rng, 10_000)
    noisy_grid = enclose_thin_structures(grid, points, PointStatistics(0.012, 0.005), TRUNCATION)
    np.testing.assert_array_equal(noisy_grid.values, grid.values)
    clean_grid = enclose_thin_structures(grid, points, PointStatistics(0.012, 0), TRUNCATION)
    assert (clean_grid.values > 0).sum() > 1.3 * (grid.values > 0).sum()


def test_extract_grid_mesh_keeps_only_supported_components(rng):
    centers = np.array([[0, 0, 0], [0.7, 0, 0], [-0.7, 0, 0]])
    radii = np.array([0.4, 0.2, 0.06])
    grid = make_grid(lambda points: (radii - np.linalg.norm(points[:, None] - centers, axis=-1)).max(1))
    points = np.concatenate([centers[index] + radii[index] * sample_directions(rng, 200) for index in (0, 2)])
    vertices, _ = extract_grid_mesh(grid, points)
    np.testing.assert_allclose([vertices[:, 0].min(), vertices[:, 0].max()], [-0.76, 0.4], atol=0.01)
