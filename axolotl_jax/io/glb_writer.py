"""Encodes meshes as GLB, with several materials per mesh.

trimesh's exporter would recompress JPEG textures, quantize linear colors to 8 bits and drop material extensions.
"""

import copy
import json
import struct
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.mesh.appearance import Material, Texture, iter_texture_references

# Constants of the glTF 2.0 specification.
COMPONENT_TYPES = {np.dtype("<f4"): 5126, np.dtype("<u4"): 5125}
VERTEX_BUFFER_TARGET = 34962
INDEX_BUFFER_TARGET = 34963


class Primitive(NamedTuple):
    """Faces that share a material and a set of vertex attributes."""

    material: Material
    faces: Int[np.ndarray, "faces 3"]
    attributes: dict[str, Float[np.ndarray, "vertices channels"]]  # By glTF name. It includes POSITION.


class MeshNode(NamedTuple):
    """A mesh whose positions are relative to `translation`."""

    primitives: list[Primitive]
    translation: Float[np.ndarray, "3"]


def encode_nodes(nodes: Mapping[str, MeshNode], extras: Mapping[str, Any]) -> bytes:
    """Returns the GLB file of a scene that has `extras`, and one root node for each of the named `nodes`."""
    builder = _DocumentBuilder()
    for name, node in nodes.items():
        mesh = {"name": name, "primitives": [builder.add_primitive(primitive) for primitive in node.primitives]}
        mesh_index = builder.add_entry("meshes", mesh)
        builder.add_entry("nodes", {"name": name, "mesh": mesh_index, "translation": node.translation.tolist()})
    builder.add_entry("scenes", {"nodes": list(range(len(nodes))), "extras": extras})
    builder.add_entry("buffers", {"byteLength": len(builder.buffer)})
    document = {"asset": {"version": "2.0", "generator": "axolotl-jax"}, "scene": 0, **builder.arrays}
    json_chunk = json.dumps(document).encode()
    json_chunk += b" " * (-len(json_chunk) % 4)
    chunks = struct.pack("<I4s", len(json_chunk), b"JSON") + json_chunk
    chunks += struct.pack("<I4s", len(builder.buffer), b"BIN\0") + builder.buffer
    return struct.pack("<4s2I", b"glTF", 2, 12 + len(chunks)) + chunks


class _DocumentBuilder:
    """The top-level arrays and the binary buffer of a glTF document. A method returns the index of its addition."""

    def __init__(self) -> None:
        self.arrays: dict[str, list[Any]] = defaultdict(list)
        self.buffer = bytearray()
        self._image_indices: dict[bytes, int] = {}

    def add_entry(self, array_name: str, entry: Any) -> int:
        self.arrays[array_name].append(entry)
        return len(self.arrays[array_name]) - 1

    def add_unique_entry(self, array_name: str, entry: Any) -> int:
        array = self.arrays[array_name]
        return array.index(entry) if entry in array else self.add_entry(array_name, entry)

    def add_buffer_view(self, content: bytes, **fields: int) -> int:
        buffer_view = {"buffer": 0, "byteOffset": len(self.buffer), "byteLength": len(content), **fields}
        self.buffer += content + bytes(-len(content) % 4)
        return self.add_entry("bufferViews", buffer_view)

    def add_accessor(self, rows: np.ndarray, target: int) -> int:
        accessor = {
            "bufferView": self.add_buffer_view(rows.tobytes(), target=target),
            "componentType": COMPONENT_TYPES[rows.dtype],
            "count": len(rows),
            "type": "SCALAR" if rows.shape[1] == 1 else f"VEC{rows.shape[1]}",
            "min": rows.min(0).tolist(),
            "max": rows.max(0).tolist(),
        }
        return self.add_entry("accessors", accessor)

    def add_texture(self, texture: Texture) -> int:
        if texture.content not in self._image_indices:
            image = {"bufferView": self.add_buffer_view(texture.content), "mimeType": f"image/{texture.image_format}"}
            self._image_indices[texture.content] = self.add_entry("images", image)
        sampler_index = self.add_unique_entry("samplers", texture.sampler)
        return self.add_unique_entry(
            "textures", {"source": self._image_indices[texture.content], "sampler": sampler_index}
        )

    def add_material(self, material: Material) -> int:
        material = copy.deepcopy(material)
        for parent, key in iter_texture_references(material):
            parent[key]["index"] = self.add_texture(parent[key]["index"])
            for extension_name in parent[key].get("extensions", ()):
                self.add_unique_entry("extensionsUsed", extension_name)
        for extension_name in material.get("extensions", ()):
            self.add_unique_entry("extensionsUsed", extension_name)
        return self.add_unique_entry("materials", material)

    def add_primitive(self, primitive: Primitive) -> dict[str, Any]:
        return {
            "attributes": {
                name: self.add_accessor(values.astype("<f4"), VERTEX_BUFFER_TARGET)
                for name, values in primitive.attributes.items()
            },
            "indices": self.add_accessor(primitive.faces.astype("<u4").reshape(-1, 1), INDEX_BUFFER_TARGET),
            "material": self.add_material(primitive.material),
        }
