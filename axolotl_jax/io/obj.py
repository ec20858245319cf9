"""Loads OBJ files after normalizing what trimesh misreads: irregular whitespace, relative indices, concave polygons."""

import io
import re
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path

import numpy as np
import trimesh

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.mesh_limits import check_mesh_size
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.io.polygons import triangulate_concave_polygons
from axolotl_jax.io.text_files import decode_file_name, read_utf8

# In the order of the indices of a face corner, "v/vt/vn".
INDEXED_KEYWORDS = (b"v", b"vt", b"vn")
MERGED_MTL_NAME = "merged materials.mtl"
RELATIVE_INDEX_PATTERN = re.compile(rb"-\d{1,18}")
# trimesh would read the index 0 as the last vertex.
ZERO_INDEX_PATTERN = re.compile(rb"\nf[^\n]* 0(?:[ /\n]|$)")


def load_obj(path: Path, resolver: AssetResolver) -> trimesh.Scene:
    """Returns the scene in the OBJ file at `path`. `resolver` loads its material libraries and textures."""
    content = re.sub(rb"\\\r?\n", b" ", read_utf8(path))  # Joins continued lines.
    check_mesh_size(content.count(b"\nf "), content.count(b"\nv "))
    lines: list[bytes] = []
    vertex_lines = []
    library_names = []
    element_counts = dict.fromkeys(INDEXED_KEYWORDS, 0)
    polygon_line_indices = []
    for line in content.splitlines():
        keyword, *tokens = line.partition(b"#")[0].split() or [b""]
        if keyword in element_counts:
            element_counts[keyword] += 1
            if b"," in line:  # Exporters that use the system's locale write decimal commas.
                tokens = [token.replace(b",", b".") for token in tokens]
        elif keyword == b"f" and len(tokens) > 2:
            if b"-" in line:
                tokens = [_resolve_relative_indices(corner, element_counts) for corner in tokens]
            if len(tokens) > 3:
                polygon_line_indices.append(len(lines))
        elif keyword in (b"usemtl", b"mtllib"):
            tokens = [line.strip()[len(keyword) :].strip()]  # A name may contain `#`.
        else:
            continue
        if keyword == b"mtllib":
            library_names += split_library_names(tokens[0])
            continue
        lines.append(b" ".join([keyword, *tokens]))
        if keyword == b"v":
            if len(tokens) < 3:
                raise InputError(f"vertex {element_counts[keyword]:,} has {len(tokens)} coordinate(s), expected 3")
            vertex_lines.append(lines[-1])
    if polygon_line_indices:
        _triangulate_lines(path, lines, polygon_line_indices, vertex_lines)

    materials = b"\n".join(_read_material_library(resolver, name) for name in dict.fromkeys(library_names))
    resolver.virtual_files[MERGED_MTL_NAME] = materials
    content = b"\n".join([b"mtllib " + MERGED_MTL_NAME.encode(), *lines])
    if ZERO_INDEX_PATTERN.search(content):
        raise InputError("a face has the vertex index 0, but OBJ indices start at 1")
    has_vertex_colors = bool(vertex_lines) and vertex_lines[0].count(b" ") >= 6
    if has_vertex_colors and b"map_kd" not in materials.lower():
        # trimesh discards vertex colors if the file has any material or texture coordinate.
        content = re.sub(rb"(?m)^usemtl.*|/\S*", b"", content)
    with wrap_read_errors(path, "OBJ"):
        return trimesh.load_scene(io.BytesIO(content), "obj", resolver, process=False)


def split_library_names(statement: bytes) -> list[str]:
    """Returns the file names in the argument of an `mtllib` statement. They may contain spaces."""
    return re.split(r"(?i)(?<=\.mtl)\s+", decode_file_name(statement))


def _resolve_relative_indices(corner: bytes, element_counts: dict[bytes, int]) -> bytes:
    """Returns the face corner "v/vt/vn" with negative indices made absolute, given the `element_counts` so far."""
    indices = []
    for index, element_count in zip(corner.split(b"/"), element_counts.values(), strict=False):
        if not index.startswith(b"-"):
            indices.append(index)
        elif RELATIVE_INDEX_PATTERN.fullmatch(index) and (indices or -int(index) <= element_count):
            indices.append(b"%d" % (element_count + 1 + int(index)))
        else:
            raise InputError(f"a face has the invalid relative index {index.decode(errors='replace')!r:.30}")
    return b"/".join(indices)


def _read_material_library(resolver: AssetResolver, name: str) -> bytes:
    """Returns the content of the MTL file `name`, which is empty if it does not exist."""
    with suppress(OSError):
        return resolver.get(name).removeprefix(BOM_UTF8)
    return b""


def _triangulate_lines(path: Path, lines: list[bytes], line_indices: list[int], vertex_lines: list[bytes]) -> None:
    """Replaces each of the `lines` at `line_indices` that is a concave polygon by the lines of its triangles."""
    with wrap_read_errors(path, "OBJ"):
        vertices = np.loadtxt(vertex_lines, usecols=(1, 2, 3), ndmin=2) if vertex_lines else np.zeros((0, 3))
        polygons = [
            [int(corner.partition(b"/")[0]) - 1 for corner in lines[line_index].split()[1:]]
            for line_index in line_indices
        ]
    for polygon_index, triangles in triangulate_concave_polygons(vertices, polygons):
        line_index = line_indices[polygon_index]
        corners = lines[line_index].split()[1:]
        lines[line_index] = b"\n".join(
            b"f " + b" ".join(corners[index] for index in triangle) for triangle in triangles
        )
