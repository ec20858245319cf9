"""A TFDS directory that is updated incrementally, and that can be recovered after a crash at any point.

Records are content-addressed. New ones are staged individually and then packed into shards, while shards that contain
only expected records are reused. The commit is a list of renames that is first written to a journal, so the next run
can complete an interrupted one.

A store of objects moves their views to a second shard when it packs them; see `view_records`. One commit covers both.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from axolotl_jax.data_pipeline.executors import Executor, execute_on_threads
from axolotl_jax.data_pipeline.staging import StagingArea, compute_cache_key
from axolotl_jax.data_pipeline.tfds_directory import list_shard_files, write_tfds_metadata
from axolotl_jax.data_pipeline.view_records import (
    VIEW_FEATURES,
    VIEWS_DIRECTORY_NAME,
    has_embedded_views,
    split_embedded_views,
)
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.filesystem import check_output_directory, move_into_directory, write_file_atomically, write_json

type SplitKeys = Mapping[str, Sequence[str]]  # the record keys of each split, in record order

RECORDS_PER_SHARD = 256
STAGING_DIRECTORY_NAME = ".axolotl-staging"
RENAME_JOURNAL_PATH = f"{STAGING_DIRECTORY_NAME}/renames.json"
READER_OPTIONS = "readahead_buffer_size:0"
# One record per group allows random access. The large fields are already compressed.
WRITER_OPTIONS = "group_size:1,uncompressed"


class Shard(NamedTuple):
    """An ArrayRecord file, and the keys of its records in order."""

    path: Path
    keys: tuple[str, ...]


class RecordLocation(NamedTuple):
    """The position of a packed record."""

    shard_path: Path
    record_index: int
    has_view_shard: bool


class RecordStore:
    """The shards and the staged records of one TFDS directory."""

    def __init__(self, directory: Path, output_type: str, stored_keys: SplitKeys, view_count: int = 0) -> None:
        """Opens `directory`, which should contain `stored_keys`. The records of a corrupt shard count as missing.

        `view_count` is the number of view records to write for each record, or 0 for a store without views.
        """
        self.directory = directory
        self.output_type = output_type
        self.view_count = view_count
        self.staging = StagingArea(directory / STAGING_DIRECTORY_NAME)
        staged_shards = [
            Shard(keys_path.with_suffix(""), tuple(json.loads(keys_path.read_bytes())))
            for keys_path in sorted(self.staging.directory.glob("shards/*.json"))
        ]
        stored_shards = [shard for split, keys in stored_keys.items() for shard in _list_shards(directory, split, keys)]
        # A shard whose records embed their views cannot be reused, but its records can be packed again.
        self._shards = []
        self._locations: dict[str, RecordLocation] = {}
        for shard in filter(_is_valid_shard, stored_shards + staged_shards):
            has_view_shard = bool(view_count) and _has_valid_view_shard(shard)
            if has_view_shard or not view_count:
                self._shards.append(shard)
            elif not has_embedded_views(_read_records(_open_reader, shard.path, range(1))[0]):
                continue
            for index, key in enumerate(shard.keys):
                self._locations[key] = RecordLocation(shard.path, index, has_view_shard)

    def list_keys(self) -> set[str]:
        """Returns the keys of all records that are staged or in a valid shard."""
        return self.staging.list_keys() | self._locations.keys()

    def commit_records(
        self,
        dataset_name: str,
        features: tfds.features.FeaturesDict,
        expected_keys: SplitKeys,
        write_metadata: Callable[[Path, SplitKeys], None],
        executor: Executor = execute_on_threads,
    ) -> None:
        """Updates the directory so that it contains exactly the records `expected_keys`.

        Args:
            dataset_name: The TFDS name, which prefixes the names of the shards.
            features: The TFDS features of a record.
            expected_keys: A subset of `list_keys()`. Reusing shards may change their order.
            write_metadata: Writes further files of the same commit, given a directory and the final key order.
            executor: Writes the new shards.
        """
        shards_by_split = {split: self._plan_shards(keys) for split, keys in expected_keys.items()}
        new_shards = [shard for shards in shards_by_split.values() for shard in shards if shard not in self._shards]
        tasks = [(shard, [self._locations.get(key) for key in shard.keys]) for shard in new_shards]
        executor(partial(_write_shard, self.staging, self.view_count), tasks, "Packing")

        metadata_directory = self.staging.directory / "about"
        shutil.rmtree(metadata_directory, ignore_errors=True)
        renames: dict[Path, Path] = {}
        features_by_subdirectory = {"": features} | ({VIEWS_DIRECTORY_NAME: VIEW_FEATURES} if self.view_count else {})
        for subdirectory, record_features in features_by_subdirectory.items():
            paths_by_split = {
                split: [shard.path.parent / subdirectory / shard.path.name for shard in shards]
                for split, shards in shards_by_split.items()
            }
            shard_sizes = {
                split: [(_open_reader(path).num_records(), path.stat().st_size) for path in paths]
                for split, paths in paths_by_split.items()
            }
            output_directory = metadata_directory / subdirectory
            output_directory.mkdir(parents=True)
            shard_names = write_tfds_metadata(output_directory, dataset_name, record_features, shard_sizes)
            for split, paths in paths_by_split.items():
                renames |= {
                    Path(subdirectory, name): path for name, path in zip(shard_names[split], paths, strict=True)
                }
        ordered_keys = {
            split: [key for shard in shards for key in shard.keys] for split, shards in shards_by_split.items()
        }
        write_metadata(metadata_directory, ordered_keys)

        renames |= {
            path.relative_to(metadata_directory): path for path in metadata_directory.rglob("*") if path.is_file()
        }
        check_output_directory(self.directory, self.output_type, [destination.as_posix() for destination in renames])
        _write_rename_journal(self.directory, renames)
        apply_pending_renames(self.directory, self.output_type)

    def _plan_shards(self, keys: Sequence[str]) -> list[Shard]:
        """Returns shards that partition `keys`: reusable ones and ones to write, in the order of their first keys."""
        remaining_keys = set(keys)
        reused_shards = []
        for shard in sorted(self._shards, key=lambda shard: -len(shard.keys)):
            # A partial shard is reused only if there are no other records to add to it.
            if remaining_keys.issuperset(shard.keys) and len(shard.keys) in (RECORDS_PER_SHARD, len(remaining_keys)):
                reused_shards.append(shard)
                remaining_keys.difference_update(shard.keys)
        key_groups = batched((key for key in keys if key in remaining_keys), RECORDS_PER_SHARD, strict=False)
        shard_directory = self.staging.directory / "shards"
        new_shards = [Shard(shard_directory / compute_cache_key(group, self.view_count), group) for group in key_groups]
        # The order must not depend on which shards an interrupted run has staged.
        key_indices = {key: index for index, key in enumerate(keys)}
        return sorted(reused_shards + new_shards, key=lambda shard: key_indices[shard.keys[0]])


def apply_pending_renames(directory: Path, output_type: str) -> None:
    """Completes the commit in the rename journal of `directory`, if it has one, and deletes the staging directory."""
    journal_path = directory / RENAME_JOURNAL_PATH
    if not journal_path.exists():
        return
    journal = json.loads(journal_path.read_bytes())
    renames = {Path(destination): directory / source for destination, source in journal.items()}
    for path in (*renames.values(), *map(directory.joinpath, renames)):
        if not path.resolve().is_relative_to(directory.resolve()):
            raise InputError(f"lists {path}, which is outside {directory}", path=journal_path)

    # One shard's destination may be another's source, so renamed shards first move to an intermediate directory.
    intermediate_directory = directory / STAGING_DIRECTORY_NAME / "aside"
    shard_renames = {
        destination: source
        for destination, source in renames.items()
        if source != directory / destination and not source.is_relative_to(directory / STAGING_DIRECTORY_NAME)
    }
    if shard_renames:
        for destination, source in shard_renames.items():
            if source.exists():
                (intermediate_directory / destination).parent.mkdir(parents=True, exist_ok=True)
                source.replace(intermediate_directory / destination)
        renames |= {destination: intermediate_directory / destination for destination in shard_renames}
        _write_rename_journal(directory, renames)
    move_into_directory(directory, output_type, renames)
    journal_path.unlink()
    shutil.rmtree(directory / STAGING_DIRECTORY_NAME)


def check_no_pending_renames(directory: Path) -> None:
    """Raises `InputError` if a commit to `directory` was interrupted."""
    if (directory / RENAME_JOURNAL_PATH).exists():
        raise InputError("a write was interrupted; rerun the command that was writing it", path=directory)


def _write_rename_journal(directory: Path, renames: Mapping[Path, Path]) -> None:
    """Writes `renames`, which maps each destination, relative to `directory`, to the path of its source."""
    journal = {
        destination.as_posix(): source.relative_to(directory).as_posix() for destination, source in renames.items()
    }
    write_json(directory / RENAME_JOURNAL_PATH, journal)


def _list_shards(directory: Path, split: str, keys: Sequence[str]) -> list[Shard]:
    with wrap_read_errors(directory, "a TFDS directory"):
        key_iterator = iter(keys)
        return [
            Shard(path, tuple(next(key_iterator) for _ in range(record_count)))
            for path, record_count in list_shard_files(directory, split)
        ]


def _open_reader(shard_path: Path) -> ArrayRecordReader:
    return ArrayRecordReader(str(shard_path), READER_OPTIONS)


def _get_view_shard_path(shard_path: Path) -> Path:
    return shard_path.parent / VIEWS_DIRECTORY_NAME / shard_path.name


def _is_valid_shard(shard: Shard) -> bool:
    reader = _open_reader(shard.path)
    return reader.ok() and reader.num_records() == len(shard.keys)


def _has_valid_view_shard(shard: Shard) -> bool:
    reader = _open_reader(_get_view_shard_path(shard.path))
    return reader.ok() and reader.num_records() % len(shard.keys) == 0


def _write_shard(staging: StagingArea, view_count: int, task: tuple[Shard, list[RecordLocation | None]]) -> None:
    """Writes the shard of `task` and its view shard, and then deletes its staged records to save disk space.

    Each record is copied from its location in another shard, or from `staging` if its location is None.
    """
    shard, locations = task
    get_reader = cache(_open_reader)

    def read_record_and_views(key: str, location: RecordLocation | None) -> tuple[bytes, list[bytes]]:
        if location is None:
            record = staging.get_record_path(key).read_bytes()
        else:
            shard_path, index, has_view_shard = location
            record = _read_records(get_reader, shard_path, range(index, index + 1))[0]
            if has_view_shard:
                view_indices = range(index * view_count, (index + 1) * view_count)
                return record, _read_records(get_reader, _get_view_shard_path(shard_path), view_indices)
        return split_embedded_views(record, view_count) if view_count else (record, [])

    if not _is_valid_shard(shard) or (view_count and not _has_valid_view_shard(shard)):
        write_json(shard.path.with_suffix(".json"), shard.keys)
        with ExitStack() as exit_stack:
            write_record = exit_stack.enter_context(_create_shard_file(shard.path))
            if view_count:
                write_view = exit_stack.enter_context(_create_shard_file(_get_view_shard_path(shard.path)))
            for record, views in map(read_record_and_views, shard.keys, locations, strict=True):
                write_record(record)
                for view in views:
                    write_view(view)
    for key in shard.keys:
        staging.get_record_path(key).unlink(missing_ok=True)


@contextmanager
def _create_shard_file(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that appends a record to the ArrayRecord file `path`, which appears if the block succeeds."""
    with write_file_atomically(path) as temporary_path:
        try:
            with closing(ArrayRecordWriter(str(temporary_path), WRITER_OPTIONS)) as writer:
                yield writer.write
        except RuntimeError as error:  # ArrayRecord reports every failure with this type.
            raise OSError(f"{path}: cannot be written: {str(error).partition(';')[0]}") from error


def _read_records(get_reader: Callable[[Path], ArrayRecordReader], shard_path: Path, indices: range) -> list[bytes]:
    try:
        return get_reader(shard_path).read(list(indices))
    except RuntimeError as error:
        raise InputError(
            f"a record from {indices[0]} to {indices[-1]} is corrupt; "
            "delete the shard and rerun the command to rebuild its records",
            path=shard_path,
        ) from error
