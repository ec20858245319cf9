import numpy as np
from scipy.spatial.transform import Rotation

from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.geometry import Cameras
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.observation import OBJECT
from axolotl_jax.observation.rectification import ViewImages, rectify_view
from axolotl_jax.rendering import render_mesh


def test_rectify_view_matches_upright_render_for_rolled_off_center_camera():
    mesh = make_demo_mesh()
    centers = np.array([[3.0, 2.0, 4.0]])
    cameras = look_at(centers, np.array([[0.4, -0.2, 0]]), 400)
    cameras.poses[0, :3, :3] = cameras.rotations[0] @ Rotation.from_euler("z", 70, degrees=True).as_matrix()
    cameras = Cameras(cameras.intrinsics * [0.7, 0.7, 1, 1], cameras.poses)
    (image,), (depth,) = render_mesh(mesh, cameras, 400)

    actual, rectified_camera = rectify_view(ViewImages(image, (depth > 0).astype(np.uint8), depth), cameras[0], 96)

    (expected_image,), (expected_depth,) = render_mesh(mesh, look_at(centers, np.zeros((1, 3)), 96), 96)
    intersection = (actual.labels == OBJECT) & (expected_depth > 0)
    union = (actual.labels == OBJECT) | (expected_depth > 0)
    assert intersection.sum() > 0.97 * union.sum()
    assert np.median(abs(actual.depth - expected_depth)[intersection]) < 0.005
    assert np.median(abs(actual.image.astype(int) - expected_image)[intersection]) < 30
    np.testing.assert_allclose(rectified_camera.centers, centers[0])
