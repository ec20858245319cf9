"""Paths, units, pose layouts and mask conventions that a capture's files leave open."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras
from axolotl_jax.io import images
from axolotl_jax.io.capture import Capture, View, label_pixels
from axolotl_jax.io.capture_reader import read
from axolotl_jax.io.intrinsics import read_calibration
from axolotl_jax.io.nerfstudio import read_single_camera, write_nerfstudio
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN

POSE = np.array([[1.0, 0, 0, 1], [0, 1, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]])


def write_image(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.zeros((24, 32, 3), np.uint8) if pixels is None else pixels).save(path)
    return path


def write_transforms(directory, file_paths, **fields):
    frames = [{"file_path": file_path} for file_path in file_paths]
    path = directory / "transforms.json"
    path.write_text(json.dumps({"fl_x": 30, "transform_matrix": POSE.tolist(), "frames": frames} | fields))
    return path


@pytest.mark.parametrize("prefix", ["images/", "D:\\scans\\cup/images/", "/mnt/absent/", "./data/cup/images/", "../x/"])
def test_read_finds_moved_images_and_skips_deleted_one(tmp_path, prefix):
    expected = write_image(tmp_path / "images/1.png")
    capture = read(write_transforms(tmp_path, [f"{prefix}0.png", f"{prefix}1.png"]))
    assert [view.files for view in capture.views] == [(expected,)]
    assert "Skipped 1 of 2 views" in capture.notes[0]
    assert "0.png" in capture.notes[0]


def test_read_takes_image_directory_for_transforms(tmp_path):
    expected = write_image(tmp_path / "photos/0.png")
    assert read(write_transforms(tmp_path, ["images/0"]), images=tmp_path / "photos").views[0].files == (expected,)


def test_read_does_not_substitute_file_of_same_name(tmp_path):
    for name in ("0.png", "images/0.png", "left/1.png"):
        write_image(tmp_path / name)
    assert len(read(write_transforms(tmp_path, ["left/0.png", "left/1.png"])).views) == 1
    with pytest.raises(InputError, match="both match"):
        read(write_transforms(tmp_path, ["0.png"], mask_path="masks/0.png"))


def test_read_rejects_transposed_pose(tmp_path):
    write_image(tmp_path / "0.png")
    with pytest.raises(InputError, match=r"last row of the pose of 0\.png is 1 2 3 1"):
        read(write_transforms(tmp_path, ["0.png"], transform_matrix=POSE.T.tolist()))
    np.savez(tmp_path / "a.npz", depth=np.ones((1, 4, 4)), intrinsics=np.eye(3), extrinsics=POSE.T)
    with pytest.raises(InputError, match="last row of the pose of view 0"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize("key", ["latlong", "equirectangular", "ftheta_p0"])
def test_read_rejects_instant_ngp_lens(tmp_path, key):
    write_image(tmp_path / "0.png")
    with pytest.raises(InputError, match=key):
        read(write_transforms(tmp_path, ["0.png"], **{key: 0}))


def test_read_single_camera_rejects_fisheye_without_coefficients(tmp_path):
    path = write_transforms(tmp_path, ["0.png"], camera_model="OPENCV_FISHEYE")
    with pytest.raises(InputError, match="fisheye"):
        read_single_camera(path, write_image(tmp_path / "0.png"))


def test_read_requires_unit_of_float_depth(tmp_path):
    write_image(tmp_path / "0.png")
    np.save(tmp_path / "depth.npy", np.full((24, 32), 0.5))
    path = write_transforms(tmp_path, ["0.png"], depth_file_path="depth.npy")
    with pytest.raises(InputError, match=r"median of 0\.5.*`depth_scale`"):
        read(path).views[0].load()
    assert read(path, depth_scale=1).views[0].load().background_depth.max() == 0.5


@pytest.mark.parametrize("states_unit", [True, False], ids=["current", "released"])
def test_write_nerfstudio_round_trips_path_names_and_float_depth(tmp_path, states_unit):
    view_images = label_pixels(np.zeros((4, 4, 3), np.uint8), np.eye(4, dtype=bool), np.full((4, 4), 0.25))
    camera = Cameras(np.array([5.0, 5, 2, 2]), POSE)
    views = [View(name, camera, lambda: view_images) for name in ("a/0.jpg", "a_0.jpg", "../../0")]
    write_nerfstudio(tmp_path / "capture", Capture(views))
    if not states_unit:
        path = tmp_path / "capture/transforms.json"
        path.write_text(path.read_text().replace("integer_depth_scale", "unused"))
    actual = read(tmp_path / "capture").views
    assert len({view.files for view in actual}) == 3
    np.testing.assert_allclose(actual[2].load().depth, view_images.depth)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("k.json", '{"width": "32", "height": "24", "fx": "30.5", "fy": 31, "cx": 16, "cy": 12}'),
        ("k.json", '{"intrinsic_matrix": [30.5, 0, 0, 0, 31, 0, 16, 12, 1]}'),
        ("k.json", '{"cam_K": [30.5, 0, 16, 0, 31, 12, 0, 0, 1]}'),
        ("k.txt", "30,5 31 16,0 12\n"),
        ("k.txt", "# K\n30.5, 0, 16\n0, 31, 12\n0, 0, 1\n"),
    ],
    ids=["numbers_as_text", "open3d", "bop", "decimal_commas", "matrix"],
)
def test_read_calibration_parses_format(tmp_path, file_name, content):
    (tmp_path / file_name).write_text(content)
    actual = read_calibration(tmp_path / file_name, [(32, 24)])
    assert (actual.intrinsics.tolist(), actual.size) == ([30.5, 31, 16, 12], (32, 24))


def test_read_selects_bop_camera_and_depth_scale_by_image_id(tmp_path):
    cameras = {index: {"cam_K": [30 + index, 0, 16, 0, 30, 12, 0, 0, 1], "depth_scale": 0.1} for index in (0, 3)}
    (tmp_path / "scene_camera.json").write_text(json.dumps(cameras))
    depth_path = write_image(tmp_path / "depth.png", np.full((24, 32), 5000, np.uint16))
    options = {"depth": depth_path, "intrinsics": tmp_path / "scene_camera.json"}
    view = read(write_image(tmp_path / "000003.png"), **options).views[0]
    assert view.camera.intrinsics[0] == 33
    assert view.load().background_depth.max() == 0.5
    with pytest.raises(InputError, match="none for '000004'"):
        read(write_image(tmp_path / "000004.png"), **options)


@pytest.mark.parametrize("key", ["camera_poses", "extrinsics"])
@pytest.mark.parametrize("direction", ["camera-to-world", "world-to-camera"])
def test_read_npz_takes_pose_direction_from_depth_agreement(tmp_path, key, direction):
    expected = np.tile(np.eye(4), (3, 1, 1))
    expected[:, :3, :3] = Rotation.from_euler("xy", [[0, 0], [5, 20], [-15, -10]], degrees=True).as_matrix()
    expected[:, :3, 3] = [[0, 0, 0], [-0.8, 0.1, 0.3], [0.3, -0.5, -0.4]]
    rows, columns = np.indices((32, 32))
    rays = np.dstack([(columns - 15.5) / 40, (rows - 15.5) / 40, np.ones((32, 32))])
    depths = [(2 - pose[2, 3]) / (rays @ pose[2, :3]) for pose in expected]  # The plane z = 2.
    poses = expected if direction == "camera-to-world" else np.linalg.inv(expected)
    np.savez(tmp_path / "a.npz", depth=depths, intrinsics=[[40, 0, 15.5], [0, 40, 15.5], [0, 0, 1]], **{key: poses})
    capture = read(tmp_path / "a.npz")
    np.testing.assert_allclose([view.camera.poses for view in capture.views], expected, atol=1e-9)
    assert direction in capture.notes[0]


def write_gray_mask_capture(directory, border_level, gray_level):
    """Writes a mask with a square of `gray_level` at (8, 8), and one of the inverse of `border_level` at (20, 8)."""
    mask = np.full((24, 32), border_level, np.uint8)
    mask[4:14, 4:14] = gray_level
    mask[4:14, 16:26] = 255 - border_level
    write_image(directory / "0.png")
    write_image(directory / "mask.png", mask)
    return write_transforms(directory, ["0.png"], mask_path="mask.png")


@pytest.mark.parametrize(
    ("border_level", "gray_level", "expected_labels", "expected_note"),
    [(255, 188, [FREE, OBJECT, UNKNOWN], "Amodal3R"), (0, 128, [FREE, UNKNOWN, OBJECT], "trimap")],
)
def test_read_reports_meaning_of_gray_mask(tmp_path, border_level, gray_level, expected_labels, expected_note):
    capture = read(write_gray_mask_capture(tmp_path, border_level, gray_level))
    assert capture.views[0].load().labels[8, [0, 8, 20]].tolist() == expected_labels
    assert expected_note in capture.notes[0]


@pytest.mark.parametrize(("border_level", "gray_level"), [(0, 192), (255, 128)])
def test_read_rejects_ambiguous_gray_mask(tmp_path, border_level, gray_level):
    path = write_gray_mask_capture(tmp_path, border_level, gray_level)
    with pytest.raises(InputError, match="`mask_means`"):
        read(path).views[0].load()
    assert read(path, mask_means="background").views[0].load().labels[8, 8] == OBJECT


def test_read_image_raises_pillow_limit_only_while_opening(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert images.read_oriented_rgba(write_image(tmp_path / "0.png")).shape == (24, 32, 4)
    assert Image.MAX_IMAGE_PIXELS == 100
