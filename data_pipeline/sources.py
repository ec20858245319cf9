"""Finds the objects under a directory: mesh files, archives of them, and the renders of TRELLIS or Hunyuan3D."""

import csv
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from axolotl_jax.data_pipeline.archives import (
    ARCHIVE_SUFFIXES,
    BLENDER_SUFFIXES,
    OBJECT_SUFFIXES,
    extract_archive,
    extract_archive_atomically,
)
from axolotl_jax.data_pipeline.prerendered import HUNYUAN_DIRECTORY_NAME, MESH_FILE_NAME
from axolotl_jax.data_pipeline.staging import compute_cache_key
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.mesh_reader import MESH_SUFFIXES
from axolotl_jax.io.nerfstudio import TRANSFORMS_FILE_NAME

TRELLIS_METADATA_NAME = "metadata.csv"


@dataclass(frozen=True)
class MeshSource:
    """The location of one object."""

    name: str
    """The object's path relative to the input directory."""
    path: Path
    """A mesh file, a render directory, or the archive that contains `member`."""
    member: str = ""
    """The object's path within the archive `path`, if it is not extracted."""
    is_prerendered: bool = False
    """Whether `path` is a render directory."""
    archive_stat_hash: str = ""
    """The stat hash of the archive from which the file was extracted, which is used instead of the file's own."""

    @contextmanager
    def open(self) -> Iterator[Path]:
        """Yields a path to the object that is valid within the block, extracting `member` if necessary.

        The `path` of an `InputError` in the block is made relative to the object, because callers report `name`.
        """
        with tempfile.TemporaryDirectory(prefix="axolotl-") as temporary_directory:
            path = Path(temporary_directory, self.member) if self.member else self.path
            try:
                if self.member:
                    extract_archive(self.path, Path(temporary_directory), self._is_possible_dependency)
                    if not os.path.exists(path):  # noqa: PTH110 (unlike pathlib, it accepts any name)
                        raise InputError(f"is not in the archive {self.path.name}")
                yield path
            except InputError as error:
                if error.path is None or not Path(error.path).is_relative_to(path):
                    raise
                relative_path = None if Path(error.path) == path else Path(error.path).relative_to(path)
                raise type(error)(error.reason, path=relative_path, parameter=error.parameter) from error

    @property
    def needs_blender(self) -> bool:
        """Whether only Blender reads this format."""
        return not self.is_prerendered and self.name.lower().endswith(BLENDER_SUFFIXES)

    @property
    def unsupported_reason(self) -> str:
        """The reason why this format cannot be read, or the empty string if it can."""
        if self.needs_blender:
            return "only Blender reads this format; convert it with `axolotl to-glb`"
        if self.is_prerendered or self.name.lower().endswith(MESH_SUFFIXES):
            return ""
        return "this format is not supported; convert it to GLB"

    def compute_stat_hash(self, asset_names: Iterable[str] = ()) -> str:
        """Returns a hash of the size, mtime and ctime of the file and of `asset_names`, without reading them."""
        if self.archive_stat_hash:
            return self.archive_stat_hash
        if self.is_prerendered:
            dependencies = sorted(self.path.iterdir())
        else:
            dependencies = [self.path.parent / name for name in asset_names]
        stats = [path.stat() for path in (self.path, *dependencies) if path.exists()]
        return compute_cache_key([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])

    def _is_possible_dependency(self, member_name: str) -> bool:
        """Returns whether to extract `member_name`. An archive can hold thousands of objects, each opened singly."""
        if member_name == self.member:
            return True
        is_in_scope = self.needs_blender or Path(member_name).is_relative_to(Path(self.member).parent)
        return is_in_scope and not member_name.lower().endswith(MESH_SUFFIXES + BLENDER_SUFFIXES)


def find_mesh_sources(
    input_path: Path, unpack_directory: Path, should_unpack: Callable[[MeshSource], bool] = lambda _: True
) -> tuple[list[MeshSource], list[dict[str, str]]]:
    """Finds the objects under `input_path`, including those in archives.

    Args:
        input_path: A mesh file, an archive or a directory.
        unpack_directory: Receives the contents of the archives. One that is already there is not extracted again.
        should_unpack: Selects the archives to extract.

    Returns:
        `(sources, skipped)`: the objects sorted by name, and the `file` and `reason` of each unreadable archive.
    """
    if not input_path.exists():
        raise InputError("no such file or directory", path=input_path)
    input_path = input_path.absolute()
    sources = list(_walk_sources(input_path, "")) if input_path.is_dir() else [MeshSource(input_path.name, input_path)]
    skipped = []
    archives = [source for source in sources if _is_archive(source) and should_unpack(source)]
    for archive in archives:
        stat_hash = compute_cache_key(archive.name, archive.compute_stat_hash())
        directory = unpack_directory / stat_hash
        try:
            if not directory.exists():
                with archive.open() as archive_path:
                    extract_archive_atomically(archive_path, directory)
            members = _walk_sources(directory, f"{archive.name}/")
            sources += (replace(member, archive_stat_hash=stat_hash) for member in members)
        except InputError as error:
            skipped.append({"file": archive.name, "reason": str(error)})
    for source in sources:
        if source.archive_stat_hash and _is_archive(source):
            skipped.append({"file": source.name, "reason": "nested archives are not supported; extract it first"})
    sources_by_name = {
        source.name: source
        for source in sources
        if source.is_prerendered or source.name.lower().endswith(OBJECT_SUFFIXES)
    }
    return [sources_by_name[name] for name in sorted(sources_by_name)], skipped


def make_no_usable_mesh_error(input_path: Path, skipped: list[dict[str, str]]) -> InputError:
    """Returns the error for an `input_path` without usable objects, which quotes the first reason in `skipped`."""
    if not skipped:
        return InputError(f"contains no mesh files ({', '.join(MESH_SUFFIXES)})", path=input_path)
    return InputError(f"no mesh could be used; {skipped[0]['file']}: {skipped[0]['reason']}", path=input_path)


def _is_archive(source: MeshSource) -> bool:
    return source.name.lower().endswith(ARCHIVE_SUFFIXES)


def _is_render_directory(directory: Path) -> bool:
    return all((directory / name).is_file() for name in (TRANSFORMS_FILE_NAME, MESH_FILE_NAME, "000.png"))


def _walk_sources(root: Path, name_prefix: str) -> Iterator[MeshSource]:
    """Yields every file and render directory under `root`, named by `name_prefix` and its relative path.

    Hidden files are excluded, because macOS adds one with the same suffix next to each file that it copies.
    """

    def raise_error(error: OSError) -> None:
        raise error  # Ignoring an unreadable directory would remove its objects from the dataset.

    visited = set()
    for parent, subdirectory_names, file_names in os.walk(root, onerror=raise_error, followlinks=True):
        directory = Path(parent)
        visited.add(directory.resolve())
        prefix = name_prefix + "".join(f"{component}/" for component in directory.relative_to(root).parts)

        is_hunyuan_object = HUNYUAN_DIRECTORY_NAME in subdirectory_names
        render_directory = directory / HUNYUAN_DIRECTORY_NAME if is_hunyuan_object else directory
        if _is_render_directory(render_directory):
            yield MeshSource(prefix.rstrip("/") or directory.resolve().name, render_directory, is_prerendered=True)
            subdirectory_names.clear()
            continue

        if TRELLIS_METADATA_NAME in file_names and {"raw", "renders"} & set(subdirectory_names):
            local_paths = _read_trellis_metadata(directory)
            if local_paths:
                yield from _iter_trellis_sources(directory, prefix, local_paths)
                subdirectory_names.clear()
                continue

        subdirectory_names[:] = sorted(
            name
            for name in subdirectory_names
            if not name.startswith(".") and name != "lost+found" and (directory / name).resolve() not in visited
        )
        yield from (MeshSource(prefix + name, directory / name) for name in file_names if not name.startswith("."))


def _read_trellis_metadata(directory: Path) -> dict[str, str]:
    """Returns the download path of each object by its SHA-256. The path is empty if it was not downloaded."""
    path = directory / TRELLIS_METADATA_NAME
    with wrap_read_errors(path, "a table"), path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return {row["sha256"]: row.get("local_path") or "" for row in rows if row.get("sha256")}


def _iter_trellis_sources(directory: Path, name_prefix: str, local_paths: dict[str, str]) -> Iterator[MeshSource]:
    """Yields each object's renders if they exist, and otherwise its downloaded file. Both are named after the file."""
    for digest, local_path in local_paths.items():
        relative_path = Path(local_path.replace("\\", "/"))
        if any(path.is_absolute() or ".." in path.parts for path in (relative_path, Path(digest))):
            raise InputError(
                f"{directory / TRELLIS_METADATA_NAME}: the row with sha256 '{digest}' and local_path '{local_path}' "
                "points outside its directory"
            )
        name = name_prefix + (relative_path.as_posix() if local_path else f"renders/{digest}")
        render_directory = directory / "renders" / digest
        if _is_render_directory(render_directory):
            yield MeshSource(name, render_directory, is_prerendered=True)
        elif local_path:
            # An object from GitHub is a member of its repository's ZIP archive.
            archive = next((parent for parent in relative_path.parents if (directory / parent).is_file()), None)
            if archive:
                yield MeshSource(name, directory / archive, relative_path.relative_to(archive).as_posix())
            else:
                yield MeshSource(name, directory / relative_path)
