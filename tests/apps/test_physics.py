import json
import sys
import tracemalloc
from xml.etree import ElementTree

import mujoco
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from trimesh import creation

import axolotl_jax as ax
from axolotl_jax.apps.physics.collision import compute_collision_hulls
from axolotl_jax.cli.fit_report import write_fit_report

NAME_WITH_XML_CHARACTERS = "a <b> & \"c\" 'd' é"


def compute_box_inertia(mass, extents):
    squared_extents = np.square(extents)
    return np.diag(mass / 12 * (squared_extents.sum() - squared_extents))


def compute_inertia_tensor(mujoco_body):
    principal_axes = Rotation.from_quat(mujoco_body.iquat, scalar_first=True).as_matrix()
    return principal_axes * mujoco_body.inertia @ principal_axes.T


def reverse_winding(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces[:, ::-1])


def test_physics_writes_analytic_mass_properties_of_box_in_millimeters(run_cli, tmp_path):
    creation.box([100, 300, 200]).apply_translation([5e3, 70, -9]).export(tmp_path / "box.stl")
    output_directory = tmp_path / "body"
    options = ("--unit", "mm", "--density", 500, "--name", NAME_WITH_XML_CHARACTERS)
    run_cli("physics", tmp_path / "box.stl", "-o", output_directory, *options)
    expected_inertia = compute_box_inertia(3, [0.1, 0.2, 0.3])
    for file_name in ("object.xml", "scene.xml"):
        model = mujoco.MjModel.from_xml_path(str(output_directory / file_name))
        body = model.body(NAME_WITH_XML_CHARACTERS)
        assert model.nq == 7  # One free joint.
        assert body.mass[0] == pytest.approx(3)
        np.testing.assert_allclose(body.ipos, [0, 0, 0.15], atol=1e-9)
        np.testing.assert_allclose(compute_inertia_tensor(body), expected_inertia, atol=1e-8)
    assert mujoco.MjModel.from_xml_path(str(output_directory / "object.urdf")).ngeom
    link = ElementTree.parse(output_directory / "object.urdf").find("link")
    assert link.get("name") == NAME_WITH_XML_CHARACTERS
    assert float(link.find("inertial/inertia").get("izz")) == pytest.approx(expected_inertia[2, 2])


def test_write_physics_preserves_signs_of_products_of_inertia(tmp_path):
    rotation = Rotation.from_rotvec([0.3, -0.5, 0.8]).as_matrix()
    box = creation.box([1, 2, 3])
    ax.write_physics(trimesh.Trimesh(box.vertices @ rotation.T, box.faces), tmp_path, mass=2, up="+z")
    actual = compute_inertia_tensor(mujoco.MjModel.from_xml_path(str(tmp_path / "object.xml")).body(1))
    expected = rotation @ compute_box_inertia(2, [1, 2, 3]) @ rotation.T
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("components", "expected_volume", "tolerance"),
    [
        ([creation.box(), creation.box().apply_translation([0.5, 0.1, 0.1])], 2 - 0.5 * 0.81, 1e-6),
        ([creation.box(), reverse_winding(creation.box([0.5] * 3))], 1 - 0.125, 1e-6),
        ([creation.box(), reverse_winding(creation.box().apply_translation([2, 0, 0]))], 2, 1e-6),
        ([reverse_winding(creation.box())], 1, 1e-6),
        ([creation.box().submesh([creation.box().face_normals[:, 1] > -1])[0]], 1, 0.01),
    ],
    ids=["overlapping", "hollow", "one_component_inverted", "inverted", "open_bottom"],
)
def test_write_physics_computes_enclosed_volume(components, expected_volume, tolerance, tmp_path):
    body = ax.write_physics(trimesh.util.concatenate(components), tmp_path, density=1, parts=1)
    assert body.mass == pytest.approx(expected_volume, rel=tolerance)


def test_physics_decomposes_torus_without_filling_its_hole(run_cli, assert_body_settles, tmp_path):
    creation.torus(1, 0.3, 48, 24).export(tmp_path / "torus.glb")
    (tmp_path / "torus.fit.json").write_text(json.dumps({"mesh": "torus.glb", "up": "+z", "up_vector": [0, 0, 1]}))
    output_directory = tmp_path / "body"
    report = run_cli("physics", tmp_path / "torus.glb", "-o", output_directory, "--size", 0.26, "--parts", 8)
    density = 1000
    major_radius = 0.1
    minor_radius = 0.03
    assert report["mass"] == pytest.approx(density * 2 * np.pi**2 * major_radius * minor_radius**2, rel=0.02)
    expected_axial_inertia = report["mass"] * (major_radius**2 + 0.75 * minor_radius**2)
    assert report["inertia"][2][2] == pytest.approx(expected_axial_inertia, rel=0.01)
    hulls = [trimesh.load_mesh(path) for path in output_directory.glob("part_*.obj")]
    assert density * sum(hull.volume for hull in hulls) == pytest.approx(report["mass"], rel=0.25)
    assert_body_settles(output_directory)


def test_write_physics_limits_hull_count_with_thin_disconnected_components(tmp_path):
    boxes = [creation.box(bounds=[[x, 0, 0], [x + 1, 1, 1]]) for x in (0, 1.5, 3)]
    thin_plate = creation.box(bounds=[[-1, 0.4, 0.5], [0.1, 0.5, 0.502]])
    body = ax.write_physics(trimesh.util.concatenate([*boxes, thin_plate]), tmp_path, parts=2)
    assert len(body.convex_hulls) == 2
    np.testing.assert_allclose(trimesh.util.concatenate(body.convex_hulls).bounds, body.mesh.bounds, atol=0.03)


def test_physics_reports_install_command_when_extra_is_missing(run_cli, mesh_directory, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "coacd", None)
    message = run_cli("physics", mesh_directory / "ring.obj", "-o", tmp_path / "body", expect_error=True)
    assert "pip install 'axolotl-jax[physics]'" in message
    assert not (tmp_path / "body").exists()


def test_write_physics_keeps_tall_bottle_with_rounded_base_upright(tmp_path):
    # The profile is (radius, height). Simplifying its hull without regard to the base removes the flat bottom.
    fillet = [(0.012 + 0.008 * np.sin(angle), 0.008 - 0.008 * np.cos(angle)) for angle in np.linspace(0, np.pi / 2, 6)]
    profile = [(0, 0), *fillet, (0.022, 0.1), (0.02, 0.16), (0.012, 0.17), (0.012, 0.19), (0, 0.19)]
    body = ax.write_physics(creation.revolve(profile, sections=48), tmp_path, up="+z", mass=0.3)
    hull_vertices = np.concatenate([hull.vertices for hull in body.convex_hulls])
    assert hull_vertices[:, 2].min() == pytest.approx(0, abs=1e-6)
    assert np.ptp(hull_vertices[hull_vertices[:, 2] < 1e-6, :2], axis=0).min() > 0.022
    assert max(len(hull.vertices) for hull in body.convex_hulls) <= 64
    model = mujoco.MjModel.from_xml_path(str(tmp_path / "scene.xml"))
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, 1500)
    assert data.xmat[1, 8] > np.cos(np.radians(1))


def test_physics_levels_body_by_ground_normal_of_fit_report(run_cli, tmp_path):
    rotation = Rotation.from_euler("x", 2.5, degrees=True).as_matrix()
    box = creation.box([0.1, 0.3, 0.2])
    trimesh.Trimesh(box.vertices @ rotation.T, box.faces).export(tmp_path / "box.glb")
    fields = {"up": "+y", "up_vector": [0, 1, 0], "ground_normal": rotation[:, 1].tolist()}
    write_fit_report(tmp_path / "box.glb", fields)
    report = run_cli("physics", tmp_path / "box.glb", "-o", tmp_path / "body")
    assert report["size"] == pytest.approx([0.1, 0.2, 0.3], abs=1e-5)


def test_physics_requires_size_when_scale_was_predicted(run_cli, tmp_path):
    creation.box().export(tmp_path / "box.glb")
    write_fit_report(tmp_path / "box.glb", {"up": "+y", "up_vector": [0, 1, 0], "predicted_scale": True})
    argv = ("physics", tmp_path / "box.glb", "-o", tmp_path / "body")
    assert "set --size" in run_cli(*argv, expect_error=True)
    assert not (tmp_path / "body").exists()
    assert run_cli(*argv, "--size", 0.1)["mass"] == pytest.approx(1)


def test_compute_collision_hulls_bounds_memory_for_dense_convex_mesh():
    sphere = creation.icosphere(5)
    tracemalloc.start()
    [hull] = compute_collision_hulls(sphere.vertices, sphere.faces, 32)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 300e6
    assert hull.volume == pytest.approx(sphere.volume, rel=0.05)
    assert hull.bounds[0, 2] == sphere.bounds[0, 2]
