"""Builds a dataset from mesh files. It is incremental: a repeated or resumed run prepares only what is missing."""

import shutil
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from axolotl_jax.data_pipeline.dataset import (
    FORMAT_VERSION,
    KIND,
    MANIFEST_NAME,
    MISSING_TEXTURE,
    Dataset,
    ManifestEntry,
    make_record_features,
)
from axolotl_jax.data_pipeline.executors import Executor, execute_on_threads
from axolotl_jax.data_pipeline.latent_cache import LATENTS_DIRECTORY_NAME, LATENTS_KIND, LatentCache
from axolotl_jax.data_pipeline.leakage import find_test_objects, find_validation_copies
from axolotl_jax.data_pipeline.prepare_object import (
    PrepareFailure,
    PrepareJob,
    PrepareResult,
    PrepareTask,
    prepare_object,
)
from axolotl_jax.data_pipeline.records import PrepareConfig
from axolotl_jax.data_pipeline.sources import MeshSource, find_mesh_sources, make_no_usable_mesh_error
from axolotl_jax.data_pipeline.store import RecordStore, SplitKeys, apply_pending_renames
from axolotl_jax.data_pipeline.tfds_directory import TFDS_METADATA_FILE_NAMES
from axolotl_jax.data_pipeline.workers import ResourceLimits
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import check_output_directory
from axolotl_jax.locks import exclude_readers, lock_directory


@dataclass(frozen=True)
class PrepareReport:
    """The result of `prepare_dataset`."""

    prepared: int
    """The number of records that this run computed."""
    reused: int
    """The number of records that already existed."""
    removed: int
    """The number of objects that were removed from the dataset because the input no longer has them."""
    skipped: list[dict[str, str]]
    """The `file` and the `reason` of each input that could not be prepared."""
    missing_textures: list[str]
    """The files that reference a texture that was not found."""
    retained: list[str]
    """The files that are now missing or unusable, and whose records remain in the dataset."""


def prepare_dataset(
    input_path: Path,
    output_directory: Path,
    config: PrepareConfig,
    allow_replace: bool = False,
    limits: ResourceLimits | None = None,
    executor: Executor = execute_on_threads,
    include_test_sets: bool = False,
) -> PrepareReport:
    """Creates a dataset of the usable objects under `input_path`, or adds the new and changed ones to it.

    Args:
        input_path: A mesh file, an archive or a directory.
        output_directory: The dataset directory.
        config: The sizes of a record, and the validation fraction.
        allow_replace: Whether to remove the objects that the input no longer provides, and to allow a change of
            `config.sizes`, which replaces every record.
        limits: The limits for each object, or None to prepare them in this process.
        executor: Runs the tasks.
        include_test_sets: Whether to prepare objects of Toys4K and OmniObject3D that are mixed with other data.
    """
    check_output_directory(output_directory, KIND, [MANIFEST_NAME, *TFDS_METADATA_FILE_NAMES])
    with lock_directory(output_directory):
        previous = _open_previous_dataset(output_directory, config, allow_replace)
        store = RecordStore(output_directory.absolute(), KIND, previous.split_keys, config.views)
        finished_keys = store.list_keys()
        previous_by_name = {entry.file: entry for entry in previous.entries if entry.id in finished_keys}

        sources, skipped = find_mesh_sources(input_path, store.staging.directory / "unpacked")
        exclusions = find_validation_copies(sources, config.validation_share)
        if not include_test_sets:
            exclusions |= find_test_objects(sources)
        if not allow_replace:
            _check_no_excluded_entries(previous, exclusions)
        sources = [source for source in sources if source.name not in exclusions]
        job = PrepareJob(store.staging, config, limits)
        results = _prepare_sources(job, sources, previous_by_name, finished_keys, executor)
        has_same_sizes = previous.config.sizes == config.sizes
        entries_by_key, failures = _collect_entries(results, previous_by_name if has_same_sizes else {})
        skipped += failures + [{"file": name, "reason": reason} for name, reason in exclusions.items()]

        entries = list(entries_by_key.values())
        superseded_keys = {previous_by_name[entry.file].id for entry in entries if entry.file in previous_by_name}
        orphaned_keys = finished_keys - entries_by_key.keys() - superseded_keys
        is_other_source = len(orphaned_keys) > len(finished_keys) / 2
        if not entries or (is_other_source and not allow_replace):
            obsolete_directory = store.staging.metadata_directory if finished_keys else store.staging.directory
            shutil.rmtree(obsolete_directory, ignore_errors=True)
            if not entries:
                raise make_no_usable_mesh_error(input_path, skipped)
            raise InputError(
                f"{len(orphaned_keys)} of its {len(finished_keys)} objects are not in {input_path}; pass a source that "
                "includes them, choose another output directory, or set `allow_replace` to remove them",
                path=output_directory,
            )
        orphans = [entry for entry in previous.entries if entry.id in orphaned_keys]
        retained_orphans = [] if allow_replace else orphans
        updated = replace(previous, config=config, skipped=tuple(skipped))
        commit_dataset(
            store, previous, updated, entries_by_key | {entry.id: entry for entry in retained_orphans}, executor
        )

    reused_count = len(finished_keys & entries_by_key.keys())
    return PrepareReport(
        prepared=len(entries) - reused_count,
        reused=reused_count,
        removed=len(orphans) - len(retained_orphans),
        skipped=skipped,
        missing_textures=[entry.file for entry in entries if MISSING_TEXTURE in entry.flags],
        retained=[entry.file for entry in retained_orphans],
    )


def _open_previous_dataset(directory: Path, config: PrepareConfig, allow_replace: bool) -> Dataset:
    """Returns the dataset in `directory`, after completing any interrupted commit, or an empty one if there is none."""
    apply_pending_renames(directory, KIND)
    apply_pending_renames(directory / LATENTS_DIRECTORY_NAME, LATENTS_KIND)
    if not (directory / MANIFEST_NAME).exists():
        return Dataset(directory, config, ())
    previous = Dataset.open(directory)
    if previous.config.sizes != config.sizes and not allow_replace:
        raise InputError(
            "was prepared with other sizes: (views, image_size, resolution, surface_points, queries, "
            f"*camera_distances) is {previous.config.sizes}, got {config.sizes}; "
            "pass its config, choose another output directory, or set `allow_replace`",
            path=directory,
        )
    return previous


def _check_no_excluded_entries(dataset: Dataset, exclusions: dict[str, str]) -> None:
    """Raises `InputError` if `dataset` has an object of `exclusions`, which must not be removed silently."""
    names = [entry.file for entry in dataset.entries if entry.file in exclusions]
    if names:
        raise InputError(
            f"has {len(names):,} object(s) that must not be trained on; set `allow_replace` to remove them. "
            f"{names[0]} {exclusions[names[0]]}",
            path=dataset.directory,
        )


def _prepare_sources(
    job: PrepareJob,
    sources: list[MeshSource],
    previous_by_name: dict[str, ManifestEntry],
    finished_keys: set[str],
    executor: Executor,
) -> dict[str, PrepareResult | None]:
    """Returns the result of each of `sources`, by name. Only those without a valid cached result are read."""

    def find_cached_result(task: PrepareTask) -> PrepareResult | None:
        if task.source.unsupported_reason:
            return PrepareFailure(task.source.unsupported_reason)
        previous_entry = previous_by_name.get(task.source.name)
        if previous_entry and MISSING_TEXTURE in previous_entry.flags:
            # The texture may have been added since under any accepted name, which the stat hash does not cover.
            previous_entry = None
        result = job.read_result(task) or previous_entry
        if not isinstance(result, ManifestEntry):
            return result
        if result.id in finished_keys and result.stamp == job.compute_stat_hash(task.source, result.side_files):
            return result
        return None

    cached_results = {task: find_cached_result(task) for task in map(job.make_task, sources)}
    job.write_finished_keys(finished_keys)
    pending_tasks = [task for task, result in cached_results.items() if not result]
    executor(partial(prepare_object, job), pending_tasks, "Preparing")
    return {task.source.name: result or job.read_result(task) for task, result in cached_results.items()}


def _collect_entries(
    results: dict[str, PrepareResult | None], previous_by_name: dict[str, ManifestEntry]
) -> tuple[dict[str, ManifestEntry], list[dict[str, str]]]:
    """Returns `(entries_by_key, skipped)`, where `skipped` lists the failures and the duplicates in `results`.

    An object that exceeded a resource limit keeps its entry in `previous_by_name`, if it has one.
    """
    entries_by_key: dict[str, ManifestEntry] = {}
    skipped = []
    for name, result in results.items():
        if result is None:
            raise InputError(f"{name}: its worker wrote no result; check that all machines share the output directory")
        if isinstance(result, PrepareFailure):
            reason = result.reason
            if result.exceeded_limit and name in previous_by_name:
                reason += "; its previous record is kept"
                entries_by_key.setdefault(previous_by_name[name].id, previous_by_name[name])
            skipped.append({"file": name, "reason": reason})
        elif result.id in entries_by_key:
            skipped.append({"file": name, "reason": f"duplicate of {entries_by_key[result.id].file}"})
        else:
            entries_by_key[result.id] = result
    return entries_by_key, skipped


def commit_dataset(
    store: RecordStore,
    previous_dataset: Dataset,
    dataset: Dataset,
    entries_by_key: dict[str, ManifestEntry],
    executor: Executor,
) -> None:
    """Writes the shards and the manifest of `dataset` with its entries replaced by `entries_by_key`.

    Objects that `previous_dataset` has keep their order, their category and their reconstruction score. The result has
    the current format.
    """
    merged_entries = {
        previous.id: entries_by_key[previous.id].inherit_annotations(previous)
        for previous in dataset.entries
        if previous.id in entries_by_key
    }
    category_by_name = {previous.file: previous.category for previous in dataset.entries}
    for key, entry in entries_by_key.items():
        if key not in merged_entries:
            merged_entries[key] = replace(entry, category=category_by_name.get(entry.file, ""))

    def write_manifest(directory: Path, ordered_keys: SplitKeys) -> None:
        # Preserve the interleaving of the splits where the shards allow it, so that the fingerprint does not change.
        key_iterators = {split: iter(keys) for split, keys in ordered_keys.items()}
        entries = tuple(merged_entries[next(key_iterators[entry.split])] for entry in merged_entries.values())
        replace(dataset, directory=directory, entries=entries, format_version=FORMAT_VERSION).write_manifest()

    expected_keys = replace(dataset, entries=tuple(merged_entries.values())).split_keys
    features = make_record_features(dataset.config)
    is_upgrade = previous_dataset.format_version < FORMAT_VERSION
    changes_shards = is_upgrade or (bool(previous_dataset.entries) and expected_keys != previous_dataset.split_keys)
    with exclude_readers(dataset.directory) if changes_shards else nullcontext():
        # Store the cache in the current format, because format 1 would not survive a change to the dataset's order.
        latent_cache = LatentCache.open_if_exists(previous_dataset)
        if latent_cache:
            latent_cache.write_metadata(latent_cache.directory, latent_cache.stored_keys)
        store.commit_records("axolotl_shapes", features, expected_keys, write_manifest, executor)
