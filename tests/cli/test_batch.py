"""Tests of `complete` with several inputs. The model is a stub that returns the convex hull of the points."""

from unittest.mock import Mock

import numpy as np
import pytest
import trimesh

from axolotl_jax import Observation, Result
from axolotl_jax.cli import main, reports
from axolotl_jax.cli.commands import complete
from axolotl_jax.cli.fit_report import write_fit_report
from axolotl_jax.geometry import Frame


@pytest.fixture
def load_model(monkeypatch):
    def complete_capture(capture, *_, **__):
        return Result(trimesh.convex.convex_hull(capture.points), Observation(), Frame())

    load_stub = Mock(return_value=Mock(complete=Mock(side_effect=complete_capture)))
    monkeypatch.setattr(complete, "load_model", load_stub)
    return load_stub


def write_cloud(path, size=1):
    path.parent.mkdir(exist_ok=True)
    np.save(path, size * trimesh.creation.icosphere(2).vertices)
    return path


def get_counts(summary):
    return summary["completed"], summary["reused"], len(summary["skipped"])


def test_complete_batch_loads_model_once_and_skips_invalid_input(run_cli, load_model, tmp_path):
    (tmp_path / "empty.ply").touch()
    input_paths = [write_cloud(tmp_path / "a.npy"), tmp_path / "empty.ply", write_cloud(tmp_path / "b.v2.npy", 3)]
    summary = run_cli("complete", *input_paths, "-o", tmp_path / "out", "--format", "ply")
    assert load_model.call_count == 1
    assert summary["skipped"] == [{"file": str(input_paths[1]), "reason": "the file is empty"}]
    actual_names = {path.name for path in (tmp_path / "out").iterdir()}
    assert actual_names == {"a.ply", "a.fit.json", "b.v2.ply", "b.v2.fit.json"}
    assert trimesh.load_mesh(tmp_path / "out" / "b.v2.ply").extents == pytest.approx([6, 6, 6])


def test_complete_batch_prints_notes_of_each_mesh(load_model, capsys, tmp_path):
    result = Result(trimesh.creation.box(), Observation(), Frame(), notes=("Set `mask`.",))
    load_model.return_value.complete = Mock(return_value=result)
    assert main(["complete", str(write_cloud(tmp_path / "a.npy")), "-o", str(tmp_path / "out")]) == 0
    assert "a.glb: Set --mask." in capsys.readouterr().out


def test_complete_batch_reuses_only_current_meshes(run_cli, load_model, tmp_path):
    argv = ("complete", write_cloud(tmp_path / "a.npy"), write_cloud(tmp_path / "b.npy"), "-o", tmp_path / "out")
    assert get_counts(run_cli(*argv)) == (2, 0, 0)
    assert get_counts(run_cli(*argv)) == (0, 2, 0)
    write_cloud(tmp_path / "b.npy", 2)
    assert get_counts(run_cli(*argv)) == (1, 1, 0)
    assert get_counts(run_cli(*argv, "--seed", 1)) == (2, 0, 0)
    assert load_model.return_value.complete.call_count == 5
    load_model.return_value.weights_fingerprint = "a later checkpoint under the same model name"
    assert get_counts(run_cli(*argv, "--seed", 1)) == (2, 0, 0)


def test_complete_batch_resumes_after_interrupt_between_mesh_and_report(run_cli, load_model, monkeypatch, tmp_path):
    argv = ("complete", write_cloud(tmp_path / "a.npy"), "-o", tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(reports, "write_fit_report", Mock(side_effect=SystemExit))
        run_cli(*argv)
    assert get_counts(run_cli(*argv)) == (1, 0, 0)


def test_complete_batch_keeps_mesh_modified_after_interrupt(run_cli, load_model, monkeypatch, tmp_path):
    argv = ("complete", write_cloud(tmp_path / "a.npy"), "-o", tmp_path / "out")
    run_cli(*argv)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(load_model.return_value, "complete", Mock(side_effect=SystemExit))
        run_cli(*argv, "--seed", 1)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a.glb", "a.fit.json"}
    (tmp_path / "out" / "a.glb").write_text("modified")
    assert "refusing to overwrite" in run_cli(*argv, "--seed", 1, expect_error=True)
    assert (tmp_path / "out" / "a.glb").read_text() == "modified"


def test_complete_batch_keeps_mesh_of_another_input_unless_replace_is_set(run_cli, load_model, tmp_path):
    first_path = write_cloud(tmp_path / "site1" / "a.npy")
    run_cli("complete", first_path, "-o", tmp_path / "out")
    argv = ("complete", write_cloud(tmp_path / "site2" / "a.npy", 3), "-o", tmp_path / "out")
    assert f"is the completion of {first_path}" in run_cli(*argv, expect_error=True)
    assert trimesh.load_mesh(tmp_path / "out" / "a.glb").extents == pytest.approx([2, 2, 2])
    run_cli(*argv, "--replace")
    assert trimesh.load_mesh(tmp_path / "out" / "a.glb").extents == pytest.approx([6, 6, 6])


def test_complete_batch_keeps_modified_mesh_unless_replace_is_set(run_cli, load_model, tmp_path):
    argv = ("complete", write_cloud(tmp_path / "a.npy"), write_cloud(tmp_path / "b.npy"), "-o", tmp_path / "out")
    run_cli(*argv)
    (tmp_path / "out" / "a.glb").write_text("modified")
    for _ in range(2):
        assert "refusing to overwrite" in run_cli(*argv)["skipped"][0]["reason"]
    write_fit_report(tmp_path / "out" / "a.glb", {"up": "+y", "up_vector": None})  # As `axolotl edit` does.
    assert get_counts(run_cli(*argv)) == (0, 1, 1)
    assert (tmp_path / "out" / "a.glb").read_text() == "modified"
    assert get_counts(run_cli(*argv, "--replace")) == (2, 0, 0)


@pytest.mark.parametrize(
    ("input_names", "output_name", "expected_message"),
    [
        (["x/a.npy", "y/A.npy"], "out", "would both be written to"),
        (["a.npy", "b.npy"], "out.glb", "must be a directory"),
    ],
)
def test_complete_batch_rejects_ambiguous_outputs(
    run_cli, load_model, tmp_path, input_names, output_name, expected_message
):
    input_paths = [write_cloud(tmp_path / name) for name in input_names]
    assert expected_message in run_cli("complete", *input_paths, "-o", tmp_path / output_name, expect_error=True)
    assert not (tmp_path / output_name).exists()


def test_complete_batch_fails_when_every_input_is_invalid(run_cli, load_model, tmp_path):
    message = run_cli("complete", tmp_path / "a.ply", tmp_path / "b.ply", "-o", tmp_path / "out", expect_error=True)
    assert "none of the 2 input(s)" in message
