"""Reads and writes `transforms.json`, the capture format of nerfstudio, NeRF's Blender scenes, instant-ngp and TRELLIS.

Poses are camera-to-world, in OpenGL axes. The key `unknown_mask_path` is an extension of this project, and names a
mask of the occluders.
"""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

import numpy as np
import pydantic
from jaxtyping import Float, Real
from PIL import Image

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.filesystem import write_directory_atomically, write_json
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import Capture, View, check_view_count, parse_pose
from axolotl_jax.io.distortion import LensDistortion
from axolotl_jax.io.images import IMAGE_SUFFIXES, read_image_header
from axolotl_jax.io.json_files import parse_json, validate_json
from axolotl_jax.io.path_resolution import PathResolver
from axolotl_jax.io.point_clouds import read_points
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.io.view_files import ViewFiles, check_missing_images, list_override_files, list_sibling_images
from axolotl_jax.observation import OBJECT, UNKNOWN
from axolotl_jax.schema import NonNegativeFloat

# The fields of one frame, followed by those at the top level of the file.
type FrameFields = Mapping[str, Any]

TRANSFORMS_FILE_NAME = "transforms.json"
# Multiplying the columns of a pose by these flips the camera's y and z axes. The conversion is its own inverse.
OPENGL_TO_OPENCV_SIGNS = np.array([1, -1, -1, 1])
DEFAULT_DEPTH_SCALE = 1000
INTRINSICS_KEYS = ("fl_x", "fl_y", "cx", "cy")
DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
FISHEYE_MODEL = "OPENCV_FISHEYE"
CAMERA_MODELS = ("OPENCV", FISHEYE_MODEL, "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
# instant-ngp marks its other lenses by the presence of one of these keys.
UNSUPPORTED_LENS_KEYS = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
AUXILIARY_PATH_KEYS = ("mask_path", "unknown_mask_path", "depth_file_path", "depth_path")

type _PixelCount = Annotated[float, pydantic.Field(ge=0, lt=2**32)] | None


class _FrameSchema(TypedDict, total=False):
    file_path: str | None
    mask_path: str | None
    unknown_mask_path: str | None
    depth_file_path: str | None
    depth_path: str | None
    integer_depth_scale: NonNegativeFloat | None
    transform_matrix: list[Annotated[list[float], pydantic.Field(min_length=4, max_length=4)]]
    camera_model: str
    w: _PixelCount
    h: _PixelCount
    cx: float
    cy: float
    fl_x: float | None
    fl_y: float | None
    x_fov: float | None
    y_fov: float | None
    camera_angle_x: float | None
    camera_angle_y: float | None
    distortion_params: list[float] | None
    k1: float | None
    k2: float | None
    k3: float | None
    k4: float | None
    p1: float | None
    p2: float | None


class _TransformsSchema(_FrameSchema, total=False):
    frames: list[_FrameSchema]
    ply_file_path: str | None


def read_frames(path: Path) -> tuple[FrameFields, list[FrameFields]]:
    """Returns the top-level fields of the `transforms.json` at `path`, and its frames, which inherit those fields."""
    with wrap_read_errors(path, "a transforms.json"):
        content = path.read_bytes()
    with attribute_errors_to(path):
        document = validate_json(_TransformsSchema, parse_json(content))
    return document, [ChainMap(frame, document) for frame in document.get("frames", ())]


def read_nerfstudio(path: Path, options: ReadOptions) -> Capture:
    """Returns the views, and the point cloud if there is one, that the `transforms.json` at `path` describes.

    A frame whose image does not exist is skipped, with a note.
    """
    document, frames = read_frames(path)
    resolver = PathResolver()
    directory = path.parent
    with attribute_errors_to(path):
        if options.view is None:
            check_view_count(len(frames))
        names = [_require_field(frame, "file_path") for frame in frames]
        image_directories = [options.images] if options.images else [directory, directory / "images"]
        image_paths = [resolver.find_file(image_directories, name, IMAGE_SUFFIXES) for name in names]
        missing_names = [name for name, image_path in zip(names, image_paths, strict=True) if not image_path]
        notes = check_missing_images(missing_names, len(frames))
        found_frames = [
            (frame, image_path) for frame, image_path in zip(frames, image_paths, strict=True) if image_path
        ]
        views = [
            _parse_frame(resolver, directory, frame, image_path).to_view(options, resolver)
            for frame, image_path in options.select_views(found_frames)
        ]
        auxiliary_names = (frame[key] for frame in frames for key in AUXILIARY_PATH_KEYS if frame.get(key))
        auxiliary_paths = [resolver.find_file([directory], name, IMAGE_SUFFIXES) for name in auxiliary_names]
        files = [path, *filter(None, image_paths + auxiliary_paths), *list_override_files(names, options, resolver)]
        files += list_sibling_images(image_paths, directory)
        points = None
        if document.get("ply_file_path"):
            files.append(resolver.require_file(directory, document["ply_file_path"]))
            points = read_points(files[-1])
        return Capture(views, points, files=tuple(files), notes=notes)


def read_single_camera(path: Path, image_path: Path) -> ViewFiles:
    """Returns the only frame of the `transforms.json` at `path`, with `image_path` in place of its image.

    Raises:
        InputError: If the file does not have exactly one frame, or the camera has lens distortion.
    """
    read_image_header(image_path)  # So that an invalid image is reported under its own path.
    document, frames = read_frames(path)
    with attribute_errors_to(path):
        if "frames" in document and len(frames) != 1:
            raise InputError(f"has {len(frames)} cameras, expected 1, as written by `axolotl render`")
        frame = {**(frames[0] if frames else document), "file_path": image_path.name}
        view_files = _parse_frame(PathResolver(), image_path.parent, frame, image_path)
        if not view_files.distortion.is_pinhole:
            raise InputError("has a fisheye lens or lens distortion, expected a pinhole camera")
        return view_files


def parse_frame_pose(frame: FrameFields) -> Float[np.ndarray, "4 4"]:
    """Returns the camera-to-world pose of `frame`, in OpenCV axes."""
    pose = parse_pose(_require_field(frame, "transform_matrix"), _require_field(frame, "file_path"))
    return pose * OPENGL_TO_OPENCV_SIGNS


def write_nerfstudio(output_directory: Path, capture: Capture) -> None:
    """Writes the views of `capture` to `output_directory` atomically."""
    with write_directory_atomically(output_directory, "capture") as temporary_directory:
        write_views(temporary_directory, capture.views)


def write_views(directory: Path, views: Sequence[View], points_file_name: str | None = None) -> None:
    """Writes `views` and their `transforms.json` to `directory`. `points_file_name` names a point cloud in it."""
    stems = [re.sub(r"[^\w.-]+", "_", view.name) for view in views]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{index:03}_{stem}" for index, stem in enumerate(stems)]
    frames = [_write_view(directory, view, stem) for view, stem in zip(views, stems, strict=True)]
    shared_fields = {
        key: frames[0][key] for key in (*INTRINSICS_KEYS, "w", "h") if len({frame[key] for frame in frames}) == 1
    }
    document = {"camera_model": "OPENCV", "integer_depth_scale": 1 / DEFAULT_DEPTH_SCALE, **shared_fields}
    if points_file_name:
        document["ply_file_path"] = points_file_name
    document["frames"] = [{key: value for key, value in frame.items() if key not in shared_fields} for frame in frames]
    write_json(directory / TRANSFORMS_FILE_NAME, document)


def serialize_camera(camera: Cameras, height: int, width: int) -> dict[str, Any]:
    """Returns the fields of a `transforms.json` frame that describe `camera` and its image size."""
    return {
        **dict(zip(INTRINSICS_KEYS, camera.intrinsics.tolist(), strict=True)),
        "w": width,
        "h": height,
        "transform_matrix": (camera.poses * OPENGL_TO_OPENCV_SIGNS).tolist(),
    }


def _parse_frame(resolver: PathResolver, directory: Path, frame: FrameFields, image_path: Path) -> ViewFiles:
    """Returns the camera and the file paths of `frame`. Relative paths are resolved against `directory`."""

    def resolve_optional_path(*keys: str) -> Path | None:
        for key in keys:
            if frame.get(key):
                return resolver.require_file(directory, frame[key], IMAGE_SUFFIXES)
        return None

    distortion = _parse_distortion(frame)
    calibrated_size = (int(frame["w"]), int(frame["h"])) if min(frame.get("w") or 0, frame.get("h") or 0) >= 1 else None
    width, height = calibrated_size or read_image_header(image_path).oriented_size
    fx = parse_focal_length(frame, "x", width)
    fy = parse_focal_length(frame, "y", height)
    if fx is None and fy is None:
        raise InputError("a frame has no 'fl_x', 'camera_angle_x' or 'x_fov'")
    if fx is None:
        fx = fy
    if fy is None:
        fy = fx
    intrinsics = np.array([fx, fy, frame.get("cx", width / 2), frame.get("cy", height / 2)], np.float64)
    depth_scale = 1 / frame["integer_depth_scale"] if frame.get("integer_depth_scale") else DEFAULT_DEPTH_SCALE
    return ViewFiles(
        name=frame["file_path"],
        camera=Cameras(intrinsics, parse_frame_pose(frame)),
        image_path=image_path,
        calibrated_size=calibrated_size,
        mask_path=resolve_optional_path("mask_path"),
        unknown_mask_path=resolve_optional_path("unknown_mask_path"),
        depth_path=resolve_optional_path("depth_file_path", "depth_path"),
        distortion=distortion,
        depth_scale=depth_scale,
        is_depth_scale_assumed=not frame.get("integer_depth_scale") and not _has_own_layout(frame),
    )


def _has_own_layout(frame: FrameFields) -> bool:
    """Returns whether `write_views` wrote `frame`. Release 0.1.0 did not state the unit of its floating-point depth."""
    stem = Path(frame["file_path"]).stem
    return (frame.get("unknown_mask_path"), frame.get("depth_file_path")) == (
        f"unknown/{stem}.png",
        f"depth/{stem}.npy",
    )


def _require_field(frame: FrameFields, key: str) -> Any:
    if not frame.get(key):
        raise InputError(f"a frame has no '{key}'")
    return frame[key]


def parse_focal_length(frame: FrameFields, axis: str, pixel_count: int) -> float | None:
    """Returns the focal length in pixels along `axis` ("x" or "y"), where the image spans `pixel_count` pixels."""
    if frame.get(f"fl_{axis}") is not None:
        return float(frame[f"fl_{axis}"])
    fov_degrees = frame.get(f"{axis}_fov")
    fov_radians = np.radians(fov_degrees) if fov_degrees else frame.get(f"camera_angle_{axis}")
    if not fov_radians:
        return None
    if not 0 < fov_radians < np.pi:
        raise InputError(
            f"the field of view must be between 0 and 180 degrees, got {np.degrees(fov_radians):g}; "
            f"camera_angle_{axis} is in radians and {axis}_fov in degrees"
        )
    return pixel_count / 2 / np.tan(fov_radians / 2)


def _parse_distortion(frame: FrameFields) -> LensDistortion:
    for key in UNSUPPORTED_LENS_KEYS:
        if frame.get(key, False) is not False:
            raise InputError(f"the lens that '{key}' denotes is not supported; convert the images to perspective ones")
    model_name = frame.get("camera_model", "OPENCV")
    if model_name not in CAMERA_MODELS:
        raise InputError(f"camera_model {model_name} is not supported; expected one of {', '.join(CAMERA_MODELS)}")
    coefficients = frame.get("distortion_params") or [frame.get(key) or 0 for key in DISTORTION_KEYS]
    if len(coefficients) != len(DISTORTION_KEYS):
        raise InputError(f"'distortion_params' must be {', '.join(DISTORTION_KEYS)}, got {len(coefficients)} value(s)")
    *radial, p1, p2 = map(float, coefficients)
    is_fisheye = model_name == FISHEYE_MODEL or bool(frame.get("is_fisheye"))
    return LensDistortion(tuple(radial), (p1, p2), is_fisheye=is_fisheye)


def _write_view(directory: Path, view: View, stem: str) -> dict[str, Any]:
    """Writes the image, masks and depth of `view` as `stem` under `directory`, and returns its frame."""
    image, labels, depth, _ = view.load()
    outputs = {
        "file_path": ("images", image),
        "mask_path": ("masks", (labels == OBJECT) * np.uint8(255)),
        "unknown_mask_path": ("unknown", (labels == UNKNOWN) * np.uint8(255)),
        "depth_file_path": ("depth", _encode_depth(depth)),
    }
    frame: dict[str, Any] = {}
    for key, (subdirectory, pixels) in outputs.items():
        (directory / subdirectory).mkdir(exist_ok=True)
        if pixels.dtype.kind == "u":
            frame[key] = f"{subdirectory}/{stem}.png"
            Image.fromarray(pixels).save(directory / frame[key])
        else:
            frame[key] = f"{subdirectory}/{stem}.npy"
            np.save(directory / frame[key], pixels.astype(np.float32))
    return frame | serialize_camera(view.camera, *image.shape[:2])


def _encode_depth(depth: Float[np.ndarray, "height width"]) -> Real[np.ndarray, "height width"]:
    """Returns `depth * DEFAULT_DEPTH_SCALE` as uint16, or as floats if 16 bits would clip or coarsely quantize it."""
    scaled_depth = depth * DEFAULT_DEPTH_SCALE
    if 1000 < scaled_depth.max() < 65535 or not scaled_depth.any():
        return scaled_depth.round().astype(np.uint16)
    return scaled_depth
