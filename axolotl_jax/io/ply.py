"""Loads PLY meshes, including what trimesh misreads: truncated files, mixed or concave polygons, and unused UVs."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvista_miniply
import trimesh
from trimesh.geometry import triangulate_quads

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.mesh_limits import check_mesh_size
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.io.ply_header import PlyElement, PlyHeader, read_ply_header
from axolotl_jax.io.polygons import split_concave_polygons

FACE_INDEX_PROPERTIES = ("vertex_indices", "vertex_index")


def load_ply(path: Path, resolver: AssetResolver) -> trimesh.Scene:
    """Returns the scene in the PLY file at `path`. `resolver` loads its texture."""
    with path.open("rb") as file:
        header = read_ply_header(file)
        _check_face_element(header)
        if header.encoding == "ascii":
            source = _normalize_ascii_rows(file, header)
        else:
            _check_binary_size(header, path.stat().st_size - file.tell())
            source = file
        check_mesh_size(header.get_row_count("face"), header.get_row_count("vertex"))
        has_texture = bool(header.texture_names) and resolver.can_read(header.texture_names[-1])
        source.seek(0)
        with wrap_read_errors(path, "PLY"):
            try:
                fields = trimesh.exchange.ply.load_ply(
                    source, resolver, fix_texture=has_texture, skip_materials=not has_texture
                )
            except ValueError as error:
                # trimesh raises this both for faces with different vertex counts and for a truncated file.
                if "unexpected length" not in str(error):
                    raise
                fields = None
            if fields is None or _has_misaligned_faces(fields):
                fields = _read_mixed_polygons(path)
            if "vertices" in fields:  # Rows of different lengths give an array of objects.
                fields["vertices"] = np.asarray(fields["vertices"], np.float64)
    if fields.get("faces") is None or not len(fields["faces"]):
        if header.get_row_count("face"):
            raise InputError(f"the file is truncated: it lacks some of its {header.get_row_count('face'):,} faces")
        return trimesh.Scene(trimesh.PointCloud(fields["vertices"]) if "vertices" in fields else None)
    if has_texture and "visual" in fields:
        mesh_fields = {"faces": fields["faces"], "visual": fields["visual"]}
    else:
        mesh_fields = {"vertex_colors": fields.get("vertex_colors"), **_triangulate_faces(fields)}
    with wrap_read_errors(path, "PLY"):
        return trimesh.Scene(trimesh.Trimesh(fields["vertices"], **mesh_fields, process=False))


def _check_face_element(header: PlyHeader) -> None:
    for element in header.elements:
        names = [column.name for column in element.properties]
        # trimesh accepts any name for the only property of a binary element.
        is_implicit = header.encoding != "ascii" and len(names) == 1
        if element.name == "face" and element.row_count and not (is_implicit or {*names} & {*FACE_INDEX_PROPERTIES}):
            raise InputError(f"its faces have no property 'vertex_indices', only {names}")


def _normalize_ascii_rows(file: BinaryIO, header: PlyHeader) -> BinaryIO:
    """Returns a copy of `file` without blank lines, which trimesh counts as rows, after a check for truncation."""
    header_length = file.tell()
    rows = [line for line in file.read().splitlines() if line.strip()]
    end_index = 0
    for element in header.elements:
        stored_count = len(rows) - end_index
        end_index += element.row_count
        if end_index > len(rows):
            raise InputError(
                f"the file is truncated: it has {stored_count:,} rows of '{element.name}', "
                f"expected {element.row_count:,}"
            )
        if element.row_count and not _is_complete_row(rows[end_index - 1].split(), element):
            raise InputError(f"the file is truncated: the last row of '{element.name}' is incomplete")
    file.seek(0)
    header_lines = [line for line in file.read(header_length).splitlines() if line.strip()]
    return io.BytesIO(b"\n".join([*header_lines, *rows[:end_index]]))


def _is_complete_row(tokens: list[bytes], element: PlyElement) -> bool:
    token_count = 0
    for column in element.properties:
        if column.length_dtype is not None and token_count < len(tokens) and tokens[token_count].isdigit():
            token_count += int(tokens[token_count][:20])
        token_count += 1
    return token_count <= len(tokens)


def _check_binary_size(header: PlyHeader, data_bytes: int) -> None:
    min_bytes = sum(element.row_count * element.min_row_bytes for element in header.elements)
    if data_bytes < min_bytes:
        raise InputError(f"the file is truncated: it has {data_bytes:,} bytes of data, expected at least {min_bytes:,}")


def _get_face_element(fields: dict[str, Any]) -> tuple[Any, np.ndarray | None]:
    """Returns the raw columns of the faces that trimesh read as `fields`, and the column of their vertex indices."""
    element = fields.get("metadata", {}).get("_ply_raw", {}).get("face", {})
    if element.get("data") is None:
        return None, None
    index_name = next((name for name in FACE_INDEX_PROPERTIES if name in element["properties"]), None)
    return element["data"], element["data"][index_name] if index_name else None


def _has_misaligned_faces(fields: dict[str, Any]) -> bool:
    """Returns whether binary faces differ in length. trimesh notices that only if it changes their total size."""
    _, polygons = _get_face_element(fields)
    return polygons is not None and polygons.dtype.names is not None and bool(np.ptp(polygons["f0"]))


def _read_mixed_polygons(path: Path) -> dict[str, Any]:
    """Returns the triangulated mesh of a binary PLY file whose faces have different vertex counts."""
    vertices, faces, _, _, colors = pyvista_miniply.read(path)
    return {"vertices": vertices, "faces": faces, "vertex_colors": colors if len(colors) else None}


def _triangulate_faces(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the faces and face colors of trimesh's `fields`, triangulated again if a polygon is concave."""
    unchanged = {"faces": fields["faces"], "face_colors": fields.get("face_colors")}
    columns, polygons = _get_face_element(fields)
    if polygons is None:
        return unchanged
    if polygons.dtype.names:  # A binary list is a record of its length and its items.
        polygons = polygons["f1"]
    if polygons.dtype != object:  # All faces have the same length.
        polygons = np.atleast_2d(polygons)
        if polygons.shape[1] == 3:
            return unchanged
    polygon_lists = [np.ravel(polygon).astype(np.int64).tolist() for polygon in polygons]
    faces, source_indices = split_concave_polygons(fields["vertices"], polygon_lists)
    if len(faces) == len(polygons):
        return unchanged
    face_colors = None
    if unchanged["face_colors"] is not None:
        colors = np.column_stack([columns[channel] for channel in ("red", "green", "blue")])
        corner_sources = [[index] * len(face) for index, face in zip(source_indices, faces, strict=True)]
        face_colors = colors[triangulate_quads(corner_sources)[:, 0]]
    return {"faces": triangulate_quads(faces), "face_colors": face_colors}
