"""Signed distance grids, connected components and surface sampling."""

import numpy as np
import pytest
import trimesh

from axolotl_jax.mesh.components import count_open_edges, find_outer_faces
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.sdf import compute_sdf_grid

SPHERE = trimesh.creation.icosphere(3).triangles


def extract_trimesh(sdf_grid):
    return trimesh.Trimesh(**trimesh.triangles.to_kwargs(sdf_grid.extract_triangles()))


def test_sdf_grid_ignores_flipped_and_interior_faces(rng):
    flipped_sphere = np.where(rng.random((len(SPHERE), 1, 1)) < 0.5, SPHERE, SPHERE[:, ::-1])
    sdf_grid = compute_sdf_grid(np.concatenate([flipped_sphere, SPHERE * 0.5]), 64)
    mesh = extract_trimesh(sdf_grid)
    assert mesh.is_watertight
    assert mesh.body_count == 1
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * (1 + sdf_grid.surface_offset) ** 3, rel=0.02)


def test_sdf_grid_preserves_separate_components_and_open_sheets():
    sheet = np.array([[[-1, 0.51, -1], [1, 0.51, -1], [0, 0.51, 1]]])
    triangles = np.concatenate([sheet, SPHERE * 0.2 - 0.6, SPHERE * 0.2 + [0.6, -0.6, 0]])
    mesh = extract_trimesh(compute_sdf_grid(triangles, 64))
    assert mesh.is_watertight
    assert mesh.body_count == 3


@pytest.mark.parametrize(("hole_radius", "expect_sealed"), [(0.03, True), (0.3, False)])
def test_sdf_grid_seals_only_small_holes(hole_radius, expect_sealed):
    sphere = trimesh.creation.icosphere(5).triangles
    keep_mask = np.linalg.norm(sphere.mean(1) - [0, 1, 0], axis=1) > hole_radius
    sdf_grid = compute_sdf_grid(sphere[keep_mask] * 0.999, 192)
    is_inside = sdf_grid.sample_sdf(np.array([[0, 0, 0], [0.97, 0, 0], [0, 1.02, 0]])) > 0
    assert is_inside.tolist() == [expect_sealed, expect_sealed, False]


def test_find_outer_faces_keeps_detached_components():
    body = trimesh.creation.box([2, 0.6, 0.8]).triangles
    wheels = [
        trimesh.creation.cylinder(0.25, 0.1).triangles + np.array([x, -0.4, z])
        for x in (-0.6, 0.6)
        for z in (-0.55, 0.55)
    ]
    enclosed_sphere = SPHERE * 0.2
    triangles = np.concatenate([body, *wheels, enclosed_sphere])
    keep_mask = find_outer_faces(triangles)
    np.testing.assert_array_equal(keep_mask, np.arange(len(triangles)) < len(triangles) - len(enclosed_sphere))
    mesh = extract_trimesh(compute_sdf_grid(triangles[keep_mask], 64))
    assert mesh.is_watertight
    assert mesh.body_count == 5


def test_find_outer_faces_removes_only_enclosed_components():
    components = [SPHERE * 50, SPHERE * 20, SPHERE * 20 + [50, 0, 0], SPHERE * 5 + [0, 70, 0]]
    keep_masks = find_outer_faces(np.concatenate(components)).reshape(4, -1)
    np.testing.assert_array_equal(keep_masks.mean(1), [1, 0, 1, 1])


def test_sample_surface_is_uniform_by_area(rng):
    points, normals, _ = sample_surface(rng, trimesh.creation.box([2, 4, 6]).triangles, 50_000)
    np.testing.assert_allclose(abs(normals).mean(0), np.array([24, 12, 8]) / 44, atol=0.01)
    np.testing.assert_allclose((points * normals).sum(1), abs(normals) @ [1, 2, 3])
    np.testing.assert_allclose(points[:5000].mean(0), 0, atol=0.1)


def test_count_open_edges_counts_boundary_of_missing_face():
    faces = np.asarray(trimesh.creation.box().faces)
    assert count_open_edges(faces) == 0
    assert count_open_edges(faces[1:]) == 3
