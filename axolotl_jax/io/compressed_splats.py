"""Decodes the quantized formats in which Gaussian splats are shared: .splat, SPZ, compressed PLY and SOG.

Coordinates are returned as stored. Only the base color is decoded, and not the higher spherical harmonics.
"""

import gzip
import io
import struct
import zipfile
from compression import zstd
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, TypedDict

import numpy as np
import pydantic
from jaxtyping import Float, Int, UInt8
from PIL import Image
from scipy.spatial.transform import Rotation

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.json_files import parse_json, validate_json
from axolotl_jax.io.scanner_formats import check_declared_count, check_not_truncated
from axolotl_jax.io.splats import SH_C0, exponentiate_scales
from axolotl_jax.mesh.splats import Splats

# The decoded arrays and their temporaries.
BYTES_PER_GAUSSIAN = 250
SPLAT_ROW_DTYPE = np.dtype([("center", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("quaternion", "u1", 4)])
# The magic number, version, Gaussian count, harmonic degree, fractional bits, flags and stream count.
SPZ_HEADER = struct.Struct("<4s2I4B")
SPZ_MAGIC = b"NGSP"
SPZ_STREAM_ENTRY_BYTES = 16
SPZ_COLOR_SCALE = 0.15
PLY_GAUSSIANS_PER_CHUNK = 256
PLY_PACKED_FIELDS = ("packed_position", "packed_rotation", "packed_scale", "packed_color")
MAX_SOG_METADATA_BYTES = 2**20
SOG_FIRST_ROTATION_MODE = 252
# Version 3 stores the square root of the opacity, and a rotation vector.
SOG_OPAQUE_BYTE = 204

type _Vector = tuple[float, float, float]
type _Codebook = Annotated[list[float | None], pydantic.Field(min_length=256, max_length=256)]


class _SogMeans(TypedDict):
    mins: _Vector
    maxs: _Vector
    files: tuple[str, str]


class _SogImage(TypedDict):
    files: tuple[str]


class _SogCodedImage(_SogImage):
    codebook: _Codebook


class _SogMetadata(TypedDict):
    version: Literal[2, 3]
    count: pydantic.NonNegativeInt
    means: _SogMeans
    quats: _SogImage
    scales: _SogCodedImage
    sh0: _SogCodedImage


def read_splat_rows(path: Path) -> Splats:
    """Returns the Gaussians of the .splat file at `path`, which is a table without a header."""
    row_count, remainder = divmod(path.stat().st_size, SPLAT_ROW_DTYPE.itemsize)
    if remainder:
        raise InputError(f"the file is truncated: its size is not a multiple of {SPLAT_ROW_DTYPE.itemsize} bytes")
    check_declared_count(row_count, BYTES_PER_GAUSSIAN)
    table = np.fromfile(path, SPLAT_ROW_DTYPE)
    rgba = table["rgba"] / 255
    return Splats(table["center"], table["scale"], table["quaternion"] / 128 - 1, rgba[:, 3], rgba[:, :3])


def read_spz(path: Path) -> Splats:
    """Returns the Gaussians of the SPZ file at `path`: gzip up to version 3, and Zstandard streams in version 4."""
    with path.open("rb") as file, wrap_read_errors(path, "SPZ"):
        is_gzip = not file.peek(4).startswith(SPZ_MAGIC)
        stream: BinaryIO = gzip.GzipFile(fileobj=file) if is_gzip else file  # type: ignore[assignment]
        magic, version, count, _, fractional_bits, _, stream_count = SPZ_HEADER.unpack(stream.read(SPZ_HEADER.size))
        if magic != SPZ_MAGIC or version not in (2, 3, 4):
            raise InputError(f"expected SPZ of version 2, 3 or 4, got the signature {magic!r} and version {version}")
        check_declared_count(count, BYTES_PER_GAUSSIAN)
        if not is_gzip:
            file.seek(int.from_bytes(file.read(4), "little") + stream_count * SPZ_STREAM_ENTRY_BYTES)
            stream = zstd.ZstdFile(file)  # type: ignore[assignment]
        row_sizes = (9, 1, 3, 3, 3 if version == 2 else 4)
        blocks = [stream.read(count * row_size) for row_size in row_sizes]
    check_not_truncated(len(blocks[-1]) // row_sizes[-1], count)
    positions, alphas, colors, scales, rotations = (
        np.frombuffer(block, np.uint8).reshape(count, size) for block, size in zip(blocks, row_sizes, strict=True)
    )
    # Positions are signed 24-bit fixed-point numbers.
    fixed_point = np.pad(positions.reshape(-1, 3), ((0, 0), (1, 0))).view("<i4").reshape(count, 3) >> 8
    if version == 2:
        xyzw = _insert_largest_component(rotations / 127.5 - 1, np.full(count, 3))
    else:
        fields = _unpack_bits(rotations.view("<u4")[:, 0], (2, 1, 9, 1, 9, 1, 9))
        components = np.where(fields[:, 1::2], -1, 1) * fields[:, 2::2] / 511 / np.sqrt(2)
        xyzw = _insert_largest_component(components, fields[:, 0])
    return Splats(
        centers=fixed_point * 0.5**fractional_bits,
        scales=exponentiate_scales(scales / 16 - 10),
        quaternions=np.roll(xyzw, 1, 1),
        opacities=alphas[:, 0] / 255,
        colors=0.5 + SH_C0 * (colors / 255 - 0.5) / SPZ_COLOR_SCALE,
    )


def decode_compressed_ply(chunks: np.ndarray, vertices: np.ndarray) -> Splats:
    """Returns the Gaussians of a PlayCanvas compressed PLY, from its "chunk" and "vertex" tables.

    Each chunk holds the ranges to which the values of its 256 Gaussians are quantized.
    """
    chunk_fields = set(chunks.dtype.names or ())
    range_fields = {
        f"{limit}_{prefix}{axis}" for limit in ("min", "max") for prefix in ("", "scale_") for axis in "xyz"
    }
    missing_fields = (range_fields - chunk_fields) | (set(PLY_PACKED_FIELDS) - set(vertices.dtype.names or ()))
    if missing_fields:
        raise InputError(f"the compressed splat lacks the properties {', '.join(sorted(missing_fields))}")
    check_declared_count(len(vertices), BYTES_PER_GAUSSIAN)
    check_not_truncated(len(chunks) * PLY_GAUSSIANS_PER_CHUNK, len(vertices))
    chunk_indices = np.arange(len(vertices)) // PLY_GAUSSIANS_PER_CHUNK

    def dequantize_fields(fractions: np.ndarray, names: tuple[str, ...]) -> Float[np.ndarray, "gaussians 3"]:
        if not {f"{limit}_{name}" for limit in ("min", "max") for name in names} <= chunk_fields:
            return fractions  # Older files have no color ranges.
        minima = np.stack([chunks[f"min_{name}"] for name in names], 1)[chunk_indices]
        maxima = np.stack([chunks[f"max_{name}"] for name in names], 1)[chunk_indices]
        return minima + fractions * (maxima - minima)

    position_fractions = _unpack_bits(vertices["packed_position"], (11, 10, 11)) / [2047, 1023, 2047]
    scale_fractions = _unpack_bits(vertices["packed_scale"], (11, 10, 11)) / [2047, 1023, 2047]
    rotation_fields = _unpack_bits(vertices["packed_rotation"], (2, 10, 10, 10))
    rgba = _unpack_bits(vertices["packed_color"], (8, 8, 8, 8)) / 255
    components = (rotation_fields[:, 1:] / 1023 - 0.5) * np.sqrt(2)
    return Splats(
        centers=dequantize_fields(position_fractions, ("x", "y", "z")),
        scales=exponentiate_scales(dequantize_fields(scale_fractions, ("scale_x", "scale_y", "scale_z"))),
        quaternions=_insert_largest_component(components, rotation_fields[:, 0]),
        opacities=rgba[:, 3],
        colors=dequantize_fields(rgba[:, :3], ("r", "g", "b")),
    )


def read_sog(path: Path) -> Splats:
    """Returns the Gaussians of the bundled SOG file at `path`: a ZIP archive of images with one Gaussian per pixel."""
    with wrap_read_errors(path, "SOG"), zipfile.ZipFile(path) as archive:
        with archive.open("meta.json") as file:
            metadata = validate_json(_SogMetadata, parse_json(file.read(MAX_SOG_METADATA_BYTES)))
        count = metadata["count"]
        check_declared_count(count, BYTES_PER_GAUSSIAN)
        names = [name for key in ("means", "quats", "scales", "sh0") for name in metadata[key]["files"]]
        low_bytes, high_bytes, rotations, scales, colors = (_read_sog_pixels(archive, name, count) for name in names)
    means = metadata["means"]
    fractions = (high_bytes[:, :3] * 256.0 + low_bytes[:, :3]) / 65535
    log_centers = means["mins"] + fractions * np.subtract(means["maxs"], means["mins"])
    if metadata["version"] == 2:
        largest_indices = (rotations[:, 3].astype(int) - SOG_FIRST_ROTATION_MODE).clip(0)
        quaternions = _insert_largest_component((rotations[:, :3] / 255 - 0.5) * np.sqrt(2), largest_indices)
        opacities = colors[:, 3] / 255
    else:
        quaternions = Rotation.from_rotvec(np.pi * (rotations[:, :3] - 128.0) / 127).as_quat(scalar_first=True)
        opacities = np.square(colors[:, 3] / SOG_OPAQUE_BYTE).clip(max=1)
    return Splats(
        centers=np.sign(log_centers) * np.expm1(abs(log_centers)),
        scales=exponentiate_scales(np.array(metadata["scales"]["codebook"], float)[scales[:, :3]]),
        quaternions=quaternions,
        opacities=opacities,
        colors=0.5 + SH_C0 * np.array(metadata["sh0"]["codebook"], float)[colors[:, :3]],
    )


def _read_sog_pixels(archive: zipfile.ZipFile, name: str, count: int) -> UInt8[np.ndarray, "count 4"]:
    """Returns the first `count` RGBA pixels of the image `name`, which may be padded but not much larger."""
    max_pixel_count = 2 * count + 2**16
    with archive.open(name) as file:
        image = Image.open(io.BytesIO(file.read(8 * max_pixel_count)))
    pixel_count = image.width * image.height
    if not count <= pixel_count <= max_pixel_count:
        raise InputError(f"its image {name} has {pixel_count:,} pixels, expected about {count:,}")
    return np.asarray(image.convert("RGBA")).reshape(-1, 4)[:count]


def _unpack_bits(words: np.ndarray, bit_counts: tuple[int, ...]) -> Int[np.ndarray, "words fields"]:
    """Returns the fields of the 32-bit `words`, whose widths are `bit_counts`, from the most significant."""
    shifts = 32 - np.cumsum(bit_counts)
    return (np.asarray(words, np.int64)[:, None] >> shifts) & ((1 << np.array(bit_counts)) - 1)


def _insert_largest_component(
    components: Float[np.ndarray, "gaussians 3"], indices: Int[np.ndarray, " gaussians"]
) -> Float[np.ndarray, "gaussians 4"]:
    """Returns unit quaternions from three `components` each, and the index of the omitted, positive one."""
    is_omitted = np.arange(4) == indices[:, None]
    quaternions = np.empty(is_omitted.shape, np.float32)
    quaternions[is_omitted] = np.sqrt((1 - np.square(components).sum(1)).clip(0))
    quaternions[~is_omitted] = components.ravel()
    return quaternions
