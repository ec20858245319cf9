"""Symmetry detection, mirrored views and field correction, on unions of spheres."""

import numpy as np
import pytest
import trimesh

from axolotl_jax.completion.constraints import FieldConstraints
from axolotl_jax.completion.correction import correct_field
from axolotl_jax.completion.symmetry import find_symmetries
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import back_project_depth, look_at
from axolotl_jax.geometry.isosurface import FieldGrid
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import Observation
from axolotl_jax.rendering import render_mesh

# Each row is a center and a radius. The only mirror plane is x = 0.
SYMMETRIC_SPHERES = np.array([[0, 0.1, -0.2, 0.55], [-0.55, -0.3, 0.35, 0.3], [0.55, -0.3, 0.35, 0.3]])
ASYMMETRIC_SPHERES = np.array([*SYMMETRIC_SPHERES[:2], [0.6, 0.5, 0.2, 0.4]])


def make_field_grid(spheres, frame):
    """Returns the truncated SDF, positive inside, of `spheres` placed by `frame`."""

    def evaluate_field(points):
        sdf = spheres[:, 3] - np.linalg.norm(frame.to_model(points)[:, None] - spheres[:, :3], axis=-1)
        return (sdf.max(1) / 0.12).clip(-1, 1)

    return FieldGrid.from_field(evaluate_field, 48, 1.06)


def render_spheres(spheres, frame):
    """Returns an unoccluded single-view observation of `spheres` placed by `frame`."""
    triangles = np.concatenate([trimesh.creation.icosphere(3, sphere[3]).triangles + sphere[:3] for sphere in spheres])
    cameras = look_at(np.array([[1.5, 1.5, 3.4]]), np.zeros((1, 3)), 256)
    renders = render_mesh(TexturedMesh.from_triangles(frame.to_world(triangles)), cameras, 256)
    return Observation.from_renders(renders, cameras, np.zeros((1, 256, 256), bool))


def find_sphere_symmetries(rng, spheres, frame):
    observation = render_spheres(spheres, frame)
    points = rng.permutation(observation.points)
    return find_symmetries(observation, make_field_grid(spheres, frame), points, is_exact_frame=False)


@pytest.fixture(params=[0, 0.5])
def frame(request):
    """An off-center frame, rotated about +Y by the parameter in radians."""
    rotation = trimesh.transformations.rotation_matrix(request.param, [0, 1, 0])[:3, :3]
    return Frame(np.array([0.1, 0, -0.05]), 1.0, rotation)


def test_find_symmetries_locates_mirror_plane(rng, frame):
    (reflection,) = find_sphere_symmetries(rng, SYMMETRIC_SPHERES, frame)
    centers = frame.to_world(SYMMETRIC_SPHERES[:, :3])
    np.testing.assert_allclose(reflection.to_model(centers), centers[[0, 2, 1]], atol=0.03)


def test_find_symmetries_rejects_asymmetric_shape(rng, frame):
    assert not find_sphere_symmetries(rng, ASYMMETRIC_SPHERES, frame)


def test_mirrored_view_back_projects_to_reflected_points():
    observation = render_spheres(SYMMETRIC_SPHERES, Frame())
    reflection = Frame(np.array([0.2, 0, 0]), 1.0, np.diag([-1.0, 1, 1]))
    mirrored_observation = observation.add_mirrored_views([reflection])
    assert np.linalg.det(mirrored_observation.cameras.rotations[1]) == pytest.approx(1)
    actual = back_project_depth(mirrored_observation.cameras[1], mirrored_observation.depths[1]).mean(0)
    expected = observation.points.mean(0) * [-1, 1, 1] + [0.2, 0, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_correct_field_adds_missing_sphere_without_changing_far_side(rng):
    grid = make_field_grid(SYMMETRIC_SPHERES[:2], Frame())
    observation = render_spheres(SYMMETRIC_SPHERES, Frame())
    constraints = FieldConstraints.from_observation(rng, observation, grid.get_node_positions(grid.values > -0.6))
    corrected_grid = correct_field(grid, constraints, (0.08, 0.05, 0.03, 0.03))
    assert (abs(grid(constraints.surface)) < 0.15).mean() < 0.85
    assert (abs(corrected_grid(constraints.surface)) < 0.15).mean() > 0.97
    np.testing.assert_array_equal(corrected_grid.values[:, :, :6], grid.values[:, :, :6])


@pytest.mark.parametrize(("third_sphere", "expected_count"), [(SYMMETRIC_SPHERES[2], 1), ([0.6, 0.5, 0.2, 0.4], 0)])
def test_find_symmetries_works_without_cameras(rng, third_sphere, expected_count):
    spheres = np.array([*SYMMETRIC_SPHERES[:2], third_sphere])
    points = rng.permutation(render_spheres(spheres, Frame()).points)
    actual = find_symmetries(Observation(points=points), make_field_grid(spheres, Frame()), points, False)
    assert len(actual) == expected_count
