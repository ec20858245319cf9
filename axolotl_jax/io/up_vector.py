"""The up vector that a mesh file stores about itself, for a mesh that has no fit report.

A GLB file has it in its scene's `extras`. OBJ, PLY and STL files have the text `axolotl_up X Y Z` in their header.
"""

import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from axolotl_jax.errors import InputError, attribute_errors_to, check_input_file
from axolotl_jax.io.gltf_document import read_gltf_chunks

UP_VECTOR_KEY = "axolotl_up"
# The text fits in the header of a binary STL file, and ends within this many bytes in the other formats.
STL_HEADER_BYTES = 80
MAX_HEADER_BYTES = 128


def insert_up_vector(content: bytes, file_format: str, up_vector: Float[np.ndarray, "3"]) -> bytes:
    """Returns the `content` of an "obj", "ply" or "stl" file with the unit `up_vector` in its header."""
    text = "{} {:.8f} {:.8f} {:.8f}".format(UP_VECTOR_KEY, *up_vector).encode()
    if file_format == "obj":
        return b"# " + text + b"\n" + content
    if file_format == "ply":
        magic_line, format_line, remainder = content.split(b"\n", 2)
        return b"\n".join([magic_line, format_line, b"comment " + text, remainder])
    if content.startswith(b"solid"):
        return b"solid " + text + content[content.index(b"\n") :]
    return text.ljust(STL_HEADER_BYTES) + content[STL_HEADER_BYTES:]


def read_up_vector(path: Path) -> Float[np.ndarray, "3"] | None:
    """Returns the unit up vector that the mesh file at `path` stores, or None if it stores none."""
    check_input_file(path)
    values = _read_glb_values(path) if path.suffix.lower() == ".glb" else _read_header_values(path)
    if values is None:
        return None
    has_three_numbers = isinstance(values, list) and [type(value) in (int, float) for value in values] == [True] * 3
    up_vector = np.array(values, float) if has_three_numbers else np.zeros(3)
    if not np.isfinite(up_vector).all() or not up_vector.any():
        raise InputError(f"'{UP_VECTOR_KEY}' must be a finite, nonzero 3D vector, got {values}", path=path)
    return up_vector / np.linalg.norm(up_vector)


def _read_glb_values(path: Path) -> object:
    with attribute_errors_to(path):
        document, _ = read_gltf_chunks(path)
    extras = (document.get("scenes") or [{}])[0].get("extras")
    return extras.get(UP_VECTOR_KEY) if isinstance(extras, dict) else None


def _read_header_values(path: Path) -> list[float] | None:
    if path.suffix.lower() not in (".obj", ".ply", ".stl"):
        return None
    with path.open("rb") as file:
        match = re.search(UP_VECTOR_KEY.encode() + rb" (-?\d\.\d+)" * 3, file.read(MAX_HEADER_BYTES))
    return list(map(float, match.groups())) if match else None
