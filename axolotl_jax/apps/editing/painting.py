"""Renders a view for the user to paint on, and derives the edit region from the painted image."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Shaped, UInt8
from PIL import Image
from scipy import ndimage

from axolotl_jax.apps.editing.regions import EditRegion
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.geometry.frames import make_upright_rotation
from axolotl_jax.io.images import (
    apply_exif_orientation,
    format_size,
    has_same_aspect_ratio,
    read_image_header,
    read_oriented_rgba,
)
from axolotl_jax.io.masks import get_border_pixels, read_mask_labels
from axolotl_jax.io.nerfstudio import read_single_camera
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import OBJECT
from axolotl_jax.observation.rectification import ViewImages
from axolotl_jax.rendering import render_mesh
from axolotl_jax.scene.orientation import make_camera_rotation

CAMERA_DISTANCE = 4.0  # In the model frame.
FOCAL_LENGTH_SCALE = 0.75  # Below 1, to leave a margin around the mesh to paint in.

# Thresholds on 8-bit intensity differences.
FOREGROUND_THRESHOLD = 10  # From the background color. Even a white object renders darker than white by more.
NEIGHBORHOOD_CHANGE_THRESHOLD = 24  # From the intensity range of the original pixel's neighborhood.
PIXEL_CHANGE_THRESHOLD = 60  # From the original pixel.

MASK_DILATION_FRACTION = 0.015  # Radius by which the changed pixels are dilated, as a fraction of the image size.
OPENING_KERNEL = np.ones((3, 3), np.uint8)


class PaintedView(NamedTuple):
    """A painted image as a model input. Its depth is 0 inside the edit mask, and its camera is in the model frame."""

    images: ViewImages
    camera: Cameras


@dataclass(frozen=True, eq=False)
class Painting:
    """An image of the target shape.

    Attributes:
        image: RGB image on a white background.
        camera: The image's camera, in the mesh's world coordinates.
        mask: True where the shape may change. By default, the pixels that differ from a render of the mesh.
    """

    image: UInt8[np.ndarray, "height width 3"]
    camera: Cameras
    mask: Bool[np.ndarray, "height width"] | None = None

    @classmethod
    def read(cls, image: str | Path, camera: str | Path, mask: str | Path | None = None) -> Painting:
        """Returns the painting stored in the given files, resized to the camera's image size.

        Args:
            image: Path of the painted image, which must have the camera's aspect ratio.
            camera: Path of a nerfstudio `transforms.json` with one frame.
            mask: Path of an image that is white where the shape may change.
        """
        view_files = read_single_camera(Path(camera), Path(image))
        rgba = Image.fromarray(read_oriented_rgba(Path(image)))
        camera_size = view_files.calibrated_size or rgba.size

        def resize_to_camera(
            source_image: Image.Image, path: str | Path, resampling: Image.Resampling
        ) -> Shaped[np.ndarray, "height width ..."]:
            if not has_same_aspect_ratio(source_image.size, camera_size):
                raise InputError(
                    f"size {format_size(source_image.size)} does not have the aspect ratio of its camera, "
                    f"{format_size(camera_size)}",
                    path=path,
                )
            return np.asarray(source_image.resize(camera_size, resampling))

        rgb = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")
        edit_mask = None
        if mask is not None:
            edit_mask = resize_to_camera(_read_edit_mask(Path(mask)), mask, Image.Resampling.NEAREST)
        return cls(resize_to_camera(rgb, image, Image.Resampling.BOX), view_files.camera, edit_mask)

    def compute_region(self, mesh: TexturedMesh, frame: Frame) -> tuple[EditRegion, PaintedView]:
        """Returns the edit region and the painted view, both in `frame`. `mesh` must already be in `frame`."""
        camera = frame.cameras_to_model(self.camera)
        height, width = self.image.shape[:2]
        renders = render_mesh(mesh, camera[None], max(height, width))
        original_image = renders.images[0, :height, :width]
        depth = renders.depths[0, :height, :width]
        if not depth.any():
            raise InputError("the mesh is not visible from the painting's camera; check that it belongs to this mesh")
        edit_mask = self._detect_changes(original_image) if self.mask is None else np.asarray(self.mask, bool)
        if edit_mask.shape != depth.shape:
            raise InputError(f"mask has shape {edit_mask.shape}, expected the image's shape {depth.shape}")
        if not edit_mask.any():
            if self.mask is None:
                raise InputError("the painted view is unchanged; strokes narrower than 3 pixels are ignored")
            raise InputError("the mask is empty")

        background_color = np.median(get_border_pixels(self.image), 0)
        foreground_mask = _remove_mask_noise(abs(self.image - background_color).max(2) > FOREGROUND_THRESHOLD)
        object_mask = np.where(edit_mask, foreground_mask, depth > 0)
        # Assume that each added pixel has the depth of the nearest mesh pixel.
        nearest_indices = ndimage.distance_transform_edt(depth == 0, return_distances=False, return_indices=True)
        region = EditRegion.from_mask(edit_mask, camera, depth[tuple(nearest_indices)] * (edit_mask & object_mask))
        view_images = ViewImages(self.image, object_mask * np.uint8(OBJECT), depth * ~edit_mask)
        return region, PaintedView(view_images, camera)

    def _detect_changes(self, original_image: UInt8[np.ndarray, "height width 3"]) -> Bool[np.ndarray, "height width"]:
        """Returns the dilated mask of pixels that differ from `original_image`.

        Edges that shifted by a pixel or two, as they do after resizing, are ignored.
        """
        neighborhood_size = 2 * (len(original_image) // 400) + 3
        neighborhood = np.ones((neighborhood_size, neighborhood_size), np.uint8)
        increase = cv2.subtract(self.image, cv2.dilate(original_image, neighborhood))
        decrease = cv2.subtract(cv2.erode(original_image, neighborhood), self.image)
        changed_mask = _remove_mask_noise(np.maximum(increase, decrease).max(2) > NEIGHBORHOOD_CHANGE_THRESHOLD)
        # An erased thin structure consists only of edges, so the neighborhood test misses it.
        changed_mask |= _remove_mask_noise(cv2.absdiff(self.image, original_image).max(2) > PIXEL_CHANGE_THRESHOLD)
        kernel_size = 2 * int(MASK_DILATION_FRACTION * max(changed_mask.shape)) + 1
        kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_size, kernel_size))
        return cv2.dilate(changed_mask.view(np.uint8), kernel) > 0


def render_editable_view(
    mesh: TexturedMesh, azimuth: float = 30, elevation: float = 15, image_size: int = 512, up: str = "+y"
) -> Painting:
    """Returns an unmodified render of `mesh`, with its camera in world coordinates.

    Args:
        mesh: The mesh to render.
        azimuth: Degrees from the object's front toward its left.
        elevation: Degrees above the horizon.
        image_size: Image width and height, in pixels.
        up: Up axis of `mesh`.
    """
    frame = Frame.from_bounding_box(mesh.triangles.reshape(-1, 3), make_upright_rotation(up))
    default_camera = look_at(np.array([[0, 0, CAMERA_DISTANCE]]), np.zeros((1, 3)), image_size)
    intrinsics = default_camera.intrinsics[0] * np.array([FOCAL_LENGTH_SCALE, FOCAL_LENGTH_SCALE, 1, 1])
    pose = np.eye(4)
    pose[:3, :3] = make_camera_rotation(azimuth, elevation)
    pose[:3, 3] = -CAMERA_DISTANCE * pose[:3, 2]
    image = render_mesh(mesh.transform_to_frame(frame), Cameras(intrinsics[None], pose[None]), image_size).images[0]
    return Painting(image, frame.inverse().cameras_to_model(Cameras(intrinsics, pose)))


def _read_edit_mask(path: Path) -> Image.Image:
    """Returns the binary mask at `path`, with its EXIF orientation applied."""
    expectation = "expected white on black where the shape may change"
    orientation = read_image_header(path).orientation
    try:
        mask = read_mask_labels(path, ReadOptions()) == OBJECT
    except InputError as error:  # The original message names options that `edit` does not have.
        raise InputError(f"the mask is ambiguous; {expectation}", path=path) from error
    if not mask.any():
        raise InputError(f"the mask is empty; {expectation}", path=path)
    return Image.fromarray(apply_exif_orientation(mask, orientation))


def _remove_mask_noise(mask: Bool[np.ndarray, "height width"]) -> Bool[np.ndarray, "height width"]:
    """Returns the morphological opening of `mask`, which removes JPEG artifacts along edges."""
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, OPENING_KERNEL) > 0
