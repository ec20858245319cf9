"""Test sets: objects with their categories. Toys4K and OmniObject3D are read in their released directory layouts."""

import posixpath
import re
import shutil
import tempfile
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from axolotl_jax.data_pipeline.blender import convert_source_to_glb
from axolotl_jax.data_pipeline.labels import read_category_labels
from axolotl_jax.data_pipeline.prerendered import read_upright_mesh
from axolotl_jax.data_pipeline.sources import MeshSource, find_mesh_sources, make_no_usable_mesh_error
from axolotl_jax.data_pipeline.workers import ResourceLimits, manage_worker_pool, run_in_subprocess
from axolotl_jax.geometry.frames import Frame, make_upright_rotation
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.mesh.textured_mesh import TexturedMesh

# Toys4K and OmniObject3D have a directory for each category, with a subdirectory such as `teddy_bear_007` per object.
RELEASED_LAYOUT_PATTERN = re.compile(
    r"(?:^|/)(?P<category>[^/]+?)(?:\.tar\.gz)?/(?P<object>(?P=category)_\d+)/"
    r"(?:Scan/Scan\.obj|mesh\.obj|(?P=object)\.blend(?:\.glb)?)$"
)
# Toys4K has each object as a .blend file with colors and as an OBJ file without. The highest priority is used.
FORMAT_PRIORITIES = {".obj": 0, ".blend": 1, ".glb": 2}
ASSET_SUFFIXES = (".bin", ".mtl", ".jpg", ".png")

# A file that is excluded from a sweep, with the keys `file` and `reason`.
type SkippedFile = dict[str, str]


@dataclass(frozen=True)
class EvalObject:
    """One object of a test set.

    Attributes:
        source: The mesh file.
        key: The object's relative path, without a suffix, in directories of exported inputs and predictions.
        category: The category name, or an empty string.
    """

    source: MeshSource
    key: str
    category: str

    @property
    def name(self) -> str:
        """The path of the mesh file relative to the test set."""
        return self.source.name

    def compute_seed(self, mesh: TexturedMesh) -> list[int]:
        """Returns the seed entropy of this object, which does not depend on the directory of the test set.

        The face count of `mesh` distinguishes files with the same name, such as model.obj. An object of Toys4K or
        OmniObject3D has the same seed in every file format.
        """
        if RELEASED_LAYOUT_PATTERN.search(self.name):
            return [zlib.crc32(_get_object_key(self.source).encode(errors="replace")), 0]
        return [zlib.crc32(Path(self.name).stem.encode(errors="replace")), len(mesh.triangles)]

    def load_mesh(self, up: str) -> TexturedMesh:
        """Returns the mesh in its model frame, rotated so that the file's axis `up` points along +y."""
        if self.source.needs_blender:
            with tempfile.TemporaryDirectory(prefix="axolotl-") as temporary_directory:
                glb_path = Path(temporary_directory, "object.glb")
                run_in_subprocess(ResourceLimits(), convert_source_to_glb, "blender", self.source, glb_path)
                mesh = read_mesh(glb_path)
        else:
            with self.source.open() as path:
                mesh = read_upright_mesh(path) if self.source.is_prerendered else read_mesh(path)
        upright_triangles = Frame(rotation=make_upright_rotation(up)).to_model(mesh.triangles)
        normalized_mesh, _ = replace(mesh, triangles=upright_triangles).normalize_to_model_frame()
        return normalized_mesh


@dataclass(frozen=True)
class EvalSet:
    """The usable `objects` of the test set at `path`, and the files that were `skipped`."""

    path: Path
    objects: list[EvalObject]
    skipped: list[SkippedFile]


@contextmanager
def open_eval_set(path: Path, labels_path: Path | None = None) -> Iterator[EvalSet]:
    """Yields the test set at `path`. Archives remain unpacked until the context exits.

    Args:
        path: A mesh file, an archive or a directory of them.
        labels_path: A table of category labels, which replaces the categories inferred from directory names.
    """
    with tempfile.TemporaryDirectory(prefix="axolotl-") as temporary_directory, manage_worker_pool():
        scan_directory = _find_scan_directory(path)
        unpacked_archive_names = _find_unpacked_archives(scan_directory)
        candidates, skipped = find_mesh_sources(
            scan_directory,
            Path(temporary_directory),
            should_unpack=lambda archive: archive.name not in unpacked_archive_names,
        )
        for archive_name in sorted(unpacked_archive_names):
            skipped.append({"file": archive_name, "reason": "the directory of the same name was read instead"})
        sources, unusable_files = _select_usable_sources(candidates)
        skipped += unusable_files
        if not sources:
            raise make_no_usable_mesh_error(path, skipped)

        names = [source.name for source in sources]
        if labels_path:
            categories = read_category_labels(labels_path, {name: name for name in names})
        else:
            categories = _infer_categories(names)
        keys = [_get_object_key(source) for source in sources]
        # Keys must also be unique on case-insensitive file systems.
        key_counts = Counter(key.casefold() for key in keys)
        objects = [
            EvalObject(source, key if key_counts[key.casefold()] == 1 else source.name, categories.get(source.name, ""))
            for source, key in zip(sources, keys, strict=True)
        ]
        yield EvalSet(path, objects, skipped)


def is_same_test_set(object_names: Collection[str], other_object_names: Collection[str]) -> bool:
    """Returns whether more than half of the smaller collection of object names is also in the other.

    Equality is not required, as a test set may grow or shrink. Its name is not used, as two sets may have the same.
    """
    common_count = len(set(object_names) & set(other_object_names))
    return 2 * common_count > min(len(object_names), len(other_object_names))


def compute_source_hash(source: MeshSource) -> str:
    """Returns a stat hash of the file of `source`, and of the asset files that have the same stem."""
    return source.compute_stat_hash(source.path.stem + suffix for suffix in ASSET_SUFFIXES)


def _find_scan_directory(path: Path) -> Path:
    """Returns OmniObject3D's directory of scans under `path`, or `path` itself for any other test set.

    This avoids searching the terabyte of renders, videos and point clouds that OmniObject3D has beside its scans.
    """
    for directory in (path / "raw_scans", path / "raw" / "raw_scans"):
        if any(directory.glob("*/*/Scan/Scan.obj")) or any(directory.glob("*.tar.gz")):
            return directory
    return path


def _find_unpacked_archives(directory: Path) -> set[str]:
    """Returns the names of the archives that OmniObject3D's download script has already unpacked in `directory`."""
    return {
        archive.name
        for archive in directory.glob("*.tar.gz")
        if any((directory / archive.name.removesuffix(".tar.gz")).glob("*/Scan/Scan.obj"))
    }


def _select_usable_sources(sources: list[MeshSource]) -> tuple[list[MeshSource], list[SkippedFile]]:
    """Returns the readable `sources`, with each Toys4K object in its preferred format only, and the skipped files."""

    def get_priority(source: MeshSource) -> int:
        return FORMAT_PRIORITIES[PurePosixPath(source.name).suffix]

    has_blender = bool(shutil.which("blender"))
    released_keys = {
        source.name: _get_object_key(source) for source in sources if RELEASED_LAYOUT_PATTERN.search(source.name)
    }
    skip_reasons = {
        source.name: "" if source.name in released_keys and has_blender else source.unsupported_reason
        for source in sources
    }
    released_sources = [source for source in sources if source.name in released_keys and not skip_reasons[source.name]]
    released_sources.sort(key=get_priority)
    preferred_sources = {released_keys[source.name]: source for source in released_sources}
    for source in released_sources:
        preferred_source = preferred_sources[released_keys[source.name]]
        if get_priority(source) < get_priority(preferred_source):
            skip_reasons[source.name] = f"is the same object as {preferred_source.name}"
    skipped = [{"file": name, "reason": reason} for name, reason in skip_reasons.items() if reason]
    return [source for source in sources if not skip_reasons[source.name]], skipped


def _get_object_key(source: MeshSource) -> str:
    """Returns `CATEGORY/OBJECT` for a released layout, and otherwise the name of `source` without its suffix."""
    if match := RELEASED_LAYOUT_PATTERN.search(source.name):
        return f"{match['category']}/{match['object']}"
    if source.is_prerendered:
        return source.name
    return str(PurePosixPath(source.name).with_suffix(""))


def _infer_categories(names: list[str]) -> dict[str, str]:
    """Maps each path in `names` to its category: the first directory below the common prefix of all paths.

    The categories are empty if each object has a directory of its own and all files have the same name.
    """
    directories = [PurePosixPath(name).parent for name in names]
    common_prefix = posixpath.commonpath(directories)
    top_directories = ["".join(directory.relative_to(common_prefix).parts[:1]) for directory in directories]
    file_names = {PurePosixPath(name).name for name in names}
    if len(set(top_directories)) == len(names) and len(file_names) == 1:
        top_directories = [""] * len(names)
    categories = {}
    for name, top_directory in zip(names, top_directories, strict=True):
        match = RELEASED_LAYOUT_PATTERN.search(name)
        categories[name] = unicodedata.normalize("NFC", match["category"] if match else top_directory)
    return categories
