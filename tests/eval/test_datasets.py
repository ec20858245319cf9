import shutil

import pytest
import trimesh

from axolotl_jax.eval.datasets import open_eval_set


def write_box_meshes(directory, *relative_paths):
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box([1, 2, 4]).export(path)


def list_keys_and_categories(directory, labels_path=None):
    with open_eval_set(directory, labels_path) as test_set:
        return [(eval_object.key, eval_object.category) for eval_object in test_set.objects]


def test_open_eval_set_lists_omniobject3d_scans_once_whether_archived_or_unpacked(tmp_path):
    scan_directory = tmp_path / "raw_scans"
    write_box_meshes(
        scan_directory, "toy_car/toy_car_001/Scan/Scan.obj", "cup/cup_002/Scan/Scan.obj", "egg/egg_003/Scan/Scan.obj"
    )
    write_box_meshes(tmp_path, "point_clouds/ply_files/1024/cup/cup_002/pcd_1024.ply")
    for category in ("toy_car", "cup"):
        shutil.make_archive(scan_directory / category, "gztar", scan_directory / category)
    shutil.rmtree(scan_directory / "cup")
    expected = [("cup/cup_002", "cup"), ("egg/egg_003", "egg"), ("toy_car/toy_car_001", "toy_car")]
    assert list_keys_and_categories(tmp_path) == expected


def test_open_eval_set_prefers_colored_format_of_toys4k_object(tmp_path):
    write_box_meshes(tmp_path / "archived", *(f"toys4k_obj_files/cat/cat_00{index}/mesh.obj" for index in (0, 1)))
    shutil.make_archive(tmp_path / "toys" / "toys4k_obj_files", "zip", tmp_path / "archived")
    write_box_meshes(tmp_path / "toys", "toys4k_blend_files/cat/cat_001/cat_001.blend.glb")
    with open_eval_set(tmp_path / "toys") as test_set:
        actual = [(eval_object.key, eval_object.category, eval_object.name[-3:]) for eval_object in test_set.objects]
        assert actual == [("cat/cat_001", "cat", "glb"), ("cat/cat_000", "cat", "obj")]
        assert "the same object" in test_set.skipped[0]["reason"]


def test_open_eval_set_derives_categories_and_unique_keys_from_paths(tmp_path):
    write_box_meshes(tmp_path, "set/toys/x.glb", "set/toys/x.obj", "set/scans/deep/y.ply")
    expected = [("set/scans/deep/y", "scans"), ("set/toys/x.glb", "toys"), ("set/toys/x.obj", "toys")]
    assert list_keys_and_categories(tmp_path) == expected


def test_open_eval_set_infers_no_categories_from_per_object_directories(tmp_path):
    write_box_meshes(tmp_path, "one/model.obj", "two/model.obj")
    assert list_keys_and_categories(tmp_path) == [("one/model", ""), ("two/model", "")]


def test_open_eval_set_reads_categories_from_labels_file(tmp_path):
    write_box_meshes(tmp_path / "meshes", "one/model.obj", "two/model.obj")
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("file,label\none/model,cup\ntwo/model.obj,egg\n")
    assert list_keys_and_categories(tmp_path / "meshes", labels_path) == [("one/model", "cup"), ("two/model", "egg")]


def test_load_mesh_rotates_up_axis_to_y(tmp_path):
    write_box_meshes(tmp_path, "box.obj")
    with open_eval_set(tmp_path) as test_set:
        mesh = test_set.objects[0].load_mesh("+z")
    assert mesh.triangles.max((0, 1)) == pytest.approx([0.25, 1, 0.5])
