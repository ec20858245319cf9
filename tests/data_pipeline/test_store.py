import itertools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from axolotl_jax.data_pipeline.store import RecordStore, apply_pending_renames
from axolotl_jax.data_pipeline.tfds_directory import open_split
from axolotl_jax.filesystem import write_json

FEATURES = tfds.features.FeaturesDict({"number": tfds.features.Scalar(np.int64)})
RECORDS_PER_SHARD = 2


class SimulatedKill(BaseException):
    pass


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("axolotl_jax.data_pipeline.store.RECORDS_PER_SHARD", RECORDS_PER_SHARD)


def execute_serially(function, items, label):
    for item in items:
        function(item)


def commit_numbers(directory, numbers):
    """Updates the store to hold exactly `numbers`, verifies it, and returns the numbers that had to be staged."""
    apply_pending_renames(directory, "test")
    keys_path = directory / "keys.json"
    store = RecordStore(directory, "test", json.loads(keys_path.read_text()) if keys_path.exists() else {})
    missing_numbers = sorted(set(numbers) - set(map(int, store.list_keys())))
    for number in missing_numbers:
        store.staging.write_record(f"{number:04}", FEATURES.serialize_example({"number": number}))

    def write_keys(metadata_directory, ordered_keys):
        write_json(metadata_directory / keys_path.name, ordered_keys)

    expected_keys = {"train": [f"{number:04}" for number in numbers]}
    store.commit_records("numbers", FEATURES, expected_keys, write_keys, execute_serially)
    actual = [record["number"] for record in open_split(directory, "train")]
    assert actual == list(map(int, json.loads(keys_path.read_text())["train"]))
    assert sorted(actual) == sorted(numbers)
    assert len(list_shard_paths(directory)) == math.ceil(len(numbers) / RECORDS_PER_SHARD)
    return missing_numbers


def list_shard_paths(directory):
    return sorted(directory.glob("*.array_record*"))


def test_record_store_does_not_rewrite_full_shards(tmp_path):
    def get_inodes():
        return [path.stat().st_ino for path in list_shard_paths(tmp_path)]

    commit_numbers(tmp_path, range(5))
    initial_inodes = get_inodes()
    assert commit_numbers(tmp_path, range(7)) == [5, 6]
    assert get_inodes()[:2] == initial_inodes[:2]
    assert commit_numbers(tmp_path, range(1, 7)) == []
    assert initial_inodes[1] in get_inodes()


def test_record_store_loses_only_records_of_corrupt_shard(tmp_path):
    commit_numbers(tmp_path, range(5))
    shard_path = list_shard_paths(tmp_path)[1]
    shard_path.write_bytes(shard_path.read_bytes()[:70_000])
    assert commit_numbers(tmp_path, range(5)) == [2, 3]


def test_record_store_recovers_from_kill_at_every_rename(tmp_path, monkeypatch):
    original_replace = Path.replace
    destination_names = []

    def replace_or_kill(source, destination):
        if len(destination_names) == kill_index:
            raise SimulatedKill
        destination_names.append(Path(destination).name)
        return original_replace(source, destination)

    commit_numbers(tmp_path / "initial", range(7))
    for kill_index in itertools.count():
        directory = shutil.copytree(tmp_path / "initial", tmp_path / str(kill_index))
        destination_names.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_kill)
            try:
                commit_numbers(directory, range(1, 8))
                break
            except SimulatedKill:
                pass
        # The one new record is staged exactly once: either before the kill or after it.
        expected = [] if "0007" in destination_names else [7]
        assert commit_numbers(directory, range(1, 8)) == expected
    assert kill_index > 15
