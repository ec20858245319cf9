"""Each shared format of Gaussian splats decodes to the same Gaussians, within its quantization."""

import base64
import gzip
import io
import json
import struct
import zipfile
from compression import zstd

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import axolotl_jax as ax
from axolotl_jax.io.splats import SH_C0

COUNT = 16
_RNG = np.random.default_rng(0)
CENTERS = _RNG.uniform(-2, 2, (COUNT, 3))
LOG_SCALES = _RNG.uniform(-4, -2, (COUNT, 3))
WXYZ = Rotation.random(COUNT, rng=_RNG).as_quat(scalar_first=True)
OPACITIES = _RNG.uniform(0.5, 1, COUNT)
COLORS = _RNG.uniform(0.1, 0.9, (COUNT, 3))
COEFFICIENTS = (COLORS - 0.5) / SH_C0


def quantize(values, low, high, level_count=255):
    return np.round((values - low) / (high - low) * level_count).astype(np.int64)


def split_quaternions(quaternions):
    """Returns the index of each quaternion's largest component, and the other three in [-1, 1]."""
    indices = abs(quaternions).argmax(1)
    is_largest = np.arange(4) == indices[:, None]
    signed = quaternions * np.sign(quaternions[is_largest])[:, None]
    return indices, signed[~is_largest].reshape(-1, 3) * np.sqrt(2)


def encode_ply(elements):
    header = "ply\nformat binary_little_endian 1.0\n"
    for name, table in elements.items():
        header += f"element {name} {len(table)}\n"
        header += "".join(f"property {table.dtype[field].name} {field}\n" for field in table.dtype.names)
    return f"{header}end_header\n".encode() + b"".join(table.tobytes() for table in elements.values())


def encode_rgb_ply():
    columns = np.float32([*CENTERS.T, *LOG_SCALES.T, *WXYZ.T, np.log(OPACITIES / (1 - OPACITIES))])
    names = "x,y,z,scale_0,scale_1,scale_2,rot_0,rot_1,rot_2,rot_3,opacity,red,green,blue"
    return encode_ply({"vertex": np.rec.fromarrays([*columns, *np.uint8(quantize(COLORS, 0, 1)).T], names=names)})


def encode_splat():
    floats = np.hstack([CENTERS, np.exp(LOG_SCALES)]).astype("<f4").view(np.uint8)
    integers = np.column_stack([quantize(COLORS, 0, 1), quantize(OPACITIES, 0, 1), quantize(WXYZ, -1, 1, 256)])
    return np.hstack([floats, integers.clip(0, 255).astype(np.uint8)]).tobytes()


def encode_spz(version):
    xyzw = np.roll(WXYZ, -1, 1)
    indices, components = split_quaternions(xyzw)
    fields = (components < 0) * 512 + quantize(abs(components), 0, 1, 511)
    rotations = (indices * 2**30 + fields @ [2**20, 2**10, 1]).astype("<u4")
    if version == 2:
        rotations = np.uint8(quantize(xyzw[:, :3] * np.sign(xyzw[:, 3:]), -1, 1))
    arrays = [
        np.round(CENTERS * 4096).astype("<i4").reshape(-1, 1).view(np.uint8)[:, :3],
        np.uint8(quantize(OPACITIES, 0, 1)),
        np.uint8(quantize(0.15 * COEFFICIENTS, -0.5, 0.5)),
        np.uint8(quantize(LOG_SCALES, -10, 6, 256)),
        rotations,
    ]
    header = struct.pack("<4s2I3B", b"NGSP", version, COUNT, 0, 12, 0)
    if version < 4:
        return gzip.compress(header + b"\0" + b"".join(array.tobytes() for array in arrays), mtime=0)
    streams = [zstd.compress(array.tobytes()) for array in arrays]
    entries = [struct.pack("<2Q", len(stream), array.nbytes) for stream, array in zip(streams, arrays, strict=True)]
    return b"".join([header, struct.pack("<BI12x", len(streams), 32), *entries, *streams])


def encode_compressed_ply():
    ranges = {"": (-2, 2), "scale_": (-4, -2)}
    limits = {
        f"{name}_{prefix}{axis}": limit
        for prefix, pair in ranges.items()
        for name, limit in zip(("min", "max"), pair, strict=True)
        for axis in "xyz"
    }
    indices, components = split_quaternions(WXYZ)
    level_counts = np.array([2047, 1023, 2047])
    words = [
        quantize(CENTERS, -2, 2, level_counts) @ [2**21, 2**11, 1],
        indices * 2**30 + quantize(components, -1, 1, 1023) @ [2**20, 2**10, 1],
        quantize(LOG_SCALES, -4, -2, level_counts) @ [2**21, 2**11, 1],
        quantize(np.column_stack([COLORS, OPACITIES]), 0, 1) @ [2**24, 2**16, 2**8, 1],
    ]
    chunks = np.rec.fromarrays(np.float32([*limits.values()])[:, None], names=list(limits))
    vertices = np.rec.fromarrays(np.uint32(words), names="packed_position,packed_rotation,packed_scale,packed_color")
    return encode_ply({"chunk": chunks, "vertex": vertices})


def encode_sog(version):
    means = quantize(np.sign(CENTERS) * np.log1p(abs(CENTERS)), -2, 2, 65535)
    indices, components = split_quaternions(WXYZ)
    images = {
        "low": means % 256,
        "high": means // 256,
        "quats": np.column_stack([quantize(components, -1, 1), 252 + indices]),
        "scales": quantize(LOG_SCALES, -4, -2),
        "sh0": np.column_stack([quantize(COEFFICIENTS, -2, 2), quantize(OPACITIES, 0, 1)]),
    }
    if version == 3:
        images["quats"] = np.round(Rotation.from_quat(WXYZ, scalar_first=True).as_rotvec() / np.pi * 127 + 128)
        images["sh0"][:, 3] = np.round(204 * np.sqrt(OPACITIES))
    metadata = {
        "version": version,
        "count": COUNT,
        "means": {"mins": [-2] * 3, "maxs": [2] * 3, "files": ["low", "high"]},
        "quats": {"files": ["quats"]},
        "scales": {"files": ["scales"], "codebook": np.linspace(-4, -2, 256).round(3).tolist()},
        "sh0": {"files": ["sh0"], "codebook": np.linspace(-2, 2, 256).round(3).tolist()},
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("meta.json", json.dumps(metadata))
        for name, pixels in images.items():
            with archive.open(name, "w") as file:
                Image.fromarray(np.uint8(pixels).reshape(4, 4, -1)).save(file, "WEBP", lossless=True, exact=True)
    return buffer.getvalue()


def encode_gltf():
    """The node doubles the size, and rotates half a turn about z."""
    xyzw = (Rotation.from_euler("z", np.pi) * Rotation.from_quat(WXYZ, scalar_first=True)).as_quat()
    attributes = {
        "POSITION": (CENTERS * [-0.5, -0.5, 0.5], "VEC3"),
        "KHR_gaussian_splatting:SCALE": (np.exp(LOG_SCALES) / 2, "VEC3"),
        "KHR_gaussian_splatting:ROTATION": (xyzw, "VEC4"),
        "KHR_gaussian_splatting:OPACITY": (OPACITIES, "SCALAR"),
        "KHR_gaussian_splatting:SH_DEGREE_0_COEF_0": (COEFFICIENTS, "VEC3"),
    }
    document = {"asset": {"version": "2.0"}, "buffers": [], "bufferViews": [], "accessors": []}
    for index, (values, accessor_type) in enumerate(attributes.values()):
        content = np.float32(values).tobytes()
        uri = "data:application/octet-stream;base64," + base64.b64encode(content).decode()
        document["buffers"].append({"byteLength": len(content), "uri": uri})
        document["bufferViews"].append({"buffer": index, "byteLength": len(content)})
        document["accessors"].append(
            {"bufferView": index, "componentType": 5126, "count": COUNT, "type": accessor_type}
        )
    indices = {name: index for index, name in enumerate(attributes)}
    primitive = {"mode": 0, "attributes": indices, "extensions": {"KHR_gaussian_splatting": {}}}
    document["meshes"] = [{"primitives": [primitive]}]
    document["nodes"] = [{"mesh": 0, "scale": [2, 2, 2], "rotation": [0, 0, 1, 0]}]
    document["scenes"] = [{"nodes": [0]}]
    return json.dumps(document).encode()


FILES = {
    "rgb.ply": encode_rgb_ply,
    "a.splat": encode_splat,
    "2.spz": lambda: encode_spz(2),
    "3.spz": lambda: encode_spz(3),
    "4.spz": lambda: encode_spz(4),
    "a.compressed.ply": encode_compressed_ply,
    "2.sog": lambda: encode_sog(2),
    "3.sog": lambda: encode_sog(3),
    "a.gltf": encode_gltf,
}


def compute_covariances(wxyz, scales):
    axes = Rotation.from_quat(wxyz, scalar_first=True).as_matrix() * scales[:, None]
    return axes @ axes.mT


@pytest.mark.parametrize("name", FILES)
def test_read_decodes_gaussians(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(FILES[name]())
    actual = ax.read(path).splats
    np.testing.assert_allclose(actual.centers, CENTERS, atol=0.003)
    np.testing.assert_allclose(actual.opacities, OPACITIES, atol=0.005)
    np.testing.assert_allclose(actual.colors, COLORS, atol=0.005)
    expected = compute_covariances(WXYZ, np.exp(LOG_SCALES))
    errors = np.linalg.norm(compute_covariances(actual.quaternions, actual.scales) - expected, axis=(1, 2))
    assert (errors < 0.1 * np.linalg.norm(expected, axis=(1, 2))).all()


@pytest.mark.parametrize("name", FILES)
def test_read_handles_altered_splat(tmp_path, name, assert_alterations_are_handled):
    path = tmp_path / name
    assert_alterations_are_handled(FILES[name](), path.write_bytes, lambda: ax.read(path))
