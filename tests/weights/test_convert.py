import argparse
import os
import shutil
import subprocess
import sys

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import axolotl_jax as ax
from axolotl_jax.weights.hub import RELEASES
from axolotl_jax.weights.model_directory import read_weights

DIT_CHECKPOINT = "hunyuan3d-dit-v2-1/model.fp16.ckpt"
FILE_SIZE_LIMIT_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
from axolotl_jax import cli
sys.exit(cli.main())
"""


def assert_trees_equal(actual, expected):
    assert jax.tree.all(jax.tree.map(np.array_equal, actual, expected))


def list_file_names(directory):
    return [path.name for path in directory.iterdir()]


@pytest.fixture
def state_dict(get_release_tensors):
    """The nested state dict of the small release's DiT checkpoint."""
    return {network: get_release_tensors(f"{network}.") for network in ("model", "vae", "conditioner")}


def test_export_of_converted_dit_returns_original_tensors(run_cli, hunyuan_directory, get_release_tensors, tmp_path):
    run_cli("export", hunyuan_directory, "-o", tmp_path / "dit.safetensors")
    actual = load_file(tmp_path / "dit.safetensors")
    assert_trees_equal(actual, get_release_tensors("model."))
    assert {tensor.dtype for tensor in actual.values()} == {np.dtype("float16")}


def test_convert_and_export_record_license_and_provenance(run_cli, hunyuan_directory, tmp_path):
    assert "South Korea" in (hunyuan_directory / "LICENCE.txt").read_text()
    run_cli("export", hunyuan_directory, "-o", tmp_path / "dit.safetensors")
    with safetensors.safe_open(tmp_path / "dit.safetensors", "numpy") as file:
        assert "Tencent" in file.metadata()["licence"]
        assert DIT_CHECKPOINT in file.metadata()["provenance"]


@pytest.mark.parametrize("layout", ["safetensors", "shared_storage", "file_path", "no_vae_directory"])
def test_convert_gives_same_params_for_each_release_layout(
    run_cli,
    hunyuan_directory,
    release_directory,
    get_release_tensors,
    state_dict,
    save_torch_checkpoint,
    tmp_path,
    layout,
):
    checkpoint_path = release_directory / DIT_CHECKPOINT
    source = release_directory
    match layout:
        case "safetensors":
            checkpoint_path.unlink()
            save_file(get_release_tensors(""), checkpoint_path.with_suffix(".safetensors"))
        case "shared_storage":
            save_torch_checkpoint(checkpoint_path, state_dict)
        case "file_path":
            source = checkpoint_path
        case "no_vae_directory":
            shutil.rmtree(release_directory / "hunyuan3d-vae-v2-1")
    run_cli("convert", source, "-o", tmp_path / "model")
    assert_trees_equal(read_weights(tmp_path / "model").params, read_weights(hunyuan_directory).params)


def test_convert_accepts_vae_directory(run_cli, hunyuan_directory, release_directory, tmp_path):
    run_cli("convert", release_directory / "hunyuan3d-vae-v2-1", "-o", tmp_path / "vae")
    assert_trees_equal(read_weights(tmp_path / "vae").params, read_weights(hunyuan_directory, "vae").params)


def test_convert_vecsetx_writes_encoder_only_model(run_cli, reference_directory, tmp_path):
    run_cli("convert", reference_directory / "checkpoints" / "VecSetX", "-o", tmp_path / "model")
    actual = read_weights(tmp_path / "model").params["conditioner"]["point_encoder"]["latents"]
    expected = load_file(reference_directory / "vecsetx_learnable_nb" / "weights.safetensors")["latents.weight"]
    assert_trees_equal(actual, expected)
    with pytest.raises(ax.InputError, match="only an encoder"):
        ax.load(tmp_path / "model")


class MkdirOnUnpickle:
    """Creates the directory `path` if an unrestricted unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("defect", "expected_message"),
    [
        ("truncated", "truncated"),
        ("lfs_pointer", "Git LFS pointer"),
        ("disallowed_global", "mkdir, which is not on the allow-list"),
        ("missing_tensor", "missing tensors: blocks.1.norm2.bias"),
        ("unexpected_tensor", "unexpected tensors: blocks.1.surprise"),
        ("nan", "blocks.1.norm2.bias has NaN"),
        ("unexpected_prefix", "unexpected tensors: ema.weight"),
        ("wrong_shape", "blocks.1.norm2.bias has shape (3,)"),
    ],
)
def test_convert_rejects_invalid_checkpoint(
    run_cli, release_directory, state_dict, save_torch_checkpoint, tmp_path, defect, expected_message
):
    dit_tensors = state_dict["model"]
    match defect:
        case "disallowed_global":
            state_dict["args"] = argparse.Namespace(x=MkdirOnUnpickle(tmp_path / "executed"))
        case "missing_tensor":
            del dit_tensors["blocks.1.norm2.bias"]
        case "unexpected_tensor":
            dit_tensors["blocks.1.surprise"] = np.ones(3)
        case "nan":
            dit_tensors["blocks.1.norm2.bias"] = np.nan * dit_tensors["blocks.1.norm2.bias"]
        case "unexpected_prefix":
            state_dict["ema.weight"] = np.ones(3)
        case "wrong_shape":
            dit_tensors["blocks.1.norm2.bias"] = np.ones(3)
    checkpoint_path = release_directory / DIT_CHECKPOINT
    save_torch_checkpoint(checkpoint_path, state_dict)
    match defect:
        case "truncated":
            checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-500])
        case "lfs_pointer":
            checkpoint_path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 7366389768\n")

    message = run_cli("convert", release_directory, "-o", tmp_path / "model", expect_error=True)
    assert str(checkpoint_path) in message
    assert expected_message in message
    assert list_file_names(tmp_path) == ["release"]


def test_convert_rejects_unsupported_setting(run_cli, release_directory, tmp_path):
    config_path = (release_directory / DIT_CHECKPOINT).with_name("config.yaml")
    config_path.write_text(config_path.read_text().replace("include_pi: false", "include_pi: true"))
    message = run_cli("convert", release_directory, "-o", tmp_path / "model", expect_error=True)
    assert "config.yaml: include_pi is True" in message


def test_convert_rejects_missing_config(run_cli, release_directory, tmp_path):
    (release_directory / DIT_CHECKPOINT).with_name("config.yaml").unlink()
    message = run_cli("convert", release_directory, "-o", tmp_path / "model", expect_error=True)
    assert "config.yaml: no such file" in message


def test_convert_rejects_insufficient_disk_space(run_cli, release_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: argparse.Namespace(free=1000))
    assert "disk space" in run_cli("convert", release_directory, "-o", tmp_path / "model", expect_error=True)
    assert list_file_names(tmp_path) == ["release"]


@pytest.mark.parametrize("output_name", ["model", "dit.safetensors"])
def test_failed_write_leaves_no_partial_output(hunyuan_directory, release_directory, tmp_path, output_name):
    command = ("convert", release_directory) if output_name == "model" else ("export", hunyuan_directory)
    argv = [sys.executable, "-B", "-c", FILE_SIZE_LIMIT_SCRIPT, *command, "-o", tmp_path / output_name]
    process = subprocess.run(argv, capture_output=True, text=True)
    assert process.returncode == 1
    assert f"{tmp_path / output_name}: could not be written" in process.stderr
    assert "Traceback" not in process.stderr
    assert list_file_names(tmp_path) == ["release"]


def test_load_rejects_model_with_missing_chunk(hunyuan_directory, tmp_path):
    model_directory = shutil.copytree(hunyuan_directory, tmp_path / "model")
    (model_directory / "params" / "dit.stages_0.mlp.up.kernel" / "1.0.0").unlink()
    with pytest.raises(ax.InputError, match="missing params/dit"):
        ax.load(model_directory)


@pytest.fixture
def download_calls(release_directory, tmp_path, monkeypatch):
    """Mocks the Hub with `release_directory`, and records the `(repository, revision)` of each download."""
    calls = []

    def download_snapshot(repository, revision, **_):
        calls.append((repository, revision))
        return release_directory

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return calls


@pytest.mark.usefixtures("download_calls")
def test_load_rejects_download_with_wrong_checksum():
    with pytest.raises(ax.InputError, match="SHA-256"):
        ax.load("hunyuan3d-2.1")


def test_load_retries_incomplete_download_then_caches_pinned_revision(
    download_calls, release_directory, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("axolotl_jax.weights.convert.EXPECTED_SHA256", {})
    backup_path = (release_directory / DIT_CHECKPOINT).rename(tmp_path / "backup")
    with pytest.raises(ax.InputError, match="missing from the snapshot"):
        ax.load("hunyuan3d-2.1")

    backup_path.rename(release_directory / DIT_CHECKPOINT)
    download_calls.clear()
    assert_trees_equal(ax.load("hunyuan3d-2.1").params, ax.load("hunyuan3d-2.1").params)
    assert download_calls == [("tencent/Hunyuan3D-2.1", RELEASES["hunyuan3d-2.1"].revision)]
    assert "European Union" in caplog.text


def test_complete_reports_failed_download(run_cli, image_path, tmp_path, monkeypatch):
    def raise_forbidden(*_, **__):
        raise PermissionError("403 Forbidden\nresponse body")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_forbidden)
    argv = ("complete", image_path, "-o", tmp_path / "mesh.glb", "--model", "hunyuan3d-2.1")
    message = run_cli(*argv, expect_error=True)
    assert "model.fp16.ckpt" in message
    assert "403 Forbidden" in message
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == [image_path]
