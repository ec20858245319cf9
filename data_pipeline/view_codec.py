"""Lossless compression of a view's square RGB image and 16-bit depth map.

Rows are grouped by `ROWS_PER_GROUP`. Each row but the first of its group is replaced by its difference from the row
above, and the result is compressed with Zstandard. This is smaller than PNG, which dataset formats 1 and 2 use, and
decodes several times as fast.
"""

import math
from compression import zstd

import cv2
import numpy as np
from jaxtyping import UInt, UInt8, UInt16

ROWS_PER_GROUP = 16
PNG_SIGNATURE = b"\x89PNG"


def encode_pixels(pixels: UInt[np.ndarray, "size size *channels"]) -> bytes:
    """Returns the compressed form of an image or a depth map."""
    differences = np.array(pixels, order="C")
    differences[1:] -= pixels[:-1]
    differences[::ROWS_PER_GROUP] = pixels[::ROWS_PER_GROUP]
    return zstd.compress(differences.tobytes())


def decode_image(encoded: bytes) -> UInt8[np.ndarray, "size size 3"]:
    """Returns the RGB image in `encoded`, which is a result of `encode_pixels` or a PNG file."""
    return _decode_pixels(encoded, np.uint8, (3,), cv2.IMREAD_COLOR_RGB)


def decode_depth_levels(encoded: bytes) -> UInt16[np.ndarray, "size size"]:
    """Returns the quantized depth map in `encoded`, which is a result of `encode_pixels` or a PNG file."""
    return _decode_pixels(encoded, np.uint16, (), cv2.IMREAD_UNCHANGED)


def _decode_pixels(
    encoded: bytes, dtype: type, channel_shape: tuple[int, ...], png_flags: int
) -> UInt[np.ndarray, "size size *channels"]:
    if encoded.startswith(PNG_SIGNATURE):
        return np.asarray(cv2.imdecode(np.frombuffer(encoded, np.uint8), png_flags))
    values: np.ndarray = np.frombuffer(zstd.decompress(encoded), dtype)
    size = math.isqrt(len(values) // math.prod(channel_shape))
    pixels = values.reshape(size, size, *channel_shape).copy()
    for row_index in range(1, ROWS_PER_GROUP):
        rows = pixels[row_index::ROWS_PER_GROUP]
        rows += pixels[row_index - 1 :: ROWS_PER_GROUP][: len(rows)]
    return pixels
