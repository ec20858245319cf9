"""Loads STL files. trimesh reads a truncated one as empty, or as its complete solids only."""

from pathlib import Path

import trimesh

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.mesh_limits import check_mesh_size
from axolotl_jax.io.path_resolution import AssetResolver

# The binary header ends with the face count, as a 32-bit integer.
BINARY_HEADER_BYTES = 84
BINARY_FACE_BYTES = 50
# The keyword that ends a text file is searched for in this many bytes at its end.
TEXT_TAIL_BYTES = 4096


def load_stl(path: Path, resolver: AssetResolver) -> trimesh.Scene:
    """Returns the scene in the binary or text STL file at `path`. The format references no files."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        face_count = int.from_bytes(file.read(BINARY_HEADER_BYTES)[-4:], "little")
        file.seek(max(file_bytes - TEXT_TAIL_BYTES, 0))
        tail = file.read().lower()
    if file_bytes == BINARY_HEADER_BYTES + BINARY_FACE_BYTES * face_count:
        check_mesh_size(face_count, 3 * face_count)
    elif tail.rfind(b"endsolid") <= tail.rfind(b"endloop"):
        raise InputError(
            "the file is truncated or corrupt: it neither ends with 'endsolid', "
            "nor has the size that a binary STL header declares"
        )
    with wrap_read_errors(path, "STL"):
        return trimesh.load_scene(path, process=False)
