"""COLMAP's camera models, and projects with several models or irregular text."""

import struct

import numpy as np
import pytest
from PIL import Image

from axolotl_jax.errors import InputError
from axolotl_jax.io.capture import label_pixels
from axolotl_jax.io.capture_reader import read
from axolotl_jax.io.colmap_files import read_cameras
from axolotl_jax.io.distortion import LensDistortion
from axolotl_jax.observation import OBJECT, UNKNOWN

COEFFICIENTS = [0.11, -0.05, 0.02, -0.03, 0.04, 0.01, 0.015, -0.025, 0.012, -0.02, 0.03, 0.018]
# In the order of the model IDs. The pixels are pycolmap 4.2.1's projections of the point (0.7, -0.4, 1).
PROJECTIONS = [
    ("SIMPLE_PINHOLE", [100, 90, 50], [], [160.00000, 10.00000]),
    ("PINHOLE", [100, 110, 90, 50], [], [160.00000, 6.00000]),
    ("SIMPLE_RADIAL", [100, 90, 50], COEFFICIENTS[:1], [165.00500, 7.14000]),
    ("RADIAL", [100, 90, 50], COEFFICIENTS[:2], [163.52625, 7.98500]),
    ("OPENCV", [100, 110, 90, 50], COEFFICIENTS[:4], [157.51625, 7.76550]),
    ("OPENCV_FISHEYE", [100, 110, 90, 50], COEFFICIENTS[:4], [151.30727, 11.46400]),
    ("FULL_OPENCV", [100, 110, 90, 50], COEFFICIENTS[:8], [157.84415, 7.55939]),
    ("FOV", [100, 110, 90, 50], [0.9], [153.83939, 9.87238]),
    ("SIMPLE_RADIAL_FISHEYE", [100, 90, 50], COEFFICIENTS[:1], [151.89607, 14.63082]),
    ("RADIAL_FISHEYE", [100, 90, 50], COEFFICIENTS[:2], [151.27170, 14.98760]),
    ("THIN_PRISM_FISHEYE", [100, 110, 90, 50], COEFFICIENTS[:8], [147.96183, 12.87954]),
    ("RAD_TAN_THIN_PRISM_FISHEYE", [100, 110, 90, 50], COEFFICIENTS[:12], [154.41662, 10.81227]),
    ("SIMPLE_DIVISION", [100, 90, 50], COEFFICIENTS[:1], [165.88137, 6.63922]),
    ("DIVISION", [100, 110, 90, 50], COEFFICIENTS[:1], [165.88137, 2.30314]),
    ("SIMPLE_FISHEYE", [100, 90, 50], [], [148.91252, 16.33570]),
    ("FISHEYE", [100, 110, 90, 50], [], [148.91252, 12.96927]),
    ("EUCM", [100, 110, 90, 50], [0.6, 1.2], [148.30905, 13.34860]),
]


def write_model(directory, subdirectory, image_names, decimal_separator="."):
    model_directory = directory / subdirectory
    model_directory.mkdir(parents=True)
    (directory / "images").mkdir(exist_ok=True)
    for name in image_names:
        Image.new("RGB", (8, 6)).save(directory / "images" / name)
    numbers = {
        "cameras": "1 PINHOLE 8 6 10.5 10.5 4 3\n",
        "images": "1 1 0 0 0 0 0 2.5 1 {}\n1.5 2.5 -1\n" * len(image_names),
        "points3D": "1 0.5 1.25 2 0 0 0 0.1\n",
    }
    for stem, text in numbers.items():
        (model_directory / f"{stem}.txt").write_text(text.replace(".", decimal_separator).format(*image_names))


def test_read_cameras_matches_colmap_projection_for_every_model(tmp_path):
    for model_id, (name, intrinsics, coefficients, expected) in enumerate(PROJECTIONS):
        values = [*intrinsics, *coefficients]
        (tmp_path / "cameras.txt").write_text(f"1 {name} 200 100 {' '.join(map(str, values))}")
        (tmp_path / "cameras.bin").write_bytes(struct.pack(f"<QIiQQ{len(values)}d", 1, 1, model_id, 200, 100, *values))
        for file_name in ("cameras.txt", "cameras.bin"):
            camera = read_cameras(tmp_path / file_name)[1]
            distorted = np.array(camera.distortion.distort_points(np.array(0.7), np.array(-0.4)))
            actual = distorted * camera.intrinsics[:2] + camera.intrinsics[2:]
            np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=name)


def test_read_cameras_rejects_panorama(tmp_path):
    (tmp_path / "cameras.txt").write_text("# A comment\n1 EQUIRECTANGULAR 200 100 200 100")
    with pytest.raises(InputError, match="line 2: camera model EQUIRECTANGULAR is not supported"):
        read_cameras(tmp_path / "cameras.txt")


def test_undistort_view_marks_pixels_outside_lens_model_as_unknown():
    view_images = label_pixels(np.zeros((40, 40, 3), np.uint8), np.ones((40, 40), bool))
    labels = LensDistortion(division=1).undistort_view(view_images, np.array([20, 20, 20, 20])).labels
    assert (labels[0, 0], labels[20, 20]) == (UNKNOWN, OBJECT)


def test_read_selects_model_with_most_images(tmp_path):
    write_model(tmp_path, "sparse/0", ["a.png"])
    write_model(tmp_path, "sparse/10", ["b.png", "c.png"])
    capture = read(tmp_path)
    assert [view.name for view in capture.views] == ["b.png", "c.png"]
    assert f"{tmp_path / 'sparse/0'} (1)" in capture.notes[0]
    assert [view.name for view in read(tmp_path / "sparse/0").views] == ["a.png"]


def test_read_accepts_decimal_commas(tmp_path):
    write_model(tmp_path, "sparse", ["a,b.png"], decimal_separator=",")
    capture = read(tmp_path)
    assert capture.points.tolist() == [[0.5, 1.25, 2]]
    assert capture.views[0].camera.intrinsics.tolist() == [10.5, 10.5, 4, 3]
    assert capture.views[0].camera.centers.tolist() == [0, 0, -2.5]


def test_read_skips_deleted_image(tmp_path):
    write_model(tmp_path, "sparse", ["a.png", "b.png"])
    (tmp_path / "images/a.png").unlink()
    capture = read(tmp_path)
    assert [view.name for view in capture.views] == ["b.png"]
    assert "a.png" in capture.notes[0]
