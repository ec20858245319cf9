"""Extracts ZIP and TAR archives of meshes. Each member is checked before any of its data is written."""

import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.filesystem import check_disk_space, is_storage_error
from axolotl_jax.io.mesh_reader import MESH_SUFFIXES

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
BLENDER_SUFFIXES = (".abc", ".blend", ".dae", ".fbx", ".usd", ".usda", ".usdc", ".usdz")
UNSUPPORTED_SUFFIXES = (".3ds", ".3mf")
OBJECT_SUFFIXES = MESH_SUFFIXES + BLENDER_SUFFIXES + UNSUPPORTED_SUFFIXES
ASSET_SUFFIXES = (
    ".bin", ".bmp", ".csv", ".dds", ".exr", ".hdr", ".jpeg", ".jpg", ".json", ".ktx2", ".mtl", ".png", ".tga", ".tif",
    ".tiff", ".webp",
)  # fmt: skip
# A mesh can reference a file with any suffix, so only large members of an unknown type are left out.
MAX_UNKNOWN_MEMBER_BYTES = 16 * 2**20
# The extracted size may be the larger of these two limits. ASCII meshes compress by a factor of about 5 to 30.
MAX_COMPRESSION_RATIO = 100
MIN_EXTRACTION_LIMIT_BYTES = 256 * 2**20


def extract_archive_atomically(archive_path: Path, output_directory: Path) -> None:
    """Extracts `archive_path` to `output_directory`, which exists afterward only if the extraction succeeded."""
    partial_directory = output_directory.with_suffix(".partial")
    shutil.rmtree(partial_directory, ignore_errors=True)
    partial_directory.mkdir(parents=True)
    try:
        extract_archive(archive_path, partial_directory)
        partial_directory.rename(output_directory)
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)


def extract_archive(archive_path: Path, output_directory: Path, should_extract: Callable[[str], bool] = bool) -> None:
    """Extracts the meshes and possible assets whose names satisfy `should_extract`, confined to `output_directory`.

    Raises:
        InputError: The archive is corrupt, or would expand by more than `MAX_COMPRESSION_RATIO`.
        OSError: The members could not be written. That is no fault of the archive, so callers must not skip it.
    """

    def is_selected(name: str, byte_count: int) -> bool:
        has_known_type = name.lower().endswith(OBJECT_SUFFIXES + ASSET_SUFFIXES + ARCHIVE_SUFFIXES)
        return should_extract(name) and (has_known_type or byte_count <= MAX_UNKNOWN_MEMBER_BYTES)

    extract_members = _extract_zip if archive_path.suffix.lower() == ".zip" else _extract_tar
    extract_members(archive_path, output_directory, is_selected)


def _extract_zip(archive_path: Path, output_directory: Path, is_selected: Callable[[str, int], bool]) -> None:
    with _wrap_archive_errors(archive_path):
        zip_file = zipfile.ZipFile(archive_path)
    with zip_file:
        members = [member for member in zip_file.infolist() if is_selected(member.filename, member.file_size)]
        if not any(member.filename.lower().endswith(OBJECT_SUFFIXES + ARCHIVE_SUFFIXES) for member in members):
            return
        byte_count = sum(member.file_size for member in members)
        _check_extracted_size(archive_path, output_directory, byte_count, byte_count)
        with _wrap_archive_errors(archive_path):
            zip_file.extractall(output_directory, members)


def _extract_tar(archive_path: Path, output_directory: Path, is_selected: Callable[[str, int], bool]) -> None:
    """A TAR archive has no index, so each member is checked when its header is reached."""
    with _wrap_archive_errors(archive_path):
        tar_file = tarfile.TarFile.open(archive_path)
    with tar_file:
        members = iter(tar_file)
        total_bytes = 0
        while True:
            with _wrap_archive_errors(archive_path):
                member = next(members, None)
            if member is None:
                return
            if is_selected(member.name, member.size):
                total_bytes += member.size
                _check_extracted_size(archive_path, output_directory, total_bytes, member.size)
                with _wrap_archive_errors(archive_path):
                    tar_file.extract(member, output_directory, filter="data")


def _check_extracted_size(archive_path: Path, output_directory: Path, total_bytes: int, pending_bytes: int) -> None:
    """Checks the archive's `total_bytes` against the compression limit, and `pending_bytes` against the free space."""
    archive_bytes = archive_path.stat().st_size
    if total_bytes > max(MAX_COMPRESSION_RATIO * archive_bytes, MIN_EXTRACTION_LIMIT_BYTES):
        raise InputError(
            f"would expand from {archive_bytes / 1e6:.3g} MB to {total_bytes / 1e6:,.0f} MB or more, which exceeds the "
            f"limit of {MAX_COMPRESSION_RATIO} times its size; if that is expected, extract it first",
            path=archive_path,
        )
    try:
        check_disk_space(output_directory, pending_bytes)
    except InputError as error:
        raise OSError(f"{archive_path}: cannot be extracted to {error}") from error


@contextmanager
def _wrap_archive_errors(archive_path: Path) -> Iterator[None]:
    """Like `wrap_read_errors`, except that a failed write remains an `OSError`."""
    try:
        with wrap_read_errors(archive_path, "an archive"):
            yield
    except InputError as error:
        if is_storage_error(error.__cause__):
            raise OSError(f"{archive_path}: cannot be extracted: {error.__cause__}") from error
        raise
