"""`format-1.tar.xz` contains two meshes, their dataset and a two-step training run, all written by commit 1450c87."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh

from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.data_pipeline.latent_cache import LatentCache
from axolotl_jax.data_pipeline.records import decode_views

CONFIG_ARGS = (
    "--config=tiny",
    "--config.prepare.views=6",
    "--config.prepare.surface_points=512",
    "--config.prepare.queries=256",
)


@pytest.fixture
def archive_directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path, filter="data")
    return tmp_path


def read_records_and_latents(dataset_directory):
    dataset = Dataset.open(dataset_directory)
    latent_records = LatentCache.open(dataset).open_records("train", dataset.entries)
    records = [
        {**record, "views": decode_views(record, np.arange(dataset.config.views))}
        for record in dataset.open_records("train")
    ]
    return records, [record["mean"].tobytes() for record in latent_records]


def test_export_reads_format_1_run(run_cli, archive_directory):
    assert run_cli("export", archive_directory / "run", "-o", archive_directory / "model")["step"] == 2


def test_train_resumes_format_1_run_on_upgraded_dataset_with_released_losses(run_cli, archive_directory):
    workdir = archive_directory / "run"
    overrides = (f"--config.dataset={archive_directory / 'dataset'}", "--config.steps=4", "--config.validate_every=0")
    assert run_cli("upgrade", archive_directory / "dataset") == {"previous_format_version": 1, "format_version": 3}
    assert run_cli("train", *CONFIG_ARGS, *overrides, "--workdir", workdir)["resumed_from"] == 2
    actual = [json.loads(line)["loss"] for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert actual == pytest.approx([2.7455, 2.5117, 2.0443, 1.6288], abs=5e-3)


def test_prepare_extends_format_1_dataset_and_reuses_records_and_latents(run_cli, archive_directory):
    mesh_directory = archive_directory / "meshes"
    dataset_directory = archive_directory / "dataset"
    expected_records, expected_latents = read_records_and_latents(dataset_directory)
    trimesh.creation.capsule().export(mesh_directory / "added.ply")

    argv = ("prepare", mesh_directory, "-o", dataset_directory, *CONFIG_ARGS, "--workers", 0, "--config.autoencoder=")
    report = run_cli(*argv)
    assert (report["prepared"], report["reused"]) == (1, 2)
    assert run_cli("encode", dataset_directory, "--model", archive_directory / "run" / "autoencoder")["encoded"] == 1

    actual_records, actual_latents = read_records_and_latents(dataset_directory)
    np.testing.assert_equal(actual_records[:-1], expected_records)
    assert actual_latents[:-1] == expected_latents
    assert not list(archive_directory.rglob("*-of-*"))
