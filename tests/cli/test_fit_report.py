import json

import pytest
from trimesh import creation

from axolotl_jax.cli.fit_report import read_fit_report, select_report_path, write_fit_report
from axolotl_jax.errors import InputError

Z_UP = {"up": "+z", "up_vector": [0, 0, 1]}
X_UP = {"up": "+x", "up_vector": [1, 0, 0]}


def write_box(path, extents=(1, 2, 3)):
    creation.box(extents).export(path)
    return path


def test_write_fit_report_keeps_report_of_mesh_with_same_stem(tmp_path):
    for _ in range(2):  # The second iteration replaces each mesh's own report.
        write_fit_report(write_box(tmp_path / "a.glb"), Z_UP)
        write_fit_report(write_box(tmp_path / "a.ply"), X_UP)
    assert {path.name for path in tmp_path.glob("*.json")} == {"a.fit.json", "a.ply.fit.json"}
    assert read_fit_report(tmp_path / "a.glb")["up"] == "+z"
    assert read_fit_report(tmp_path / "a.ply")["up"] == "+x"
    assert read_fit_report(write_box(tmp_path / "a.stl")) == {}


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", b"[1]", b'{"mesh": "a.glb"}'])
def test_write_fit_report_keeps_unrelated_file(tmp_path, content):
    (tmp_path / "a.fit.json").write_bytes(content)
    mesh_path = write_box(tmp_path / "a.glb")
    assert read_fit_report(mesh_path) == {}
    expected = write_fit_report(mesh_path, Z_UP)
    assert (tmp_path / "a.fit.json").read_bytes() == content
    assert read_fit_report(mesh_path) == expected


def test_select_report_path_raises_when_both_names_are_taken(tmp_path):
    for name in ("a.fit.json", "a.glb.fit.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="refusing to overwrite"):
        select_report_path(tmp_path / "a.glb")


def test_read_fit_report_follows_renamed_mesh_but_not_changed_content(tmp_path):
    write_fit_report(write_box(tmp_path / "a.glb"), Z_UP)
    for suffix in (".glb", ".fit.json"):
        (tmp_path / f"a{suffix}").rename(tmp_path / f"b{suffix}")
    assert read_fit_report(tmp_path / "b.glb")["up"] == "+z"
    assert read_fit_report(write_box(tmp_path / "b.glb", (3, 2, 1))) == {}


def test_read_fit_report_matches_report_without_hash_by_name(tmp_path):
    (tmp_path / "a.fit.json").write_text(json.dumps({"mesh": "previous/directory/a.glb", **Z_UP}))
    assert read_fit_report(write_box(tmp_path / "a.glb"))["up"] == "+z"
    assert read_fit_report(write_box(tmp_path / "a.ply")) == {}
