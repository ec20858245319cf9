"""Builds a `Capture` from one photograph, with prompted segmentation and predicted or stored depth (section 4.6.2)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image

from axolotl_jax.completion.model import Result
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.io.capture import Capture, label_pixels
from axolotl_jax.io.capture_reader import read
from axolotl_jax.io.depth_maps import resize_depth, sanitize_depth
from axolotl_jax.io.images import open_image, read_image_header, read_oriented_rgba
from axolotl_jax.io.intrinsics import read_calibration
from axolotl_jax.io.path_resolution import PathResolver
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.io.view_files import ViewFiles
from axolotl_jax.observation.depth_filters import DepthMap, PixelMask, remove_edge_artifacts
from axolotl_jax.observation.observation import BACKGROUND_INTENSITY, OBJECT, UNKNOWN
from axolotl_jax.perception.depth import DEFAULT_METRIC_DEPTH_MODEL, load_depth_model
from axolotl_jax.perception.segmentation import DEFAULT_SEGMENTATION_MODEL, segment_object
from axolotl_jax.schema import parse_dataclass

FULL_FRAME_DIAGONAL_MM = np.hypot(36, 24)
DEFAULT_FOCAL_LENGTH_MM = 28  # 35 mm equivalent; typical of a phone camera.
MIN_FIELD_OF_VIEW_DEGREES = 1
MAX_FIELD_OF_VIEW_DEGREES = 170
EXIF_ROTATE_180 = 3
OPAQUE_ALPHA_THRESHOLD = 127
MAX_DEPTH_INPUT_SIZE = 1024  # Pixels per side. Depth models resolve no finer detail.


def read_photo(
    image: str | Path,
    clicks: Sequence[Sequence[float]] = (),
    box: Sequence[float] | None = None,
    *,
    excluded: Sequence[Sequence[float]] = (),
    segmenter: str = DEFAULT_SEGMENTATION_MODEL,
    capture: str | Path | None = None,
    depth_model: str | None = DEFAULT_METRIC_DEPTH_MODEL,
    field_of_view: float | None = None,
    **options: Any,
) -> Capture:
    """Returns a single-view `Capture` of one object in a photograph.

    The object is selected by `clicks` and `box`, or else by the option `mask`, or else by the image's alpha channel.
    Depth and camera come from `capture`, or else from the options `depth` and `intrinsics`, or else are predicted.

    Args:
        image: Path of the photograph.
        clicks: `(x, y)` pixels on the object.
        box: `(x0, y0, x1, y1)` bounding box of the object, in pixels.
        excluded: `(x, y)` pixels that are not on the object.
        segmenter: Name of the Transformers SAM 2 model.
        capture: Path of a capture that contains the photograph as one of its views.
        depth_model: Name of the Transformers metric depth model, or None to use no predicted depth.
        field_of_view: Horizontal field of view in degrees, for predicted depth. By default it is estimated.
        **options: Keyword arguments of `read`.
    """
    image_path = Path(image)
    has_prompt = bool(len(clicks)) or box is not None
    has_measured_depth = bool(capture or options.get("depth"))
    rgba = read_oriented_rgba(image_path)
    _validate_options(
        options,
        has_prompt=has_prompt,
        has_excluded_clicks=bool(len(excluded)),
        has_measured_depth=has_measured_depth,
        has_depth_model=bool(depth_model),
        field_of_view=field_of_view,
    )
    object_mask = None
    if has_prompt:
        rgb = np.where(rgba[..., 3:] > OPAQUE_ALPHA_THRESHOLD, rgba[..., :3], BACKGROUND_INTENSITY)
        object_mask = segment_object(rgb, clicks, box, excluded, segmenter)
    elif not options.get("mask"):
        if (rgba[..., 3] > OPAQUE_ALPHA_THRESHOLD).all():
            raise InputError("select the object with `clicks`, `box` or `mask`", path=image_path)
        options["mask"] = image_path

    if has_measured_depth:
        return _read_with_measured_depth(image_path, Path(capture) if capture else None, object_mask, options)
    if depth_model:
        return _read_with_predicted_depth(image_path, object_mask, depth_model, field_of_view, options)
    unposed_capture = read(image_path, **options)
    if object_mask is None:
        return unposed_capture
    return replace(unposed_capture, picture=np.dstack([rgba[..., :3], object_mask * np.uint8(255)]))


def move_result_to_origin(result: Result, size: float | None = None) -> Result:
    """Returns `result` with its mesh +Y up, facing +Z, and with the center of its base at the origin.

    Args:
        result: The completion of a photograph, whose only world frame is the camera frame.
        size: Largest extent of the returned mesh. By default, the scale of the predicted depth is kept.
    """
    vertices, _ = result.in_model_frame
    min_corner = vertices.min(0)
    max_corner = vertices.max(0)
    scale = size / (max_corner - min_corner).max() if size else 1 / result.frame.scale
    base_center = np.where([False, True, False], min_corner, (min_corner + max_corner) / 2)
    output_frame = Frame(base_center, scale)
    mesh = result.mesh.copy()
    mesh.vertices = output_frame.to_model(vertices)
    spread = None if result.spread is None else result.spread * result.frame.scale * scale
    assumptions = (
        *(f"In the camera frame: {message}" for message in result.assumed[:1]),
        "The mesh was rotated to +Y up.",
        "The mesh was scaled to the given size." if size else "The size is an estimate; set the true size with `size`.",
    )
    return replace(result, mesh=mesh, frame=output_frame.inverse(), up="+y", spread=spread, assumed=assumptions)


def estimate_intrinsics(image_path: Path, field_of_view: float | None) -> list[float]:
    """Returns `[fx, fy, cx, cy]` in pixels.

    The focal length comes from the horizontal `field_of_view` in degrees, or else from the EXIF data of `image_path`,
    or else from `DEFAULT_FOCAL_LENGTH_MM`.
    """
    width, height = read_image_header(image_path).oriented_size
    if field_of_view is not None:
        if not MIN_FIELD_OF_VIEW_DEGREES <= field_of_view < MAX_FIELD_OF_VIEW_DEGREES:
            raise InputError(
                f"must be at least {MIN_FIELD_OF_VIEW_DEGREES} and less than "
                f"{MAX_FIELD_OF_VIEW_DEGREES} degrees, got {field_of_view:g}",
                parameter="field_of_view",
            )
        focal_length = width / 2 / np.tan(np.radians(field_of_view) / 2)
    else:
        with open_image(image_path) as image:
            focal_length_mm = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLengthIn35mmFilm)
        focal_length = (focal_length_mm or DEFAULT_FOCAL_LENGTH_MM) / FULL_FRAME_DIAGONAL_MM * np.hypot(width, height)
    return [focal_length, focal_length, width / 2, height / 2]


def _validate_options(
    options: dict[str, Any],
    *,
    has_prompt: bool,
    has_excluded_clicks: bool,
    has_measured_depth: bool,
    has_depth_model: bool,
    field_of_view: float | None,
) -> None:
    """Raises `InputError` if the arguments of `read_photo` conflict."""
    if has_prompt and options.get("mask"):
        raise InputError("cannot be combined with `clicks` or `box`", parameter="mask")
    if has_excluded_clicks and not has_prompt:
        raise InputError("requires `clicks` or `box`", parameter="excluded")
    if not has_measured_depth and options.keys() & {"view", "depth_scale", "depth_along"}:
        raise InputError("`view`, `depth_scale` and `depth_along` require `capture` or `depth`")
    if field_of_view is not None and (has_measured_depth or not has_depth_model or "intrinsics" in options):
        raise InputError(
            "requires predicted depth, and cannot be combined with `intrinsics`", parameter="field_of_view"
        )


def _read_with_predicted_depth(
    image_path: Path,
    object_mask: PixelMask | None,
    depth_model: str,
    field_of_view: float | None,
    options: dict[str, Any],
) -> Capture:
    """Returns a capture in the camera frame of the photograph. Without `object_mask`, `options` name a mask file."""
    unposed_capture = read(image_path, **{name: options[name] for name in options.keys() - {"intrinsics", "angles"}})
    assert unposed_capture.picture is not None
    image = unposed_capture.picture[..., :3]
    image_size = (image.shape[1], image.shape[0])
    source = options.get("intrinsics")
    if source is None:
        source = estimate_intrinsics(image_path, field_of_view)
    source = Path(source) if isinstance(source, str | Path) else tuple(np.ravel(source).tolist())
    calibration = read_calibration(source, [image_size], image_path.name)
    view_files = ViewFiles(image_path.name, Cameras(calibration.intrinsics, np.eye(4)), image_path, calibration.size)
    mask_options = {name: options[name] for name in options.keys() & {"mask", "mask_means", "instance"}}
    view = view_files.to_view(parse_dataclass(ReadOptions, mask_options), PathResolver())

    images = view.load()
    unknown_mask = None
    if object_mask is None:
        object_mask = images.labels == OBJECT
        unknown_mask = images.labels == UNKNOWN
    elif object_mask.shape != images.labels.shape:
        raise InputError("must describe the photograph in its EXIF orientation", parameter="intrinsics")
    focal_length = float(view.camera.intrinsics[0])
    images = label_pixels(
        images.image, object_mask, _predict_depth(images.image, depth_model, focal_length), unknown_mask
    )
    images = images._replace(depth=remove_edge_artifacts(images.depth, focal_length))
    return replace(
        unposed_capture,
        views=[replace(view, load=lambda: images)],
        picture=None,
        angles=options.get("angles"),
        files=(*unposed_capture.files, *([source] if isinstance(source, Path) else [])),
    )


def _predict_depth(image: UInt8[np.ndarray, "height width 3"], depth_model: str, focal_length: float) -> DepthMap:
    """Returns the metric depth that `depth_model` predicts, at the size of `image`."""
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((MAX_DEPTH_INPUT_SIZE, MAX_DEPTH_INPUT_SIZE))
    depth = load_depth_model(depth_model, metric=True)(np.asarray(thumbnail)[None])[0]
    return resize_depth(sanitize_depth(depth), (image.shape[1], image.shape[0]), focal_length)


def _read_with_measured_depth(
    image_path: Path, capture_path: Path | None, object_mask: PixelMask | None, options: dict[str, Any]
) -> Capture:
    """Returns the photograph's view of `capture_path` or, if that is None, the RGB-D frame that `options` describe."""
    is_rotated_180 = False
    if capture_path:
        view_index, is_rotated_180 = _find_view_in_capture(image_path, capture_path, options)
        options = options | {"view": view_index}
    with TemporaryDirectory() as temporary_directory:
        if object_mask is not None:
            # Each format's reader rotates, undistorts or crops a mask file in the same way as the photograph.
            mask_path = Path(temporary_directory, "mask.png")
            Image.fromarray(object_mask[::-1, ::-1] if is_rotated_180 else object_mask).save(mask_path)
            options = options | {"mask": mask_path, "mask_means": "object"}
        capture = read(capture_path or image_path, **options)
        (view,) = capture.views
        images = view.load()
    return replace(capture, views=[replace(view, load=lambda: images)], files=(*capture.files, image_path))


def _find_view_in_capture(image_path: Path, capture_path: Path, options: dict[str, Any]) -> tuple[int, bool]:
    """Returns the index of the view that shows `image_path`, and whether the capture stores it rotated by 180°.

    The rotation is detected by comparing pixels, because it does not change the image size.
    """
    read_options = {name: options[name] for name in options.keys() & {"intrinsics", "images"}}
    views = read(capture_path, **read_options).views
    if not views:
        raise InputError("has no views; `capture` must be an .npz file or a directory with cameras", path=capture_path)
    matching_indices = [index for index, view in enumerate(views) if any(map(image_path.samefile, view.files))]
    view_index = options.get("view")
    if view_index is None:
        if not matching_indices and len(views) != 1:
            raise InputError(
                f"has {len(views)} views; pass the zero-based index of {image_path.name} as `view`", path=capture_path
            )
        view_index = matching_indices[0] if matching_indices else 0
    if read_image_header(image_path).orientation != EXIF_ROTATE_180 or view_index not in range(len(views)):
        return view_index, False
    view_thumbnail = cv2.resize(views[view_index].load().image, (32, 32))
    photo_thumbnail = cv2.resize(read_oriented_rgba(image_path)[..., :3], (32, 32))
    rotated_error = cv2.absdiff(view_thumbnail, photo_thumbnail[::-1, ::-1]).sum()
    unrotated_error = cv2.absdiff(view_thumbnail, photo_thumbnail).sum()
    return view_index, bool(rotated_error < unrotated_error)
