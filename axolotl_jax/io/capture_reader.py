"""`read`: detects the format of any input of `complete`, and returns it as a `Capture`."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.colmap import find_colmap_models, read_colmap
from axolotl_jax.io.images import IMAGE_SUFFIXES, read_oriented_rgba
from axolotl_jax.io.masks import describe_gray_mask
from axolotl_jax.io.nerfstudio import TRANSFORMS_FILE_NAME, read_nerfstudio
from axolotl_jax.io.npz import read_npz_capture
from axolotl_jax.io.path_resolution import PathResolver
from axolotl_jax.io.point_clouds import POINT_SUFFIXES, Z_UP_SUFFIXES, read_point_cloud
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.io.referenced_files import list_mesh_files
from axolotl_jax.io.rgbd import read_rgbd
from axolotl_jax.io.view_files import ViewFiles
from axolotl_jax.observation import OBJECT
from axolotl_jax.schema import diff_fields, parse_dataclass

# The masks of at most this many evenly spaced views are examined for the note on gray masks.
DESCRIBED_MASK_COUNT = 4


def read(
    path: str | Path,
    points: str | Path | None = None,
    *,
    splat: str | Path | None = None,
    predicted_depth: str | Path | None = None,
    angles: ArrayLike | None = None,
    box: ArrayLike | None = None,
    pick: ArrayLike | None = None,
    extent: ArrayLike | None = None,
    **options: Any,
) -> Capture:
    """Returns the capture stored at `path`. docs/captures.md describes the formats.

    Args:
        path: Posed views, an RGB-D frame, a point cloud, a Gaussian splat, a partial mesh or an image.
        points: A point cloud or mesh that accompanies the views or the image.
        splat: A Gaussian splat from which the depth of the views is rendered.
        predicted_depth: See `Capture`.
        angles: See `Capture`.
        box: See `Capture`.
        pick: See `Capture`.
        extent: See `Capture`.
        **options: Fields of `ReadOptions`.

    Raises:
        InputError: If a file is missing or invalid, or an option does not apply to the format.
    """
    if not isinstance(options.get("intrinsics"), str | Path | None):
        options["intrinsics"] = np.ravel(options["intrinsics"]).tolist()
    read_options = parse_dataclass(ReadOptions, options)
    capture = _read_by_format(Path(path), read_options)
    capture = replace(capture, notes=(*capture.notes, *_describe_masks(capture, read_options)))
    if isinstance(read_options.intrinsics, Path):
        capture = replace(capture, files=(*capture.files, read_options.intrinsics))
    if points is not None:
        if not capture.views and capture.picture is None:
            raise InputError("has no views or image, which `points` requires", path=path)
        cloud = read_point_cloud(Path(points))
        capture = replace(capture, points=cloud.points, notes=capture.notes + cloud.notes)
        capture = replace(capture, files=(*capture.files, *list_mesh_files(Path(points))))
    if splat is not None:
        if not capture.views:
            raise InputError("has no posed views, which `splat` requires; pass a splat alone as the input", path=path)
        splats = read_point_cloud(Path(splat)).splats
        if splats is None:
            raise InputError("is not a Gaussian splat; pass other point clouds as `points`", path=splat)
        capture = replace(capture, splats=splats, files=(*capture.files, *list_mesh_files(Path(splat))))
    # `Capture.__post_init__` converts these to arrays.
    array_fields: dict[str, Any] = {"box": box, "pick": pick, "extent": extent, "angles": angles}
    return replace(capture, predicted_depth=predicted_depth, **array_fields)


def _read_by_format(path: Path, options: ReadOptions) -> Capture:
    if path.is_dir():
        path = PathResolver().find_first(path, [TRANSFORMS_FILE_NAME, "transforms_train.json"]) or path
    suffix = path.suffix.lower()
    provided_options = diff_fields(asdict(options), asdict(ReadOptions()))

    def reject_options(unsupported_options: Container[str]) -> None:
        for name in provided_options:
            if name in unsupported_options:
                raise InputError("does not apply to this input format", path=path, parameter=name)

    if path.is_dir():
        model_directories = find_colmap_models(path)
        if not model_directories:
            raise InputError(f"contains neither a {TRANSFORMS_FILE_NAME} nor a COLMAP model", path=path)
        reject_options({"intrinsics"})
        capture = read_colmap(model_directories, options)
        _check_per_view_paths(options, len(capture.views))
        return capture
    if suffix == ".json":
        reject_options({"intrinsics"})
        capture = read_nerfstudio(path, options)
        _check_per_view_paths(options, len(capture.views))
        return capture
    reject_options({"images"})
    if suffix == ".npz":
        reject_options({"depth", "depth_along"} if options.mask else {"depth", "depth_along", "instance"})
        return read_npz_capture(path, options)
    if suffix in IMAGE_SUFFIXES:
        reject_options({"view"})
        if any(name.startswith(("depth", "intrinsics")) for name in provided_options):
            return read_rgbd(path, options)
        return _read_unposed_image(path, options)
    if path.exists() and suffix not in POINT_SUFFIXES:
        supported_suffixes = ", ".join((".json", ".npz", *POINT_SUFFIXES, *IMAGE_SUFFIXES))
        raise InputError(f"not a capture directory or a supported file type ({supported_suffixes})", path=path)
    reject_options(provided_options)
    points, splats, is_mesh, notes = read_point_cloud(path)
    up = "+z" if suffix in Z_UP_SUFFIXES else None
    files = tuple(list_mesh_files(path))
    return Capture(points=points, splats=splats, files=files, up=up, notes=notes, mesh_path=path if is_mesh else None)


def _read_unposed_image(path: Path, options: ReadOptions) -> Capture:
    """Returns a capture of the image at `path`, with `options.mask`, if set, as its alpha channel."""
    if not options.mask:
        return Capture(picture=read_oriented_rgba(path), files=(path,))
    placeholder_camera = Cameras(np.ones(4), np.eye(4))
    view = ViewFiles(path.name, placeholder_camera, path).to_view(options, PathResolver())
    view_images = view.load()
    alpha = (view_images.labels == OBJECT) * np.uint8(255)
    notes = _describe_masks(Capture([view]), options)
    return Capture(picture=np.dstack([view_images.image, alpha]), files=view.files, notes=notes)


def _describe_masks(capture: Capture, options: ReadOptions) -> tuple[str, ...]:
    """Returns a note on how gray masks are read, unless `options` specify that."""
    if options.mask_means or options.instance is not None:
        return ()
    mask_paths = [view.mask_path for view in capture.views if view.mask_path]
    for mask_path in mask_paths[:: len(mask_paths) // DESCRIBED_MASK_COUNT + 1]:
        with suppress(InputError):  # An invalid mask is reported when its view is decoded.
            if description := describe_gray_mask(mask_path):
                return (description,)
    return ()


def _check_per_view_paths(options: ReadOptions, view_count: int) -> None:
    """Raises `InputError` if one mask or depth file would be shared by several views."""
    for name, path in (("mask", options.mask), ("depth", options.depth)):
        if path and path.is_file() and view_count > 1:
            raise InputError(f"is a single file, but `{name}` must be a directory for {view_count} views", path=path)
