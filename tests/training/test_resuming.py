"""Checkpoints, and runs that resume after a signal, a corrupt checkpoint or a change of devices."""

import resource
import shutil
import signal
import socket
import threading

import jax
import numpy as np
import pytest
import tensorstore

from axolotl_jax.cli import main
from axolotl_jax.data_pipeline.loader import FlowSampler
from axolotl_jax.training import loop
from axolotl_jax.training.metrics import MetricsWriter
from axolotl_jax.weights.checkpoint_integrity import find_latest_valid_step
from axolotl_jax.weights.registry import load_weights
from axolotl_jax.weights.run_directory import RunDirectory, export_weights
from tests.training.runs import (
    assert_runs_match,
    make_train_argv,
    read_jsonl,
    read_losses,
    start_cli_process,
    wait_for_report,
)

# Runs the CLI, which sends itself SIGKILL after it logs step 5, once the checkpoint of step 3 is committed.
SIGKILL_AT_STEP_5_SCRIPT = """
import os, signal, time
from axolotl_jax.cli import main
from axolotl_jax.training.metrics import MetricsWriter

write_metrics = MetricsWriter.write_metrics

def write_metrics_then_kill(writer, step, record):
    write_metrics(writer, step, record)
    while step == 5:
        if (writer._directory / "checkpoints" / "3").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)

MetricsWriter.write_metrics = write_metrics_then_kill
main()
"""


@pytest.mark.slow
def test_resume_on_four_devices_after_sigkill_matches_uninterrupted_run(dataset_directory, uninterrupted_run, tmp_path):
    argv = make_train_argv(dataset_directory, tmp_path)
    assert start_cli_process(argv, python_args=("-c", SIGKILL_AT_STEP_5_SCRIPT)).wait() == -signal.SIGKILL
    assert len(read_losses(tmp_path)) == 5
    argv = make_train_argv(dataset_directory, tmp_path, "fsdp=2", "tensor=2", "loader_workers=1")
    report = wait_for_report(start_cli_process(argv, device_count=4))
    assert (report["resumed_from"], report["devices"]) == (3, 4)
    assert_runs_match(tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_train_in_two_processes_matches_single_process(dataset_directory, uninterrupted_run, tmp_path):
    with socket.socket() as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        port = port_probe.getsockname()[1]
    argv = make_train_argv(dataset_directory, tmp_path, "fsdp=2", "validate_every=6")
    argv += ["--coordinator", f"127.0.0.1:{port}", "--processes", "2"]
    processes = [start_cli_process([*argv, "--process-id", str(process_id)]) for process_id in range(2)]
    assert [wait_for_report(process)["devices"] for process in processes] == [2, 2]
    assert_runs_match(tmp_path, uninterrupted_run)
    actual = read_jsonl(tmp_path / "validation.jsonl")[0]["f_score"]
    expected = read_jsonl(uninterrupted_run / "validation.jsonl")[0]["f_score"]
    assert actual == pytest.approx(expected, abs=0.01)


def test_train_saves_current_step_on_sigterm(run_cli, dataset_directory, uninterrupted_run, tmp_path, monkeypatch):
    write_metrics = MetricsWriter.write_metrics

    def write_metrics_then_terminate(writer, step, record):
        write_metrics(writer, step, record)
        if step == 2:
            signal.raise_signal(signal.SIGTERM)

    argv = make_train_argv(dataset_directory, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(MetricsWriter, "write_metrics", write_metrics_then_terminate)
        assert main(argv) == 143
    assert run_cli(*argv)["resumed_from"] == 2
    assert_runs_match(tmp_path, uninterrupted_run)


def test_resume_falls_back_to_previous_checkpoint_when_latest_is_corrupt(
    run_cli, dataset_directory, uninterrupted_run, tmp_path
):
    workdir = shutil.copytree(uninterrupted_run, tmp_path / "run")
    data_paths = (workdir / "checkpoints" / "6" / "optimiser").rglob("d/*")
    largest_path = max(data_paths, key=lambda path: path.stat().st_size)
    largest_path.write_bytes(largest_path.read_bytes()[:1000])
    shutil.copytree(workdir / "checkpoints" / "3", workdir / "checkpoints" / "9.orbax-checkpoint-tmp")
    with (workdir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert run_cli("export", workdir, "-o", tmp_path / "model")["step"] == 3
    assert run_cli(*make_train_argv(dataset_directory, workdir))["resumed_from"] == 3
    assert_runs_match(workdir, uninterrupted_run)
    assert len(list((workdir / "damaged-checkpoints").iterdir())) == 1


def test_find_latest_valid_step_skips_checkpoint_with_missing_chunk(uninterrupted_run, tmp_path):
    checkpoint_directory = shutil.copytree(uninterrupted_run / "checkpoints", tmp_path / "checkpoints")
    assert find_latest_valid_step(checkpoint_directory, ["params"]) == 6
    params_url = (checkpoint_directory / "6" / "params").as_uri()
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"{params_url}/"}).result()
    del store[b"dit.out.bias/0"]
    assert find_latest_valid_step(checkpoint_directory, ["params"]) == 3


@pytest.fixture
def diverging_run(uninterrupted_run, tmp_path, monkeypatch):
    """A work directory that resumes from step 3, with a sampler whose latents are all NaN."""
    workdir = shutil.copytree(uninterrupted_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "6")
    sample_example = FlowSampler.__call__

    def sample_nan_example(*arguments):
        sample = sample_example(*arguments)
        return sample._replace(posterior=sample.posterior._replace(mean=sample.posterior.mean * np.float16("nan")))

    monkeypatch.setattr(FlowSampler, "__call__", sample_nan_example)
    return workdir


def test_train_skips_non_finite_steps_up_to_limit(run_cli, dataset_directory, diverging_run, monkeypatch):
    argv = make_train_argv(dataset_directory, diverging_run)
    expected_params = export_weights(diverging_run).params
    run_cli(*argv)
    records = read_jsonl(diverging_run / "metrics.jsonl")[3:]
    assert [(record["loss"], record["skipped_steps"]) for record in records] == [(None, 1)] * 3
    jax.tree.map(np.testing.assert_array_equal, export_weights(diverging_run).params, expected_params)

    shutil.rmtree(diverging_run / "checkpoints" / "6")
    monkeypatch.setattr(loop, "MAX_CONSECUTIVE_SKIPPED_STEPS", 2)
    assert "2 consecutive steps" in run_cli(*argv, expect_error=True)


@pytest.mark.parametrize("command", ["train", "export"])
def test_failed_write_is_reported_in_one_line(run_cli, dataset_directory, uninterrupted_run, tmp_path, caplog, command):
    workdir = shutil.copytree(uninterrupted_run, tmp_path / "run")
    argv = ["export", workdir, "-o", tmp_path / "model"]
    if command == "train":
        argv = make_train_argv(dataset_directory, workdir, "steps=7")
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, previous_limits[1]))
    try:
        message = run_cli(*argv, expect_error=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
    output_path = workdir / "checkpoints" if command == "train" else tmp_path / "model"
    assert message == f"axolotl {command}: {output_path}: could not be written: File too large"
    assert not [record for record in caplog.records if record.exc_info]
    assert not [thread for thread in threading.enumerate() if type(thread).__module__.startswith("orbax")]
    assert RunDirectory(workdir).find_latest_step() == 6


def test_train_retains_milestones_and_best_step_across_resumption(run_cli, dataset_directory, tmp_path, monkeypatch):
    f_scores = {3: 0.9, 5: 0.4}
    monkeypatch.setattr(loop._TrainLoop, "_run_validation", lambda train_loop: f_scores.get(train_loop._step, 0.1))
    overrides = ("checkpoint_every=1", "validate_every=1", "validation_objects=1")
    run_cli(*make_train_argv(dataset_directory, tmp_path, *overrides, "keep_every=2", "steps=5"))
    run_cli(*make_train_argv(dataset_directory, tmp_path, *overrides, "steps=8"))
    assert RunDirectory(tmp_path).list_steps() == [2, 3, 4, 7, 8]
    assert load_weights(f"{tmp_path}@best").provenance["steps"] == 3
    assert run_cli("export", tmp_path, "--step", 2, "-o", tmp_path / "model")["step"] == 2
