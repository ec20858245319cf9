"""Reading and upgrading the dataset of `format-2.tar.xz`, whose records embed their views."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from axolotl_jax.data_pipeline import store
from axolotl_jax.data_pipeline.dataset import KIND, Dataset
from axolotl_jax.data_pipeline.latent_cache import LatentCache
from axolotl_jax.data_pipeline.records import decode_views
from axolotl_jax.data_pipeline.tfds_directory import open_split
from axolotl_jax.data_pipeline.upgrade import upgrade_dataset
from axolotl_jax.errors import InputError
from axolotl_jax.locks import lock_for_reading


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def released_directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.tar.xz"), tmp_path, filter="data")
    return tmp_path / "dataset"


def execute_in_reverse(function, items, label):
    """A kill then leaves later shards staged without earlier ones, which must not change the record order."""
    for item in reversed(items):
        function(item)


def read_contents(directory):
    """Returns all that a training run reads: the manifest entries, the decoded records and the latent keys."""
    dataset = Dataset.open(directory)
    view_indices = np.arange(dataset.config.views)
    records = [{**record, "views": decode_views(record, view_indices)} for record in dataset.open_records("train")]
    return dataset.entries, records, LatentCache.open(dataset).stored_keys


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def test_reading_and_filtering_leave_dataset_in_format_2(run_cli, released_directory):
    expected_files = read_files(released_directory)
    _, expected_records, _ = read_contents(released_directory)
    assert read_files(released_directory) == expected_files
    run_cli("filter", released_directory, "--drop", "missing_texture")
    assert Dataset.open(released_directory).format_version == 2
    np.testing.assert_equal(read_contents(released_directory)[1], expected_records)


def test_upgrade_preserves_contents_and_is_idempotent(run_cli, released_directory):
    expected = read_contents(released_directory)
    assert run_cli("upgrade", released_directory) == {"previous_format_version": 2, "format_version": 3}
    np.testing.assert_equal(read_contents(released_directory), expected)
    expected_files = read_files(released_directory)
    assert run_cli("upgrade", released_directory) == {"previous_format_version": 3, "format_version": 3}
    assert read_files(released_directory) == expected_files


def test_upgrade_recovers_from_kill_at_every_rename(released_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RECORDS_PER_SHARD", len(Dataset.open(released_directory).entries) // 2)
    expected = read_contents(released_directory)
    original_replace = Path.replace

    def replace_or_kill(source, destination):
        if next(rename_indices) == kill_index:
            raise SimulatedKill
        return original_replace(source, destination)

    for kill_index in itertools.count():
        directory = shutil.copytree(released_directory, tmp_path / str(kill_index))
        rename_indices = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_kill)
            try:
                upgrade_dataset(directory, execute_in_reverse)
                break
            except SimulatedKill:
                pass
        if (directory / store.RENAME_JOURNAL_PATH).exists():
            with pytest.raises(InputError, match="interrupted"):
                Dataset.open(directory)
        else:
            np.testing.assert_equal(read_contents(directory), expected)
        upgrade_dataset(directory, execute_in_reverse)
        assert Dataset.open(directory).format_version == 3
        np.testing.assert_equal(read_contents(directory), expected)
    assert kill_index > 15


def test_upgrade_refuses_dataset_that_is_read_or_incomplete(run_cli, released_directory):
    expected_files = read_files(released_directory)
    with lock_for_reading(released_directory):
        assert "a training run is reading it" in run_cli("upgrade", released_directory, expect_error=True)
    assert read_files(released_directory) == expected_files

    next(released_directory.glob("*.array_record*")).write_bytes(b"")
    assert "missing or truncated shards" in run_cli("upgrade", released_directory, expect_error=True)

    store.RecordStore(released_directory, KIND, {}).staging.write_metadata("0000", {})
    assert "interrupted `prepare`" in run_cli("upgrade", released_directory, expect_error=True)


def test_store_accepts_shard_that_format_2_staged(released_directory, tmp_path):
    """An interrupted `prepare` of the earlier release has deleted the staged records that it packed."""
    dataset = Dataset.open(released_directory)
    keys = dataset.split_keys["train"]
    staged_path = tmp_path / "new" / store.STAGING_DIRECTORY_NAME / "shards" / store.compute_cache_key(tuple(keys))
    store.write_json(staged_path.with_suffix(".json"), keys)
    shutil.copy(next(released_directory.glob("*.array_record*")), staged_path)
    record_store = store.RecordStore(tmp_path / "new", KIND, {}, dataset.config.views)
    features = open_split(released_directory, "train").dataset_info.features
    record_store.commit_records("shapes", features, {"train": keys}, lambda *_: None, execute_in_reverse)
    assert len(open_split(tmp_path / "new" / "views", "train")) == len(keys) * dataset.config.views
