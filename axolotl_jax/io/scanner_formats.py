"""Reads the point cloud formats of scanners and of PCL: LAS, LAZ, E57 and PCD. Sizes are checked before decoding."""

import io
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError, require_extra, wrap_read_errors
from axolotl_jax.io.capture import check_point_count
from axolotl_jax.memory import check_memory

# The fields of a LAS header at byte 96: the offset of the points, and the number of variable-length records.
LAS_HEADER = struct.Struct("<96x2I")
LAS_MIN_RECORD_BYTES = 54
LAS_CHUNK_BYTES = 2**25
# LASzip 1.x wrote points without chunks, which the decoder does not support.
UNCHUNKED_LAZ_COMPRESSOR = b"\x01\x00"
PCD_DATA_LINE_PATTERN = re.compile(rb"^DATA[ \t]+(\w+)[ \t]*\r?\n", re.MULTILINE)
MAX_PCD_HEADER_BYTES = 65536
MAX_PCD_COLUMN_COUNT = 10_000
# The decoded chunks and their concatenation, in float64.
BYTES_PER_POINT = 48


def check_declared_count(point_count: int, bytes_per_point: int = BYTES_PER_POINT) -> None:
    """Raises `InputError` if a header's `point_count` exceeds the limit, or would not fit in memory."""
    check_point_count(point_count)
    check_memory(point_count * bytes_per_point, f"reading {point_count:,} points")


def check_not_truncated(actual_count: int, expected_count: int) -> None:
    """Raises `InputError` if a file has fewer points than its header declares."""
    if actual_count < expected_count:
        raise InputError(f"the file is truncated: it has {actual_count:,} points, expected {expected_count:,}")


def read_las(path: Path) -> Points:
    """Returns the points of the LAS or LAZ file at `path`."""
    import laspy

    with wrap_read_errors(path, "LAS"), path.open("rb") as file:
        data_offset, record_count = LAS_HEADER.unpack(file.read(LAS_HEADER.size))
    if not record_count * LAS_MIN_RECORD_BYTES <= data_offset <= path.stat().st_size:
        raise InputError(
            f"the LAS header is corrupt or truncated: it declares {record_count:,} variable-length records "
            f"in {data_offset:,} bytes, and the file has {path.stat().st_size:,}"
        )
    with wrap_read_errors(path, "LAS"), laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as file:
        header = file.header
        check_declared_count(header.point_count)
        for record in header.vlrs.get("LasZipVlr") if header.are_points_compressed else ():
            _check_laz_chunks(path, record.record_data, data_offset, header.point_count)
        chunk_iterator = file.chunk_iterator(LAS_CHUNK_BYTES // header.point_format.size)
        chunks = [np.column_stack([chunk.x, chunk.y, chunk.z]) for chunk in chunk_iterator]
    points = np.concatenate([np.zeros((0, 3)), *chunks])
    check_not_truncated(len(points), header.point_count)
    return points


def _check_laz_chunks(path: Path, laszip_record: bytes, data_offset: int, point_count: int) -> None:
    """Raises `InputError` for a LAZ file whose chunks would make the decoder panic or abort the process."""
    if laszip_record.startswith(UNCHUNKED_LAZ_COMPRESSOR):
        raise InputError("LAZ without chunks, as LASzip 1.x wrote it, is not supported; convert it to LAS")
    with path.open("rb") as file:
        file.seek(data_offset)
        table_offset = int.from_bytes(file.read(8), "little", signed=True)
        if table_offset <= data_offset:  # A writer that cannot seek stores the offset at the end.
            file.seek(-8, io.SEEK_END)
            table_offset = int.from_bytes(file.read(8), "little", signed=True)
        if not data_offset < table_offset <= path.stat().st_size - 8:
            raise InputError(f"the file is truncated or corrupt: its chunk table is at byte {table_offset:,}")
        file.seek(table_offset + 4)
        chunk_count = int.from_bytes(file.read(4), "little")
    if chunk_count > point_count + 1:
        raise InputError(f"its chunk table is corrupt: it lists {chunk_count:,} chunks for {point_count:,} points")


def read_e57(path: Path) -> Points:
    """Returns the valid points of all scans of the E57 file at `path`, each transformed by its pose."""
    with require_extra("e57"):
        import pye57

    with wrap_read_errors(path, "E57"):
        # pye57's own error handling fails on a file that cannot be opened, and hides the cause.
        pye57.libe57.ImageFile(str(path), "r").close()
        with pye57.E57(str(path)) as file:
            scan_indices = range(file.scan_count)
            check_declared_count(sum(file.get_header(index).point_count for index in scan_indices), 2 * BYTES_PER_POINT)
            scans = [file.read_scan(index, ignore_missing_fields=True) for index in scan_indices]
    scan_points = [np.column_stack([scan[f"cartesian{axis}"] for axis in "XYZ"]) for scan in scans]
    return np.concatenate([np.zeros((0, 3)), *scan_points])


def read_pcd(path: Path) -> Points:
    """Returns the points of the PCD file at `path`, of any version and encoding."""
    from pypcd4 import PointCloud

    content = path.read_bytes()
    data_line = PCD_DATA_LINE_PATTERN.search(content, 0, MAX_PCD_HEADER_BYTES)
    if data_line is None:
        raise InputError(f"not a PCD file: its first {MAX_PCD_HEADER_BYTES:,} bytes have no DATA line")
    encoding = data_line[1].decode().lower()
    header = _parse_pcd_header(content[: data_line.start()])
    body = content[data_line.end() :]
    with wrap_read_errors(path, "PCD"):
        point_count = int(header["POINTS"][0])
        counts = [int(count) for count in header["COUNT"]]
        row_bytes = sum(int(size) * count for size, count in zip(header["SIZE"], counts, strict=True))
        decompressed_bytes = struct.unpack_from("<2I", body)[1] if encoding == "binary_compressed" else 0
    if sum(map(abs, counts)) > MAX_PCD_COLUMN_COUNT:
        raise InputError(f"its {sum(counts):,} columns exceed the limit of {MAX_PCD_COLUMN_COUNT:,}")
    check_declared_count(point_count, BYTES_PER_POINT + 2 * row_bytes)
    if encoding == "ascii":
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    elif encoding == "binary":
        check_not_truncated(len(body) // max(row_bytes, 1), point_count)
    elif decompressed_bytes != point_count * row_bytes:
        raise InputError(f"its data has {decompressed_bytes:,} bytes, expected {point_count * row_bytes:,}")

    # pypcd4 accepts only a complete header of version 0.7.
    lines = [f"{key} {' '.join(values)}" for key, values in header.items()]
    normalized_header = "\n".join(["VERSION 0.7", *lines, f"DATA {encoding}\n"])
    normalized_file: Any = io.BytesIO(normalized_header.encode() + body)
    with wrap_read_errors(path, "PCD"):
        table = np.atleast_1d(PointCloud.from_fileobj(normalized_file).pc_data)
        points = np.stack([table[axis] for axis in "xyz"], 1, dtype=np.float64)
    check_not_truncated(len(points), point_count)
    return points


def _parse_pcd_header(content: bytes) -> dict[str, list[str]]:
    """Returns the entries of a PCD header that describe its table, with PCL's defaults for those that are missing."""
    token_lists = (line.split() for line in content.decode("utf-8-sig", "replace").splitlines())
    entries = {tokens[0].upper(): tokens[1:] for tokens in token_lists if len(tokens) > 1}
    field_names = [name.lower() for name in entries.get("FIELDS", entries.get("COLUMNS", []))]
    if not set("xyz") <= set(field_names):
        raise InputError(f"its FIELDS must include x, y and z, got {' '.join(field_names):.80}")
    if "POINTS" not in entries:
        raise InputError("its header has no POINTS line")
    return {
        "FIELDS": field_names,
        "SIZE": entries.get("SIZE", ["4"] * len(field_names)),
        "TYPE": entries.get("TYPE", ["F"] * len(field_names)),
        "COUNT": entries.get("COUNT", ["1"] * len(field_names)),
        "WIDTH": entries["POINTS"],
        "POINTS": entries["POINTS"],
    }
