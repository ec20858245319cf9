"""Training of the VAE, and the use of its export."""

import shutil

import numpy as np
import pytest

from axolotl_jax.cli import main
from tests.training.runs import make_train_argv, read_losses, start_cli_process, wait_for_report

AUTOENCODER_OVERRIDES = (
    "stage=autoencoder",
    "micro_batch=2",
    "steps=30",
    "checkpoint_every=30",
    "optimiser.muon_rate=0.01",
)


@pytest.fixture(scope="module")
def autoencoder_run(dataset_directory, tmp_path_factory):
    """The work directory of a single-device VAE run with Muon and gradient accumulation."""
    workdir = tmp_path_factory.mktemp("autoencoder_run")
    assert main(make_train_argv(dataset_directory, workdir, *AUTOENCODER_OVERRIDES, "validate_every=30")) == 0
    return workdir


@pytest.mark.slow
def test_autoencoder_training_reduces_loss(autoencoder_run):
    losses = read_losses(autoencoder_run)
    assert losses[-5:].mean() < 0.8 * losses[:2].mean()


@pytest.mark.slow
def test_gradient_accumulation_on_four_devices_matches_single_device(dataset_directory, autoencoder_run, tmp_path):
    argv = make_train_argv(dataset_directory, tmp_path, *AUTOENCODER_OVERRIDES, "fsdp=2")
    wait_for_report(start_cli_process(argv, device_count=4))
    np.testing.assert_allclose(read_losses(tmp_path)[:5], read_losses(autoencoder_run)[:5], rtol=1e-3)


@pytest.mark.slow
def test_demo_rejects_exported_autoencoder(run_cli, autoencoder_run, tmp_path):
    run_cli("export", autoencoder_run, "-o", tmp_path / "model")
    message = run_cli("demo", "-o", tmp_path / "demo", "--model", tmp_path / "model", expect_error=True)
    assert "autoencoder" in message
    assert "flow model" in message


@pytest.mark.slow
def test_encode_with_exported_autoencoder_encodes_each_object_once(
    run_cli, dataset_directory, autoencoder_run, tmp_path
):
    run_cli("export", autoencoder_run, "-o", tmp_path / "model")
    dataset_copy = shutil.copytree(dataset_directory, tmp_path / "dataset")
    assert run_cli("encode", dataset_copy, "--model", tmp_path / "model", "--replace") == {"encoded": 4}
    assert run_cli("encode", dataset_copy, "--model", tmp_path / "model") == {"encoded": 0}
