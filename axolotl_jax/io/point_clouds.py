"""Reads points from a point cloud, a Gaussian splat, or the surface of a partial mesh.

A PLY file without faces is parsed here, because trimesh keeps only some of its properties and needs gigabytes of
memory for a large ASCII one.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError, attribute_errors_to, check_input_file, wrap_read_errors
from axolotl_jax.io.compressed_splats import decode_compressed_ply, read_sog, read_splat_rows, read_spz
from axolotl_jax.io.gltf_splats import read_gltf_splats
from axolotl_jax.io.mesh_reader import MESH_SUFFIXES, flatten_scene, list_geometry_instances, load_scene
from axolotl_jax.io.ply_header import PlyElement, read_ply_header
from axolotl_jax.io.point_tables import read_point_table
from axolotl_jax.io.scanner_formats import check_declared_count, check_not_truncated, read_e57, read_las, read_pcd
from axolotl_jax.io.splats import get_opaque_centers, is_splat, normalize_splats, parse_splats
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.splats import Splats
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation.observation import validate_points

Z_UP_SUFFIXES = (".las", ".laz", ".e57")
TEXT_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".csv", ".tsv", ".pts", ".asc", ".txt")
MESH_SAMPLE_COUNT = 100_000


class PointCloudFile(NamedTuple):
    """The content of a file that was read as points.

    Attributes:
        points: The measured points, the opaque centers of a Gaussian splat, or samples of a mesh.
        splats: The Gaussians, if the file is a splat.
        is_mesh: Whether the file is a mesh.
        notes: Messages for the user on how the file was read.
    """

    points: Points
    splats: Splats | None = None
    is_mesh: bool = False
    notes: tuple[str, ...] = ()


def read_points(path: Path) -> Points:
    """Returns the points of the point cloud, Gaussian splat or mesh at `path`."""
    return read_point_cloud(path).points


def read_point_cloud(path: Path) -> PointCloudFile:
    """Returns the content of the point cloud, Gaussian splat or mesh at `path`."""
    check_input_file(path)
    suffix = path.suffix.lower()
    with attribute_errors_to(path):
        if suffix in TEXT_SUFFIXES:
            points, note = read_point_table(path)
            return PointCloudFile(_select_measured_points(points), notes=(note,))
        content = _READERS.get(suffix, _read_mesh_points)(path)
        if isinstance(content, TexturedMesh):
            points = sample_surface(np.random.default_rng(0), content.triangles, MESH_SAMPLE_COUNT).points
            validate_points(points)
            return PointCloudFile(points, is_mesh=True)
        if isinstance(content, Splats):
            splats = normalize_splats(content)
            centers = get_opaque_centers(splats) if len(splats.centers) else splats.centers
            return PointCloudFile(_select_measured_points(centers), splats)
        return PointCloudFile(_select_measured_points(content))


def _select_measured_points(points: Points) -> Points:
    """Returns `points` without the rows that a depth camera stores for unmeasured pixels: z is NaN, or all are zero.

    Up to two all-zero rows are retained, as they may be real points at the origin.

    Raises:
        InputError: If no point remains, or a remaining one is not finite.
    """
    is_unmeasured = np.isnan(points[:, 2])
    zero_indices = np.flatnonzero(points[:, 2] == 0)
    zero_indices = zero_indices[~points[zero_indices].any(1)]
    is_unmeasured[zero_indices] = len(zero_indices) > 2
    if is_unmeasured.all():
        raise InputError("the file has no points")
    points = points[~is_unmeasured] if is_unmeasured.any() else points
    validate_points(points)
    return points


def _read_mesh_points(path: Path) -> Points | TexturedMesh:
    """Returns the mesh at `path`, or its vertices if it has no faces."""
    scene = load_scene(path)
    instances = list_geometry_instances(scene)
    if any(len(getattr(geometry, "faces", ())) for geometry, _ in instances):
        return flatten_scene(scene)
    return np.concatenate([np.zeros((0, 3)), *(vertices for _, vertices in instances)])


def _read_npy(path: Path) -> Points:
    """Returns the first three columns of the array at `path`. Further columns hold colors or normals."""
    with wrap_read_errors(path, "a NumPy array"):
        table = np.load(path, mmap_mode="r")
    if getattr(table, "dtype", np.dtype(object)).kind not in "fiu":
        raise InputError("must hold one array of real numbers")
    if table.ndim != 2 or not 3 <= table.shape[1] <= 12:
        raise InputError(f"points must have shape (N, 3) to (N, 12), with x, y and z first, got {table.shape}")
    check_declared_count(len(table))
    return np.array(table[:, :3], np.float64)


def _read_gltf(path: Path) -> Points | Splats | TexturedMesh:
    return read_gltf_splats(path) or _read_mesh_points(path)


def _read_ply(path: Path) -> Points | Splats | TexturedMesh:
    with path.open("rb") as file:
        header = read_ply_header(file)
        element_names = [element.name for element in header.elements]
        elements = header.elements[: element_names.index("vertex") + 1] if "vertex" in element_names else []
        has_lists = any(column.length_dtype for element in elements for column in element.properties)
        if not elements or has_lists or header.get_row_count("face"):
            return _read_mesh_points(path)
        tables = {element.name: _read_ply_table(path, file, element, header.encoding) for element in elements}
    table = tables["vertex"]
    if "chunk" in tables:
        return decode_compressed_ply(tables["chunk"], table)
    if not set("xyz") <= set(table.dtype.names or ()):
        raise InputError(f"its vertices must have x, y and z, got {' '.join(table.dtype.names or ()):.80}")
    if is_splat(table):
        return parse_splats(table)
    return np.stack([table[axis] for axis in "xyz"], 1, dtype=np.float64).view(np.ndarray)


def _read_ply_table(path: Path, file: BinaryIO, element: PlyElement, encoding: str) -> np.ndarray:
    """Returns `element` as a structured array with lowercase field names, and advances `file` to the next element."""
    check_declared_count(element.row_count)
    start_offset = file.tell()
    remaining_bytes = path.stat().st_size - start_offset
    with wrap_read_errors(path, "PLY"):
        row_dtype = np.dtype([(column.name.lower(), column.dtype) for column in element.properties])
        if encoding == "ascii":
            # Text has more digits than float32, which many programs declare even for survey coordinates.
            text_dtype = [(name, "f8") for name in row_dtype.names or ()]
            lines = filter(bytes.strip, iter(file.readline, b""))
            table = np.loadtxt(itertools.islice(lines, element.row_count), text_dtype, ndmin=1)
        else:
            stored_row_count = min(element.row_count, remaining_bytes // row_dtype.itemsize)
            table = np.memmap(file, row_dtype, "r", start_offset, stored_row_count)
            file.seek(start_offset + table.nbytes)
    check_not_truncated(len(table), element.row_count)
    return table


_READERS: dict[str, Callable[[Path], Points | Splats | TexturedMesh]] = {
    ".ply": _read_ply,
    ".npy": _read_npy,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    ".e57": read_e57,
    ".splat": read_splat_rows,
    ".spz": read_spz,
    ".sog": read_sog,
    ".gltf": _read_gltf,
    ".glb": _read_gltf,
}
POINT_SUFFIXES = tuple(dict.fromkeys([*_READERS, *TEXT_SUFFIXES, *MESH_SUFFIXES]))
