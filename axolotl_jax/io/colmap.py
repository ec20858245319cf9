"""Reads a COLMAP project as a capture. Poses are stored world-to-camera, in OpenCV axes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from axolotl_jax.errors import InputError, attribute_errors_to
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.colmap_files import ColmapCamera, ColmapImage, read_cameras, read_images, read_sparse_points
from axolotl_jax.io.path_resolution import PathResolver
from axolotl_jax.io.point_clouds import read_points
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.io.view_files import ViewFiles, check_missing_images, list_override_files, list_sibling_images

# Each of these holds one model, or a numbered subdirectory for each part of a reconstruction.
MODEL_PARENT_DIRECTORIES = ("sparse", "colmap/sparse", ".")
MODEL_FILE_STEMS = ("cameras", "images", "points3D")
MODEL_FILE_SUFFIXES = (".bin", ".txt")


def find_colmap_models(directory: Path) -> list[Path]:
    """Returns the directories of the sparse models in `directory`. A reconstruction may consist of several."""
    resolver = PathResolver()

    def is_model(path: Path) -> bool:
        return resolver.find_first(path, (f"cameras{suffix}" for suffix in MODEL_FILE_SUFFIXES)) is not None

    if is_model(directory):
        return [directory]
    for name in MODEL_PARENT_DIRECTORIES:
        parent = resolver.find_first(directory, [name])
        if not parent or not parent.is_dir():
            continue
        numbered_paths = [path for path in parent.iterdir() if path.name.isdecimal()]
        if models := list(filter(is_model, sorted(numbered_paths, key=lambda path: int(path.name)))):
            return models
        if is_model(parent):
            return [parent]
    return []


def read_colmap(model_directories: list[Path], options: ReadOptions) -> Capture:
    """Returns the views and points of the one of `model_directories` that has the most images.

    A dense `fused.ply` replaces the sparse points.
    """
    resolver = PathResolver()
    model_files = {directory: _find_model_files(directory, resolver) for directory in model_directories}
    model_images = {directory: read_images(images_path) for directory, (_, images_path, _) in model_files.items()}
    model_directory = max(model_directories, key=lambda directory: len(model_images[directory]))
    cameras_path, images_path, points_path = model_files[model_directory]
    cameras = read_cameras(cameras_path)
    options = _resolve_image_directories(model_directory, options, resolver)
    assert options.images

    images = model_images[model_directory]
    with attribute_errors_to(images_path):
        if not images:
            raise InputError("lists no images")
        all_names = [image.name for images_of_model in model_images.values() for image in images_of_model]
        image_paths = {name: resolver.find_file([options.images], name) for name in all_names}
        found_images = [(image, path) for image in images if (path := image_paths[image.name])]
        notes = check_missing_images([image.name for image in images if not image_paths[image.name]], len(images))
        views = [
            _make_view_files(image, path, cameras).to_view(options, resolver)
            for image, path in options.select_views(found_images)
        ]
    if len(model_directories) > 1:
        others = (f"{path} ({len(model_images[path])})" for path in model_directories if path != model_directory)
        notes += (
            f"Read the COLMAP model with the most images, {model_directory} ({len(images)}). "
            f"To read another, pass it as the input: {', '.join(others)}.",
        )
    files = [path for paths in model_files.values() for path in paths if path.exists()]
    files += [*filter(None, image_paths.values()), *list_override_files(all_names, options, resolver)]
    files += list_sibling_images(image_paths.values(), model_directory)
    default_masks = _resolve_image_directories(model_directory, ReadOptions(images=options.images), resolver)
    files += list_override_files(all_names, default_masks, resolver)
    points = None
    if dense_points_path := resolver.find_first(options.images.parent, ["fused.ply"]):
        files.append(dense_points_path)
        points = read_points(dense_points_path)
    elif points_path.exists() and points_path.stat().st_size:
        points = read_sparse_points(points_path)
    with attribute_errors_to(model_directory):
        return Capture(views, points, files=tuple(files), notes=notes)


def _find_model_files(model_directory: Path, resolver: PathResolver) -> list[Path]:
    """Returns the paths of the cameras, images and points3D files. Like COLMAP, it prefers the binary format."""
    suffix = ".bin" if resolver.find_first(model_directory, ["cameras.bin"]) else ".txt"
    return [
        resolver.find_first(model_directory, [stem + suffix]) or model_directory / (stem + suffix)
        for stem in MODEL_FILE_STEMS
    ]


def _resolve_image_directories(model_directory: Path, options: ReadOptions, resolver: PathResolver) -> ReadOptions:
    """Returns `options` with defaults for `images` and `mask`.

    COLMAP does not record the image directory. It is usually in `model_directory` or up to three levels above it.
    """
    search_directories = model_directory, *model_directory.resolve().parents[:3]
    candidates = (resolver.find_first(directory, ["images"]) for directory in search_directories)
    image_directory = options.images or next(filter(None, candidates), None)
    if not image_directory:
        raise InputError(
            "has no 'images' directory in it or up to 3 levels above it; set `images`", path=model_directory
        )
    mask_path = options.mask or resolver.find_first(image_directory.parent, ["masks", "mask"])
    return replace(options, images=image_directory, mask=mask_path)


def _make_view_files(image: ColmapImage, image_path: Path, cameras: dict[int, ColmapCamera]) -> ViewFiles:
    if image.camera_id not in cameras:
        raise InputError(f"{image.name} refers to camera ID {image.camera_id}, which is not in the model")
    quaternion = image.extrinsics[:4]
    translation = image.extrinsics[4:]
    if not 1e-6 < np.abs(quaternion).max() < 1e6:
        raise InputError(f"the pose of {image.name} is not a rigid transform: its quaternion is {quaternion}")
    camera = cameras[image.camera_id]
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat(quaternion, scalar_first=True).as_matrix().T
    pose[:3, 3] = -pose[:3, :3] @ translation
    posed_camera = Cameras(camera.intrinsics, pose)
    return ViewFiles(image.name, posed_camera, image_path, camera.size, camera.distortion, camera_ignores_exif=True)
