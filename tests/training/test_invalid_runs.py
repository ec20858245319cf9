"""Runs and exports that are rejected before they start."""

import pytest

from axolotl_jax.locks import lock_directory
from tests.training.runs import make_train_argv


def test_train_rejects_locked_workdir(run_cli, dataset_directory, tmp_path):
    with lock_directory(tmp_path):
        assert "another run" in run_cli(*make_train_argv(dataset_directory, tmp_path), expect_error=True)


@pytest.mark.parametrize(("field_name", "value"), [("model.dit.width", 64), ("batch_size", 4)])
def test_resume_rejects_changed_config(run_cli, dataset_directory, uninterrupted_run, field_name, value):
    argv = make_train_argv(dataset_directory, uninterrupted_run, f"{field_name}={value}")
    assert field_name in run_cli(*argv, expect_error=True)
    assert run_cli(*make_train_argv(dataset_directory, uninterrupted_run))["resumed_from"] == 6


def test_train_rejects_latents_of_different_autoencoder(run_cli, dataset_directory, tmp_path):
    argv = make_train_argv(dataset_directory, tmp_path / "run", "model.vae.width=64")
    assert "model.vae.width" in run_cli(*argv, expect_error=True)
    assert not (tmp_path / "run").exists()


def test_train_rejects_random_frozen_encoders(run_cli, dataset_directory, tmp_path):
    argv = make_train_argv(dataset_directory, tmp_path, "random_encoders=False")
    assert "would stay random" in run_cli(*argv, expect_error=True)


@pytest.mark.parametrize("output_name", ["autoencoder", "checkpoints/9", "checkpoints/dit.safetensors"])
def test_export_rejects_output_in_run_state(run_cli, uninterrupted_run, output_name):
    message = run_cli("export", uninterrupted_run, "-o", uninterrupted_run / output_name, expect_error=True)
    assert "part of the training run" in message
