"""Resolves the paths that capture and mesh files reference, which may have been written on another operating system."""

import glob
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from PIL import Image
from trimesh.resolvers import FilePathResolver

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.images import open_image

MAX_PATH_DEPTH = 32


class PathResolver:
    """Resolves the paths in a capture, accepting backslashes and any letter case. Directory listings are cached."""

    def __init__(self) -> None:
        self._listing_cache: dict[Path, dict[str, list[Path]]] = {}
        self._source_directories: dict[Path, PurePosixPath] = {}

    def find_first(self, directory: Path, names: Iterable[str]) -> Path | None:
        """Returns the path of the first of `names` that exists relative to `directory`, or None."""
        for name in names:
            if path := self._resolve_name(directory, name):
                return path
        return None

    def find_file(self, directories: Sequence[Path], name: str, optional_suffixes: Sequence[str] = ()) -> Path | None:
        """Returns the file `name` relative to the first of `directories` that has it, or None.

        `name` may omit one of `optional_suffixes`. If its directory does not exist, the capture was moved, and its
        leading components are dropped. If only the file does not exist, it was deleted, and no other is substituted.

        Raises:
            InputError: If dropping components makes the names of two files resolve to the same one.
        """
        reference = PurePosixPath(name.replace("\\", "/"))
        for directory in directories:
            for candidate in dict.fromkeys([reference, *list_path_suffixes(name)]):
                path = self.find_first(directory, (f"{candidate}{suffix}" for suffix in ("", *optional_suffixes)))
                if path and path.is_file():
                    source_directory = self._source_directories.setdefault(path, reference.parent)
                    if _normalize_name(str(source_directory)) != _normalize_name(str(reference.parent)):
                        raise InputError(f"the directories {source_directory} and {reference.parent} both match {path}")
                    return path
                is_subdirectory = candidate.parent.name and not candidate.is_absolute() and ".." not in candidate.parts
                if is_subdirectory and self.find_first(directory, [str(candidate.parent)]):
                    return None
        return None

    def require_file(self, directory: Path, name: str, optional_suffixes: Sequence[str] = ()) -> Path:
        """Returns the result of `find_file` for one `directory`, or raises `InputError` if there is no such file."""
        path = self.find_file([directory], name, optional_suffixes)
        if not path:
            raise InputError(f"references {name}, which does not exist in {directory}")
        return path

    def _resolve_name(self, directory: Path, name: str) -> Path | None:
        path = directory
        for component in Path(name.removeprefix("\ufeff").replace("\\", "/")).parts:
            if (path / component).exists():
                path /= component
                continue
            matches = self._list_directory(path).get(_normalize_name(component), [])
            if not matches:
                return None
            if len(matches) > 1:
                raise InputError(f"{name} is ambiguous: it matches {' and '.join(map(str, matches))}")
            path = matches[0]
        return path

    def _list_directory(self, directory: Path) -> dict[str, list[Path]]:
        """Returns the entries of `directory`, grouped by normalized name."""
        if directory not in self._listing_cache:
            listing: dict[str, list[Path]] = {}
            if directory.is_dir():
                for path in sorted(directory.iterdir()):
                    listing.setdefault(_normalize_name(path.name), []).append(path)
            self._listing_cache[directory] = listing
        return self._listing_cache[directory]


class AssetResolver(FilePathResolver):
    """A trimesh resolver for the buffers, materials and textures of a mesh. It never leaves the mesh's directory.

    Attributes:
        directory: The directory of the mesh file.
        resolved_paths: The files that have been read.
        missing_names: The referenced names that do not exist, or are images that cannot be decoded.
        virtual_files: In-memory contents by name, which take precedence over the disk.
    """

    def __init__(self, mesh_path: Path) -> None:
        with wrap_read_errors(mesh_path, "a mesh"):
            super().__init__(str(mesh_path))
        self.directory = mesh_path.parent
        self.resolved_paths: set[Path] = set()
        self.missing_names: set[str] = set()
        self.virtual_files: dict[str, bytes] = {}

    def get(self, name: str) -> bytes:
        """Returns the content of the asset `name`. Raises `OSError` if it is missing or is a corrupt image."""
        if name in self.virtual_files:
            return self.virtual_files[name]
        path = self._find_asset(_list_candidate_paths(name))
        if path is None:
            self.missing_names.add(name.strip())
            raise FileNotFoundError(f"{name} is not in the directory of the mesh")
        self.resolved_paths.add(path)
        if path.suffix.lower() in Image.registered_extensions():
            try:
                with open_image(path) as image:
                    image.load()
            except MemoryError:  # trimesh would continue without the image. The check is repeated if it is used.
                pass
            except Exception as error:  # For example a Git LFS pointer or a truncated file.
                self.missing_names.add(name.strip())
                raise OSError(f"{name} cannot be decoded: {error}") from error
        return path.read_bytes()

    def can_read(self, name: str) -> bool:
        """Returns whether `get` succeeds for `name`, and keeps the content for the next call."""
        with suppress(OSError):
            self.virtual_files[name] = self.get(name)
        return name in self.virtual_files

    def list_matching_files(self, names: Iterable[str]) -> list[Path]:
        """Returns the existing files that `names` denote, including any outside the directory of the mesh."""
        paths = []
        for name in dict.fromkeys(names):
            paths.append(self._find_asset(_list_candidate_paths(name)))
            paths += [self.directory / variant for variant in _list_reference_variants(name)]
        return [path for path in dict.fromkeys(paths) if path and path.is_file()]

    def _find_asset(self, relative_paths: list[Path]) -> Path | None:
        """Returns the first of `relative_paths` that is a file, preferring exact to case-insensitive matches."""
        for relative_path in relative_paths:
            if (self.directory / relative_path).is_file():
                return self.directory / relative_path
        for relative_path in relative_paths:
            if "\0" in str(relative_path):
                continue
            for path in sorted(self.directory.glob(glob.escape(relative_path.as_posix()), case_sensitive=False)):
                if path.is_file():
                    return path
        return None


def list_path_suffixes(name: str) -> list[PurePosixPath]:
    """Returns the trailing components of the path `name`, longest first, that stay inside a directory.

    An absolute path refers to the author's machine, but its trailing components may still be valid.
    """
    components = PurePosixPath(name.replace("\\", "/")).parts[-MAX_PATH_DEPTH:]
    return [
        PurePosixPath(*components[start:])
        for start in range(len(components))
        if not {"/", "//", ".."} & set(components[start:])
    ]


def _list_candidate_paths(name: str) -> list[Path]:
    """Returns the relative paths that the asset reference `name` may denote, in order of preference."""
    candidates = (Path(suffix) for variant in _list_reference_variants(name) for suffix in list_path_suffixes(variant))
    return list(dict.fromkeys(candidates))


def _list_reference_variants(name: str) -> list[str]:
    """Returns the spellings of the path in the asset reference `name`."""
    reference = name.strip().strip('"').replace("\\", "/")
    variants = [reference, unquote(reference)]
    if reference.startswith("-"):
        # An MTL file may put options, such as `-s 1 1 1`, before the file name.
        tokens = reference.split()
        variants += [" ".join(tokens[start:]) for start in range(2, min(len(tokens), MAX_PATH_DEPTH))]
    variants += [unicodedata.normalize(form, variant) for variant in variants for form in ("NFC", "NFD")]
    return list(dict.fromkeys(variants))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
