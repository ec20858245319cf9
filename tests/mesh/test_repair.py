"""Repair of meshes whose faces are preserved. Except in the command's tests, the generated shape is given."""

import io
import json
import shutil
import subprocess

import numpy as np
import pytest
import trimesh
from PIL import Image

import axolotl_jax as ax
from axolotl_jax.io.glb_writer import MeshNode, Primitive, encode_nodes
from axolotl_jax.io.gltf_document import read_gltf_chunks
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.source_reader import read_source_mesh, to_source_mesh
from axolotl_jax.mesh.appearance import UV_CHANNELS, Texture
from axolotl_jax.mesh.repair import repair_mesh
from axolotl_jax.mesh.textured_mesh import TexturedMesh

SPHERE = trimesh.creation.icosphere(3)
DENSE_SPHERE = trimesh.creation.icosphere(5)
HOLE_CENTERS = np.array([[0, 1, 0], [0, -1, 0]])
# It spans no hole, so every hole is filled smoothly.
UNRELATED_SHAPE = trimesh.creation.icosphere(1, 0.05)
RED = (200, 30, 30)
BLUE = (30, 30, 200)


def cut_holes(triangles, centers=HOLE_CENTERS, radius=0.45):
    return triangles[np.linalg.norm(triangles.mean(1)[:, None] - centers, axis=2).min(1) > radius]


def repair_triangles(triangles, generated=UNRELATED_SHAPE):
    return repair_mesh(to_source_mesh(TexturedMesh.from_triangles(triangles)), generated)


def weld_triangles(triangles):
    return trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles))


def get_face_rows(source):
    """Returns one row for each face, with the position, UV and normal of its corners."""
    triangles = source.textured.triangles
    normals = source.appearance.get_normals(triangles)
    corners = np.dstack([triangles, np.nan_to_num(source.appearance.corners[..., UV_CHANNELS]), normals])
    return corners.reshape(len(triangles), -1)


@pytest.fixture(scope="module")
def jpeg_content():
    pixels = (RED + np.random.default_rng(0).integers(-20, 20, (32, 32, 3))).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg", quality=95)
    return file.getvalue()


@pytest.fixture(scope="module")
def scan_path(tmp_path_factory, jpeg_content):
    """A sphere with a hole in each half. The upper half has a red texture with seams, the lower a blue material."""
    triangles = cut_holes(SPHERE.triangles)
    is_upper = triangles.mean(1)[:, 1] > 0
    texture = Texture(jpeg_content, {"wrapS": 33071})
    materials = [
        {"name": "label", "pbrMetallicRoughness": {"baseColorTexture": {"index": texture}, "metallicFactor": 0.0}},
        {
            "name": "paint",
            "pbrMetallicRoughness": {"baseColorFactor": [0.013, 0.013, 0.578, 1.0], "metallicFactor": 0.0},
            "extensions": {"KHR_materials_clearcoat": {"clearcoatFactor": 0.5}},
        },
    ]
    primitives = []
    for material, mask in zip(materials, (is_upper, ~is_upper), strict=True):
        positions = triangles[mask].reshape(-1, 3)
        uvs = np.random.default_rng(0).random((len(positions), 2))
        attributes = {"POSITION": positions, "NORMAL": positions, "TEXCOORD_0": uvs}
        primitives.append(Primitive(material, np.arange(len(positions)).reshape(-1, 3), attributes))
    path = tmp_path_factory.mktemp("scan") / "scan.glb"
    path.write_bytes(encode_nodes({"scan": MeshNode(primitives, np.zeros(3))}, {}))
    return path


@pytest.fixture(scope="module")
def repaired_scan(scan_path):
    return repair_mesh(read_source_mesh(scan_path), DENSE_SPHERE)[0]


def test_repair_preserves_faces_materials_and_texture_bytes(scan_path, repaired_scan, jpeg_content, tmp_path):
    ax.write_mesh(tmp_path / "repaired.glb", repaired_scan)
    expected = read_source_mesh(scan_path)
    actual = read_source_mesh(tmp_path / "repaired.glb")
    expected_corners = get_face_rows(expected)
    has_uvs = actual.appearance.has_channels(UV_CHANNELS)
    actual_corners = get_face_rows(actual)[has_uvs]
    np.testing.assert_allclose(
        actual_corners[np.lexsort(actual_corners.T[::-1])],
        expected_corners[np.lexsort(expected_corners.T[::-1])],
        atol=1e-6,
    )
    assert all(material in actual.appearance.materials for material in expected.appearance.materials)
    assert jpeg_content in (tmp_path / "repaired.glb").read_bytes()
    assert read_gltf_chunks(tmp_path / "repaired.glb")[0]["extensionsUsed"] == ["KHR_materials_clearcoat"]


@pytest.mark.parametrize("suffix", [".glb", ".obj", ".ply"])
def test_repaired_file_is_closed_and_colored_from_the_rims(repaired_scan, tmp_path, suffix):
    ax.write_mesh(tmp_path / f"repaired scan{suffix}", repaired_scan)
    actual = read_mesh(tmp_path / f"repaired scan{suffix}")
    welded = weld_triangles(actual.triangles)
    assert welded.is_volume
    assert welded.volume == pytest.approx(SPHERE.volume, rel=0.01)
    centroids = actual.triangles.mean(1)
    colors = 255 * actual.sample_colors(np.arange(len(centroids)), centroids)
    for mask, expected in ((centroids[:, 1] > 0.3, RED), (centroids[:, 1] < -0.3, BLUE)):
        assert abs(colors[mask] - expected).max() < 35


def test_write_mesh_rotates_preserved_normals_with_the_mesh(repaired_scan, tmp_path):
    rotated = repaired_scan.copy().apply_transform(trimesh.transformations.rotation_matrix(1, [1, 2, 3]))
    ax.write_mesh(tmp_path / "rotated.glb", rotated)
    textured, appearance = read_source_mesh(tmp_path / "rotated.glb")
    has_uvs = appearance.has_channels(UV_CHANNELS)
    np.testing.assert_allclose(
        appearance.get_normals(textured.triangles)[has_uvs], textured.triangles[has_uvs], atol=1e-5
    )


@pytest.mark.skipif(not shutil.which("blender"), reason="Blender is not installed")
def test_blender_opens_repaired_glb_as_closed_textured_object(repaired_scan, tmp_path):
    ax.write_mesh(tmp_path / "repaired.glb", repaired_scan)
    script = """
import bmesh, bpy, json, numpy
numpy.bool = bool  # Blender 3.4's importer needs this alias.
bpy.ops.wm.read_factory_settings(use_empty=True)
bpy.ops.import_scene.gltf(filepath="repaired.glb")
(mesh,) = bpy.data.meshes
topology = bmesh.new()
topology.from_mesh(mesh)
bmesh.ops.remove_doubles(topology, verts=topology.verts, dist=1e-6)
with open("summary.json", "w") as file:
    json.dump({
        "is_manifold": all(edge.is_contiguous for edge in topology.edges),
        "face_count": len(topology.faces),
        "materials": sorted(material.name for material in mesh.materials),
        "image_sizes": [list(image.size) for image in bpy.data.images],
        "layer_counts": [len(mesh.uv_layers), len(mesh.color_attributes)],
    }, file)
"""
    command = ["blender", "-b", "--factory-startup", "--python-exit-code", "1", "--python-expr", script]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert json.loads((tmp_path / "summary.json").read_text()) == {
        "is_manifold": True,
        "face_count": len(repaired_scan.faces),
        "materials": ["label", "paint", "patch"],
        "image_sizes": [[32, 32]],
        "layer_counts": [1, 1],
    }


def test_repair_reconnects_severed_ring_with_generated_tube():
    ring = trimesh.creation.torus(0.8, 0.2, 48, 16)
    mesh, report = repair_triangles(
        cut_holes(ring.triangles, [[0.8, 0, 0]]), trimesh.creation.torus(0.8, 0.21, 200, 60)
    )
    assert mesh.is_volume
    assert mesh.euler_number == 0
    assert mesh.volume == pytest.approx(ring.volume, rel=0.02)
    assert (report.holes, report.generated_holes) == (2, 2)


def test_repair_keeps_thickness_of_thin_wall():
    def make_tube(thickening):
        heights = np.linspace(-1, 1, 81)
        profile = [*((1, height) for height in heights), *((0.97, height) for height in heights[::-1]), (1, -1)]
        tube = trimesh.creation.revolve(profile, sections=240)
        radii = np.hypot(*tube.vertices.T[:2])
        weights = (1 - np.linalg.norm(tube.vertices - hole_center, axis=1) / 0.5).clip(0)
        tube.vertices[:, :2] *= 1 + (thickening * weights * (radii - 0.985) / 0.03)[:, None]
        return tube

    hole_center = np.array([1.0, 0, 0])
    mesh, report = repair_triangles(cut_holes(make_tube(0).triangles, [hole_center], 0.5), make_tube(0.05))
    assert report.generated_holes == 2
    assert abs(np.hypot(*mesh.vertices.T[:2]) - 0.985).max() < 0.02


def test_repair_rejects_generated_hollow_shell():
    outer_triangles = cut_holes(DENSE_SPHERE.triangles, radius=0.43)
    shell = weld_triangles(np.concatenate([outer_triangles, 0.97 * outer_triangles[:, ::-1]]))
    mesh, report = repair_triangles(cut_holes(SPHERE.triangles), shell)
    assert report.generated_holes == 0
    assert mesh.is_volume
    assert mesh.volume == pytest.approx(SPHERE.volume, rel=0.01)


def test_repair_fills_missing_side_with_plane():
    box = trimesh.creation.box().subdivide().subdivide()
    mesh, _ = repair_triangles(box.triangles[box.face_normals[:, 0] < 0.5])
    assert mesh.is_volume
    assert mesh.volume == pytest.approx(1)


@pytest.mark.parametrize("flipped_fraction", [0.1, 1])
def test_repair_closes_mesh_with_flipped_faces(rng, flipped_fraction):
    triangles = cut_holes(SPHERE.triangles)
    triangles = np.where(rng.random((len(triangles), 1, 1)) < flipped_fraction, triangles[:, ::-1], triangles)
    mesh, report = repair_triangles(triangles, DENSE_SPHERE)
    assert mesh.is_watertight
    assert mesh.is_winding_consistent == (flipped_fraction == 1)
    assert report.generated_holes == 2
    np.testing.assert_array_equal(mesh.triangles[: len(triangles)], triangles)


def test_repair_closes_holes_that_touch_at_vertices(rng):
    triangles = SPHERE.triangles[rng.random(len(SPHERE.faces)) < 0.8]
    mesh, _ = repair_triangles(triangles)
    assert mesh.is_volume
    assert mesh.volume == pytest.approx(SPHERE.volume, rel=0.02)


def test_repair_removes_fin_but_keeps_double_sided_sheet():
    fin = SPHERE.triangles[:1] * [[1], [1], [1.05]]
    sheet = np.array([[[0, 0, 0], [0.1, 0, 0], [0, 0.1, 0]], [[0.1, 0, 0], [0.1, 0.1, 0], [0, 0.1, 0]]])
    _, report = repair_triangles(np.concatenate([SPHERE.triangles, fin, fin[:, ::-1], sheet, sheet[:, ::-1]]))
    assert (report.removed_faces, report.added_faces, report.non_manifold_edges) == (2, 0, 1)


def test_keep_input_command_closes_scan(run_cli, scan_path, jpeg_content, tmp_path):
    report = run_cli("complete", scan_path, "--keep-input", "--resolution", 32, "-o", tmp_path / "repaired.glb")
    assert report["repair"]["kept_faces"] == len(cut_holes(SPHERE.triangles))
    assert report["repair"]["open_boundaries"] == []
    assert jpeg_content in (tmp_path / "repaired.glb").read_bytes()
    welded = weld_triangles(read_mesh(tmp_path / "repaired.glb").triangles)
    assert welded.is_volume
    assert welded.volume == pytest.approx(SPHERE.volume, rel=0.05)


def test_complete_transfers_colors_of_mesh_input(nano_model, scan_path):
    mesh = nano_model.with_sampling(resolution=32).complete(ax.read(scan_path)).mesh
    colors = mesh.visual.vertex_colors[:, :3].astype(int)
    for mask, expected in ((mesh.vertices[:, 1] > 0.5, RED), (mesh.vertices[:, 1] < -0.5, BLUE)):
        assert abs(colors[mask] - expected).mean() < 15


def test_repair_reports_boundary_that_cannot_be_closed():
    # The minimal Möbius strip. Its boundary already has every diagonal, and no consistent winding.
    angles = 4 * np.pi / 5 * np.arange(5)
    vertices = np.stack([np.cos(angles), np.sin(angles), 0.2 * np.arange(5)], 1)
    mesh, report = repair_triangles(vertices[(np.arange(5)[:, None] + np.arange(3)) % 5])
    assert not mesh.is_watertight
    assert len(report.open_boundaries) == 1


def test_repair_fills_hole_of_flat_sheet_and_reports_its_outline():
    box = trimesh.creation.box().subdivide().subdivide().subdivide()
    mesh, report = repair_triangles(cut_holes(box.triangles[box.face_normals[:, 0] > 0.5], [[0.5, 0, 0]], 0.2))
    assert mesh.area == pytest.approx(1)
    (point,) = report.open_boundaries
    assert abs(np.array(point[1:])).max() == 0.5


def test_keep_input_rejects_point_cloud(run_cli, tmp_path):
    trimesh.PointCloud(SPHERE.vertices).export(tmp_path / "cloud.ply")
    message = run_cli("complete", tmp_path / "cloud.ply", "--keep-input", "-o", tmp_path / "a.glb", expect_error=True)
    assert "cloud.ply: --keep-input preserves the faces of a mesh, but this input has none" in message
    assert not (tmp_path / "a.glb").exists()


@pytest.mark.parametrize("options", [("--faces", 100), ("--box", -1, -1, -1, 1, 1, 0)])
def test_keep_input_rejects_options_that_remove_faces(run_cli, scan_path, tmp_path, options):
    message = run_cli("complete", scan_path, "--keep-input", *options, "-o", tmp_path / "a.glb", expect_error=True)
    assert f"cannot be combined with {options[0]}" in message


def test_write_mesh_gives_glb_a_non_metallic_material(tmp_path):
    ax.write_mesh(tmp_path / "sphere.glb", SPHERE)
    document, _ = read_gltf_chunks(tmp_path / "sphere.glb")
    material = document["materials"][document["meshes"][0]["primitives"][0]["material"]]
    assert material["pbrMetallicRoughness"]["metallicFactor"] == 0
    assert read_mesh(tmp_path / "sphere.glb").is_untextured
