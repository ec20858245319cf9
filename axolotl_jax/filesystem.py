"""Atomic writes and versioned JSON, on a local disk or in Google Cloud Storage (GCS).

An output appears completely or not at all, and never overwrites a file that another program wrote. Each output
directory has a manifest that lists its files and its `output_type`, such as "model".
"""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from axolotl_jax.errors import InputError, NoSpaceError, require_extra, wrap_read_errors

# The manifest lists the files that were written to an output directory, so that a later run replaces only those.
OUTPUT_MANIFEST_NAME = ".axolotl-files"
TEMPORARY_DIRECTORY_PREFIX = ".partial-"
STORAGE_ERROR_NUMBERS = (errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOSPC, errno.EROFS)


def parse_path(text: str) -> Path:
    """Returns `text` as a local path or, for a `gs://` URL, as a GCS path with the same methods."""
    if "://" not in text:
        return Path(text)
    if not text.startswith("gs://"):
        raise InputError(f"{text}: only gs:// URLs are supported; mount any other storage as a local directory")
    with require_extra("gcs"):
        import gcsfs  # noqa: F401 (epath's backend)

        from axolotl_jax.gcs_path import GcsPath
    return cast(Path, GcsPath(text))


def is_gcs_path(path: Path) -> bool:
    """Returns whether `path`, a result of `parse_path`, is in a GCS bucket."""
    return str(path).startswith("gs://")


def get_cache_directory() -> Path:
    """Returns this package's directory under `$XDG_CACHE_HOME`, or under `~/.cache` if that is unset."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "axolotl-jax")


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Returns the content of the JSON file `path`, whose `format_version` must not exceed `max_version`."""
    with wrap_read_errors(path, "JSON"):
        content = json.loads(path.read_bytes())
        if content["format_version"] > max_version:
            raise InputError(
                f"format version {content['format_version']} is newer than this release reads ({max_version}); "
                "upgrade axolotl-jax"
            )
    return content


def write_json(path: Path, content: Any) -> None:
    """Writes `content` to `path` atomically, as strict JSON (no NaN or infinity)."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yields a local temporary path, which is moved to `path` if the block succeeds."""
    if path.is_dir():
        raise InputError("is a directory, expected a file path", path=path)
    with _attribute_write_errors_to(path), _make_temporary_directory(path) as temporary_directory:
        temporary_path = temporary_directory / path.name
        yield temporary_path
        if is_gcs_path(path):  # A GCS upload is atomic.
            path.write_bytes(temporary_path.read_bytes())
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(path)


@contextmanager
def write_directory_atomically(path: Path, output_type: str) -> Iterator[Path]:
    """Yields a temporary directory, whose files are moved to the directory `path` if the block succeeds.

    They replace a previous output of the same `output_type`. Other files in `path` are left unchanged.
    """
    path = path.resolve()
    check_output_directory(path, output_type)
    with (
        _attribute_write_errors_to(path),
        _make_temporary_directory(path / OUTPUT_MANIFEST_NAME) as temporary_directory,
    ):
        yield temporary_directory
        relative_paths = sorted(
            file.relative_to(temporary_directory) for file in temporary_directory.rglob("*") if file.is_file()
        )
        if not path.exists():
            _write_output_manifest(temporary_directory, output_type, relative_paths)
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_directory.rename(path)
            return
        move_into_directory(path, output_type, {name: temporary_directory / name for name in relative_paths})


def copy_directory(source: Path, destination: Path, output_type: str) -> None:
    """Copies the files of the local directory `source` to `destination`, as an output of `output_type`."""
    if is_gcs_path(destination):
        for file in source.rglob("*"):
            if file.is_file():
                (destination / file.relative_to(source)).write_bytes(file.read_bytes())
        return
    with write_directory_atomically(destination, output_type) as temporary_directory:
        shutil.copytree(source, temporary_directory, copy_function=shutil.copyfile, dirs_exist_ok=True)


def move_into_directory(directory: Path, output_type: str, sources: Mapping[Path, Path]) -> None:
    """Replaces the output in `directory` by renaming files into it. If interrupted, the same call completes it.

    Args:
        directory: The output directory.
        output_type: The type to record in the manifest. A previous output must have the same type.
        sources: The current path of each file, keyed by its destination relative to `directory`.
    """
    previous_names = check_output_directory(directory, output_type, sources)
    _write_output_manifest(directory, output_type, [*previous_names, *sources])
    for name, source in sources.items():
        if source.exists():
            destination = directory / name
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.replace(destination)
    for name in previous_names - sources.keys():
        (directory / name).unlink(missing_ok=True)
    _write_output_manifest(directory, output_type, list(sources))


def check_output_directory(directory: Path, output_type: str, names: Iterable[str | Path] = ()) -> set[Path]:
    """Checks that an output of `output_type`, with the relative file paths `names`, can be written to `directory`.

    Returns:
        The relative paths of the previous output's files, which may be replaced.

    Raises:
        InputError: If `directory` is a file or contains another type of output, or if one of `names` exists and is
            not listed in the manifest.
    """
    previous_names = _read_output_manifest(directory, output_type)
    for name in map(Path, names):
        if (directory / name).exists() and name not in previous_names:
            raise InputError(
                f"refusing to overwrite {directory / name}: it is not listed in {directory / OUTPUT_MANIFEST_NAME}"
            )
    return previous_names


def list_output_files(directory: Path) -> list[Path]:
    """Returns the files of the previous output in `directory`, of any type, which the next output replaces."""
    return [directory / name for name in _read_output_manifest(directory, None)]


def check_disk_space(path: Path, required_bytes: int) -> None:
    """Raises `NoSpaceError` if the disk of `path` has less than `required_bytes` free."""
    free_bytes = shutil.disk_usage(_find_existing_parent(path)).free
    if required_bytes > free_bytes:
        raise NoSpaceError(
            f"{path}: needs {required_bytes / 1e9:.3g} GB of disk space, and {free_bytes / 1e9:.3g} GB is free"
        )


def is_storage_error(error: BaseException | None) -> bool:
    """Returns whether `error` reports a full, failing or read-only disk, or a limit on the size of files."""
    return isinstance(error, OSError) and error.errno in STORAGE_ERROR_NUMBERS


def _read_output_manifest(directory: Path, output_type: str | None) -> set[Path]:
    """Returns the relative paths that the manifest of `directory` lists, except any that resolve outside it."""
    if directory.is_file():
        raise InputError("is a file, expected a directory", path=directory)
    manifest_path = directory / OUTPUT_MANIFEST_NAME
    if not manifest_path.exists():
        return set()
    with wrap_read_errors(manifest_path, "JSON"):
        manifest = json.loads(manifest_path.read_bytes())
        existing_type = manifest["kind"]
        names = {Path(name) for name in manifest["files"]}
    if output_type not in (existing_type, None):
        raise InputError(
            f"already contains an output of type '{existing_type}', expected '{output_type}'; choose another directory",
            path=directory,
        )
    return {name for name in names if (directory / name).resolve().is_relative_to(directory.resolve())}


def _write_output_manifest(directory: Path, output_type: str, names: list[Path]) -> None:
    write_json(directory / OUTPUT_MANIFEST_NAME, {"kind": output_type, "files": [name.as_posix() for name in names]})


@contextmanager
def _attribute_write_errors_to(path: Path) -> Iterator[None]:
    """Makes an `OSError` in the block name `path`, if it names a temporary file or, like a failed write(2), no file."""
    try:
        yield
    except OSError as error:
        names_temporary_file = TEMPORARY_DIRECTORY_PREFIX in str(error.filename)
        if names_temporary_file or (is_storage_error(error) and error.filename is None):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def _make_temporary_directory(destination: Path) -> Iterator[Path]:
    """Yields a temporary directory on the file system of `destination`, so that the final move is a rename."""
    parent = None if is_gcs_path(destination) else _find_existing_parent(destination)
    # After a failed write, a library's threads may still create files here, which must not hide that failure.
    with tempfile.TemporaryDirectory(
        prefix=TEMPORARY_DIRECTORY_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as private_directory:
        # `TemporaryDirectory` has mode 0700. The output needs a directory with the default permissions.
        directory = Path(private_directory, "output")
        directory.mkdir()
        yield directory


def _find_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.resolve().parents if parent.exists())
