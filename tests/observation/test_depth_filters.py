import numpy as np
import pytest
import trimesh

from axolotl_jax.eval.protocol import Scenario, degrade_observation, render_observation
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation.depth_filters import denoise_depth, find_flying_pixels

SPHERE_RADIUS = 0.7
FOCAL_LENGTH = 350
THIN_COLUMNS = slice(30, 32)


@pytest.fixture(scope="module")
def sphere_observation():
    mesh = TexturedMesh.from_triangles(trimesh.creation.icosphere(3, SPHERE_RADIUS).triangles)
    return render_observation(np.random.default_rng(0), mesh, Scenario(6, occluders=0), 256)[0]


@pytest.fixture
def detailed_depth():
    """A sinusoidal surface, with a structure two pixels wide in front of it."""
    depth = 4 + 0.03 * np.prod(np.sin(np.indices((64, 64)) * np.pi / 10), 0)
    depth[:, THIN_COLUMNS] = 3
    return depth


def compute_surface_errors(observation):
    return abs(np.linalg.norm(observation.points, axis=1) - SPHERE_RADIUS)


@pytest.mark.parametrize("corruption", [{"depth_noise": 0.01, "outlier_share": 0.02}, {"outlier_share": 0.02}])
def test_denoise_depths_reduces_surface_error(rng, sphere_observation, corruption):
    noisy_observation = degrade_observation(rng, sphere_observation, Scenario(6, **corruption))
    noisy_errors = compute_surface_errors(noisy_observation)
    denoised_errors = compute_surface_errors(noisy_observation.denoise_depths())
    assert denoised_errors.mean() < 0.5 * noisy_errors.mean()
    assert (denoised_errors > 0.1).mean() < 0.1 * (noisy_errors > 0.1).mean()


def test_denoise_depths_preserves_clean_depth(sphere_observation):
    changed_pixel_count = (sphere_observation.denoise_depths().depths != sphere_observation.depths).sum()
    assert changed_pixel_count < 1e-3 * sphere_observation.point_count


def test_denoise_depths_preserves_sparse_depth(rng, sphere_observation):
    sparse_observation = degrade_observation(rng, sphere_observation, Scenario(6, most_points=256))
    np.testing.assert_array_equal(sparse_observation.denoise_depths().points, sparse_observation.points)


def test_denoise_depth_preserves_smooth_detail(detailed_depth):
    np.testing.assert_array_equal(denoise_depth(detailed_depth, FOCAL_LENGTH), detailed_depth)


def test_denoise_depth_preserves_thin_structure_when_smoothing(rng, detailed_depth):
    noisy_depth = detailed_depth + rng.normal(0, 0.01, detailed_depth.shape)
    errors = abs(denoise_depth(noisy_depth, FOCAL_LENGTH) - detailed_depth)
    assert errors[:, THIN_COLUMNS].max() < 0.05
    assert errors.mean() < 0.7 * abs(noisy_depth - detailed_depth).mean()


def test_find_flying_pixels_flags_depth_edges_only():
    # A depth edge with two interpolated pixels, then a long slope.
    row = np.float32([1, 1, 1, 1.3, 1.7, 2, 2, 2, 2.2, 2.4, 2.6, 2.8, 3, 3.2, 3.4, 3.4])
    depth = np.tile(row, (3, 1))
    assert np.flatnonzero(find_flying_pixels(depth, 500)[1]).tolist() == [3, 4]
    assert np.flatnonzero(find_flying_pixels(depth.T, 500)[:, 1]).tolist() == [3, 4]
