"""Distance fields, marching cubes and isosurface extraction."""

import numpy as np
import pytest
import trimesh

from axolotl_jax.errors import NoSurfaceError
from axolotl_jax.geometry.distance_field import compute_distance_field
from axolotl_jax.geometry.isosurface import extract_isosurface
from axolotl_jax.geometry.marching_cubes import find_surface_cells, marching_cubes


def make_sphere_field(center, radius):
    return lambda points: np.clip((radius - np.linalg.norm(points - center, axis=1)) / 0.12, -1, 1)


def test_distance_field_is_exact_up_to_max_distance(rng):
    triangles = rng.uniform(0, 13, (6, 3, 3))
    triangles[0, 2] = triangles[0, :2].mean(0)  # a degenerate triangle
    nodes = np.indices((14,) * 3).reshape(3, -1).T.astype(float)
    closest_points = [
        trimesh.triangles.closest_point(np.tile(triangle, (len(nodes), 1, 1)), nodes) for triangle in triangles
    ]
    expected = np.linalg.norm(closest_points - nodes, axis=-1).min(0).clip(max=2.5)
    actual = compute_distance_field(triangles, 14, 2.5).ravel()
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_marching_cubes_is_watertight_for_random_signs(rng):
    values = np.pad(rng.normal(size=(20,) * 3).round(1), 1, constant_values=-1)  # Rounding produces exact zeros.
    mesh = trimesh.Trimesh(*marching_cubes(values, find_surface_cells(values)))
    assert mesh.is_watertight
    assert mesh.is_winding_consistent
    assert mesh.volume > 0


def test_extract_isosurface_recovers_sphere():
    center = [0.2, 0, -0.1]
    mesh = trimesh.Trimesh(*extract_isosurface(make_sphere_field(center, 0.6), 64, 1.01))
    np.testing.assert_allclose(np.linalg.norm(mesh.vertices - center, axis=1), 0.6, atol=1e-3)
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * 0.6**3, rel=0.01)


def test_extract_isosurface_matches_dense_grid_with_few_queries():
    resolution = 128
    query_counts = []

    def evaluate_field(points):
        query_counts.append(len(points))
        x, y, z = points.T
        central_sphere = make_sphere_field([0, 0, 0], 0.4)(points)
        thin_cylinder = np.minimum(0.012 - np.hypot(x - 0.03, y - 0.03), 0.9 - abs(z)) / 0.12
        small_sphere = make_sphere_field([0.71, 0.69, 0.5], 0.02)(points)  # isolated, and between the coarse nodes
        boundary_sphere = make_sphere_field([-1, 0.6, 0], 0.3)(points)
        return np.maximum.reduce([central_sphere, thin_cylinder, small_sphere, boundary_sphere])

    actual_vertices, actual_faces = extract_isosurface(evaluate_field, resolution, 1.0)
    assert sum(query_counts) < 0.05 * resolution**3

    nodes = np.indices((resolution + 1,) * 3).reshape(3, -1).T * 2 / resolution - 1
    values = np.pad(evaluate_field(nodes.astype(np.float32)).reshape((resolution + 1,) * 3), 1, constant_values=-1)
    grid_vertices, expected_faces = marching_cubes(values, find_surface_cells(values))
    np.testing.assert_allclose(actual_vertices, (grid_vertices - 1) * 2 / resolution - 1, atol=1e-6)
    assert set(map(tuple, actual_faces)) == set(map(tuple, expected_faces))
    mesh = trimesh.Trimesh(actual_vertices, actual_faces)
    assert mesh.is_watertight
    assert mesh.body_count == 3


def test_extract_isosurface_matches_dense_components_for_random_signs(rng):
    """Random signs produce every case of marching cubes, and components without a seed that share cells with others."""
    resolution = 64
    values = np.full((resolution + 1,) * 3, -1, np.float32)
    values[8:32, 8:32, 8:32] = rng.normal(np.linspace(-1.5, 1.5, 24), size=(24,) * 3)

    def evaluate_field(points):
        return values[tuple(np.rint(points + resolution / 2).astype(int).T)]

    def to_triangle_keys(triangles):
        return list(map(tuple, triangles.round(4).reshape(-1, 9)))

    vertices, faces = extract_isosurface(evaluate_field, resolution, resolution / 2)
    actual = set(to_triangle_keys(vertices[faces] + resolution / 2))
    dense_vertices, dense_faces = marching_cubes(values, find_surface_cells(values))
    is_extracted = np.array([key in actual for key in to_triangle_keys(dense_vertices[dense_faces])])
    assert is_extracted.sum() == len(faces)
    assert 0.5 < is_extracted.mean() < 1
    assert not np.isin(dense_faces[is_extracted], dense_faces[~is_extracted]).any()


def test_extract_isosurface_finds_component_between_coarse_nodes_from_seed_points():
    def evaluate_field(points):
        return np.where(np.linalg.norm(points - [0.21, 0.21, 0.21], axis=1) < 0.025, 1.0, -1.0)

    with pytest.raises(NoSurfaceError):
        extract_isosurface(evaluate_field, 128, 1.0)
    seed_points = 0.21 + 0.025 * np.eye(3)
    assert trimesh.Trimesh(*extract_isosurface(evaluate_field, 128, 1.0, seed_points)).is_watertight


@pytest.mark.parametrize(
    ("value", "expected_message"), [(-1, "outside everywhere"), (1, "inside everywhere"), (np.nan, "NaN")]
)
def test_extract_isosurface_rejects_constant_field(value, expected_message):
    with pytest.raises(NoSurfaceError, match=expected_message):
        extract_isosurface(lambda points: np.full(len(points), value), 64, 1.0)
