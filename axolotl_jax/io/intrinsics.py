"""Reads camera intrinsics from text, or from the JSON of Open3D, RealSense, nerfstudio or BOP."""

import re
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from jaxtyping import Float

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.io.capture import parse_intrinsics
from axolotl_jax.io.images import ImageSize, check_image_size, format_size
from axolotl_jax.io.json_files import JsonObject, parse_json, validate_json
from axolotl_jax.io.text_files import open_text
from axolotl_jax.schema import PositiveFloat

INTRINSICS_KEY_SETS = (("fx", "fy", "cx", "cy"), ("fl_x", "fl_y", "cx", "cy"), ("fx", "fy", "ppx", "ppy"))
# If the principal point is the image center scaled by this factor or more, or by its inverse or less, the intrinsics
# belong to another resolution.
MAX_PRINCIPAL_POINT_RATIO = 1.4
MILLIMETERS_PER_METER = 1000
MAX_TEXT_CHARACTER_COUNT = 100_000
# Matches text in which every comma is between two digits, as in "610,5 610,5 320 240", and there are no points.
DECIMAL_COMMA_PATTERN = re.compile(r"[\s;]*(?:[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?(?:[\s;]+|$)){4,}")

# A matrix, flattened or as rows.
type _Matrix = list[float] | list[list[float]]


class _CameraSchema(TypedDict, total=False):
    width: int | None
    height: int | None
    w: int | None
    h: int | None
    intrinsic_matrix: _Matrix
    cam_K: _Matrix


class Calibration(NamedTuple):
    """What a file of intrinsics states.

    Attributes:
        intrinsics: (fx, fy, cx, cy).
        size: The image size that they were calibrated at.
        depth_scale: Stored depth values per meter. Only BOP's files state it.
    """

    intrinsics: Float[np.ndarray, "4"]
    size: ImageSize | None = None
    depth_scale: float | None = None


def read_calibration(
    source: Path | tuple[float, ...], candidate_sizes: list[ImageSize], image_name: str = ""
) -> Calibration:
    """Returns the calibration in `source`, which always has a `size`.

    Args:
        source: The values of the intrinsics, or a file that contains them.
        candidate_sizes: Unless the file states a size, the one whose center is closest to (cx, cy) is returned.
        image_name: The file name of the image, whose number selects a camera in BOP's `scene_camera.json`.
    """
    if isinstance(source, Path):
        with wrap_read_errors(source, "intrinsics"):
            content = source.read_bytes() if source.suffix.lower() == ".json" else None
        with attribute_errors_to(source):
            calibration = _read_text(source) if content is None else _parse_document(parse_json(content), image_name)
    else:
        calibration = Calibration(parse_intrinsics(source))
    if calibration.size:
        return calibration
    implied_size = 2 * calibration.intrinsics[2:]
    size = min(candidate_sizes, key=lambda candidate: abs(implied_size / candidate - 1).max())
    x_ratio, y_ratio = implied_size / size
    is_uniformly_scaled = abs(x_ratio - y_ratio) < 0.1 * x_ratio
    if is_uniformly_scaled and not 1 / MAX_PRINCIPAL_POINT_RATIO < x_ratio < MAX_PRINCIPAL_POINT_RATIO:
        rounded_size = round(implied_size[0]), round(implied_size[1])
        raise InputError(
            f"the principal point of `intrinsics` implies an image of about {format_size(rounded_size)}, "
            f"but the image is {format_size(size)}"
        )
    return calibration._replace(size=size)


def _read_text(path: Path) -> Calibration:
    with open_text(path) as file:
        text = re.sub(r"#.*", "", file.read(MAX_TEXT_CHARACTER_COUNT))
    if DECIMAL_COMMA_PATTERN.fullmatch(text):
        text = text.replace(",", ".")
    try:
        values = [float(token) for token in re.findall(r'[^\s,;"\[\]]+', text)]
    except ValueError as error:
        raise InputError(f"expected only the numbers fx, fy, cx and cy, or those of a matrix: {error}") from error
    return Calibration(parse_intrinsics(values))


def _parse_document(document: Any, image_name: str) -> Calibration:
    if isinstance(document, list):
        return Calibration(parse_intrinsics(_flatten_matrix(validate_json(_Matrix, document))))
    camera = validate_json(_CameraSchema, _select_bop_camera(validate_json(JsonObject, document), image_name))
    depth_scale = None
    if "cam_K" in camera:
        values = _flatten_matrix(camera["cam_K"])
        if "depth_scale" in camera:  # BOP's depth scale is millimeters per stored value.
            depth_scale = MILLIMETERS_PER_METER / validate_json(PositiveFloat, camera["depth_scale"])
    elif "intrinsic_matrix" in camera:
        values = _flatten_matrix(camera["intrinsic_matrix"])
        if len(values) == 9 and values[6:] != [0, 0, 1]:  # Open3D stores it in column-major order.
            values = np.reshape(values, (3, 3)).T.ravel().tolist()
    else:
        keys = next((keys for keys in INTRINSICS_KEY_SETS if camera.keys() >= set(keys)), None)
        if keys is None:
            raise InputError("has neither the keys fx, fy, cx and cy, nor 'intrinsic_matrix' or 'cam_K'")
        values = list(validate_json(dict[str, float], {key: camera[key] for key in keys}).values())
    size = camera.get("width") or camera.get("w"), camera.get("height") or camera.get("h")
    if not all(size):
        return Calibration(parse_intrinsics(values), None, depth_scale)
    check_image_size(size)
    return Calibration(parse_intrinsics(values), size, depth_scale)


def _select_bop_camera(document: JsonObject, image_name: str) -> Any:
    """Returns the entry of `image_name` if `document` maps image IDs to cameras, and otherwise `document`."""
    if not document or not all(key.isdecimal() for key in document):
        return document
    cameras = {key.lstrip("0"): camera for key, camera in document.items()}
    image_id = Path(image_name).stem
    if image_id.isdecimal() and image_id.lstrip("0") in cameras:
        return cameras[image_id.lstrip("0")]
    if len(cameras) == 1 and not image_id.isdecimal():
        return next(iter(cameras.values()))
    raise InputError(
        f"has cameras for {len(cameras):,} image ID(s), and none for '{image_id}'; "
        "an image must be named after its ID, such as 000003.png"
    )


def _flatten_matrix(matrix: list[Any]) -> list[float]:
    return [value for row in matrix for value in (row if isinstance(row, list) else [row])]
