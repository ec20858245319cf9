"""Rewrites a dataset of an earlier format in the current one, without its source meshes."""

from pathlib import Path

from axolotl_jax.data_pipeline.dataset import FORMAT_VERSION, KIND, Dataset
from axolotl_jax.data_pipeline.executors import Executor, execute_on_threads
from axolotl_jax.data_pipeline.prepare import commit_dataset
from axolotl_jax.data_pipeline.store import RecordStore, apply_pending_renames
from axolotl_jax.errors import InputError
from axolotl_jax.locks import lock_directory


def upgrade_dataset(directory: Path, executor: Executor = execute_on_threads) -> int:
    """Upgrades the dataset in `directory`, and returns the format version that it had.

    The objects, their order, their pixels and their latents are unchanged, so runs resume with the same samples. The
    old shards are replaced only after `executor` has written all new ones, and a repeated call reuses those.
    """
    with lock_directory(directory):
        apply_pending_renames(directory, KIND)
        dataset = Dataset.open(directory)
        if dataset.format_version == FORMAT_VERSION:
            return FORMAT_VERSION
        store = RecordStore(directory.absolute(), KIND, dataset.split_keys, dataset.config.views)
        entries_by_key = {entry.id: entry for entry in dataset.entries}
        remedy = "run `axolotl prepare` on it, which also upgrades it"
        # A commit deletes the staging directory.
        if store.staging.metadata_directory.exists():
            raise InputError(f"has the staged objects of an interrupted `prepare`; {remedy}", path=directory)
        missing_keys = entries_by_key.keys() - store.list_keys()
        if missing_keys:
            raise InputError(
                f"{len(missing_keys):,} of its records are in missing or truncated shards; {remedy}", path=directory
            )
        commit_dataset(store, dataset, dataset, entries_by_key, executor)
    return dataset.format_version
