"""Reads the depth maps and cameras that MapAnything, VGGT and Depth Anything 3 predict and save as .npz files."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from jaxtyping import Float, Real, Shaped, UInt8
from numpy.lib.npyio import NpzFile

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.filesystem import check_disk_space
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import Capture, View, check_view_count, label_pixels, parse_pose
from axolotl_jax.io.depth_maps import check_depth_scale, sanitize_depth
from axolotl_jax.io.images import (
    ImageSize,
    apply_exif_orientation,
    check_image_size,
    format_size,
    has_same_aspect_ratio,
    read_image_header,
)
from axolotl_jax.io.intrinsics import read_calibration
from axolotl_jax.io.masks import read_mask_labels
from axolotl_jax.io.pose_direction import has_inverted_poses, invert_poses, select_check_indices
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.io.view_files import MASK_SUFFIXES
from axolotl_jax.observation import OBJECT, UNKNOWN
from axolotl_jax.observation.rectification import ViewImages

# The limit on the uncompressed size of one array.
MAX_ARRAY_BYTES = 8e9
# Depth is discarded where the confidence is below this fraction of the view's median confidence.
MIN_RELATIVE_CONFIDENCE = 0.3
VGGT_ONLY_KEYS = {"depth_conf", "world_points_conf", "world_points_from_depth", "pose_enc"}
# How much a network's center crop may change an image's aspect ratio.
CROP_ASPECT_TOLERANCE = 0.2
# How much the aspect ratio may change when a network rounds the image size to a multiple of its patch size.
PATCH_ROUNDING_TOLERANCE = 0.03
# The gray level of the views, if the file has no images.
PLACEHOLDER_INTENSITY = 180


def read_npz_capture(path: Path, options: ReadOptions) -> Capture:
    """Returns the views in the .npz file at `path`. Only depth and intrinsics are required for a single view."""
    with wrap_read_errors(path, "an npz file"), np.load(path) as archive:
        keys = archive.files
        depths = _load_array(archive, "depth_z", "depth")
        if depths is None:
            raise InputError(f"has no key 'depth' or 'depth_z'; its keys are {keys}")
        valid_masks = _load_array(archive, "final_mask", "mask")
        confidences = _load_array(archive, "depth_conf", "conf")
        images = _load_array(archive, "images", "image", "img_no_norm")
        matrices = _load_array(archive, "intrinsics", "intrinsic")
        stored_poses = _load_array(archive, "camera_poses", "extrinsics", "extrinsic")
    with attribute_errors_to(path):
        check_depth_scale(depths.dtype, options.depth_scale)
        if depths.shape[-1:] == (1,):
            depths = depths[..., 0]
        if depths.ndim < 2 or not depths.size:
            raise InputError(f"its depth has shape {depths.shape}, expected (views, height, width)")
        height, width = depths.shape[-2:]
        check_image_size((width, height))
        depths = depths.reshape(-1, height, width)
        view_count = len(depths)
        check_view_count(view_count)
        if images is not None and images.ndim > 2 and images.shape[-1] != 3:
            images = np.moveaxis(images, -3, -1)
        images = _reshape_array("images", images, (*depths.shape, 3))
        valid_masks = _reshape_array("masks", valid_masks, depths.shape)
        confidences = _reshape_array("confidences", confidences, depths.shape)
        intrinsics = _parse_intrinsics(matrices, view_count, (width, height), options)
        cameras = Cameras(intrinsics, _parse_poses(stored_poses, view_count))
        notes: tuple[str, ...] = ()
        if stored_poses is not None:
            is_camera_to_world = _is_camera_to_world(keys, stored_poses.shape)
            cameras, notes = _resolve_pose_direction(cameras, is_camera_to_world, depths, options)
        selected_indices = options.select_views(range(view_count))
        masked_indices = selected_indices if options.mask and options.mask.is_file() else range(view_count)
        mask_paths = dict(zip(masked_indices, _list_mask_paths(options.mask, len(masked_indices)), strict=True))

        def make_view(index: int) -> View:
            image, valid_mask, confidence = (
                None if array is None else array[index] for array in (images, valid_masks, confidences)
            )
            mask_path = mask_paths[index]
            load = partial(_decode_view, depths[index], image, valid_mask, confidence, mask_path, options)
            return View(f"view {index}", cameras[index], load, (mask_path,) if mask_path else (), mask_path)

        views = [make_view(index) for index in selected_indices]
        return Capture(views, files=(path, *filter(None, mask_paths.values())), notes=notes)


def _load_array(archive: NpzFile, *keys: str) -> np.ndarray | None:
    """Returns the array of the first of `keys` that `archive` has, or None.

    An object array, such as a saved `None`, would have to be unpickled, and is treated as absent.
    """
    assert archive.zip
    for key in keys:
        if key not in archive:
            continue
        member_name = f"{key}.npy"
        array_bytes = archive.zip.getinfo(member_name).file_size
        if array_bytes > MAX_ARRAY_BYTES:
            raise InputError(
                f"array '{key}' of {array_bytes / 1e9:.1f} GB exceeds the limit of {MAX_ARRAY_BYTES / 1e9:g} GB; "
                "save fewer views"
            )
        with (
            TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory,
            archive.zip.open(member_name) as member,
        ):
            is_object_array = b"'|O'" in member.read(128)
            if not is_object_array:
                check_disk_space(Path(temporary_directory, member_name), array_bytes)
                # Memory-map an extracted copy, so that only the decoded views occupy memory.
                return np.asarray(np.load(archive.zip.extract(member_name, temporary_directory), mmap_mode="r"))
    return None


def _reshape_array(name: str, array: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Returns `array`, which may differ from `shape` by axes of length 1, with `shape`. Errors call it `name`."""
    if array is None:
        return None
    if array.squeeze().shape != tuple(size for size in shape if size != 1) or array.dtype.kind not in "biuf":
        raise InputError(f"its {name} are {array.dtype} of shape {array.shape}, expected numbers of shape {shape}")
    return array.reshape(shape)


def _parse_intrinsics(
    matrices: np.ndarray | None, view_count: int, size: ImageSize, options: ReadOptions
) -> Float[np.ndarray, "views 4"]:
    """Returns the intrinsics for depth maps of `size`, from `options` or else from one or `view_count` `matrices`."""
    if options.intrinsics:
        calibration = read_calibration(options.intrinsics, [size])
        intrinsics = calibration.intrinsics * np.tile(np.divide(size, calibration.size or size), 2)
        return np.broadcast_to(intrinsics, (view_count, 4))
    matrix_count = 1 if matrices is not None and matrices.size == 9 else view_count
    matrices = _reshape_array("intrinsics", matrices, (matrix_count, 3, 3))
    if matrices is None:
        raise InputError("has no intrinsics; set `intrinsics`")
    if not np.allclose(matrices[:, 2], [0, 0, 1], atol=1e-4):
        raise InputError(f"the last row of its intrinsics is {matrices[0, 2].tolist()}, expected 0 0 1")
    # These networks put pixel centers at integer coordinates, and this project at half-integer ones.
    intrinsics = matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]] + np.array([0, 0, 0.5, 0.5])
    return np.broadcast_to(intrinsics, (view_count, 4))


def _parse_poses(stored_poses: np.ndarray | None, view_count: int) -> Float[np.ndarray, "views 4 4"]:
    """Returns the 3×4 or 4×4 `stored_poses` as 4×4 matrices. A single view needs none."""
    row_count = 3 if stored_poses is not None and stored_poses.size == 12 * view_count else 4
    matrices = _reshape_array("poses", stored_poses, (view_count, row_count, 4))
    if matrices is not None:
        return np.array([parse_pose(matrix, f"view {index}") for index, matrix in enumerate(matrices)])
    if view_count > 1:
        raise InputError(f"has {view_count} views but no 'camera_poses', 'extrinsics' or 'extrinsic'")
    return np.eye(4)[None]


def _is_camera_to_world(keys: list[str], pose_shape: tuple[int, ...]) -> bool:
    """Returns the direction of the poses of the network that saves these `keys`."""
    # The key "extrinsic" holds camera-to-world in MapAnything's demo, but world-to-camera in VGGT.
    is_mapanything_demo = (
        "extrinsic" in keys and not VGGT_ONLY_KEYS & set(keys) and ("final_mask" in keys or pose_shape[-2] == 4)
    )
    return "camera_poses" in keys or is_mapanything_demo


def _resolve_pose_direction(
    stored_cameras: Cameras,
    is_camera_to_world: bool,
    depths: Real[np.ndarray, "views height width"],
    options: ReadOptions,
) -> tuple[Cameras, tuple[str, ...]]:
    """Returns cameras with camera-to-world poses, and a note on the direction that `stored_cameras` were read in.

    That is `is_camera_to_world`, unless `depths` clearly contradict it.
    """
    cameras_by_direction = {True: stored_cameras, False: invert_poses(stored_cameras)}
    reason = "as the names of the arrays imply"
    indices = select_check_indices(len(depths))
    if len(indices) > 1:
        checked_depths = [sanitize_depth(depths[index], options.depth_scale or 1) for index in indices]
        if has_inverted_poses(cameras_by_direction[is_camera_to_world][np.array(indices)], checked_depths):
            is_camera_to_world = not is_camera_to_world
            reason = "because the depth maps agree only in that direction"
    direction = "camera-to-world" if is_camera_to_world else "world-to-camera"
    return cameras_by_direction[is_camera_to_world], (f"Read the poses as {direction}, {reason}.",)


def _list_mask_paths(mask_path: Path | None, view_count: int) -> list[Path | None]:
    """Returns the mask of each view, given the file or directory `mask_path`.

    Masks are matched by sorted order. An .npz file has no image names, and the networks read images in that order.
    """
    if not mask_path:
        return [None] * view_count
    paths = sorted(mask_path.glob("[!.]*")) if mask_path.is_dir() else [mask_path]
    mask_paths: list[Path | None] = [path for path in paths if path.suffix.lower() in MASK_SUFFIXES]
    if len(mask_paths) != view_count:
        raise InputError(f"has {view_count} view(s), but {mask_path} has {len(mask_paths)} mask(s)")
    return mask_paths


def _decode_view(
    depth: Float[np.ndarray, "height width"],
    image: Real[np.ndarray, "height width 3"] | None,
    valid_mask: Shaped[np.ndarray, "height width"] | None,
    confidence: Float[np.ndarray, "height width"] | None,
    mask_path: Path | None,
    options: ReadOptions,
) -> ViewImages:
    """Returns one labeled view, without the depth that lies outside `valid_mask` or has a low `confidence`."""
    depth = sanitize_depth(depth, options.depth_scale or 1)
    if valid_mask is not None:
        depth = depth * (valid_mask > 0)
    if image is None:
        image = np.full((*depth.shape, 3), PLACEHOLDER_INTENSITY, np.uint8)
    if image.dtype != np.uint8:
        intensity_scale = 255 if np.nanmax(image) < 2 else 1
        image = (np.nan_to_num(image) * intensity_scale).round().clip(0, 255).astype(np.uint8)
    if mask_path:
        labels = _read_resized_labels(mask_path, options, depth.shape[::-1])
        object_mask = None if options.mask_means == "valid" else labels == OBJECT
        view_images = label_pixels(image, object_mask, depth, labels == UNKNOWN)
    else:
        view_images = label_pixels(image, None, depth)
    if confidence is None:
        return view_images
    measured_mask = view_images.depth > 0 if view_images.depth.any() else depth > 0
    if not measured_mask.any():
        return view_images
    confident_mask = confidence >= MIN_RELATIVE_CONFIDENCE * np.median(confidence[measured_mask])
    background_depth = view_images.background_depth
    return view_images._replace(
        depth=view_images.depth * confident_mask,
        background_depth=None if background_depth is None else background_depth * confident_mask,
    )


def _read_resized_labels(mask_path: Path, options: ReadOptions, size: ImageSize) -> UInt8[np.ndarray, "height width"]:
    """Returns the labels of `mask_path`, cropped and resized to `size` as the network did the original image.

    MapAnything center-crops any image, and VGGT center-crops a portrait image to a square.
    """
    header = read_image_header(mask_path)
    labels = apply_exif_orientation(read_mask_labels(mask_path, options), header.orientation)
    width, height = header.oriented_size
    is_square_crop_of_portrait = height > width and size[0] == size[1]
    if not has_same_aspect_ratio(header.oriented_size, size, CROP_ASPECT_TOLERANCE) and not is_square_crop_of_portrait:
        raise InputError(
            f"{mask_path} is {format_size(header.oriented_size)}, but the predicted depth is {format_size(size)}"
        )
    if not has_same_aspect_ratio(header.oriented_size, size, PATCH_ROUNDING_TOLERANCE):
        scale = min(width / size[0], height / size[1])
        crop_width, crop_height = np.round(np.multiply(size, scale)).astype(int)
        top = (height - crop_height) // 2
        left = (width - crop_width) // 2
        labels = labels[top : top + crop_height, left : left + crop_width]
    return cv2.resize(np.ascontiguousarray(labels), size, interpolation=cv2.INTER_NEAREST_EXACT)
