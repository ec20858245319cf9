"""Reads a single RGB-D frame. Its camera frame is the world frame."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.images import read_image_header
from axolotl_jax.io.intrinsics import read_calibration
from axolotl_jax.io.path_resolution import PathResolver
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.io.view_files import ViewFiles


def read_rgbd(image_path: Path, options: ReadOptions) -> Capture:
    """Returns a capture of the image at `image_path`. `options.depth` and `options.intrinsics` are required."""
    if not (options.depth and options.intrinsics):
        raise InputError("an RGB-D frame requires both `depth` and `intrinsics`", path=image_path)
    header = read_image_header(image_path)
    calibration = read_calibration(options.intrinsics, [header.oriented_size, header.stored_size], image_path.name)
    notes: tuple[str, ...] = ()
    if calibration.depth_scale and calibration.depth_scale != options.depth_scale:
        depth_scale = options.depth_scale or calibration.depth_scale
        notes = (
            f"Read {depth_scale:g} depth values per world unit. "
            f"{options.intrinsics} states {calibration.depth_scale:g} per meter.",
        )
        options = replace(options, depth_scale=depth_scale)
    view_files = ViewFiles(image_path.name, Cameras(calibration.intrinsics, np.eye(4)), image_path, calibration.size)
    return Capture([view_files.to_view(options, PathResolver())], notes=notes)
