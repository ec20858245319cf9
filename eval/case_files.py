"""Directories in which another program has written one file for each case, as `SCENARIO/OBJECT.SUFFIX`."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from axolotl_jax.data_pipeline.sources import MeshSource
from axolotl_jax.errors import InputError, MissingPredictionError
from axolotl_jax.eval.datasets import EvalObject, compute_source_hash


@dataclass(frozen=True)
class CaseFiles:
    """An index of per-case files: predicted meshes, predicted depth maps or completed views.

    Attributes:
        suffixes: The accepted file suffixes. Error messages show the first.
        scenario_names: The scenarios that require a file.
        paths_by_key: The indexed files, by their NFC-normalized relative path without a suffix.
    """

    suffixes: tuple[str, ...]
    scenario_names: tuple[str, ...]
    paths_by_key: dict[str, list[Path]]

    @classmethod
    def from_directory(
        cls,
        directory: Path,
        suffixes: tuple[str, ...],
        scenario_names: Sequence[str],
        eval_objects: Sequence[EvalObject],
    ) -> CaseFiles:
        """Returns the index of the files under `directory` that have one of the `suffixes`.

        Raises:
            InputError: No case of `scenario_names` and `eval_objects` has a file, or one case has two.
        """
        if not directory.is_dir():
            raise InputError("no such directory", path=directory)
        # `rglob` does not follow symbolic links to directories.
        linked_directories = [directory / name for name in scenario_names if (directory / name).is_symlink()]
        paths_by_key = defaultdict(list)
        for root in (directory, *linked_directories):
            for path in sorted(path for path in root.rglob("*") if path.suffix.lower() in suffixes and path.is_file()):
                key = path.relative_to(directory).with_suffix("").as_posix()
                paths_by_key[_normalize_unicode(key)].append(path)
        case_files = cls(suffixes, tuple(scenario_names), dict(paths_by_key))

        missing_paths = case_files.list_missing_paths(eval_objects)
        if len(missing_paths) == len(eval_objects) * len(scenario_names):
            raise InputError(
                f"has none of the {len(missing_paths):,} expected files, such as {missing_paths[0]}",
                path=directory,
            )
        for eval_object, scenario_name in itertools.product(eval_objects, scenario_names):
            paths = case_files._find_paths(scenario_name, eval_object)
            if len(paths) > 1:
                raise InputError(f"{paths[0]} and {paths[1]} are for the same case; remove one")
        return case_files

    def list_missing_paths(self, eval_objects: Sequence[EvalObject]) -> list[str]:
        """Returns the expected relative path for each case of `eval_objects` that has no file."""
        return [
            self._format_expected_path(scenario_name, eval_object)
            for eval_object, scenario_name in itertools.product(eval_objects, self.scenario_names)
            if not self._find_paths(scenario_name, eval_object)
        ]

    def get_path(self, scenario_name: str, eval_object: EvalObject) -> Path:
        """Returns the file of `eval_object` in `scenario_name`. Raises `MissingPredictionError` if there is none."""
        paths = self._find_paths(scenario_name, eval_object)
        if not paths:
            raise MissingPredictionError("is missing", path=self._format_expected_path(scenario_name, eval_object))
        return paths[0]

    def compute_stat_hashes(self, eval_object: EvalObject) -> list[tuple[str, str]]:
        """Returns `(scenario_name, stat_hash)` for each file of `eval_object`, for use in a cache key."""
        return [
            (scenario_name, compute_source_hash(MeshSource(path.name, path)))
            for scenario_name in self.scenario_names
            for path in self._find_paths(scenario_name, eval_object)
        ]

    def _find_paths(self, scenario_name: str, eval_object: EvalObject) -> list[Path]:
        """Returns the files of one case. With a single scenario, the scenario's subdirectory is optional."""
        paths = self.paths_by_key.get(_normalize_unicode(f"{scenario_name}/{eval_object.key}"), [])
        if not paths and len(self.scenario_names) == 1:
            return self.paths_by_key.get(_normalize_unicode(eval_object.key), [])
        return paths

    def _format_expected_path(self, scenario_name: str, eval_object: EvalObject) -> str:
        return f"{scenario_name}/{eval_object.key}{self.suffixes[0]}"


def _normalize_unicode(path: str) -> str:
    """Returns `path` in NFC. macOS stores file names in decomposed form, unlike most programs."""
    return unicodedata.normalize("NFC", path)
