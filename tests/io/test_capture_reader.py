"""Reads one observation from every format and convention. The writers here share no code with the readers.

Each writer returns the `(path, options)` to pass to `ax.read`.
"""

import json
import shutil
import struct
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

import axolotl_jax as ax
from axolotl_jax.geometry import Frame
from axolotl_jax.io.capture import label_pixels
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN
from axolotl_jax.scene import Scene

VIEW_COUNT = 3
OPENCV_TO_OPENGL = np.diag([1.0, -1, -1, 1])


def to_opengl_pose(pose):
    return pose @ OPENCV_TO_OPENGL


def to_opencv_matrix(intrinsics):
    """Returns the 3×3 matrix of `intrinsics`, with pixel centers at integer coordinates."""
    fx, fy, cx, cy = intrinsics
    return np.array([[fx, 0, cx - 0.5], [0, fy, cy - 0.5], [0, 0, 1]])


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def write_view_files(directory, observation, mask_name_format="{}.png"):
    for name in ("images", "masks", "depth"):
        (directory / name).mkdir()
    for index in range(VIEW_COUNT):
        depth_millimeters = (observation.depths[index] * 1000).round().astype(np.uint16)
        Image.fromarray(observation.images[index]).save(directory / "images" / f"{index}.png")
        Image.fromarray(observation.labels[index] == OBJECT).save(directory / "masks" / mask_name_format.format(index))
        Image.fromarray(depth_millimeters).save(directory / "depth" / f"{index}.png")


def write_nerfstudio(
    directory, observation, convert_pose=to_opengl_pose, encoding="utf-8", path_format="{}/{}.png", **extra_fields
):
    write_view_files(directory, observation)
    frames = [
        {
            "transform_matrix": convert_pose(np.float64(observation.cameras.poses[index])).tolist(),
            **dict(zip(("fl_x", "fl_y", "cx", "cy"), observation.cameras.intrinsics[index].tolist(), strict=True)),
            "file_path": path_format.format("images", index),
            "mask_path": path_format.format("masks", index),
            "depth_file_path": path_format.format("depth", index),
        }
        for index in range(VIEW_COUNT)
    ]
    height, width = observation.labels.shape[1:]
    document = {"w": width, "h": height, "frames": frames} | extra_fields
    (directory / "transforms.json").write_text(json.dumps(document), encoding=encoding)
    return directory, {}


def write_windows_nerfstudio(directory, observation):
    write_nerfstudio(directory, observation, encoding="utf-8-sig", path_format=".\\{}\\{}.PNG")
    (directory / "images").rename(directory / "Images")
    return directory, {}


def write_instant_ngp(directory, observation):
    write_nerfstudio(directory, observation, path_format="{}/{}")
    document = json.loads((directory / "transforms.json").read_text())
    for index, frame in enumerate(document["frames"]):
        field_of_view = 2 * np.arctan(document["w"] / 2 / frame.pop("fl_x"))
        frame |= {"x_fov": np.degrees(field_of_view)} if index else {"camera_angle_x": field_of_view}
        frame["depth_path"] = frame.pop("depth_file_path")
        del frame["fl_y"], frame["mask_path"]
        rgba = np.dstack([observation.images[index], 255 * observation.labels[index]])
        Image.fromarray(rgba).save(directory / "images" / f"{index}.png")
    (directory / "transforms.json").unlink()
    document = {"integer_depth_scale": 0.001, "frames": document["frames"]}
    (directory / "transforms_train.json").write_text(json.dumps(document))
    return directory, {}


def write_colmap(directory, observation, is_binary=False):
    write_view_files(directory, observation, mask_name_format="{}.png.png")
    model_directory = directory / "sparse" / "0"
    model_directory.mkdir(parents=True)
    height, width = observation.labels.shape[1:]
    cameras = []
    images = []
    points = []
    for index, world_to_camera in enumerate(np.linalg.inv(np.float64(observation.cameras.poses))):
        quaternion = Rotation.from_matrix(world_to_camera[:3, :3]).as_quat(scalar_first=True)
        extrinsics = [*quaternion, *world_to_camera[:3, 3]]
        camera_id = 7 * index + 2
        image_id = 9 - index
        intrinsics = observation.cameras.intrinsics[index].tolist()
        point = observation.points[index].tolist()
        if is_binary:
            points_2d = struct.pack("<Q", index) + bytes(24 * index)
            cameras.append(struct.pack("<IiQQ4d", camera_id, 1, width, height, *intrinsics))
            images.append(struct.pack("<I7dI", image_id, *extrinsics, camera_id) + b"%d.png\0" % index + points_2d)
            points.append(struct.pack("<Q3d3BdQ", index, *point, 0, 0, 0, 0.5, index) + bytes(8 * index))
        else:
            cameras.append([camera_id, "PINHOLE", width, height, *intrinsics])
            images += [[image_id, *extrinsics, camera_id, f"{index}.png"], [1.5, 2.5, -1] * 4 * index]
            points.append([index, *point, 0, 0, 0, 0.5, *[9, 0] * index])
    for stem, records in {"cameras": cameras, "images": images, "points3D": points}.items():
        if is_binary:
            (model_directory / f"{stem}.bin").write_bytes(struct.pack("<Q", VIEW_COUNT) + b"".join(records))
        else:
            lines = ["# A comment", *(" ".join(map(str, record)) for record in records)]
            (model_directory / f"{stem}.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return directory, {"depth": directory / "depth", "depth_scale": 1000}


def write_npz(directory, observation, layout):
    write_view_files(directory, observation)
    matrices = np.array([to_opencv_matrix(intrinsics) for intrinsics in observation.cameras.intrinsics])
    camera_to_world = observation.cameras.poses
    world_to_camera = np.linalg.inv(camera_to_world)[:, :3]
    ones = np.ones(observation.depths.shape)
    colors = observation.images / 255
    depths = np.where(observation.depths > 0, observation.depths, 30)
    arrays_by_layout = {
        "vggt": {
            "depth": depths[..., None],
            "depth_conf": ones,
            "images": colors.transpose(0, 3, 1, 2),
            "extrinsic": world_to_camera,
            "intrinsic": matrices,
            "pose_enc_list": None,
        },
        "depth_anything_3": {
            "depth": depths,
            "conf": ones,
            "image": observation.images,
            "extrinsics": world_to_camera,
            "intrinsics": matrices,
        },
        "mapanything_demo": {
            "depth": depths[..., None],
            "conf": ones,
            "final_mask": ones > 0,
            "images": colors,
            "extrinsic": camera_to_world,
            "intrinsic": matrices,
        },
        "mapanything_infer": {
            "depth_z": depths[:, None, ..., None],
            "mask": ones[:, None, ..., None] > 0,
            "img_no_norm": colors[:, None],
            "camera_poses": camera_to_world[:, None],
            "intrinsics": matrices[:, None],
        },
    }
    np.savez(directory / "out.npz", **arrays_by_layout[layout])
    return directory / "out.npz", {"mask": directory / "masks"}


WRITERS = {
    "nerfstudio": write_nerfstudio,
    "windows": write_windows_nerfstudio,
    "instant_ngp": write_instant_ngp,
    "colmap_text": write_colmap,
    "colmap_binary": partial(write_colmap, is_binary=True),
    **{
        layout: partial(write_npz, layout=layout)
        for layout in ("vggt", "depth_anything_3", "mapanything_demo", "mapanything_infer")
    },
}


def decode_capture(capture):
    """Returns the rectified observation of `capture`, and the bounds of its points."""
    scene = Scene.from_capture(capture, 6, "+y")
    return scene.make_observation(Frame(), 96), scene.bounds


def assert_capture_matches(capture, observation):
    actual, actual_bounds = decode_capture(capture)
    expected, expected_bounds = decode_capture(ax.Capture.from_observation(observation, Frame()))
    np.testing.assert_allclose(actual_bounds, expected_bounds, atol=0.02)
    np.testing.assert_allclose(actual.cameras.poses, expected.cameras.poses, atol=1e-4)
    object_mask = expected.labels == OBJECT
    assert ((actual.labels == OBJECT) != object_mask).sum() <= 0.001 * object_mask.sum()
    assert np.median(abs(actual.depths - expected.depths)[object_mask]) < 0.01
    assert np.median(abs(actual.images.astype(int) - expected.images)[object_mask]) <= 0.1


@pytest.mark.parametrize("file_format", WRITERS)
def test_read_recovers_observation(observation, tmp_path, file_format):
    path, options = WRITERS[file_format](tmp_path, observation)
    assert_capture_matches(ax.read(path, **options), observation)


@pytest.mark.parametrize("is_binary", [False, True])
def test_read_colmap_returns_sparse_points(observation, tmp_path, is_binary):
    write_colmap(tmp_path, observation, is_binary)
    np.testing.assert_allclose(ax.read(tmp_path).points, observation.points[:VIEW_COUNT])


@pytest.mark.parametrize(
    ("camera_model", "undistort_points", "coefficients"),
    [
        ("OPENCV", cv2.undistortPoints, {"k1": -1.5, "k2": 0.6, "p1": 0.04, "p2": -0.06}),
        ("OPENCV_FISHEYE", cv2.fisheye.undistortPoints, {"k1": -1.5, "k2": 0.6, "k3": 0.1, "k4": 0.1}),
    ],
    ids=["perspective", "fisheye"],
)
def test_read_inverts_opencv_lens_distortion(observation, tmp_path, camera_model, undistort_points, coefficients):
    pixel_coordinates = np.indices(observation.labels.shape[1:], np.float32)[::-1].transpose(1, 2, 0)
    distorted_views = []
    for index, intrinsics in enumerate(observation.cameras.intrinsics):
        matrix = to_opencv_matrix(intrinsics)
        source_coordinates = undistort_points(
            pixel_coordinates.reshape(-1, 1, 2), matrix, np.array([*coefficients.values()]), P=matrix
        ).reshape(pixel_coordinates.shape)
        arrays = observation.images[index], observation.labels[index], observation.depths[index]
        distorted_views.append([cv2.remap(array, source_coordinates, None, cv2.INTER_NEAREST) for array in arrays])
    images, labels, depths = map(np.array, zip(*distorted_views, strict=True))
    assert (labels != observation.labels).sum() > 0.04 * labels.sum()
    distorted = observation.replace(images=images, labels=labels, depths=depths)
    write_nerfstudio(tmp_path, distorted, camera_model=camera_model, **coefficients)

    for view, expected_labels in zip(ax.read(tmp_path).views, observation.labels, strict=True):
        assert ((view.load().labels == OBJECT) != expected_labels).sum() < 0.01 * expected_labels.sum()


@pytest.mark.parametrize(
    ("orientation", "transpose_name"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (7, "TRANSVERSE")]
)
def test_read_applies_exif_orientation(observation, tmp_path, orientation, transpose_name):
    write_nerfstudio(tmp_path, observation)
    for path in (tmp_path / "images").iterdir():
        Image.open(path).transpose(Image.Transpose[transpose_name]).save(path, exif=make_exif(orientation))
    assert_capture_matches(ax.read(tmp_path), observation)


def test_read_aligns_oriented_mask_when_camera_ignores_exif(observation, tmp_path):
    _, options = write_colmap(tmp_path, observation)
    for image_path in list((tmp_path / "images").iterdir()):
        Image.open(image_path).copy().save(image_path, exif=make_exif(6))
    for mask_path in list((tmp_path / "masks").iterdir()):
        Image.open(mask_path).transpose(Image.Transpose.ROTATE_270).save(mask_path)
    assert_capture_matches(ax.read(tmp_path, **options), observation)


@pytest.fixture
def inspect_rgbd_argv(observation, tmp_path):
    """The arguments of `axolotl inspect` for the first view of `observation`, except for its depth."""
    write_view_files(tmp_path, observation)
    intrinsics = observation.cameras.intrinsics[0]
    return "inspect", tmp_path / "images/0.png", "--mask", tmp_path / "masks/0.png", "--intrinsics", *intrinsics


def test_read_rgbd_accepts_low_resolution_ray_depth(run_cli, inspect_rgbd_argv, observation, tmp_path):
    fx, fy, cx, cy = observation.cameras.intrinsics[0]
    depth = observation.depths[0]
    rows, columns = np.indices(depth.shape) + 0.5
    ray_depth = depth * np.sqrt(1 + ((columns - cx) / fx) ** 2 + ((rows - cy) / fy) ** 2)
    depth_path = tmp_path / "ray_depth.npy"
    np.save(depth_path, 5 * cv2.resize(ray_depth, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_NEAREST_EXACT))

    report = run_cli(*inspect_rgbd_argv, "--depth", depth_path, "--depth-scale", 5, "--depth-along", "ray")

    expected = ax.Capture.from_rgbd(observation.images[0], depth, observation.labels[0], [fx, fy, cx, cy])
    np.testing.assert_allclose(report["bounds"], Scene.from_capture(expected, 6).bounds, atol=0.06)


def test_read_rgbd_requires_scale_for_integer_depth(run_cli, inspect_rgbd_argv, tmp_path):
    assert "--depth-scale" in run_cli(*inspect_rgbd_argv, "--depth", tmp_path / "depth/0.png", expect_error=True)


@pytest.mark.parametrize(
    ("label_values", "options"),
    [
        ([255, 188, 0], {}),
        ([0, 255, 128], {}),
        ([0, 7, 3], {"instance": 7}),
        ([(0, 0, 0), (255, 0, 0), (0, 255, 0)], {"instance": 0xFF0000}),
    ],
    ids=["amodal3r", "trimap", "instance_ids", "instance_colors"],
)
def test_read_decodes_mask_with_three_labels(observation, tmp_path, label_values, options):
    write_nerfstudio(tmp_path, observation)
    expected = observation.labels[0].copy()
    expected[50:150, 100:140] = UNKNOWN
    Image.fromarray(np.uint8(label_values)[expected]).save(tmp_path / "masks/0.png")
    np.save(tmp_path / "depth/0.npy", np.zeros(expected.shape))
    capture = ax.read(
        tmp_path / "images/0.png",
        mask=tmp_path / "masks/0.png",
        depth=tmp_path / "depth/0.npy",
        intrinsics=[9, 9, 0, 0],
        **options,
    )
    np.testing.assert_array_equal(capture.views[0].load().labels, expected)
    if "instance" in options:
        with pytest.raises(ax.InputError, match="`instance`"):
            ax.read(tmp_path).views[0].load()


def test_label_pixels_marks_occluder_as_unknown():
    depth = np.array([[0, 1, 2, 3, 0]] * 3, float)
    labels = label_pixels(np.zeros((3, 5, 3), np.uint8), depth == 2, depth).labels
    assert labels[1].tolist() == [FREE, UNKNOWN, OBJECT, FREE, FREE]


def test_read_requires_mask_means_for_inverted_mask(observation, tmp_path):
    write_nerfstudio(tmp_path, observation)
    for index in range(VIEW_COUNT):
        Image.fromarray(observation.labels[index] == FREE).save(tmp_path / "masks" / f"{index}.png")
    with pytest.raises(ax.InputError, match=r"0\.png.*inverted.*`mask_means`"):
        decode_capture(ax.read(tmp_path))
    assert_capture_matches(ax.read(tmp_path, mask_means="background"), observation)


@pytest.mark.parametrize("has_depth", [True, False])
@pytest.mark.parametrize(
    ("convert_pose", "expected_message", "unexpected_message"),
    [
        (lambda pose: pose, "other camera axes", "inverted"),
        (lambda pose: np.linalg.inv(to_opengl_pose(pose)), "inverted", "other camera axes"),
    ],
    ids=["opencv_axes", "world_to_camera"],
)
def test_scene_diagnoses_wrong_pose_convention(
    observation, tmp_path, convert_pose, expected_message, unexpected_message, has_depth
):
    depths = observation.depths if has_depth else np.zeros_like(observation.depths)
    write_nerfstudio(tmp_path, observation.replace(depths=depths), convert_pose)
    with pytest.raises(ax.InputError, match=expected_message) as error_info:
        decode_capture(ax.read(tmp_path))
    assert unexpected_message not in str(error_info.value)


def test_scene_diagnoses_wrong_depth_scale(observation, tmp_path):
    write_nerfstudio(tmp_path, observation.replace(depths=observation.depths * 5))
    with pytest.raises(ax.InputError, match="5 times too large"):
        decode_capture(ax.read(tmp_path))
    assert_capture_matches(ax.read(tmp_path, depth_scale=5000), observation)


def write_wrong_size_mask(directory):
    Image.new("L", (9, 8)).save(directory / "masks/2.png")


def write_empty_masks(directory):
    for path in (directory / "masks").iterdir():
        Image.new("L", (250, 222)).save(path)


@pytest.mark.parametrize(
    ("corrupt_capture", "expected_message"),
    [
        (write_wrong_size_mask, r"masks/2.png is 9×8.*images/2.png is 250×222"),
        (write_empty_masks, r"empty.*masks/0.png"),
        (lambda directory: shutil.rmtree(directory / "images"), "images/0.png, which does not exist"),
        (lambda directory: (directory / "depth/1.png").unlink(), "depth/1.png, which does not exist"),
    ],
    ids=["wrong_size_mask", "empty_masks", "missing_images", "missing_depth"],
)
def test_read_reports_path_of_invalid_file(observation, tmp_path, corrupt_capture, expected_message):
    write_nerfstudio(tmp_path, observation)
    corrupt_capture(tmp_path)
    with pytest.raises(ax.InputError, match=expected_message):
        decode_capture(ax.read(tmp_path))


def test_read_rejects_singular_pose(observation, tmp_path):
    write_nerfstudio(tmp_path, observation, lambda pose: pose * [1, 0, 1, 1])
    with pytest.raises(ax.InputError, match=r"pose of images/0\.png"):
        ax.read(tmp_path)
