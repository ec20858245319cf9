import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import trimesh
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

import axolotl_jax as ax
from axolotl_jax.apps import photo
from axolotl_jax.geometry import Cameras
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import OBJECT
from axolotl_jax.rendering import render_mesh
from axolotl_jax.scene import Scene
from axolotl_jax.scene.orientation import make_camera_rotation

VIEW_ANGLES = (50, 25, 10)
FOCAL_LENGTH = 300


class SyntheticPhoto(NamedTuple):
    image_path: Path
    mask_path: Path
    camera_rotation: np.ndarray
    depth: np.ndarray


@pytest.fixture(scope="module")
def box_photo(tmp_path_factory):
    """A render of a 0.2 × 0.4 × 0.3 box, with no ground plane, 12° off the optical axis."""
    directory = tmp_path_factory.mktemp("photo")
    centered_rotation = make_camera_rotation(*VIEW_ANGLES)
    pose = np.eye(4)
    pose[:3, :3] = centered_rotation @ Rotation.from_euler("y", 12, degrees=True).as_matrix()
    pose[:3, 3] = -1.5 * centered_rotation[:, 2]
    cameras = Cameras(np.array([[FOCAL_LENGTH, FOCAL_LENGTH, 128, 128.0]]), pose[None])
    box = TexturedMesh.from_triangles(trimesh.creation.box([0.2, 0.4, 0.3]).triangles)
    (image,), (depth,) = render_mesh(box, cameras, 256)
    Image.fromarray(image).save(directory / "photo.png")
    Image.fromarray(depth > 0).save(directory / "mask.png")
    return SyntheticPhoto(directory / "photo.png", directory / "mask.png", pose[:3, :3], np.where(depth > 0, depth, 5))


@pytest.fixture
def two_view_options(box_photo, tmp_path):
    """Keywords of `read_photo` for an .npz capture whose view 1 has the depth of `box_photo`."""
    intrinsics = np.array([[FOCAL_LENGTH, 0, 127.5], [0, FOCAL_LENGTH, 127.5], [0, 0, 1]])
    capture_path = tmp_path / "capture.npz"
    depths = [np.zeros_like(box_photo.depth), box_photo.depth]
    np.savez(capture_path, depth=depths, intrinsics=[intrinsics] * 2, extrinsics=[np.eye(4)[:3]] * 2)
    return {"mask": box_photo.mask_path, "capture": capture_path, "angles": VIEW_ANGLES}


def test_make_camera_rotation_follows_orient_anything_convention():
    assert -make_camera_rotation(90, 0)[:, 2] == pytest.approx([1, 0, 0])
    assert -make_camera_rotation(0, 90)[:, 2] == pytest.approx([0, 1, 0])
    up_in_camera_frame = make_camera_rotation(0, 0, 90).T @ [0, 1, 0]
    assert up_in_camera_frame == pytest.approx([-1, 0, 0])


def test_read_photo_requires_view_index_when_capture_is_ambiguous(box_photo, two_view_options):
    with pytest.raises(ax.InputError, match="`view`"):
        ax.read_photo(box_photo.image_path, **two_view_options)


def test_read_photo_orients_capture_by_angles(box_photo, two_view_options):
    scene = Scene.from_capture(ax.read_photo(box_photo.image_path, view=1, **two_view_options), 6)
    np.testing.assert_allclose(scene.orientation.rotation, box_photo.camera_rotation, atol=0.04)


def test_read_photo_applies_exif_metadata(monkeypatch, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 50
    Image.new("RGB", (360, 240)).save(tmp_path / "photo.jpg", exif=exif)
    expected_mask = np.zeros((360, 240), bool)
    expected_mask[280:320, 20:60] = True

    def segment_oriented_image(image, *_):
        assert image.shape[:2] == expected_mask.shape
        return expected_mask

    monkeypatch.setattr(photo, "segment_object", segment_oriented_image)
    monkeypatch.setattr(photo, "load_depth_model", lambda *_, metric: lambda images: np.ones(images.shape[:3]))
    (view,) = ax.read_photo(tmp_path / "photo.jpg", [(40, 300)]).views
    assert view.camera.intrinsics == pytest.approx([500, 500, 120, 180])
    np.testing.assert_array_equal(view.load().labels == OBJECT, expected_mask)


def test_photo_moves_mesh_to_origin_with_predicted_depth(run_cli, box_photo, monkeypatch, tmp_path):
    monkeypatch.setattr(photo, "load_depth_model", lambda *_, metric: lambda images: 7 * box_photo.depth[None])
    field_of_view = 2 * np.degrees(np.arctan(128 / FOCAL_LENGTH))
    options = ("--mask", box_photo.mask_path, "--fov", field_of_view, "--angles", *VIEW_ANGLES, "--size", 0.4)
    report = run_cli("photo", box_photo.image_path, *options, "-o", tmp_path / "box.ply")
    assert report["up"] == "+y"
    assert not report["complaints"]
    assert not report["predicted_scale"]
    actual_bounds = trimesh.load_mesh(tmp_path / "box.ply").bounds
    np.testing.assert_allclose(actual_bounds, [[-0.1, 0, -0.15], [0.1, 0.4, 0.15]], atol=0.03)


def test_photo_marks_scale_as_predicted_without_size(run_cli, box_photo, monkeypatch, tmp_path):
    monkeypatch.setattr(photo, "load_depth_model", lambda *_, metric: lambda images: 7 * box_photo.depth[None])
    options = ("--mask", box_photo.mask_path, "--intrinsics", FOCAL_LENGTH, FOCAL_LENGTH, 128, 128)
    assert run_cli("photo", box_photo.image_path, *options, "-o", tmp_path / "box.ply")["predicted_scale"]
    assert "--size" in run_cli("physics", tmp_path / "box.ply", "-o", tmp_path / "body", expect_error=True)


def test_read_photo_without_depth_model_uses_mask_as_alpha(box_photo, monkeypatch):
    expected = box_photo.depth < 5
    monkeypatch.setattr(photo, "segment_object", lambda *_: expected)
    capture = ax.read_photo(box_photo.image_path, [(60, 128)], depth_model=None)
    np.testing.assert_array_equal(capture.picture[..., 3] > 0, expected)


@pytest.mark.parametrize(
    ("prompt_argv", "expected_message"),
    [
        ((), "--click"),
        (("--click", 256, 3), "outside the image, which is 256 wide"),
        (("--box", 300, 0, 400, 50), "does not overlap the image"),
    ],
)
def test_photo_rejects_invalid_prompt(run_cli, box_photo, tmp_path, prompt_argv, expected_message):
    argv = ("photo", box_photo.image_path, "-o", tmp_path / "mesh.glb", *prompt_argv)
    assert expected_message in run_cli(*argv, expect_error=True)


def test_photo_reports_install_command_when_extra_is_missing(run_cli, box_photo, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    argv = ("photo", box_photo.image_path, "-o", tmp_path / "mesh.glb", "--click", 60, 128)
    assert "pip install 'axolotl-jax[photo]'" in run_cli(*argv, expect_error=True)


def test_photo_reconstructs_real_object_from_one_click(run_cli, data_directory, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    capture_directory = data_directory / "captures" / "bottle_rgbd"
    image_path = capture_directory / "images" / "200.jpg"
    run_cli("photo", image_path, "--click", 480, 250, "--capture", capture_directory, "-o", tmp_path / "bottle.glb")
    actual = trimesh.load_mesh(tmp_path / "bottle.glb")
    expected = trimesh.load_mesh(capture_directory / "reference.ply")
    assert actual.is_watertight
    np.testing.assert_allclose(actual.bounds, expected.bounds, atol=0.015)
