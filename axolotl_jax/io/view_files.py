"""The files of one view. Their sizes are validated eagerly, and their pixels are decoded lazily."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath

import cv2
import numpy as np
from jaxtyping import Float, Shaped, UInt8

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import View, label_pixels
from axolotl_jax.io.depth_maps import DEPTH_SUFFIXES, read_depth, resize_depth
from axolotl_jax.io.distortion import LensDistortion
from axolotl_jax.io.images import (
    IDENTITY_ORIENTATION,
    IMAGE_SUFFIXES,
    ImageHeader,
    ImageSize,
    apply_exif_orientation,
    format_size,
    has_same_aspect_ratio,
    read_image_header,
    read_stored_rgba,
    undo_exif_orientation,
)
from axolotl_jax.io.masks import read_mask_labels
from axolotl_jax.io.path_resolution import PathResolver, list_path_suffixes
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.observation import OBJECT, UNKNOWN
from axolotl_jax.observation.rectification import ViewImages

MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".npy")
CALIBRATION_ASPECT_TOLERANCE = 0.01
MAX_LISTED_NAME_COUNT = 5


@dataclass(frozen=True, eq=False)
class ViewFiles:
    """The camera and the file paths of one view, as a capture format describes them.

    Attributes:
        name: Identifies the view, and selects its file in a directory of masks or depth maps.
        camera: The camera, with intrinsics in pixels of `calibrated_size`.
        image_path: The color image.
        calibrated_size: The (width, height) that the camera was calibrated at. Defaults to the image's oriented size.
        distortion: The lens distortion of all the files.
        mask_path: The object mask.
        unknown_mask_path: The occluder mask.
        depth_path: The depth map.
        depth_scale: Stored values of `depth_path` per world unit.
        is_depth_scale_assumed: Whether `depth_scale` is only the format's default, which holds for integer depth.
        camera_ignores_exif: Whether `camera` refers to the stored image instead of the oriented one, if
            `calibrated_size` matches both.
    """

    name: str
    camera: Cameras
    image_path: Path
    calibrated_size: ImageSize | None = None
    distortion: LensDistortion = LensDistortion()
    mask_path: Path | None = None
    unknown_mask_path: Path | None = None
    depth_path: Path | None = None
    depth_scale: float | None = None
    camera_ignores_exif: bool = False
    is_depth_scale_assumed: bool = False

    def to_view(self, options: ReadOptions, resolver: PathResolver) -> View:
        """Returns a lazily decoded `View`. `options.mask` and `options.depth` override `mask_path` and `depth_path`."""
        mask_path = _resolve_override_path(resolver, options.mask, self.name, MASK_SUFFIXES) or self.mask_path
        depth_path = _resolve_override_path(resolver, options.depth, self.name, DEPTH_SUFFIXES) or self.depth_path
        if options.instance is not None and not mask_path:
            raise InputError("requires a label image; set `mask`", path=self.image_path, parameter="instance")

        header = read_image_header(self.image_path)
        calibrated_size = self.calibrated_size or header.oriented_size
        matching_sizes = [
            size
            for size in (header.oriented_size, header.stored_size)
            if has_same_aspect_ratio(size, calibrated_size, CALIBRATION_ASPECT_TOLERANCE)
        ]
        if not matching_sizes:
            raise InputError(
                f"is {format_size(header.oriented_size)}, "
                f"but its camera is calibrated at {format_size(calibrated_size)}",
                path=self.image_path,
            )
        is_ambiguous = len(matching_sizes) > 1
        is_camera_oriented = matching_sizes[0] == header.oriented_size and not (
            self.camera_ignores_exif and is_ambiguous
        )
        image_size = header.oriented_size if is_camera_oriented else header.stored_size
        camera = Cameras(self.camera.intrinsics * np.tile(np.divide(image_size, calibrated_size), 2), self.camera.poses)

        auxiliary_paths = mask_path, self.unknown_mask_path, depth_path
        auxiliary_images = [
            _AuxiliaryImage.from_path(path, self.image_path, header, is_camera_oriented, may_scale=path == depth_path)
            if path
            else None
            for path in auxiliary_paths
        ]
        candidate_orientations = [header.orientation if is_camera_oriented else IDENTITY_ORIENTATION]
        if mask_path and is_ambiguous:
            # The sizes do not determine which orientation of the image matches the mask, so their edges decide.
            candidate_orientations.append(IDENTITY_ORIENTATION if is_camera_oriented else header.orientation)

        rescaled = replace(self, camera=camera)
        if options.depth or options.depth_scale:
            rescaled = replace(rescaled, depth_scale=options.depth_scale, is_depth_scale_assumed=False)
        load = partial(rescaled._decode_view, candidate_orientations, options, *auxiliary_images)
        files = tuple(path for path in (self.image_path, *auxiliary_paths) if path)
        return View(self.name, camera, load, files, mask_path)

    def _decode_view(
        self,
        candidate_orientations: list[int],
        options: ReadOptions,
        mask_image: _AuxiliaryImage | None,
        unknown_mask_image: _AuxiliaryImage | None,
        depth_image: _AuxiliaryImage | None,
    ) -> ViewImages:
        """Returns the undistorted image, labels and z-depth, in the pixel order that the camera refers to."""
        stored_rgba = read_stored_rgba(self.image_path)
        intrinsics = np.asarray(self.camera.intrinsics)
        labels = mask_image.align_to_camera(read_mask_labels(mask_image.path, options)) if mask_image else None
        candidates = [
            apply_exif_orientation(stored_rgba, orientation) for orientation in dict.fromkeys(candidate_orientations)
        ]
        rgba = candidates[0]
        if len(candidates) > 1 and labels is not None:
            rgba = max(candidates, key=partial(_score_edge_alignment, labels))

        opaque_mask = rgba[..., 3] > 127
        object_mask = None if opaque_mask.all() else opaque_mask
        unknown_mask = np.zeros(opaque_mask.shape, bool)
        if labels is not None:
            unknown_mask = labels == UNKNOWN
            if options.mask_means != "valid":
                object_mask = labels == OBJECT
        if unknown_mask_image:
            occluder_labels = read_mask_labels(unknown_mask_image.path, ReadOptions(mask_means="object"))
            unknown_mask = unknown_mask | (unknown_mask_image.align_to_camera(occluder_labels) == OBJECT)
        depth = None
        if depth_image:
            stored_depth = read_depth(depth_image.path, self.depth_scale, self.is_depth_scale_assumed)
            depth = depth_image.align_to_camera(stored_depth)
            depth = resize_depth(np.ascontiguousarray(depth), opaque_mask.shape[::-1], intrinsics[0])

        view_images = label_pixels(rgba[..., :3], object_mask, depth, unknown_mask)
        view_images = self.distortion.undistort_view(view_images, intrinsics)
        if options.depth_along == "ray":
            return _convert_ray_depth_to_z(view_images, intrinsics)
        return view_images


@dataclass(frozen=True)
class _AuxiliaryImage:
    """A mask or depth map, which may have been made from either the stored or the oriented color image.

    Attributes:
        path: The file.
        orientation: The file's own EXIF orientation.
        relative_orientation: The color image's EXIF orientation if exactly one of this file and the camera accounts
            for it, and otherwise the identity.
        is_camera_oriented: Whether the camera refers to the oriented color image.
    """

    path: Path
    orientation: int
    relative_orientation: int
    is_camera_oriented: bool

    @classmethod
    def from_path(
        cls, path: Path, image_path: Path, image_header: ImageHeader, is_camera_oriented: bool, may_scale: bool
    ) -> _AuxiliaryImage:
        """Infers from its size how `path` relates to its color image. With `may_scale`, the aspect ratio suffices."""
        header = read_image_header(path)
        # A file with an EXIF orientation of its own was made from the oriented image.
        has_orientation = header.orientation != IDENTITY_ORIENTATION
        for is_oriented in [True] if has_orientation else [is_camera_oriented, not is_camera_oriented]:
            expected_size = image_header.oriented_size if is_oriented else image_header.stored_size
            if header.oriented_size == expected_size or (
                may_scale and has_same_aspect_ratio(header.oriented_size, expected_size)
            ):
                matches_camera = is_oriented == is_camera_oriented
                relative_orientation = IDENTITY_ORIENTATION if matches_camera else image_header.orientation
                return cls(path, header.orientation, relative_orientation, is_camera_oriented)
        raise InputError(
            f"{path} is {format_size(header.oriented_size)}, "
            f"but its image {image_path} is {format_size(image_header.oriented_size)}"
        )

    def align_to_camera(self, pixels: Shaped[np.ndarray, "height width"]) -> Shaped[np.ndarray, "rows columns"]:
        """Returns the stored `pixels` of this file in the pixel order that the camera refers to."""
        pixels = apply_exif_orientation(pixels, self.orientation)
        if self.is_camera_oriented:
            return apply_exif_orientation(pixels, self.relative_orientation)
        return undo_exif_orientation(pixels, self.relative_orientation)


def find_view_file(resolver: PathResolver, directory: Path, view_name: str, suffixes: tuple[str, ...]) -> Path | None:
    """Returns the file in `directory` that belongs to `view_name` and has one of `suffixes`, or None.

    For the view `a/b.jpg` this is `b.png`, or `b.jpg.png` as in COLMAP, with or without the subdirectory `a`.
    """
    stems = (stem for path in list_path_suffixes(view_name) for stem in (path, path.parent / path.stem))
    return resolver.find_first(directory, (f"{stem}{suffix}" for stem in stems for suffix in suffixes))


def list_override_files(view_names: Iterable[str], options: ReadOptions, resolver: PathResolver) -> list[Path]:
    """Returns the files of `view_names` in the directories `options.mask` and `options.depth`."""
    searches = ((options.mask, MASK_SUFFIXES), (options.depth, DEPTH_SUFFIXES))
    return [
        path
        for name in view_names
        for directory, suffixes in searches
        if directory and (path := find_view_file(resolver, directory, name, suffixes))
    ]


def list_sibling_images(image_paths: Iterable[Path | None], capture_directory: Path) -> list[Path]:
    """Returns all images in the directories of `image_paths`, including the photographs that have no pose.

    `capture_directory` is not listed, because figures are commonly written to it.
    """
    directories = {path.parent.resolve() for path in image_paths if path} - {capture_directory.resolve()}
    return [path for directory in directories for path in directory.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES]


def check_missing_images(missing_names: Sequence[str], view_count: int) -> tuple[str, ...]:
    """Returns a note on the `missing_names` of images, if any. Raises `InputError` if all `view_count` are missing."""
    if not missing_names:
        return ()
    if len(missing_names) == view_count:
        raise InputError(
            f"references {missing_names[0]}, which does not exist, and no other image that does; "
            "set `images` to their directory"
        )
    listed_names = ", ".join(missing_names[:MAX_LISTED_NAME_COUNT])
    ellipsis = ", ..." if len(missing_names) > MAX_LISTED_NAME_COUNT else ""
    return (
        f"Skipped {len(missing_names)} of {view_count} views, whose image does not exist ({listed_names}{ellipsis}).",
    )


def _resolve_override_path(
    resolver: PathResolver, override_path: Path | None, view_name: str, suffixes: tuple[str, ...]
) -> Path | None:
    """Returns `override_path` or, if that is a directory, the file in it that belongs to `view_name`."""
    if not override_path or not override_path.is_dir():
        return override_path
    path = find_view_file(resolver, override_path, view_name, suffixes)
    if not path:
        raise InputError(
            f"has no file for {view_name}, such as {PureWindowsPath(view_name).stem}.png", path=override_path
        )
    return path


def _score_edge_alignment(
    labels: UInt8[np.ndarray, "height width"], rgba: UInt8[np.ndarray, "height width 4"]
) -> float:
    """Returns the sum of the morphological gradient of `rgba` along the boundaries of `labels`."""
    stride = max(labels.shape) // 256 + 1
    kernel = np.ones((3, 3), np.uint8)
    label_gradient = cv2.morphologyEx(np.ascontiguousarray(labels[::stride, ::stride]), cv2.MORPH_GRADIENT, kernel)
    color_gradient = cv2.morphologyEx(np.ascontiguousarray(rgba[::stride, ::stride]), cv2.MORPH_GRADIENT, kernel)
    return float(color_gradient[label_gradient > 0].sum())


def _convert_ray_depth_to_z(view_images: ViewImages, intrinsics: Float[np.ndarray, "4"]) -> ViewImages:
    """Returns `view_images` with distances along each pixel's ray converted to depths along the optical axis."""
    fx, fy, cx, cy = intrinsics.tolist()
    rows, columns = np.indices(view_images.labels.shape, np.float32)
    ray_lengths = np.sqrt(((columns + 0.5 - cx) / fx) ** 2 + ((rows + 0.5 - cy) / fy) ** 2 + 1)
    background_depth = view_images.background_depth
    return view_images._replace(
        depth=view_images.depth / ray_lengths,
        background_depth=None if background_depth is None else background_depth / ray_lengths,
    )
