"""Pinhole cameras and frames."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import (
    back_project_depth,
    compute_patch_directions,
    compute_plucker_rays,
    look_at,
    project_points,
    sample_trellis_cameras,
)


def test_project_points_inverts_back_project_depth(rng):
    camera = sample_trellis_cameras(rng, 5, 8)[3]
    depth = rng.uniform(1, 5, (6, 8))
    actual_pixels, actual_depths = project_points(camera, back_project_depth(camera, depth))
    expected_pixels = np.indices((6, 8))[::-1].reshape(2, -1).T + 0.5
    np.testing.assert_allclose(actual_pixels, expected_pixels, atol=1e-4)
    np.testing.assert_allclose(actual_depths, depth.ravel(), atol=1e-5)


def test_plucker_rays_have_same_moment_at_every_depth(rng):
    camera = sample_trellis_cameras(rng, 5, 8)[1]
    rays = compute_plucker_rays(camera, compute_patch_directions(camera.intrinsics, 8, 8, patch_size=1))
    moments, directions = np.split(np.asarray(rays).reshape(-1, 6), 2, 1)
    points_on_rays = back_project_depth(camera, rng.uniform(1, 5, (8, 8)))
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(moments, np.cross(points_on_rays, directions), atol=1e-5)


def test_sample_trellis_cameras_matches_trellis_distribution(rng):
    cameras = sample_trellis_cameras(rng, 150, 512)
    np.testing.assert_allclose(cameras.intrinsics, [[703.35, 703.35, 256, 256]] * 150, atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(cameras.centers, axis=1), 4, atol=1e-5)
    assert (cameras.centers[:, 1] < 0).sum() in (37, 38)
    assert (cameras.rotations[:, 1, 1] < 0).all()  # The image's y axis points down in the world.


def test_look_at_returns_valid_rotation_when_directly_above_target():
    rotation = look_at(np.array([[0.0, 4, 0]]), np.zeros((1, 3)), 8).rotations[0]
    assert np.linalg.det(rotation) == pytest.approx(1)


def test_frame_preserves_projections(rng):
    points = rng.normal(size=(100, 3)) * 0.3
    frame = Frame.from_bounding_box(points, Rotation.random(random_state=1).as_matrix())
    camera = sample_trellis_cameras(rng, 3, 64)[0]
    assert np.ptp(frame.to_model(points), axis=0).max() == pytest.approx(2)
    expected_pixels, world_depths = project_points(camera, points)
    actual_pixels, model_depths = project_points(frame.cameras_to_model(camera), frame.to_model(points))
    np.testing.assert_allclose(actual_pixels, expected_pixels, atol=1e-3)
    np.testing.assert_allclose(model_depths, world_depths * frame.scale, rtol=1e-5)


def test_frame_keeps_precision_far_from_origin(rng):
    points = rng.normal(size=(100, 3)) * 0.3
    frame = Frame.from_bounding_box(points + 5e6)
    model_points = frame.to_model(points + 5e6).astype(np.float32)
    np.testing.assert_allclose(frame.to_world(model_points) - 5e6, points, atol=1e-6)
    np.testing.assert_allclose(frame.inverse().to_model(model_points) - 5e6, points, atol=1e-6)
