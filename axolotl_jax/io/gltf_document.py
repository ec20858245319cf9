"""The JSON and the buffers of a glTF file, with bounds-checked access to its accessors and its node hierarchy."""

import base64
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import meshopt
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.gltf_schema import GltfSchema
from axolotl_jax.io.json_files import JsonObject, parse_json, validate_json
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.memory import check_memory

MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")
COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}
FLOAT32_COMPONENT_TYPE = 5126
# The file header, and the header of the JSON chunk.
GLB_HEADER = struct.Struct("<4s4I")
GLB_CHUNK_HEADER_BYTES = 8
# Compression, sparse accessors and shared buffer views make the decoded data larger than the stored buffers. A file
# that declares more than this multiple, and more than `UNCHECKED_DECODED_BYTES`, does not contain what it declares.
MAX_EXPANSION_RATIO = 10_000
UNCHECKED_DECODED_BYTES = 2**24


class SceneNode(NamedTuple):
    """A node of the default scene. It is invisible if `KHR_node_visibility` hides it or one of its ancestors."""

    world_matrix: Float[np.ndarray, "4 4"]
    is_visible: bool


@dataclass(frozen=True, eq=False)
class GltfDocument:
    """A glTF file. `content` and `buffers` are mutable, so that a reader can rewrite them for trimesh.

    Attributes:
        content: The JSON object, validated against `GltfSchema`.
        buffers: The content of each buffer.
        stored_bytes: The total size of the buffers before decompression.
    """

    content: JsonObject
    buffers: list[bytes]
    stored_bytes: int

    def get_item(self, array_name: str, index: int) -> JsonObject:
        """Returns the item at `index` of the top-level array `array_name`, such as "accessors"."""
        items = self.content.get(array_name, ())
        if index >= len(items):
            raise InputError(f"references {array_name}[{index}], but '{array_name}' has {len(items)} item(s)")
        return items[index]

    def check_decoded_size(self, byte_count: int) -> None:
        """Raises `InputError` if the buffers cannot decode to `byte_count` bytes, or those do not fit in memory."""
        if byte_count <= UNCHECKED_DECODED_BYTES:
            return
        if byte_count > MAX_EXPANSION_RATIO * self.stored_bytes:
            raise InputError(
                f"declares {byte_count:,} bytes of data, but its buffers have {self.stored_bytes:,}; "
                "the file is corrupt"
            )
        check_memory(2 * byte_count, "decoding the buffers")

    def count_accessor_bytes(self, indices: Iterable[int]) -> int:
        """Returns the total decoded size of the accessors at `indices`."""
        accessors = (self.get_item("accessors", index) for index in indices)
        return sum(accessor["count"] * _get_row_dtype(accessor).itemsize for accessor in accessors)

    def read_accessor(self, index: int, normalize: bool = True) -> np.ndarray:
        """Returns the accessor at `index` with shape (count, components), and with its sparse values substituted.

        With `normalize`, the integers of a normalized accessor are converted to floats in [-1, 1].
        """
        accessor = self.get_item("accessors", index)
        self.check_decoded_size(self.count_accessor_bytes([index]))
        row_dtype = _get_row_dtype(accessor)
        if "bufferView" in accessor:
            values = self._read_rows(accessor, accessor["count"], row_dtype).copy()
        else:
            values = np.zeros(accessor["count"], row_dtype)
        if sparse := accessor.get("sparse"):
            index_dtype = np.dtype(COMPONENT_DTYPES[sparse["indices"]["componentType"]])
            row_indices = self._read_rows(sparse["indices"], sparse["count"], index_dtype)
            if (row_indices >= len(values)).any():
                raise InputError(f"accessors[{index}] has {len(values)} rows, but sparse index {row_indices.max()}")
            values[row_indices] = self._read_rows(sparse["values"], sparse["count"], row_dtype)
        return dequantize_values(values) if normalize and accessor.get("normalized") else values

    def add_buffer_view(self, values: np.ndarray) -> int:
        """Appends a buffer that holds `values`, and a buffer view of it. Returns the index of the buffer view."""
        buffer_views = self.content.setdefault("bufferViews", [])
        buffer_views.append({"buffer": len(self.buffers), "byteLength": values.nbytes})
        self.buffers.append(values.tobytes())
        return len(buffer_views) - 1

    def get_scene(self) -> JsonObject:
        """Returns the default scene."""
        return self.get_item("scenes", self.content.get("scene", 0))

    def list_root_indices(self) -> list[int]:
        """Returns the root nodes of the default scene, without the child nodes that some exporters list as well."""
        child_indices = {index for node in self.content.get("nodes", ()) for index in node.get("children", ())}
        listed_indices = list(dict.fromkeys(self.get_scene().get("nodes", ())))
        return [index for index in listed_indices if index not in child_indices] or listed_indices

    def traverse_scene(self) -> dict[int, SceneNode]:
        """Returns the nodes of the default scene by index.

        Raises:
            InputError: If a node has several parents, which includes any cycle.
        """
        scene_nodes: dict[int, SceneNode] = {}
        stack = [(index, SceneNode(np.eye(4), True)) for index in self.list_root_indices()]
        while stack:
            index, parent = stack.pop()
            if index in scene_nodes:
                raise InputError(f"nodes[{index}] has several parents or is its own ancestor")
            node = self.get_item("nodes", index)
            is_visible = node.get("extensions", {}).get("KHR_node_visibility", {}).get("visible", True)
            scene_node = SceneNode(parent.world_matrix @ _get_local_matrix(node), parent.is_visible and is_visible)
            scene_nodes[index] = scene_node
            stack += [(child_index, scene_node) for child_index in dict.fromkeys(node.get("children", ()))]
        return scene_nodes

    def slice_buffer(self, buffer_view: JsonObject) -> memoryview:
        """Returns the bytes that the fields buffer, byteOffset and byteLength of `buffer_view` denote."""
        index = buffer_view["buffer"]
        start = buffer_view.get("byteOffset", 0)
        end = start + buffer_view["byteLength"]
        buffer = self.buffers[index] if index < len(self.buffers) else b""
        if end > len(buffer):
            raise InputError(f"buffers[{index}] is truncated: it has {len(buffer):,} bytes, expected at least {end:,}")
        return memoryview(buffer)[start:end]

    def _read_rows(self, source: JsonObject, row_count: int, row_dtype: np.dtype) -> np.ndarray:
        """Returns a view of `row_count` rows, at the fields bufferView and byteOffset of `source`."""
        buffer_view = self.get_item("bufferViews", source["bufferView"])
        content = self.slice_buffer(buffer_view)[source.get("byteOffset", 0) :]
        stride = max(buffer_view.get("byteStride", 0), row_dtype.itemsize)
        if not row_count or (row_count - 1) * stride + row_dtype.itemsize > len(content):
            raise InputError(
                f"bufferViews[{source['bufferView']}] does not hold the {row_count:,} rows of its accessor"
            )
        return np.ndarray(row_count, row_dtype, content, strides=(stride,))


def read_gltf_document(path: Path, resolver: AssetResolver) -> GltfDocument:
    """Returns the .gltf or .glb file at `path` with meshopt decompressed. `resolver` loads its external buffers."""
    content, binary_chunk = read_gltf_chunks(path)
    buffers = [_read_buffer(buffer, binary_chunk, resolver) for buffer in content.get("buffers", ())]
    document = GltfDocument(content, buffers, sum(map(len, {id(buffer): buffer for buffer in buffers}.values())))
    compressed_views = [
        (buffer_view, extension)
        for buffer_view in content.get("bufferViews", ())
        for extension in filter(None, map(buffer_view.get("extensions", {}).get, MESHOPT_EXTENSIONS))
    ]
    document.check_decoded_size(sum(extension["count"] * extension["byteStride"] for _, extension in compressed_views))
    for buffer_view, extension in compressed_views:
        compressed = bytes(document.slice_buffer(extension))
        with wrap_read_errors(path, "meshopt-compressed glTF"):
            decompressed = meshopt.decode_gltf_buffer(
                compressed,
                extension["count"],
                extension["byteStride"],
                extension["mode"],
                extension.get("filter", "NONE"),
            )
        buffer_view |= {"buffer": len(buffers), "byteOffset": 0}
        buffers.append(decompressed.tobytes())
    return document


def read_gltf_chunks(path: Path) -> tuple[JsonObject, bytes]:
    """Returns the validated JSON of the .gltf or .glb file at `path`, and the binary chunk of a .glb file."""
    content = path.read_bytes()
    if path.suffix.lower() != ".glb":
        return validate_json(GltfSchema, parse_json(content)), b""
    if len(content) < GLB_HEADER.size or not content.startswith(b"glTF"):
        raise InputError(f"not a GLB file: it starts with {content[:4]!r}, expected b'glTF' and a header")
    _, _, total_length, json_length, _ = GLB_HEADER.unpack_from(content)
    if total_length > len(content):
        raise InputError(f"the file is truncated: it has {len(content):,} bytes, expected {total_length:,}")
    json_end = GLB_HEADER.size + json_length
    document = validate_json(GltfSchema, parse_json(content[GLB_HEADER.size : json_end]))
    return document, content[json_end + GLB_CHUNK_HEADER_BYTES :]


def dequantize_values(values: np.ndarray) -> Float[np.ndarray, "rows components"]:
    """Returns the `values` of a normalized accessor as floats in [-1, 1]."""
    return np.maximum(values / np.iinfo(values.dtype).max, -1) if values.dtype.kind in "iu" else values


def _read_buffer(buffer: JsonObject, binary_chunk: bytes, resolver: AssetResolver) -> bytes:
    if any(buffer.get("extensions", {}).get(name, {}).get("fallback") for name in MESHOPT_EXTENSIONS):
        return b""
    uri = buffer.get("uri")
    if not uri:
        return binary_chunk
    try:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        if uri not in resolver.virtual_files:  # Any number of buffers may name the same file.
            resolver.virtual_files[uri] = resolver.get(uri)
        return resolver.virtual_files[uri]
    except (OSError, ValueError) as error:
        raise InputError(f"a buffer cannot be read: {error}") from error


def _get_row_dtype(accessor: JsonObject) -> np.dtype:
    return np.dtype((COMPONENT_DTYPES[accessor["componentType"]], (COMPONENT_COUNTS[accessor["type"]],)))


def _get_local_matrix(node: JsonObject) -> Float[np.ndarray, "4 4"]:
    if "matrix" in node:
        return np.reshape(node["matrix"], (4, 4)).T
    matrix = np.eye(4)
    if 1e-6 < np.abs(node.get("rotation", 0)).max() < 1e6:  # trimesh reads a zero quaternion as the identity too.
        matrix[:3, :3] = Rotation.from_quat(node["rotation"]).as_matrix()
    matrix[:3, :3] *= node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix
