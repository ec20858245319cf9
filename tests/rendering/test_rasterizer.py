"""Rasterization and shading of meshes."""

import numpy as np
import trimesh

from axolotl_jax.geometry import Cameras
from axolotl_jax.geometry.cameras import back_project_depth, look_at, sample_trellis_cameras
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering import render_mesh
from axolotl_jax.rendering.rasterizer import rasterize_triangles


def test_rasterize_triangles_returns_nearest_face_without_cracks(rng):
    triangles = trimesh.creation.icosphere(5).triangles  # two batches of faces
    cameras = sample_trellis_cameras(rng, 2, 100)
    depths, face_indices = map(np.stack, zip(*rasterize_triangles(triangles, cameras, 100, 100), strict=True))

    points = back_project_depth(cameras[1], depths[1])
    face_centroids = triangles[face_indices[1][face_indices[1] >= 0]].mean(1)
    assert abs(np.linalg.norm(points, axis=1) - 1).max() < 1e-3
    assert np.linalg.norm(points - face_centroids, axis=1).max() < 0.03
    assert (points @ cameras.centers[1] > 0.99).all()  # Every point is on the side that faces the camera.

    silhouette_radius = cameras.intrinsics[0, 0] / np.sqrt(15)
    pixel_radii = np.hypot(*(np.indices((100, 100)) - 49.5))
    assert (depths[:, pixel_radii < silhouette_radius - 0.1] > 0).all()
    assert (face_indices[:, pixel_radii > silhouette_radius + 0.1] == -1).all()


def test_rasterize_triangles_handles_faces_that_extend_behind_camera():
    poses = look_at(np.array([[0.1, 0.2, 0.3]]), np.ones((1, 3)), 8).poses
    cameras = Cameras(np.array([[10.0, 10, 22, 15]]), poses)
    depth, _ = next(rasterize_triangles(trimesh.creation.box([2, 2, 2]).triangles, cameras, 30, 45))
    assert (depth > 0).all()
    np.testing.assert_allclose(abs(back_project_depth(cameras[0], depth)).max(1), 1, atol=1e-4)


def test_render_mesh_preserves_texture_orientation():
    square = np.array([[[-1, -1], [1, -1], [1, 1]], [[-1, -1], [1, 1], [-1, 1]]], float)
    texture = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
    mesh = TexturedMesh(
        triangles=np.pad(square, ((0, 0), (0, 0), (0, 1))),
        colors=np.ones((2, 3, 3)),
        uvs=(square + 1) / 2,
        texture_indices=np.zeros(2, int),
        textures=(texture,),
    )
    image = render_mesh(mesh, look_at(np.array([[0.0, 0, 4]]), np.zeros((1, 3)), 32), 32).images[0]
    np.testing.assert_array_equal(image[10:23:12, 10:23:12] > 100, texture > 100)
    assert (image[0] == 255).all()
