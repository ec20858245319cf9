"""The nerfstudio directories that `axolotl observe` writes."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image

import axolotl_jax as ax
from axolotl_jax.geometry.cameras import back_project_depth


@pytest.mark.parametrize("radius", [0.002, 1, 500])
def test_observe_writes_depth_in_world_frame_of_mesh(run_cli, tmp_path, radius):
    center = np.array([3, -2, 7]) * radius
    trimesh.creation.icosphere(4, radius).apply_translation(center).export(tmp_path / "sphere.ply")
    run_cli("observe", tmp_path / "sphere.ply", "-o", tmp_path / "capture", "--views", 2, "--size", 64)
    for view in ax.read(tmp_path / "capture").views:
        distances = np.linalg.norm(back_project_depth(view.camera, view.load().depth) - center, axis=1)
        assert len(distances) > 100
        np.testing.assert_allclose(distances, radius, rtol=3e-3)


def test_observe_writes_poses_in_opengl_axes(run_cli, mesh_directory, tmp_path):
    run_cli("observe", mesh_directory / "ball.ply", "-o", tmp_path, "--views", 1, "--size", 64, "--centred")
    pose = np.array(json.loads((tmp_path / "transforms.json").read_text())["frames"][0]["transform_matrix"])
    np.testing.assert_allclose(pose[:3, 2], pose[:3, 3] / 4, atol=1e-5)  # The z axis points away from the object.
    assert pose[1, 1] > 0


@pytest.mark.parametrize("encoding", ["0/1", "RGB", "palette", "16-bit", "alpha"])
def test_view_labels_are_independent_of_mask_encoding(run_cli, mesh_directory, tmp_path, encoding):
    run_cli("observe", mesh_directory / "ring.obj", "-o", tmp_path, "--views", 1, "--size", 64)
    view = ax.read(tmp_path).views[0]
    expected = view.load().labels
    mask_path = tmp_path / "masks" / "000.png"
    mask = np.array(Image.open(mask_path))
    encoded_masks = {
        "0/1": Image.fromarray(mask // 255),
        "RGB": Image.fromarray(mask).convert("RGB"),
        "palette": Image.fromarray(mask).convert("RGB").quantize(2),
        "16-bit": Image.fromarray(mask.astype(np.uint16) * 257),
        "alpha": Image.fromarray(np.stack([np.zeros_like(mask), mask], -1)),
    }
    encoded_masks[encoding].save(mask_path)
    np.testing.assert_array_equal(view.load().labels, expected)
