"""Reads color images and handles their EXIF orientation.

An array is *stored* if it has the pixel order of the file, and *oriented* once the EXIF orientation is applied, as in
an image viewer.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import ExifTags, Image

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.memory import check_memory

# (width, height)
type ImageSize = tuple[int, int]

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
MAX_PIXEL_COUNT = 200_000_000
IDENTITY_ORIENTATION = 1
_PIXEL_LIMIT_LOCK = threading.RLock()
# Peak memory while an image is decoded and converted to RGBA.
DECODING_BYTES_PER_PIXEL = 12
MIN_CHECKED_PIXEL_COUNT = 4_000_000


class ImageHeader(NamedTuple):
    """The stored size of an image and its EXIF orientation, from 1 to 8."""

    stored_size: ImageSize
    orientation: int = IDENTITY_ORIENTATION

    @property
    def oriented_size(self) -> ImageSize:
        """The size after the EXIF orientation is applied."""
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size


@contextmanager
def raise_pillow_pixel_limit() -> Iterator[None]:
    """Raises Pillow's global limit, which is below the resolution of current phones, to `MAX_PIXEL_COUNT`."""
    with _PIXEL_LIMIT_LOCK:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = previous_limit and max(previous_limit, MAX_PIXEL_COUNT)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def open_image(path: Path) -> Image.Image:
    """Returns the image at `path`, which is decoded lazily, after checking that it can be decoded in memory."""
    with raise_pillow_pixel_limit():
        image = Image.open(path)
    try:
        check_decoding_memory(image)
    except InputError:
        image.close()
        raise
    return image


def check_decoding_memory(image: Image.Image) -> None:
    """Raises `InputError` if the lazily opened `image` cannot be decoded in the available memory."""
    if image.width * image.height > MIN_CHECKED_PIXEL_COUNT:
        check_memory(DECODING_BYTES_PER_PIXEL * image.width * image.height, f"an image of {format_size(image.size)}")


def check_image_size(size: ImageSize) -> None:
    """Raises `InputError` if `size` is empty or exceeds `MAX_PIXEL_COUNT`."""
    if min(size) < 1 or size[0] * size[1] > MAX_PIXEL_COUNT:
        raise InputError(
            f"image size {format_size(size)} is empty or exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels"
        )


def read_image_header(path: Path) -> ImageHeader:
    """Returns the size and orientation of the image or .npy array at `path`, without decoding its pixels."""
    with wrap_read_errors(path, "an image"):
        if path.suffix.lower() == ".npy":
            height, width = np.load(path, mmap_mode="r").squeeze().shape
            header = ImageHeader((width, height))
        else:
            with raise_pillow_pixel_limit(), Image.open(path) as image:
                header = ImageHeader(image.size, _get_exif_orientation(image))
        check_image_size(header.stored_size)
        return header


def read_stored_rgba(path: Path) -> UInt8[np.ndarray, "height width 4"]:
    """Returns the image at `path` as RGBA, without applying its EXIF orientation."""
    with wrap_read_errors(path, "an image"), open_image(path) as image:
        if image.mode.startswith(("I", "F")):
            raise InputError(
                f"has one channel of 16 bits or more (mode {image.mode}), like a depth map; expected a color image"
            )
        return np.asarray(image.convert("RGBA"))


def read_oriented_rgba(path: Path) -> UInt8[np.ndarray, "height width 4"]:
    """Returns the image at `path` as RGBA, with its EXIF orientation applied."""
    orientation = read_image_header(path).orientation
    return np.ascontiguousarray(apply_exif_orientation(read_stored_rgba(path), orientation))


def apply_exif_orientation(
    pixels: Shaped[np.ndarray, "height width ..."], orientation: int
) -> Shaped[np.ndarray, "rows columns ..."]:
    """Returns a view of the stored `pixels`, transposed and flipped according to the EXIF `orientation`."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    flipped_axes = ((), (1,), (0, 1), (0,))[(orientation - 1) % 4]
    return np.flip(pixels, flipped_axes)


def undo_exif_orientation(
    pixels: Shaped[np.ndarray, "rows columns ..."], orientation: int
) -> Shaped[np.ndarray, "height width ..."]:
    """Returns the oriented `pixels` in stored order. This is the inverse of `apply_exif_orientation`."""
    inverse_orientation = {6: 8, 8: 6}.get(orientation, orientation)
    return apply_exif_orientation(pixels, inverse_orientation)


def format_size(size: ImageSize) -> str:
    """Returns `size` as "WIDTH×HEIGHT"."""
    return f"{size[0]}×{size[1]}"


def has_same_aspect_ratio(first: ImageSize, second: ImageSize, tolerance: float = 0.02) -> bool:
    """Returns whether the aspect ratios of `first` and `second` agree within the relative `tolerance`."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= tolerance


def _get_exif_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow applies the orientation of a TIFF itself.
        return IDENTITY_ORIENTATION
    # The base class method, because the PNG override decodes the whole image.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return orientation if orientation and orientation in range(9) else IDENTITY_ORIENTATION
