"""End-to-end tests of `evaluate`, `export-inputs` and `compare`, with inexpensive methods."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import trimesh
from PIL import Image

import axolotl_jax
from axolotl_jax.errors import InsufficientMemoryError
from axolotl_jax.eval.baselines import BASELINES
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.dense_clouds import DenseCloudConfig
from axolotl_jax.eval.protocol import Scenario
from axolotl_jax.eval.scoring import DISTANCE_METRIC_NAMES
from axolotl_jax.eval.statistics import summarize_metrics
from axolotl_jax.eval.surface_metrics import SURFACE_METRIC_NAMES
from axolotl_jax.eval.sweeps import MethodSpec, evaluate_methods

# These names must be escaped in HTML, LaTeX, Markdown and CSV.
BOX_NAME = "<b>=1+1"
SPHERE_NAME = "=a_b&c|$x$"


@pytest.fixture
def test_set_directory(tmp_path):
    directory = tmp_path / "objects"
    directory.mkdir()
    trimesh.creation.box([2, 1, 0.6]).export(directory / f"{BOX_NAME}.glb")
    trimesh.creation.icosphere(1).export(directory / f"{SPHERE_NAME}.glb")
    return directory


def assert_exported_case_is_consistent(case_directory, case, points):
    """Checks that the cameras, masks and points of `case` agree, and that its directory is a valid capture."""
    cameras = np.load(case_directory / "cameras.npz")
    view_index = case["views"].index(case["best_view"])
    pose = cameras["poses"][view_index]
    x, y, z = cameras["intrinsics"][view_index] @ ((points - pose[:3, 3]) @ pose[:3, :3]).T
    rows = (y / z).astype(int).clip(0, 63)
    columns = (x / z).astype(int).clip(0, 63)
    mask = np.asarray(Image.open(case_directory / "levels" / f"{case['best_view']}.png"))
    assert (mask[rows, columns] == 188).mean() > 0.85
    assert len(axolotl_jax.read(case_directory).views) == len(case["views"])
    is_in_model_frame = abs(points).max() < 1.01
    assert is_in_model_frame == (case["scenario"] == "one_view")


def assert_tables_escape_object_names(result_directory):
    html = (result_directory / "report.html").read_text()
    latex = (result_directory / "tables.tex").read_text()
    markdown = (result_directory / "tables.md").read_text()
    assert "<b>" not in html + latex + markdown
    assert r"\textless{}b\textgreater{}=1+1" in latex
    assert r"=a\_b\&c\textbar{}\$x\$" in latex
    assert r"=a_b&amp;c\|\$x\$" in markdown


def make_scenario_flag(predicted_depth):
    scenarios = {"depth": {"views": 1, "occluders": 0, "predicted_depth": predicted_depth}}
    return f"--config.scenarios={scenarios}"


def test_summarize_metrics_returns_student_t_interval():
    summary = summarize_metrics([{"x": value} for value in (1.0, 2.0, 3.0, None)], ["x"])
    half_width = 4.3027 / 3**0.5
    assert summary["x_interval"] == pytest.approx([2 - half_width, 2 + half_width], abs=1e-3)


def test_external_method_on_exported_inputs_matches_equivalent_baseline(
    run_cli, test_set_directory, small_sweep_flags, read_result_rows, tmp_path
):
    sweep_flags = [
        *small_sweep_flags,
        "--config.scenarios.six_views.true_frame=False",
        "--config.scenarios.six_views.occluders=0",
    ]
    input_directory = tmp_path / "inputs"
    result_directory = tmp_path / "results"
    run_cli("export-inputs", test_set_directory, "-o", input_directory, *sweep_flags)
    for case in json.loads((input_directory / "cases.json").read_text())["cases"]:
        case_directory = input_directory / case["folder"]
        points = trimesh.load(case_directory / "points.ply").vertices
        assert_exported_case_is_consistent(case_directory, case, points)
        trimesh.convex.convex_hull(points, "QJ").export(f"{case_directory}.ply")

    argv = ["evaluate", test_set_directory, "-o", result_directory]
    error_message = run_cli(*argv, "--predictions", input_directory, expect_error=True)
    assert "exported with different values" in error_message
    summary = run_cli(*argv, "--baseline", "hull", "--predictions", input_directory, *sweep_flags)
    assert [pair["f_score_difference"] for pair in summary["differences"]] == pytest.approx([0, 0], abs=0.01)
    assert summary["methods"][1]["scenarios"]["six_views"]["f_score"] > 0.9
    assert len(read_result_rows(result_directory / "inputs")) == 4

    assert_tables_escape_object_names(result_directory)
    assert_tables_escape_object_names(result_directory / "hull")
    assert "The worst cases." in (result_directory / "hull" / "report.html").read_text()
    assert "&lt;b&gt;=1+1" in (result_directory / "report.html").read_text()
    object_names = {row["object"] for row in read_result_rows(result_directory / "hull")}
    assert object_names == {"<b>=1+1.glb", "'=a_b&c|$x$.glb"}


def test_evaluate_rejects_empty_predictions_directory(run_cli, test_set_directory, small_sweep_flags, tmp_path):
    prediction_directory = tmp_path / "predictions"
    prediction_directory.mkdir()
    argv = ["evaluate", test_set_directory, "-o", tmp_path / "results", "--predictions", prediction_directory]
    assert "such as one_view/<b>=1+1.glb" in run_cli(*argv, *small_sweep_flags, expect_error=True)


def test_evaluate_scores_invalid_and_missing_predictions_as_zero_until_replaced(
    run_cli, test_set_directory, small_sweep_flags, tmp_path
):
    prediction_directory = tmp_path / "predictions"
    shutil.copytree(test_set_directory, prediction_directory / "one_view")
    (prediction_directory / "one_view" / f"{BOX_NAME}.glb").unlink()
    (prediction_directory / "six_views").mkdir()
    (prediction_directory / "six_views" / f"{BOX_NAME}.obj").write_text("v 0 0 0\nv 1 0 0\nv nan 1 0\nf 1 2 3\n")
    (prediction_directory / "six_views" / f"{SPHERE_NAME}.obj").write_text("# nothing\n")
    argv = ["evaluate", test_set_directory, "-o", tmp_path / "results", "--predictions", prediction_directory]

    summary = run_cli(*argv, *small_sweep_flags)
    one_view_metrics, six_view_metrics = summary["scenarios"].values()
    assert one_view_metrics["f_score"] == 0.5
    assert one_view_metrics["failures"] == 1
    assert six_view_metrics["f_score"] == 0
    assert six_view_metrics["failures"] == 2
    assert six_view_metrics["chamfer"] == pytest.approx(12**0.5)
    assert one_view_metrics["chamfer"] == pytest.approx(12**0.5 / 2, abs=0.01)
    assert one_view_metrics["f_score_fine"] == one_view_metrics["normal_consistency"] == pytest.approx(0.5)
    assert summary["missing"] == ["one_view/<b>=1+1.glb"]
    assert "NaN" in str(summary["causes"])

    shutil.copy(test_set_directory / f"{BOX_NAME}.glb", prediction_directory / "one_view")
    assert run_cli(*argv, *small_sweep_flags)["scenarios"]["one_view"]["f_score"] == 1


@pytest.mark.parametrize("error_type", [IndexError, InsufficientMemoryError])
def test_evaluate_does_not_score_bug_or_memory_error_as_failure(test_set_directory, tmp_path, monkeypatch, error_type):
    def raise_error(case):
        raise error_type("from the method")

    monkeypatch.setitem(BASELINES, "hull", raise_error)
    config = SweepConfig({"cloud": Scenario(cloud=DenseCloudConfig(100))}, samples=100, icp=False, image_size=64)
    with pytest.raises(error_type, match="from the method"):
        evaluate_methods([MethodSpec("baseline", "hull")], test_set_directory, config, tmp_path / "results")


def test_evaluate_resumes_and_compares_sweep_without_surface_metrics(
    run_cli, test_set_directory, small_sweep_flags, tmp_path
):
    """Rewrites the saved results as 0.1.0 stored them, with one failure."""
    argv = ["evaluate", test_set_directory, "--baseline", "hull", *small_sweep_flags, make_scenario_flag(False)]
    run_cli(*argv, "-o", tmp_path / "new")
    progress_directory = shutil.copytree(tmp_path / "new", tmp_path / "old") / ".axolotl-trials"
    sweep = json.loads((progress_directory / "sweep.json").read_text())
    del sweep["settings"]["config"]["scenarios"]["depth"]["cloud"]
    (progress_directory / "sweep.json").write_text(json.dumps(sweep))
    metadata_path = next(progress_directory.glob("notes/??/*"))
    metadata = json.loads(metadata_path.read_text())
    (result,) = metadata["trials"]
    del result["missing_path"]
    result["failure"] = "missing: depth/a.glb"
    names = result["scores"].keys() - set(SURFACE_METRIC_NAMES)
    result["scores"] = {name: None if name.startswith(DISTANCE_METRIC_NAMES) else 0.0 for name in names}
    metadata_path.write_text(json.dumps(metadata))

    summary = run_cli(*argv, "-o", tmp_path / "old")
    assert summary["missing"] == ["depth/a.glb"]
    assert summary["scenarios"]["depth"]["chamfer"] > 3**0.5
    assert "f_score_fine" not in summary["scenarios"]["depth"]
    (difference,) = run_cli("compare", tmp_path / "old", tmp_path / "new")["differences"]
    assert difference["chamfer_difference"] < -1.5
    assert difference["f_score_fine_difference"] is None


def test_evaluate_requires_depth_flag_for_predicted_depth(run_cli, test_set_directory, small_sweep_flags, tmp_path):
    argv = ["evaluate", test_set_directory, "--baseline", "points", *small_sweep_flags, "-o", tmp_path / "results"]
    assert "--depth" in run_cli(*argv, make_scenario_flag(predicted_depth=True), expect_error=True)


def test_evaluate_aligns_predicted_depth_from_files(run_cli, test_set_directory, small_sweep_flags, tmp_path):
    rendered_depth_flag = make_scenario_flag(predicted_depth=False)
    predicted_depth_flag = make_scenario_flag(predicted_depth=True)
    input_directory = tmp_path / "inputs"
    run_cli("export-inputs", test_set_directory, "-o", input_directory, *small_sweep_flags, rendered_depth_flag)
    depth_directory = tmp_path / "depth_maps"
    depth_directory.mkdir()
    for object_name in (BOX_NAME, SPHERE_NAME):
        depth = np.asarray(Image.open(input_directory / "depth" / object_name / "depth" / "000.png"))
        np.save(depth_directory / f"{object_name}.npy", 0.3 * depth - 5)

    argv = ["evaluate", test_set_directory, "--baseline", "points", *small_sweep_flags]
    run_cli(*argv, "-o", tmp_path / "predicted", predicted_depth_flag, "--depth", depth_directory)
    run_cli(*argv, "-o", tmp_path / "rendered", rendered_depth_flag)
    argv = ["compare", tmp_path / "rendered", tmp_path / "predicted"]
    assert "differs from" in run_cli(*argv, expect_error=True)
    comparison = run_cli(*argv, "--allow-protocol-mismatch")
    assert comparison["differences"][0]["chamfer_difference"] == pytest.approx(0, abs=1e-3)
    assert "scenarios.depth.predicted_depth" in comparison["notes"][0]


@pytest.mark.slow
def test_evaluate_resumes_killed_sweep_with_identical_results_on_different_device_count(
    run_cli, small_sweep_flags, read_result_rows, tmp_path, monkeypatch
):
    mesh_directory = tmp_path / "objects"
    mesh_directory.mkdir()
    for index in range(6):
        trimesh.creation.box([2, 1, 0.2 + index / 5]).export(mesh_directory / f"{index}.ply")
    argv = ["evaluate", str(mesh_directory), "--baseline", "hull", *small_sweep_flags]
    resumed_directory = tmp_path / "resumed"
    uninterrupted_directory = tmp_path / "uninterrupted"

    def count_saved_objects():
        return len(list(resumed_directory.glob(".axolotl-trials/notes/??/[!.]*")))

    command = [sys.executable, "-m", "axolotl_jax", *argv, "-o", resumed_directory, "--config.batch_size=2"]
    with subprocess.Popen(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}) as process:
        while count_saved_objects() < 2 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not (resumed_directory / "results.csv").exists()
    assert "differs in config.seed" in run_cli(*argv, "-o", resumed_directory, "--config.seed=1", expect_error=True)

    compute_hull = BASELINES["hull"]
    evaluated_cases = []

    def record_and_compute_hull(case):
        evaluated_cases.append(case)
        return compute_hull(case)

    monkeypatch.setitem(BASELINES, "hull", record_and_compute_hull)
    run_cli(*argv, "-o", resumed_directory, "--config.batch_size=3")
    # At most 4 objects remain, in 2 scenarios each.
    assert 0 < len(evaluated_cases) <= 8
    run_cli(*argv, "-o", uninterrupted_directory, "--config.batch_size=1")
    assert read_result_rows(resumed_directory) == read_result_rows(uninterrupted_directory)
