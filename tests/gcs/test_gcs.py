"""Leases, datasets and work directories at `gs://` URLs, with the real clients and the emulator of `conftest.py`."""

import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from axolotl_jax import locks
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import parse_path

LEASE_NAME = "run/.axolotl-lock"
# A new process, because the clients read their environment only once. Step 4 is quarantined, so step 2 is resumed.
TRAINING_SCRIPT = """
import sys
from axolotl_jax.cli import main
from axolotl_jax.filesystem import parse_path

argv = ["train", "--config=tiny", "--config.dataset=gs://bucket/dataset", "--workdir=gs://bucket/run", "--json"]
argv += ["--config.steps=4", "--config.checkpoint_every=2", "--config.checkpoints_kept=2", "--config.validate_every=0"]
assert main(argv) == 0

from axolotl_jax.training.checkpoints import quarantine_corrupt_checkpoints

quarantine_corrupt_checkpoints(parse_path("gs://bucket/run/checkpoints"), 2)
assert main(argv) == 0
assert main(["export", "gs://bucket/run", "-o", sys.argv[1], "--json"]) == 0
"""


@pytest.fixture
def run_directory(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_RENEWAL_SECONDS", 0.1)
    return parse_path("gs://bucket/run")


@pytest.mark.parametrize("initial_objects", [{}, {LEASE_NAME: (1000, b"expired")}])
def test_lease_is_granted_to_one_of_two_simultaneous_runs(bucket, run_directory, monkeypatch, initial_objects):
    """Both runs read the lease before either writes it."""
    bucket.objects |= initial_objects
    barrier = threading.Barrier(2, timeout=30)
    write_token = locks._GcsLease.write_token

    def write_token_simultaneously(lease):
        if lease._generation in (0, 1000):
            barrier.wait()
        return write_token(lease)

    def try_lock(_):
        lease = locks._GcsLease(run_directory)
        try:
            lease.acquire()
        except InputError as error:
            barrier.wait()
            return error.reason
        barrier.wait()
        lease.release()
        return "acquired"

    monkeypatch.setattr(locks._GcsLease, "write_token", write_token_simultaneously)
    with ThreadPoolExecutor(2) as executor:
        assert sorted(executor.map(try_lock, range(2))) == ["acquired", "another run is writing to it"]
    assert bucket.objects == {}


def test_lease_is_refused_while_it_is_renewed(run_directory, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_EXPIRY_INTERVAL_COUNT", 10)
    with locks.lock_directory(run_directory), pytest.raises(InputError, match="another run is writing"):
        locks.lock_directory(run_directory).__enter__()


def test_run_stops_when_its_lease_is_taken_over(bucket, run_directory):
    def lose_lease_and_continue():
        with locks.lock_directory(run_directory):
            with bucket.lock:
                bucket.objects[LEASE_NAME] = (1000, b"other run")
            for _ in range(3000):
                time.sleep(0.01)

    with pytest.raises(InputError, match="taken it over"):
        lose_lease_and_continue()
    assert bucket.objects[LEASE_NAME] == (1000, b"other run")


@pytest.mark.slow
def test_train_resumes_and_exports_with_dataset_and_workdir_in_bucket(bucket, dataset_directory, tmp_path):
    for path in dataset_directory.rglob("*"):
        if path.is_file():
            bucket.objects[f"dataset/{path.relative_to(dataset_directory)}"] = (1, path.read_bytes())
    command = [sys.executable, "-c", TRAINING_SCRIPT, tmp_path / "model"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    _, resumed_report, export_report = map(json.loads, output.splitlines())
    assert resumed_report["resumed_from"] == 2
    assert export_report["step"] == 4
    assert json.loads(bucket.objects["run/metrics.jsonl"][1].splitlines()[-1])["step"] == 4
    assert LEASE_NAME not in bucket.objects
    assert any(re.fullmatch(r"run/[^/]+/4-\d+/log/metadata", name) for name in bucket.objects)
