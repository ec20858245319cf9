"""Runs that start from a model: full fine-tuning, LoRA, the EMA and a frozen VAE."""

import itertools
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from axolotl_jax.arrays import merge_params
from axolotl_jax.cli import main
from axolotl_jax.models.dit import Context, Dit
from axolotl_jax.training import clock
from axolotl_jax.weights.model_directory import read_weights
from axolotl_jax.weights.run_directory import export_weights
from tests.training.runs import (
    make_train_argv,
    read_checkpoint_item,
    read_jsonl,
    read_losses,
)


@pytest.fixture(scope="module")
def lora_run(dataset_directory, base_model_directory, tmp_path_factory):
    """The work directory of a two-step LoRA run with an EMA and the SDF loss, with a checkpoint at each step."""
    workdir = tmp_path_factory.mktemp("lora_run")
    overrides = (f"initial_model={base_model_directory}", "adapter_rank=2", "ema_decay=0.2", "steps=2")
    overrides += ("checkpoint_every=1", "field_weight=1", "field_queries=32")
    assert main(make_train_argv(dataset_directory, workdir, *overrides)) == 0
    return workdir


@pytest.mark.slow
def test_train_logs_field_error_when_field_weight_is_set(lora_run):
    assert [record["field_error"] > 0 for record in read_jsonl(lora_run / "metrics.jsonl")] == [True, True]


@pytest.mark.slow
def test_lora_training_leaves_base_dit_and_vae_unchanged(lora_run, base_model_directory):
    base_params = read_weights(base_model_directory).params
    params = read_checkpoint_item(lora_run, 2, "params")
    jax.tree.map(np.testing.assert_array_equal, params["dit"], merge_params(params["dit"], base_params["dit"]))
    jax.tree.map(np.testing.assert_array_equal, params["vae"], base_params["vae"])


@pytest.mark.slow
def test_ema_follows_configured_decay(lora_run):
    previous_ema = flatten_dict(read_checkpoint_item(lora_run, 1, "average"))
    params = flatten_dict(read_checkpoint_item(lora_run, 2, "params"))
    for path, actual in flatten_dict(read_checkpoint_item(lora_run, 2, "average")).items():
        expected = 0.2 * previous_ema[path] + 0.8 * params[path]
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
def test_export_merges_ema_of_lora_adapters(run_cli, lora_run, base_model_directory, tmp_path):
    run_cli("export", lora_run, "-o", tmp_path / "model")
    exported = read_weights(tmp_path / "model")
    base_params = read_weights(base_model_directory).params
    assert jax.tree.structure(exported.params) == jax.tree.structure(base_params)

    latents = np.random.default_rng(0).normal(size=(1, 16, 4)).astype(np.float32)
    context = Context(np.random.default_rng(0).normal(size=(1, 5, 32)).astype(np.float32))

    @jax.jit
    def apply_dit(dit_params):
        return Dit(exported.config.dit).apply({"params": dit_params}, latents, np.ones(1), context)[0]

    ema_params = merge_params(read_checkpoint_item(lora_run, 2, "params"), read_checkpoint_item(lora_run, 2, "average"))
    actual = apply_dit(exported.params["dit"])
    np.testing.assert_allclose(actual, apply_dit(ema_params["dit"]), atol=1e-5)
    assert abs(actual - apply_dit(base_params["dit"])).max() > 1e-2


def test_fine_tuning_leaves_only_frozen_encoders_unchanged(
    run_cli, dataset_directory, uninterrupted_run, base_model_directory, tmp_path
):
    run_cli(*make_train_argv(dataset_directory, tmp_path, f"initial_model={base_model_directory}"))
    initial_params = export_weights(uninterrupted_run).params["conditioner"]
    final_params = export_weights(tmp_path).params["conditioner"]
    is_leaf_unchanged = jax.tree.map(np.array_equal, initial_params, final_params)
    unchanged_modules = {name for name, tree in is_leaf_unchanged.items() if jax.tree.all(tree)}
    assert unchanged_modules == {"image_encoder", "point_encoder"}
    assert read_losses(tmp_path).mean() < read_losses(uninterrupted_run).mean()


@pytest.mark.slow
def test_train_without_latent_cache_ends_at_time_budget_and_exports_its_autoencoder(
    run_cli, dataset_directory, base_model_directory, tmp_path, monkeypatch
):
    dataset_copy = shutil.copytree(dataset_directory, tmp_path / "dataset", ignore=shutil.ignore_patterns("latents"))
    autoencoder_copy = shutil.copytree(base_model_directory, tmp_path / "autoencoder")
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=itertools.count().__next__))  # One second per step.
    argv = make_train_argv(dataset_copy, tmp_path / "run", "cache_latents=False", f"autoencoder={autoencoder_copy}")
    report = run_cli(*argv, "--config.time_budget_seconds=1.5")
    assert (report["step"], report["stopped"]) == (3, False)
    assert run_cli(*argv, "--config.time_budget_seconds=1.5")["step"] == 3
    assert run_cli(*argv, "--config.time_budget_seconds=2.5")["step"] == 5
    shutil.rmtree(autoencoder_copy)
    expected_params = read_weights(base_model_directory).params["vae"]
    for params in (export_weights(tmp_path / "run").params, read_checkpoint_item(tmp_path / "run", 5, "params")):
        jax.tree.map(np.testing.assert_array_equal, params["vae"], expected_params)
