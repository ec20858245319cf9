"""Runs that branch from a checkpoint of another run."""

import jax
import numpy as np
import pytest

from axolotl_jax.cli import main
from axolotl_jax.weights.registry import load_weights
from tests.training.runs import make_train_argv, read_jsonl, read_losses


@pytest.fixture(scope="module")
def branch_run(dataset_directory, uninterrupted_run, tmp_path_factory):
    """A branch from step 3 of `uninterrupted_run`, with a profiler window and an offline Weights & Biases run."""
    wandb = pytest.importorskip("wandb")
    workdir = tmp_path_factory.mktemp("branch_run")
    argv = make_train_argv(dataset_directory, workdir, "wandb_project=test", "profile_steps=(6,6)")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        assert main([*argv, "--resume-from", str(uninterrupted_run), "--step", "3"]) == 0
        wandb.teardown()
    return workdir


def test_train_writes_profile_and_offline_wandb_run(branch_run):
    (wandb_path,) = branch_run.glob("wandb/offline-run-*/*.wandb")
    assert all(name.encode() in wandb_path.read_bytes() for name in read_jsonl(branch_run / "metrics.jsonl")[-1])
    assert len(list(branch_run.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1


def test_branch_with_unchanged_settings_matches_parent(run_cli, dataset_directory, uninterrupted_run, branch_run):
    argv = (*make_train_argv(dataset_directory, branch_run), "--resume-from", uninterrupted_run, "--step")
    actual = [record["loss"] for record in read_jsonl(branch_run / "metrics.jsonl")]
    np.testing.assert_array_equal(actual, read_losses(uninterrupted_run)[3:])
    jax.tree.map(np.testing.assert_array_equal, load_weights(branch_run).params, load_weights(uninterrupted_run).params)
    assert load_weights(branch_run).provenance["branched_at_steps"] == [3]
    assert run_cli(*argv, 3)["resumed_from"] == 6
    assert "not this branch" in run_cli(*argv, 6, expect_error=True)


@pytest.mark.parametrize(
    ("step", "override", "expected"),
    [
        ("4", "seed=1", "step 4 was not kept; the kept steps are 3, 6"),
        ("3", "model.dit.width=64", "differs in model.dit.width"),
        ("6", "seed=1", "nothing to train after step 6"),
        ("3", "frozen_params=('dti',)", "'dti' matches no parameter"),
        ("3", "frozen_params=('*',)", "no parameter to train"),
        ("3", "optimiser.rate_multipliers={'*/image_encoder':2}", "matches no trainable parameter"),
        ("3", "loss_terms={'absent':1}", "loss term 'absent' is not registered"),
        ("3", "loader_workers=100000000", "--shm-size"),
    ],
)
def test_train_rejects_invalid_branch(
    run_cli, dataset_directory, uninterrupted_run, tmp_path, step, override, expected
):
    argv = make_train_argv(dataset_directory, tmp_path / "branch", override)
    assert expected in run_cli(*argv, "--resume-from", uninterrupted_run, "--step", step, expect_error=True)
    assert not (tmp_path / "branch").exists()
