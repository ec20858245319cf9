"""Helpers that start short training runs and read their work directories."""

import json
import os
import subprocess
import sys

import jax
import numpy as np

from axolotl_jax.weights.model_directory import read_param_tree
from axolotl_jax.weights.run_directory import export_weights


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_losses(workdir):
    records = read_jsonl(workdir / "metrics.jsonl")
    assert [record["step"] for record in records] == list(range(1, len(records) + 1))
    return np.array([record["loss"] for record in records])


def make_train_argv(dataset_directory, workdir, *overrides):
    """Returns the arguments of a six-step run of `tiny` with one DiT block, which compiles sooner than three."""
    overrides = ("model.dit.depth=1", *overrides)
    overrides = (f"dataset={dataset_directory}", "steps=6", "checkpoint_every=3", "validate_every=0", *overrides)
    return ["train", "--config", "tiny", "--workdir", str(workdir), *(f"--config.{override}" for override in overrides)]


def start_cli_process(argv, device_count=1, python_args=("-m", "axolotl_jax")):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([sys.executable, *python_args, *argv, "--json"], env=environment, stdout=subprocess.PIPE)


def wait_for_report(process):
    stdout, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(stdout)


def assert_runs_match(actual_workdir, expected_workdir):
    np.testing.assert_allclose(read_losses(actual_workdir), read_losses(expected_workdir), rtol=1e-4)
    actual_params = export_weights(actual_workdir).params
    expected_params = export_weights(expected_workdir).params
    errors = jax.tree.map(lambda actual, expected: abs(actual - expected).max(), actual_params, expected_params)
    assert max(jax.tree.leaves(errors)) < 5e-4


def read_checkpoint_item(workdir, step, item_name):
    return read_param_tree(workdir / "checkpoints" / str(step) / item_name)
