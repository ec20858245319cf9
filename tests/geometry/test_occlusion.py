"""Occluders and point visibility."""

import numpy as np
import pytest
import trimesh

from axolotl_jax.geometry.cameras import project_points, sample_trellis_cameras
from axolotl_jax.geometry.occluders import (
    BOX,
    CONE,
    CYLINDER,
    PRIMITIVE_VOLUMES,
    QUADRIC_COEFFICIENTS,
    SPHERE,
    Occluders,
    sample_occluders,
)
from axolotl_jax.geometry.visibility import compute_point_visibility
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.rendering.rasterizer import rasterize_triangles

PRIMITIVE_TRIANGLES = {
    BOX: trimesh.creation.box([2, 2, 2]).triangles,
    SPHERE: trimesh.creation.icosphere(4).triangles,
    CYLINDER: trimesh.creation.cylinder(1, 2, sections=128).triangles[..., [0, 2, 1]],
    CONE: trimesh.creation.cone(1, 2, sections=128).triangles[..., [0, 2, 1]] - [0, 1, 0],
}


@pytest.mark.parametrize("primitive_type", PRIMITIVE_TRIANGLES)
def test_occluder_depths_match_rasterized_mesh(rng, primitive_type):
    cameras = sample_trellis_cameras(rng, 8, 96)
    _, centers, to_local = sample_occluders(rng, rng.uniform(-0.5, 0.5, (99, 3)), 1, (0.9, 1.0))
    actual = Occluders(QUADRIC_COEFFICIENTS[[primitive_type]], centers, to_local).render_depths(cameras, 96)
    triangles = PRIMITIVE_TRIANGLES[primitive_type] @ np.linalg.inv(to_local[0]).T + centers[0]
    expected = np.stack([depth for depth, _ in rasterize_triangles(triangles, cameras, 96, 96)])
    intersection = np.isfinite(actual) & (expected > 0)
    union = np.isfinite(actual) | (expected > 0)
    assert intersection.sum() > 0.99 * union.sum()
    assert np.percentile(abs(actual - expected)[intersection], 99) < 0.01


def test_sample_occluders_places_requested_volume_on_surface(rng):
    half_extents = [1, 0.5, 0.25]  # The box has volume 1.
    surface_points = sample_surface(rng, PRIMITIVE_TRIANGLES[BOX] * half_extents, 20_000).points
    quadrics, centers, to_local = sample_occluders(rng, surface_points, 200, (0.4, 0.4))
    primitive_types = (quadrics[:, None] == QUADRIC_COEFFICIENTS).all(-1).argmax(1)
    assert np.bincount(primitive_types).min() > 30
    np.testing.assert_allclose(PRIMITIVE_VOLUMES[primitive_types] / np.linalg.det(to_local), 0.4**3, rtol=1e-3)
    np.testing.assert_allclose(abs(centers / half_extents).max(1), 1, atol=1e-5)


@pytest.mark.parametrize(("use_rendered_depth", "min_recall"), [(False, 0.5), (True, 0.9)])
def test_point_visibility_matches_ray_casting(rng, use_rendered_depth, min_recall):
    image_size = 512
    cameras = sample_trellis_cameras(rng, 4, image_size)[2:3]
    camera = cameras[0]
    front_center = 0.15 * camera.centers
    sphere = PRIMITIVE_TRIANGLES[SPHERE]
    triangles = np.concatenate([sphere * 0.3 + front_center, sphere * 0.6 - front_center])
    points, normals, _ = sample_surface(rng, triangles, 100_000)
    occlusion_mask = np.zeros((image_size, image_size), bool)
    occlusion_mask[:, :200] = True

    directions = camera.centers - points
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    ray_distances = np.linalg.norm(np.cross(front_center - points, directions), axis=1)
    is_behind_front_sphere = (ray_distances < 0.3) & (points @ front_center < 0.1)
    is_unmasked = np.asarray(project_points(camera, points)[0][:, 0]) >= 200
    expected = ((normals * directions).sum(1) > 0) & ~is_behind_front_sphere & is_unmasked

    depth = next(rasterize_triangles(triangles, cameras, image_size, image_size))[0] if use_rendered_depth else None
    actual = np.asarray(compute_point_visibility(points.T, normals.T, camera, occlusion_mask, depth))
    assert is_unmasked[actual].all()
    assert expected[actual].mean() > 0.99
    assert actual[expected].mean() > min_recall
