"""End-to-end tests of the commands. `conftest.py` also checks the JSON keys of each command that they run."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image

from axolotl_jax.cli import COMMANDS, main
from axolotl_jax.weights.model_directory import write_weights
from axolotl_jax.weights.registry import load_weights
from tests.training.runs import make_train_argv

METRIC_COLUMNS = {"f_score", "precision", "recall", "chamfer", "voxel_iou"}


def read_rgb(path):
    return np.asarray(Image.open(path).convert("RGB")).astype(int)


def compute_iou(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


def test_help_does_not_import_jax():
    code = "import sys; from axolotl_jax import cli; cli.create_parser().format_help(); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_help_includes_example(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"example:\n  axolotl {command} " in capsys.readouterr().out


def test_demo_completes_occluded_mesh(run_cli, tmp_path):
    report = run_cli("demo", "-o", tmp_path)
    assert report["f_score"] > report["observed_points_f_score"] + 0.1
    assert trimesh.load_mesh(tmp_path / "completion.glb").is_watertight

    # Below its titles, the figure has four columns of two square panels: views, points, completion, ground truth.
    figure = read_rgb(tmp_path / "completion.png")
    panel_size = figure.shape[1] // 4
    columns = np.split(figure[-2 * panel_size :], 4, axis=1)
    views_mask, points_mask, completion_mask, truth_mask = (column.min(2) < 240 for column in columns)
    assert views_mask.mean() > 0.05
    assert truth_mask.mean() > 0.1
    assert (points_mask & truth_mask).sum() > 0.9 * points_mask.sum()
    assert compute_iou(completion_mask, truth_mask) > max(0.85, compute_iou(points_mask, truth_mask))
    completion_red, _, completion_blue = columns[2][completion_mask].mean(0)
    truth_red, _, truth_blue = columns[3][truth_mask].mean(0)
    assert completion_blue > completion_red
    assert truth_red > truth_blue


@pytest.mark.slow
def test_prepare_train_export_evaluate_end_to_end(run_cli, mesh_directory, dataset_directory, tmp_path):
    workdir = tmp_path / "run"
    run_cli(*make_train_argv(dataset_directory, workdir, "steps=60", "checkpoint_every=60"))
    losses = [json.loads(line)["loss"] for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert np.mean(losses[-10:]) < 0.85 * np.mean(losses[:5])

    run_cli("export", workdir, "-o", tmp_path / "model")
    overrides = ("--config.image_size=64", "--config.samples=20000")
    evaluate_argv = ("evaluate", mesh_directory, "--model", tmp_path / "model", *overrides)
    results_directory = tmp_path / "results"
    summary = run_cli(*evaluate_argv, "-o", results_directory)
    rows = list(csv.DictReader((results_directory / "results.csv").read_text(encoding="utf-8").splitlines()))
    assert len(rows) == 8
    assert rows[0].keys() >= METRIC_COLUMNS
    assert not any(row["failure"] for row in rows)
    assert summary == json.loads((results_directory / "summary.json").read_text())
    assert (results_directory / "report.html").read_text(encoding="utf-8").count("image/jpeg") == 8

    # The metrics must not depend on the batch size.
    run_cli(*evaluate_argv, "-o", tmp_path / "unbatched", "--config.batch_size=1", "--config.pictures=0")
    differences = run_cli("compare", results_directory, tmp_path / "unbatched")["differences"]
    assert len(differences) == 2
    for pair in differences:
        assert (pair["objects"], pair["better"], pair["worse"], pair["chamfer_difference"]) == (4, 0, 0, 0)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("missing.ply", None, "no such file"),
        ("empty.ply", b"", "is empty"),
        ("noise.ply", b"not a ply", "no end_header"),
        ("noise.glb", b"not a glb, though long enough", "not a GLB"),
        ("nan.xyz", b"0 0 0\n1 nan 0\n", "NaN"),
        ("one.xyz", b"1 2 3\n", "points coincide"),
        ("notes.doc", b"hello", "not a capture"),
        ("transforms.json", b'{"frames": []}', "neither views nor points"),
        ("transforms.json", b'{"frames": [{}]}', "no 'file_path'"),
    ],
)
def test_complete_rejects_invalid_input_without_writing_files(run_cli, tmp_path, file_name, content, expected_message):
    if content is not None:
        (tmp_path / file_name).write_bytes(content)
    message = run_cli("complete", tmp_path / file_name, "-o", tmp_path / "output" / "mesh.glb", expect_error=True)
    assert file_name in message
    assert expected_message in message
    assert [path.name for path in tmp_path.iterdir()] == ([] if content is None else [file_name])


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("stpes=3", "`stpes` is an unknown config field; did you mean 'steps'"),
        ("model.dit.size=3", "`model.dit.size` is an unknown config field"),
        ("steps=many", "'steps'"),
        ("batch_size=0", "'batch_size'"),
        ("model.dit.heads=5", "heads=5"),
        ("dataset=nowhere", "nowhere: not a dataset"),
    ],
)
def test_train_rejects_invalid_override_without_writing_files(run_cli, tmp_path, override, expected_message):
    argv = ("train", "--config", "tiny", f"--config.{override}", "--workdir", tmp_path / "run")
    assert expected_message in run_cli(*argv, expect_error=True)
    assert not list(tmp_path.iterdir())


def test_train_rejects_prepare_override_that_differs_from_dataset(run_cli, dataset_directory, tmp_path):
    argv = ("train", "--config", "tiny", "--config.dataset", dataset_directory, "--workdir", tmp_path / "run")
    assert "another prepare.views" in run_cli(*argv, "--config.prepare.views=31", expect_error=True)
    assert not list(tmp_path.iterdir())


def test_complete_writes_no_files_when_field_has_no_surface(run_cli, mesh_directory, tmp_path):
    weights = load_weights("nano")
    vae_params = weights.params["vae"]
    constant_output_layer = {"kernel": 0 * vae_params["to_field"]["kernel"], "bias": -np.ones(1)}
    params = weights.params | {"vae": vae_params | {"to_field": constant_output_layer}}
    write_weights(tmp_path / "model", replace(weights, params=params))
    argv = ("complete", mesh_directory / "box.glb", "-o", tmp_path / "mesh.glb", "--model", tmp_path / "model")
    assert "no surface" in run_cli(*argv, "--no-correction", expect_error=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.fixture(scope="module")
def box_capture_directory(mesh_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("box") / "capture"
    options = ["--views", "7", "--occluders", "0", "--size", "64"]
    assert main(["observe", str(mesh_directory / "box.glb"), "-o", str(directory), *options]) == 0
    return directory


def test_inspect_selects_same_views_as_complete(run_cli, box_capture_directory, tmp_path):
    inspection = run_cli("inspect", box_capture_directory, "-o", tmp_path / "figure.png")
    expected_bounds = np.array([[-0.5, -1, -1.5], [0.5, 1, 1.5]])
    np.testing.assert_allclose(inspection["bounds"], expected_bounds, atol=0.02)
    # The figure has three rows (images, labels, layout) and one column for each selected view.
    image_row = np.array_split(read_rgb(tmp_path / "figure.png"), 3)[0]
    for panel in np.split(image_row, 6, axis=1):
        assert (panel.min(2) < 240).mean() > 0.1

    report = run_cli("complete", box_capture_directory, "-o", tmp_path / "box.obj", "--extent", *expected_bounds.flat)
    assert inspection["views"] == 7
    assert len(report["views"]) == 6
    assert report["views"] == inspection["chosen_views"]
    assert json.loads((tmp_path / "box.fit.json").read_text()) == report


def test_inspect_refuses_to_overwrite_capture_file(run_cli, box_capture_directory):
    mask_path = box_capture_directory / "masks" / "000.png"
    assert "part of the input" in run_cli("inspect", box_capture_directory, "-o", mask_path, expect_error=True)


def test_complete_refuses_to_overwrite_input(run_cli, mesh_directory):
    mesh_path = mesh_directory / "box.glb"
    assert "part of the input" in run_cli("complete", mesh_path, "-o", mesh_path, expect_error=True)
