"""Parses the cameras, images and points3D files of a COLMAP model, in the text or binary format."""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from io import SEEK_CUR
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Float

from axolotl_jax.errors import InputError, attribute_errors_to
from axolotl_jax.io.capture import check_point_count, check_view_count
from axolotl_jax.io.distortion import LensDistortion
from axolotl_jax.io.images import ImageSize
from axolotl_jax.io.text_files import decode_file_name, open_text

# The name and the parameter names of each camera model, in the order of COLMAP's model IDs.
CAMERA_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 d1 d2 d3",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 s1 s3",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 k3 k4 k5 k6 p2 p1 s1 s2 s3 s4",
    "SIMPLE_DIVISION": "f cx cy division",
    "DIVISION": "fx fy cx cy division",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "fx fy cx cy alpha beta",
}
UNSUPPORTED_MODEL_MESSAGE = (
    "camera model {} is not supported; convert panoramas to perspective images, "
    "and run 'colmap image_undistorter' for other lenses"
)
POINT_2D_BYTES = 24
TRACK_ELEMENT_BYTES = 8
# ID, position, color and error. The track follows.
POINT_FIELD_COUNT = 8
# ID, extrinsics, camera ID and name.
IMAGE_FIELD_COUNT = 10


class ColmapCamera(NamedTuple):
    """One record of `cameras.bin` or `cameras.txt`."""

    size: ImageSize
    intrinsics: Float[np.ndarray, "4"]
    distortion: LensDistortion


class ColmapImage(NamedTuple):
    """One record of `images.bin` or `images.txt`. `extrinsics` is (qw, qx, qy, qz, tx, ty, tz)."""

    name: str
    camera_id: int
    extrinsics: Sequence[float]


def read_cameras(path: Path) -> dict[int, ColmapCamera]:
    """Returns the cameras in the file `path` by ID."""
    with attribute_errors_to(path):
        return dict(_read_binary_cameras(path) if _is_binary(path) else _parse_lines(path, _parse_camera_line))


def read_images(path: Path) -> list[ColmapImage]:
    """Returns the images in the file `path`, sorted by name."""
    with attribute_errors_to(path):
        images = sorted(_read_binary_images(path) if _is_binary(path) else _parse_lines(path, _parse_image_line))
        check_view_count(len(images))
    return images


def read_sparse_points(path: Path) -> Float[np.ndarray, "points 3"]:
    """Returns the positions in the points3D file `path`."""
    coordinates = array("d")
    with attribute_errors_to(path):
        for position in _read_binary_points(path) if _is_binary(path) else _parse_lines(path, _parse_point_line):
            coordinates.extend(position)
            check_point_count(len(coordinates) // 3)
    return np.array(coordinates).reshape(-1, 3)


def _is_binary(path: Path) -> bool:
    if not path.is_file():
        raise InputError("no such file")
    return path.suffix.lower() == ".bin"


def _make_camera(model_name: str, width: int, height: int, values: Sequence[float]) -> ColmapCamera:
    if model_name not in CAMERA_MODELS:
        raise InputError(UNSUPPORTED_MODEL_MESSAGE.format(model_name))
    parameter_names = CAMERA_MODELS[model_name].split()
    if len(values) != len(parameter_names):
        raise InputError(f"camera model {model_name} has {len(parameter_names)} parameters, got {len(values)}")
    if not 0 < min(width, height) <= max(width, height) < 2**32:
        raise InputError(f"a camera has the invalid image size {width}×{height}")
    parameters = dict(zip(parameter_names, values, strict=True))

    def get_parameters(names: str) -> tuple[float, ...]:
        return tuple(parameters.get(name, 0.0) for name in names.split())

    distortion = LensDistortion(
        radial=get_parameters("k1 k2 k3 k4 k5 k6"),
        tangential=get_parameters("p1 p2"),
        radial_denominator=get_parameters("d1 d2 d3"),
        is_fisheye="FISHEYE" in model_name,
        thin_prism=get_parameters("s1 s2 s3 s4"),
        is_radial_first=model_name == "RAD_TAN_THIN_PRISM_FISHEYE",
        fov_angle=parameters.get("omega", 0),
        division=parameters.get("division", 0),
        unified=get_parameters("alpha beta"),
    )
    intrinsics = np.array(get_parameters("f f cx cy" if "f" in parameters else "fx fy cx cy"))
    return ColmapCamera((width, height), intrinsics, distortion)


def _parse_lines[Record](path: Path, parse_line: Callable[[str], Record | None]) -> Iterator[Record]:
    """Yields `parse_line` of each line of `path` that is not blank or a comment, unless that is None."""
    with open_text(path) as file:
        for line_number, line in enumerate(map(str.strip, file), 1):
            if not line or line.startswith("#"):
                continue
            try:
                record = parse_line(line)
            except ValueError as error:
                raise InputError(f"line {line_number}: {error}") from error
            if record is not None:
                yield record


def _parse_floats(tokens: Sequence[str]) -> list[float]:
    """Returns the values of `tokens`. COLMAP writes decimal commas under some locales, and never groups digits."""
    return [float(token.replace(",", ".")) for token in tokens]


def _split_fields(line: str, min_count: int, max_split_count: int = -1) -> list[str]:
    tokens = line.split(maxsplit=max_split_count)
    if len(tokens) < min_count:
        raise InputError(f"has {len(tokens)} field(s), expected at least {min_count}")
    return tokens


def _parse_camera_line(line: str) -> tuple[int, ColmapCamera]:
    camera_id, model_name, width, height, *values = _split_fields(line, 4)
    return int(camera_id), _make_camera(model_name, int(width), int(height), _parse_floats(values))


def _parse_image_line(line: str) -> ColmapImage | None:
    """Returns None for the second line of a record, which has its 2D points.

    Editors remove that line when it is empty, so it is recognized by its content instead of by its position: it is
    triples that end in an integer.
    """
    tokens = line.split()
    if len(tokens) % 3 == 0 and tokens[-1].lstrip("-").isdecimal():
        return None
    _, *extrinsics, camera_id, name = _split_fields(line, IMAGE_FIELD_COUNT, IMAGE_FIELD_COUNT - 1)
    return ColmapImage(name, int(camera_id), _parse_floats(extrinsics))


def _parse_point_line(line: str) -> list[float]:
    return _parse_floats(_split_fields(line, POINT_FIELD_COUNT, POINT_FIELD_COUNT)[1:4])


def _read_struct(file: BinaryIO, struct_format: str) -> tuple[Any, ...]:
    byte_count = struct.calcsize(struct_format)
    content = file.read(byte_count)
    if len(content) < byte_count:
        raise InputError(f"the file is truncated: a record has {len(content)} bytes, expected {byte_count}")
    return struct.unpack(struct_format, content)


def _skip_bytes(file: BinaryIO, byte_count: int, file_bytes: int) -> None:
    if file.tell() + byte_count > file_bytes:
        raise InputError(f"the file is truncated: a record of {byte_count:,} bytes extends beyond its end")
    file.seek(byte_count, SEEK_CUR)


def _read_binary_cameras(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    model_names = list(CAMERA_MODELS)
    with path.open("rb") as file:
        (camera_count,) = _read_struct(file, "<Q")
        for _ in range(camera_count):
            camera_id, model_id, width, height = _read_struct(file, "<IIQQ")
            if model_id >= len(model_names):
                raise InputError(UNSUPPORTED_MODEL_MESSAGE.format(f"ID {model_id}"))
            model_name = model_names[model_id]
            values = _read_struct(file, f"<{len(CAMERA_MODELS[model_name].split())}d")
            yield camera_id, _make_camera(model_name, width, height, values)


def _read_binary_images(path: Path) -> Iterator[ColmapImage]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        (image_count,) = _read_struct(file, "<Q")
        check_view_count(image_count)
        for _ in range(image_count):
            _, *extrinsics, camera_id = _read_struct(file, "<I7dI")
            name = b"".join(iter(lambda: _read_struct(file, "c")[0], b"\0"))
            (point_count,) = _read_struct(file, "<Q")
            _skip_bytes(file, POINT_2D_BYTES * point_count, file_bytes)
            yield ColmapImage(decode_file_name(name), camera_id, extrinsics)


def _read_binary_points(path: Path) -> Iterator[Sequence[float]]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        (point_count,) = _read_struct(file, "<Q")
        check_point_count(point_count)
        for _ in range(point_count):
            *position, track_length = _read_struct(file, "<8x3d11xQ")
            _skip_bytes(file, TRACK_ELEMENT_BYTES * track_length, file_bytes)
            yield position
