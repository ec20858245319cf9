"""Tests on the real scans and captures in `AXOLOTL_DATA_DIR`, which are not part of the repository."""

import shutil

import numpy as np
import pytest
import trimesh

from axolotl_jax.io.mesh_reader import read_mesh


def test_complete_reconstructs_scan_from_rendered_views(run_cli, data_directory, tmp_path):
    scan_path = data_directory / "test" / "scans" / "ycb__power_drill.glb"
    run_cli("observe", scan_path, "-o", tmp_path / "capture")
    report = run_cli("complete", tmp_path / "capture", "-o", tmp_path / "drill.stl")
    assert report["up"] == "+y"
    assert len(report["views"]) == 6
    assert trimesh.load_mesh(tmp_path / "drill.stl").is_watertight
    assert run_cli("score", tmp_path / "drill.stl", scan_path, "--no-icp")["f_score"] > 0.85


@pytest.mark.slow
def test_evaluate_scores_nano_above_observed_points_with_one_view(run_cli, data_directory, tmp_path):
    for scan_path in sorted((data_directory / "test" / "scans").iterdir())[::6]:
        shutil.copy(scan_path, tmp_path)
    overrides = ("--config.scenarios={'one_view': {'views': 1}}", "--config.pictures=0")
    summary = run_cli("evaluate", tmp_path, "-o", tmp_path / "results", *overrides)
    metrics = summary["scenarios"]["one_view"]
    assert metrics["f_score"] > metrics["observed_points"]["f_score"] + 0.1


@pytest.mark.parametrize("capture_name", ["bottle_rgbd", "buddha", "guitar_splat/guitar.ply"])
def test_complete_fits_real_capture(run_cli, assert_body_settles, data_directory, tmp_path, capture_name):
    report = run_cli("complete", data_directory / "captures" / capture_name, "-o", tmp_path / "mesh.ply")
    mesh = trimesh.load_mesh(tmp_path / "mesh.ply")
    assert report["up"] == "+y"
    assert mesh.is_watertight
    assert mesh.body_count - mesh.euler_number / 2 < 10  # The genus.
    assert report["fit"]["point_distance"] < 0.02 * mesh.extents.max()
    assert np.ptp(mesh.visual.vertex_colors[:, 0]) > 50
    if capture_name != "buddha":
        run_cli("physics", tmp_path / "mesh.ply", "-o", tmp_path / "body", "--size", 0.5)
        assert_body_settles(tmp_path / "body")


@pytest.mark.parametrize(
    "file_name",
    [
        "CesiumMilkTruck.glb", "garbageTruck.glb", "SunglassesKhronos.glb", "Fox.glb", "armchair/armchair_pillows.gltf",
        "pistol/pistol.obj", "spider/spider.obj", "penguin_control_mesh.obj", "fuze/fuze.ply", "fuze/fuze_ascii.ply",
        "suzanne.ply", "Spider_ascii.stl", "angle_block.STL", "Wuson.off",
    ],
)  # fmt: skip
def test_read_mesh_matches_trimesh_face_count(data_directory, file_name):
    path = data_directory / "files" / file_name
    actual = len(read_mesh(path).triangles)
    expected = len(trimesh.load_mesh(path, process=False).faces)
    assert actual == expected


@pytest.mark.parametrize(
    ("file_name", "expected_face_count", "expected_extents"),
    [("Rover_1-transformed.glb", 7346, [4.582, 4.882, 5.159]), ("pirate.glb", 5010, [1.521, 1.905, 0.455])],
)
def test_read_mesh_matches_header_of_compressed_gltf(data_directory, file_name, expected_face_count, expected_extents):
    triangles = read_mesh(data_directory / "files" / file_name).triangles
    assert len(triangles) == expected_face_count
    assert np.ptp(triangles, (0, 1)) == pytest.approx(expected_extents, abs=2e-3)
