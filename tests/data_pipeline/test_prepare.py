import json
import resource
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import trimesh
from PIL import Image

from axolotl_jax.data_pipeline import prepare_object
from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.data_pipeline.latent_cache import LatentCache
from axolotl_jax.data_pipeline.tfds_directory import open_split
from axolotl_jax.data_pipeline.workers import ResourceLimitError
from axolotl_jax.errors import InputError
from axolotl_jax.locks import exclude_readers, lock_directory, lock_for_reading

TINY_FLAGS = ("--config", "tiny", "--workers", 0)
SKIP_ENCODING = "--config.autoencoder="
# The audit hook blocks and records each attempt to use the network.
PLAIN_TFDS_SCRIPT = """
import json, sys

network_calls = []

def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        network_calls.append(repr(arguments))
        raise OSError("the network is blocked")

sys.addaudithook(block_network)
import tensorflow_datasets as tfds

records = tfds.builder_from_directory(sys.argv[1]).as_data_source("train")
ids = [record["id"].decode() for record in records]
views = tfds.builder_from_directory(sys.argv[1] + "/views").as_data_source("train")
assert len(views) % len(ids) == 0 and views[len(views) - 1]["image"]
unexpected_imports = sorted({"axolotl_jax", "tensorflow"} & sys.modules.keys())
print(json.dumps({"ids": ids, "network_calls": network_calls, "unexpected_imports": unexpected_imports}))
"""


@pytest.fixture
def mesh_copy(mesh_directory, tmp_path):
    return shutil.copytree(mesh_directory, tmp_path / "source")


@pytest.fixture
def dataset_copy(dataset_directory, tmp_path):
    return shutil.copytree(dataset_directory, tmp_path / "dataset")


def read_raw_records(directory):
    return [record for path in (directory, directory / "views") for record in open_split(path, "train", raw=True)]


def test_dataset_opens_in_plain_tfds_without_tensorflow_or_network(dataset_directory, tmp_path):
    command = [sys.executable, "-c", PLAIN_TFDS_SCRIPT, dataset_directory]
    actual = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    expected_ids = [entry.id for entry in Dataset.open(dataset_directory).entries]
    assert len(expected_ids) == 4
    assert actual == {"ids": expected_ids, "network_calls": [], "unexpected_imports": []}


def test_record_queries_match_analytic_box_sdf(dataset_directory):
    dataset = Dataset.open(dataset_directory)
    record = dataset.open_records("train")[[entry.file for entry in dataset.entries].index("box.glb")]
    queries = record["queries"].astype(float)
    axis_distances = abs(queries[:, :3]) - np.array([1, 2, 3]) / 3
    expected = record["skin"] - np.linalg.norm(axis_distances.clip(0), axis=1) - axis_distances.max(1).clip(max=0)
    assert np.percentile(abs(queries[:, 3] - expected), 99) < 0.015


def test_prepare_updates_dataset_incrementally_when_input_changes(run_cli, mesh_copy, dataset_copy):
    (dataset_copy / "notes.txt").write_text("user file")
    (mesh_copy / "ring.obj").unlink()
    trimesh.creation.capsule().export(mesh_copy / "new.glb")
    shutil.copy(mesh_copy / "box.glb", mesh_copy / "duplicate.glb")
    for name in ("empty.obj", "rig.fbx", "broken.zip"):
        (mesh_copy / name).touch()
    (mesh_copy / "cut.glb").write_bytes((mesh_copy / "box.glb").read_bytes()[:300])
    (mesh_copy / "nan.obj").write_text("v 0 0 0\nv 1 0 0\nv nan 1 0\nf 1 2 3\n")
    (mesh_copy / "flat.obj").write_text("v 0 0 0\nv 1 0 1\nv 0 1 2\nv 1 1 3\nf 1 2 4 3\n")
    with (mesh_copy / "huge.ply").open("wb") as file:
        file.truncate(17 * 10**9)  # A sparse file takes no disk space.

    report = run_cli("prepare", mesh_copy, "-o", dataset_copy, *TINY_FLAGS, SKIP_ENCODING)
    assert (report["prepared"], report["reused"], report["removed"]) == (1, 3, 0)
    assert report["retained"] == ["ring.obj"]
    actual_reasons = {skipped["file"]: skipped["reason"] for skipped in report["skipped"]}
    expected_reasons = {
        "duplicate.glb": "duplicate of box.glb",
        "empty.obj": "empty",
        "cut.glb": "truncated",
        "nan.obj": "NaN",
        "rig.fbx": "Blender",
        "broken.zip": "empty",
        "flat.obj": "flat",
        "huge.ply": "limit",
    }
    assert actual_reasons.keys() == expected_reasons.keys()
    for name, expected in expected_reasons.items():
        assert expected in actual_reasons[name]
    assert (dataset_copy / "notes.txt").read_text() == "user file"

    dataset = Dataset.open(dataset_copy)
    record_ids = [record["id"].decode() for record in dataset.open_records("train")]
    assert record_ids == [entry.id for entry in dataset.entries]
    with pytest.raises(InputError, match="changed after it was encoded"):
        LatentCache.open(dataset)
    assert run_cli("encode", dataset_copy, "--model", dataset_copy / "latents" / "autoencoder") == {"encoded": 1}
    assert len(LatentCache.open(dataset).open_records("train", dataset.entries)) == 5


def test_prepare_writes_same_records_from_archive(run_cli, mesh_directory, dataset_directory, tmp_path):
    archive_path = shutil.make_archive(tmp_path / "meshes", "zip", mesh_directory)
    run_cli("prepare", archive_path, "-o", tmp_path / "dataset", *TINY_FLAGS)
    assert read_raw_records(tmp_path / "dataset") == read_raw_records(dataset_directory)


def test_prepare_requires_replace_flag_to_discard_most_records(run_cli, mesh_directory, dataset_copy):
    argv = ["prepare", mesh_directory / "box.glb", "-o", dataset_copy, *TINY_FLAGS, SKIP_ENCODING]
    assert "3 of its 4 objects" in run_cli(*argv, expect_error=True)
    assert len(Dataset.open(dataset_copy).open_records("train")) == 4
    assert "other sizes" in run_cli(*argv, "--config.prepare.views=5", expect_error=True)
    assert run_cli(*argv, "--replace")["removed"] == 3


def test_prepare_keeps_records_of_missing_and_corrupt_files_until_replaced(
    run_cli, mesh_copy, dataset_directory, dataset_copy
):
    (mesh_copy / "ring.obj").unlink()
    (mesh_copy / "box.glb").write_bytes(b"glTF")
    argv = ["prepare", mesh_copy, "-o", dataset_copy, *TINY_FLAGS]
    assert run_cli(*argv)["retained"] == ["box.glb", "ring.obj"]
    assert read_raw_records(dataset_copy) == read_raw_records(dataset_directory)
    assert run_cli(*argv, "--replace")["removed"] == 2
    assert [entry.file for entry in Dataset.open(dataset_copy).entries] == ["ball.ply", "cône.STL"]


def test_prepare_changes_no_shard_while_dataset_is_read(run_cli, mesh_copy, dataset_directory, dataset_copy):
    argv = ["prepare", mesh_copy, "-o", dataset_copy, *TINY_FLAGS, "--replace"]
    with lock_for_reading(dataset_copy), lock_for_reading(dataset_copy):
        assert run_cli(*argv)["reused"] == 4
        (mesh_copy / "ring.obj").unlink()
        assert "a training run is reading it" in run_cli(*argv, expect_error=True)
    assert read_raw_records(dataset_copy) == read_raw_records(dataset_directory)


def test_train_refuses_dataset_that_is_being_changed(run_cli, dataset_copy, tmp_path):
    argv = ["train", "--config=tiny", f"--config.dataset={dataset_copy}", "--workdir", tmp_path / "run"]
    with exclude_readers(dataset_copy):
        assert f"{dataset_copy}: another run is writing" in run_cli(*argv, expect_error=True)


def test_prepare_excludes_test_set_from_mixed_source(run_cli, mesh_copy, dataset_copy):
    (mesh_copy / "Toys4k").mkdir()
    (mesh_copy / "ring.obj").rename(mesh_copy / "Toys4k" / "ring.obj")
    argv = ["prepare", mesh_copy, "-o", dataset_copy, *TINY_FLAGS, SKIP_ENCODING]
    assert run_cli(*argv, "--include-test-sets")["skipped"] == []
    assert "must not be trained on; set --replace" in run_cli(*argv, expect_error=True)
    report = run_cli(*argv, "--replace")
    assert report["removed"] == 1
    assert "test set Toys4K" in report["skipped"][0]["reason"]


def test_prepare_never_holds_out_synthetic_mesh(run_cli, mesh_directory, tmp_path):
    shutil.copy(mesh_directory / "ball.ply", tmp_path / "stretched-000007.ply")
    shutil.copy(mesh_directory / "box.glb", tmp_path)
    flags = (*TINY_FLAGS, SKIP_ENCODING, "--config.prepare.validation_share=1")
    run_cli("prepare", tmp_path, "-o", tmp_path / "dataset", *flags)
    actual = {entry.file: entry.split for entry in Dataset.open(tmp_path / "dataset").entries}
    assert actual == {"box.glb": "validation", "stretched-000007.ply": "train"}


def test_prepare_propagates_bug_instead_of_skipping_object(run_cli, mesh_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare_object, "make_record", lambda *_: [][0])
    with pytest.raises(IndexError, match=r"while preparing box\.glb"):
        run_cli("prepare", mesh_directory / "box.glb", "-o", tmp_path, *TINY_FLAGS)


@pytest.mark.parametrize(("size_factor", "expected_directory"), [(0.1, "records"), (0.5, "shards")])
def test_prepare_reports_failed_write_with_path(
    run_cli, mesh_directory, dataset_directory, tmp_path, size_factor, expected_directory
):
    """A limit below the size of an object fails when it is staged, and one below that of a shard when it is packed."""
    max_file_bytes = int(size_factor * sum(map(len, read_raw_records(dataset_directory))))
    argv = ["prepare", mesh_directory, "-o", tmp_path, *TINY_FLAGS, SKIP_ENCODING]
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    try:
        message = run_cli(*argv, expect_error=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert "File too large" in message
    assert f"{tmp_path}/.axolotl-staging/{expected_directory}" in message


def test_prepare_keeps_previous_record_when_limit_is_exceeded(
    run_cli, mesh_copy, dataset_directory, dataset_copy, monkeypatch
):
    def raise_timeout(*_):
        raise ResourceLimitError("exceeded the timeout")

    trimesh.creation.capsule().export(mesh_copy / "new.glb")
    monkeypatch.setattr(prepare_object, "run_in_subprocess", raise_timeout)
    report = run_cli("prepare", mesh_copy, "-o", dataset_copy, *TINY_FLAGS)
    assert {"file": "new.glb", "reason": "exceeded the timeout"} in report["skipped"]
    assert read_raw_records(dataset_copy) == read_raw_records(dataset_directory)


@pytest.mark.parametrize("pattern", ["**/*.array_record*", "views/*.array_record*"])
def test_prepare_rebuilds_truncated_shards(run_cli, mesh_directory, dataset_copy, pattern):
    for shard_path in dataset_copy.glob(pattern):
        shard_path.write_bytes(shard_path.read_bytes()[:1000])
    with pytest.raises(InputError, match="truncated"):
        Dataset.open(dataset_copy).open_records("train")
    assert run_cli("prepare", mesh_directory, "-o", dataset_copy, *TINY_FLAGS)["prepared"] == 4
    dataset = Dataset.open(dataset_copy)
    assert len(list(LatentCache.open(dataset).open_records("train", dataset.entries))) == 4


def test_dataset_open_rejects_newer_format_version(dataset_directory, tmp_path):
    manifest = json.loads((dataset_directory / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format.version 99"):
        Dataset.open(tmp_path)


def test_prepare_writes_same_records_with_beam(run_cli, mesh_directory, dataset_directory, tmp_path):
    pytest.importorskip("apache_beam")
    assert run_cli("prepare", mesh_directory, "-o", tmp_path, *TINY_FLAGS, SKIP_ENCODING, "--beam")["prepared"] == 4
    assert read_raw_records(tmp_path) == read_raw_records(dataset_directory)


@pytest.mark.slow
def test_prepare_resumes_after_kill_without_rereading_finished_objects(
    run_cli, mesh_copy, dataset_directory, tmp_path, monkeypatch
):
    output_directory = tmp_path / "dataset"
    trimesh.creation.icosphere(6).export(mesh_copy / "c-slow.stl")  # sorts after ball.ply and box.glb
    argv = ["prepare", mesh_copy, "-o", output_directory, "--config", "tiny", SKIP_ENCODING]
    with subprocess.Popen([sys.executable, "-m", "axolotl_jax", *argv, "--workers", "1"]) as process:
        while len(list(output_directory.glob(".axolotl-staging/notes/??/[!.]*"))) < 2 and process.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert workers
    _, remaining_workers = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in remaining_workers)

    (mesh_copy / "c-slow.stl").unlink()
    read_names = []
    read_mesh = prepare_object.read_mesh

    def record_read(path, resolver):
        read_names.append(path.name)
        return read_mesh(path, resolver)

    monkeypatch.setattr(prepare_object, "read_mesh", record_read)
    assert run_cli(*argv, "--workers", 0)["reused"] >= 2
    assert not {"ball.ply", "box.glb"} & set(read_names)
    assert read_raw_records(output_directory) == read_raw_records(dataset_directory)
    read_names.clear()
    assert run_cli(*argv, "--workers", 0)["reused"] == 4
    assert read_names == []


def test_prepare_tracks_missing_added_and_modified_texture(run_cli, tmp_path):
    input_directory = tmp_path / "source"
    output_directory = tmp_path / "dataset"
    input_directory.mkdir()
    vertex_lines = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nvt 0 0\n"
    (input_directory / "a.obj").write_text(f"mtllib a.mtl\nusemtl m\n{vertex_lines}f 1/1 2/1 3/1\nf 1/1 2/1 4/1\n")
    (input_directory / "a.mtl").write_text("newmtl m\nmap_Kd texture.png\n")
    argv = ["prepare", input_directory, "-o", output_directory, *TINY_FLAGS, SKIP_ENCODING]
    assert run_cli(*argv)["missing_textures"] == ["a.obj"]
    assert run_cli("filter", output_directory, "--drop", "missing_texture")["kept"] == 0
    for color in ("red", "blue"):
        Image.new("RGB", (4, 4), color).save(input_directory / "texture.png")
        report = run_cli(*argv)
        assert (report["prepared"], report["missing_textures"]) == (1, [])
    report = run_cli("filter", output_directory)
    assert (report["kept"], report["dropped"]) == (1, ["missing_texture"])


def test_prepare_keeps_split_assignment_when_dataset_grows(run_cli, tmp_path):
    def add_boxes_and_get_splits(indices):
        for index in indices:
            trimesh.creation.box([1, 2, 3 + index]).export(tmp_path / f"{99 - index}.stl")
        run_cli("prepare", tmp_path, "-o", tmp_path / "dataset", *TINY_FLAGS, "--config.prepare.validation_share=0.5")
        return {(entry.file, entry.split) for entry in Dataset.open(tmp_path / "dataset").entries}

    initial_splits = add_boxes_and_get_splits(range(6))
    assert {split for _, split in initial_splits} == {"train", "validation"}
    assert initial_splits < add_boxes_and_get_splits(range(6, 9))


def test_prepare_rejects_locked_output_directory(run_cli, mesh_directory, tmp_path):
    with lock_directory(tmp_path):
        assert "another run" in run_cli("prepare", mesh_directory, "-o", tmp_path, *TINY_FLAGS, expect_error=True)


def test_preview_shows_each_regime(run_cli, dataset_directory, tmp_path):
    figure_path = tmp_path / "preview.png"
    report = run_cli("preview", dataset_directory, "--config", "tiny", "--samples", 3, "-o", figure_path)
    assert [sample["regime"] for sample in report["samples"]] == ["sparse_views", "point_dropout", "editing"]
    for row in np.array_split(np.asarray(Image.open(figure_path), int)[20:], 3):
        is_point_color = row[..., 0] - row[..., 2] > 100  # Points are orange.
        assert is_point_color.mean() > 0.01
