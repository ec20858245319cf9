"""Writes meshes with their materials, and without losing precision in large world coordinates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from jaxtyping import Float, Int, UInt8

from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import write_file_atomically
from axolotl_jax.io.glb_writer import MeshNode, Primitive, encode_nodes
from axolotl_jax.io.materials import extract_appearance
from axolotl_jax.io.obj_writer import encode_obj
from axolotl_jax.io.up_vector import UP_VECTOR_KEY, insert_up_vector
from axolotl_jax.mesh.appearance import (
    COLOR_CHANNELS,
    DEFAULT_MATERIAL,
    NORMAL_CHANNELS,
    UV_CHANNELS,
    MaterialVisuals,
    convert_linear_to_srgb,
    convert_srgb_to_linear,
    get_base_color,
)

OUTPUT_SUFFIXES = (".glb", ".obj", ".ply", ".stl")
# If a mesh is farther from the origin than this multiple of its extent, float32 merges its closest vertices.
MAX_FLOAT32_RELATIVE_OFFSET = 100
# The corners at a vertex share it in the file if their attributes are equal to this many decimals.
ATTRIBUTE_DECIMAL_COUNT = 6


def check_mesh_path(path: Path) -> None:
    """Raises `InputError` if the suffix of `path` is not in `OUTPUT_SUFFIXES`."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise InputError(f"the output must end in one of {', '.join(OUTPUT_SUFFIXES)}", path=path)


def get_vertex_colors(mesh: trimesh.Trimesh) -> UInt8[np.ndarray, "vertices 3"]:
    """Returns the RGB vertex colors of `mesh`."""
    return np.asarray(mesh.visual.vertex_colors)[:, :3]  # type: ignore[union-attr]


def write_mesh(path: str | Path, mesh: trimesh.Trimesh, up_vector: Float[np.ndarray, "3"] | None = None) -> None:
    """Writes `mesh` atomically, in the format that the suffix of `path` selects.

    Unlike `Trimesh.export`, this writes the materials and textures that `edit` and `keep_input` preserve, keeps the
    precision of georeferenced coordinates, and converts vertex colors from sRGB to linear for glTF. An OBJ file's
    material library and textures are written to the same directory. A unit `up_vector` is stored in the file, for the
    commands that read it.
    """
    path = Path(path)
    check_mesh_path(path)
    file_format = path.suffix.lower()[1:]
    center = mesh.bounds.mean(0)
    extent = mesh.extents.max()
    exceeds_float32 = abs(center).max() > MAX_FLOAT32_RELATIVE_OFFSET * extent
    if file_format == "ply":
        mesh = _split_at_color_seams(mesh)
    with write_file_atomically(path) as temporary_path:
        if file_format == "obj":
            _write_obj(path, temporary_path, mesh, digit_count=max(8 - int(np.log10(extent)), 0))
        elif file_format == "glb":
            origin = center if exceeds_float32 else np.zeros(3)
            extras = {} if up_vector is None else {UP_VECTOR_KEY: up_vector.tolist()}
            temporary_path.write_bytes(encode_glb({"geometry_0": (mesh, origin)}, extras))
        elif not exceeds_float32:
            mesh.export(temporary_path, file_format)
        elif file_format == "stl":
            mesh.export(temporary_path, "stl_ascii")
        else:
            temporary_path.write_bytes(_encode_float64_ply(mesh))
        if up_vector is not None and file_format != "glb":
            temporary_path.write_bytes(insert_up_vector(temporary_path.read_bytes(), file_format, up_vector))


def describe_unwritten_textures(path: Path, mesh: trimesh.Trimesh) -> list[str]:
    """Returns a message if `mesh` has textures that the format of `path` cannot store."""
    consequences = {".ply": "they were sampled to vertex colors", ".stl": "the mesh has no color"}
    suffix = path.suffix.lower()
    if suffix not in consequences or not _has_textures(mesh):
        return []
    return [f"{suffix[1:].upper()} stores no textures, so {consequences[suffix]}; write GLB or OBJ to keep them"]


def encode_glb(
    nodes: Mapping[str, tuple[trimesh.Trimesh, Float[np.ndarray, "3"]]], extras: dict[str, Any] | None = None
) -> bytes:
    """Returns a GLB file with one node for each `(mesh, origin)` of `nodes`, by name, and the scene's `extras`.

    Vertices are stored relative to `origin`, which becomes the node's translation.
    """
    mesh_nodes = {name: MeshNode(_make_primitives(mesh, origin), origin) for name, (mesh, origin) in nodes.items()}
    return encode_nodes(mesh_nodes, extras or {})


def _has_vertex_colors(mesh: trimesh.Trimesh) -> bool:
    return mesh.visual is not None and mesh.visual.kind == "vertex"


def _has_textures(mesh: trimesh.Trimesh) -> bool:
    materials = mesh.visual.appearance.materials if isinstance(mesh.visual, MaterialVisuals) else ()
    return any(get_base_color(material)[1] for material in materials)


def _make_primitives(mesh: trimesh.Trimesh, origin: Float[np.ndarray, "3"]) -> list[Primitive]:
    """Returns the faces of `mesh` grouped by material, with the vertices split where their attributes differ."""
    positions = np.asarray(mesh.vertices) - origin
    faces = np.asarray(mesh.faces)
    if not isinstance(mesh.visual, MaterialVisuals) and getattr(mesh.visual, "kind", None) in (None, "vertex"):
        attributes = {"POSITION": positions}
        if _has_vertex_colors(mesh):
            attributes["COLOR_0"] = convert_srgb_to_linear(get_vertex_colors(mesh) / 255)
        return [Primitive(DEFAULT_MATERIAL, faces, attributes)]

    appearance = extract_appearance(mesh)
    corners = appearance.corners.copy()
    corners[..., NORMAL_CHANNELS] = appearance.get_normals(positions[faces])
    channels_by_name = {"TEXCOORD_0": UV_CHANNELS, "COLOR_0": COLOR_CHANNELS, "NORMAL": NORMAL_CHANNELS}
    group_keys = np.stack([appearance.material_indices, *map(appearance.has_channels, channels_by_name.values())], 1)
    primitives = []
    for group_key in np.unique(group_keys, axis=0):
        mask = (group_keys == group_key).all(1)
        vertex_indices, values, split_faces = _split_vertices(faces[mask], corners[mask])
        attributes = {"POSITION": positions[vertex_indices]}
        for (name, channels), is_present in zip(channels_by_name.items(), group_key[1:], strict=True):
            if is_present:
                attributes[name] = values[:, channels]
        primitives.append(Primitive(appearance.get_material(group_key[0]), split_faces, attributes))
    return primitives


def _split_vertices(
    faces: Int[np.ndarray, "faces 3"], corner_values: Float[np.ndarray, "faces 3 channels"]
) -> tuple[Int[np.ndarray, " vertices"], Float[np.ndarray, "vertices channels"], Int[np.ndarray, "faces 3"]]:
    """Returns `(vertex_indices, values, faces)`, with one new vertex for each distinct value at an original vertex."""
    values = corner_values.reshape(faces.size, -1)
    keys = np.column_stack([faces.ravel(), np.nan_to_num(values).round(ATTRIBUTE_DECIMAL_COUNT)])
    _, first_occurrences, new_faces = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return faces.ravel()[first_occurrences], values[first_occurrences], new_faces.reshape(-1, 3)


def _split_at_color_seams(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """Returns `mesh` with its corner and material colors as vertex colors, unless it has textures or no colors."""
    if not isinstance(mesh.visual, MaterialVisuals) or not _has_vertex_colors(mesh) or _has_textures(mesh):
        return mesh
    appearance = mesh.visual.appearance
    factors = np.array([get_base_color(material)[0] for material in (*appearance.materials, DEFAULT_MATERIAL)])
    linear = np.nan_to_num(appearance.corners[..., COLOR_CHANNELS], nan=1) * factors[appearance.material_indices, None]
    colors = (255 * convert_linear_to_srgb(linear[..., :3].clip(0, 1))).round()
    vertex_indices, vertex_colors, faces = _split_vertices(np.asarray(mesh.faces), colors)
    return trimesh.Trimesh(
        mesh.vertices[vertex_indices], faces, vertex_colors=vertex_colors.astype(np.uint8), process=False
    )


def _write_obj(path: Path, temporary_path: Path, mesh: trimesh.Trimesh, digit_count: int) -> None:
    """Writes the OBJ file of `mesh` to `temporary_path`, and the files that it references next to `path`."""
    if isinstance(mesh.visual, MaterialVisuals):
        has_materials = bool(mesh.visual.appearance.materials)
    else:
        has_materials = isinstance(mesh.visual, trimesh.visual.TextureVisuals)
    if not has_materials:
        _split_at_color_seams(mesh).export(temporary_path, "obj", digits=digit_count, header=None)
        return
    vertices = np.asarray(mesh.vertices)
    content, files = encode_obj(path.stem, vertices, np.asarray(mesh.faces), extract_appearance(mesh), digit_count)
    for name, file_content in files.items():
        with write_file_atomically(path.with_name(name)) as temporary_file_path:
            temporary_file_path.write_bytes(file_content)
    temporary_path.write_bytes(content)


def _encode_float64_ply(mesh: trimesh.Trimesh) -> bytes:
    """Returns `mesh` as a binary PLY with float64 vertices. trimesh writes only float32."""
    channels = ["red", "green", "blue"] if _has_vertex_colors(mesh) else []
    vertices = np.zeros(len(mesh.vertices), [("position", "<f8", 3), ("color", "u1", (len(channels),))])
    vertices["position"] = mesh.vertices
    if channels:
        vertices["color"] = get_vertex_colors(mesh)
    faces = np.zeros(len(mesh.faces), [("vertex_count", "u1"), ("vertex_indices", "<i4", 3)])
    faces["vertex_count"] = 3
    faces["vertex_indices"] = mesh.faces
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property double {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in channels),
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes() + faces.tobytes()
