"""Parses the header of a PLY file."""

from typing import BinaryIO, NamedTuple

import numpy as np

from axolotl_jax.errors import InputError

MAX_HEADER_LINE_COUNT = 10_000
MAX_HEADER_LINE_BYTES = 4096
PLY_DTYPES = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4",
    "int8": "i1", "uint8": "u1", "int16": "i2", "uint16": "u2", "int32": "i4", "uint32": "u4",
    "int64": "i8", "uint64": "u8", "float": "f4", "double": "f8", "float16": "f2", "float32": "f4", "float64": "f8",
}  # fmt: skip
PLY_ENCODINGS = ("ascii", "binary_little_endian", "binary_big_endian")


class PlyProperty(NamedTuple):
    """One column of an element. `length_dtype` is the type of a list's length prefix, and None for a scalar."""

    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None = None


class PlyElement(NamedTuple):
    """One table of a PLY file, such as "vertex" or "face"."""

    name: str
    row_count: int
    properties: list[PlyProperty]

    @property
    def min_row_bytes(self) -> int:
        """The size of a binary row whose lists are empty."""
        return sum((column.length_dtype or column.dtype).itemsize for column in self.properties)


class PlyHeader(NamedTuple):
    """The header of a PLY file. `texture_names` come from MeshLab's `comment TextureFile` lines."""

    encoding: str
    elements: list[PlyElement]
    texture_names: list[str]

    def get_row_count(self, element_name: str) -> int:
        """Returns the number of rows of the element `element_name`, or 0 if there is none."""
        return sum(element.row_count for element in self.elements if element.name == element_name)


def read_ply_header(file: BinaryIO) -> PlyHeader:
    """Returns the header of the PLY `file`, and leaves `file` positioned at the start of the data."""
    if b"ply" not in file.readline(MAX_HEADER_LINE_BYTES).lower():
        raise InputError("not a PLY file: its first line is not 'ply'")
    encoding = ""
    elements: list[PlyElement] = []
    texture_names: list[str] = []
    for _ in range(MAX_HEADER_LINE_COUNT):
        line = file.readline(MAX_HEADER_LINE_BYTES).decode(errors="replace")
        byte_order = ">" if encoding == "binary_big_endian" else "<"
        match line.split():
            case ["end_header"] if encoding:
                return PlyHeader(encoding, elements, texture_names)
            case ["format", name, *_] if name.lower() in PLY_ENCODINGS:
                encoding = name.lower()
            case ["element", name, count] if count.isdecimal():
                elements.append(PlyElement(name, int(count), []))
            case ["property", item_type, name] if elements and item_type in PLY_DTYPES:
                elements[-1].properties.append(PlyProperty(name, np.dtype(byte_order + PLY_DTYPES[item_type])))
            case ["property", "list", length_type, item_type, name] if (
                elements and {length_type, item_type} <= PLY_DTYPES.keys()
            ):
                dtypes = (np.dtype(byte_order + PLY_DTYPES[type_name]) for type_name in (item_type, length_type))
                elements[-1].properties.append(PlyProperty(name, *dtypes))
            case ["end_header" | "format" | "element" | "property", *_]:
                raise InputError(f"the PLY header has an invalid line: {line.strip()!r:.80}")
            case [_, keyword, _, *_] if keyword.lower() == "texturefile":
                texture_names.append(line.partition(keyword)[2].strip())
    raise InputError(f"the PLY header is truncated: no end_header in its first {MAX_HEADER_LINE_COUNT:,} lines")
