"""Loads OFF files. trimesh accepts a truncated one, and covers the concavities of polygons."""

from pathlib import Path

import numpy as np
import trimesh

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.mesh_limits import check_mesh_size
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.io.polygons import split_concave_polygons
from axolotl_jax.io.text_files import read_utf8


def load_off(path: Path, resolver: AssetResolver) -> trimesh.Scene:
    """Returns the scene in the OFF file at `path`, without colors. The format references no files."""
    content = b"\n".join(line.partition(b"#")[0] for line in read_utf8(path).splitlines())
    # In ModelNet's files, the counts follow the keyword without a separator.
    lines = [line for line in content.partition(b"OFF")[2].splitlines() if line.strip()]
    counts = lines[0].split()[:2] if lines else []
    if len(counts) < 2 or not all(count.isdigit() and len(count) < 20 for count in counts):
        raise InputError("not an OFF file: expected the keyword OFF, a vertex count and a face count")
    vertex_count, face_count = map(int, counts)
    vertex_lines = lines[1 : 1 + vertex_count]
    face_lines = lines[1 + vertex_count :][:face_count]
    if len(vertex_lines) < vertex_count or len(face_lines) < face_count:
        raise InputError(
            f"the file is truncated: it has {len(vertex_lines):,} vertices and {len(face_lines):,} faces, "
            f"expected {vertex_count:,} and {face_count:,}"
        )
    check_mesh_size(face_count, vertex_count)
    with wrap_read_errors(path, "OFF"):
        vertices = np.array([line.split()[:3] for line in vertex_lines], np.float64).reshape(vertex_count, 3)
        polygons = [_parse_polygon(line) for line in face_lines]
    faces, _ = split_concave_polygons(vertices, [polygon for polygon in polygons if len(polygon) > 2])
    return trimesh.Scene(trimesh.Trimesh(vertices, trimesh.geometry.triangulate_quads(faces), process=False))


def _parse_polygon(line: bytes) -> list[int]:
    """Returns the vertex indices of a face's `line`, which starts with their count and may end with a color."""
    count_token, *tokens = line.split()
    corner_count = int(count_token)
    if not 0 <= corner_count <= len(tokens):
        raise InputError(f"a face is truncated: it has {len(tokens)} vertex indices, expected {corner_count}")
    return np.array(tokens[:corner_count], np.int64).tolist()
