"""The examples of a custom encoder, loss term and regime, in one run."""

import shutil
from pathlib import Path

import pytest
from flax.traverse_util import flatten_dict

import axolotl_jax as ax
from axolotl_jax.plugins import CONDITION_ENCODERS
from axolotl_jax.weights.model_directory import read_weights
from axolotl_jax.weights.registry import load_weights
from tests.training.runs import make_train_argv, read_jsonl


@pytest.fixture(scope="module")
def examples_config_path(tmp_path_factory):
    """A config file that imports the three examples as its neighbors, and combines them with parameter patterns."""
    directory = shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path_factory.mktemp("config") / "examples")
    (directory / "combined.py").write_text(
        "import custom_encoder, custom_loss, custom_regime\n"
        "def get_config():\n"
        "    config = custom_encoder.get_config()\n"
        "    config.loss_terms = custom_loss.get_config().loss_terms\n"
        "    config.regimes = custom_regime.get_config().regimes\n"
        "    config.model.dit.update(depth=1, expert_blocks=0)\n"
        "    config.model.conditioner.views = 1\n"
        "    config.regimes.update(sparse_views=0, point_dropout=0, editing=0)\n"
        "    config.frozen_params = ('dit/stages_*',)\n"
        "    return config\n"
    )
    return directory / "combined.py"


@pytest.mark.compile_bound
@pytest.mark.slow
def test_examples_train_resume_and_export(run_cli, examples_config_path, dataset_directory, tmp_path, monkeypatch):
    workdir = tmp_path / "run"
    argv = (*make_train_argv(dataset_directory, workdir), "--config", examples_config_path)
    run_cli(*argv, "--config.steps=1")
    assert run_cli(*argv, "--config.steps=3", "--config.loader_workers=1")["resumed_from"] == 1
    assert all(record["loss_latent_spread"] > 0 for record in read_jsonl(workdir / "metrics.jsonl"))

    run_cli("export", workdir, "-o", tmp_path / "model")
    initial_params = flatten_dict(load_weights(f"{workdir}@1").params, sep="/")
    final_params = flatten_dict(read_weights(tmp_path / "model").params, sep="/")
    changed_paths = [path for path, leaf in final_params.items() if leaf.tobytes() != initial_params[path].tobytes()]
    assert "conditioner/custom_box_corners/Dense_0/kernel" in changed_paths
    assert not any(path.startswith("dit/stages_") for path in changed_paths)

    monkeypatch.delitem(CONDITION_ENCODERS.implementations, "box_corners")
    argv = ("encode", dataset_directory, "--model", tmp_path / "model")
    with pytest.raises(ax.InputError, match=r"'box_corners' is not registered.*config file$"):
        ax.load(tmp_path / "model")
    message = run_cli("demo", "--model", tmp_path / "model", "-o", tmp_path / "demo", expect_error=True)
    assert "or pass it as --plugin" in message
    run_cli(*argv, "--plugin", examples_config_path.with_name("custom_encoder.py"))
    assert "custom_box_corners" in ax.load(tmp_path / "model").params["conditioner"]
