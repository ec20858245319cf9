"""`format-2.tar.xz` contains a dataset, a run and its exported model, all written by commit 1c700bb with `tiny`.

The run has a checkpoint at step 2, and the losses that the same commit logged up to step 4.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import axolotl_jax as ax
from axolotl_jax.weights.model_directory import read_weights


@pytest.fixture
def archive_directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.tar.xz"), tmp_path, filter="data")
    return tmp_path


def read_losses(workdir):
    return [json.loads(line)["loss"] for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def test_export_of_released_run_equals_released_model(run_cli, archive_directory):
    expected = read_weights(archive_directory / "model")
    run_cli("export", archive_directory / "run", "-o", archive_directory / "model")
    actual = read_weights(archive_directory / "model")
    assert (actual.config, actual.license, actual.provenance) == (
        expected.config,
        expected.license,
        expected.provenance,
    )
    for params in (actual.params, ax.load(archive_directory / "run").params):
        jax.tree.map(np.testing.assert_array_equal, params, expected.params)


def test_train_resumes_released_run_with_released_losses(run_cli, archive_directory):
    workdir = archive_directory / "run"
    expected = read_losses(workdir)
    overrides = (f"--config.dataset={archive_directory / 'dataset'}", "--config.steps=4", "--config.validate_every=0")
    assert run_cli("train", "--config", "tiny", *overrides, "--workdir", workdir)["resumed_from"] == 2
    assert read_losses(workdir) == pytest.approx(expected, abs=5e-3)
    assert run_cli("export", workdir, "-o", archive_directory / "resumed")["step"] == 4
