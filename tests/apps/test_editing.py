import numpy as np
import pytest
import trimesh
from PIL import Image, ImageDraw

import axolotl_jax as ax
from axolotl_jax.apps.editing import Painting, render_editable_view
from axolotl_jax.apps.editing.blending import blend_meshes, fill_open_interior
from axolotl_jax.apps.editing.regions import EditRegion
from axolotl_jax.cli import main
from axolotl_jax.geometry import Frame
from axolotl_jax.io.mesh_reader import read_mesh, to_textured_mesh
from axolotl_jax.mesh.proximity import ProximityQuery
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.sdf import compute_sdf_grid

WORLD_OFFSET = np.array([4e5, -3e6, 20])
WORLD_SCALE = 30
EDIT_BOX = np.array([[0.2, -0.5, -0.5], [1.05, 0.5, 0.5]])
ELLIPSOID_COLOR = [40, 80, 200]


@pytest.fixture(scope="module", autouse=True)
def coarse_blending_grid():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("axolotl_jax.apps.editing.blending.GRID_RESOLUTION", 96)
        yield


@pytest.fixture(scope="module")
def ellipsoid():
    """A blue ellipsoid whose major axis is x."""
    mesh = trimesh.creation.icosphere(4).apply_scale([1, 0.45, 0.45])
    mesh.visual.vertex_colors = ELLIPSOID_COLOR
    return mesh


@pytest.fixture(scope="module")
def box_edit_result(nano_model, ellipsoid):
    """The edit of an ellipsoid that is cut open inside `EDIT_BOX`, and is far from the world origin."""
    truncated_mesh = ellipsoid.submesh([ellipsoid.triangles[..., 0].min(1) < 0.25])[0]
    assert not truncated_mesh.is_watertight
    truncated_mesh.apply_scale(WORLD_SCALE).apply_translation(WORLD_OFFSET)
    return ax.edit(nano_model, truncated_mesh, EDIT_BOX * WORLD_SCALE + WORLD_OFFSET)


@pytest.fixture(scope="module")
def box_edit_mesh(box_edit_result):
    """The mesh of `box_edit_result`, in the coordinates of `ellipsoid`."""
    return trimesh.Trimesh((box_edit_result.mesh.vertices - WORLD_OFFSET) / WORLD_SCALE, box_edit_result.mesh.faces)


@pytest.fixture(scope="module")
def view_directory(ellipsoid, tmp_path_factory):
    """Contains ellipsoid.ply, and its front view as view.png and view.json."""
    directory = tmp_path_factory.mktemp("view")
    ellipsoid.export(directory / "ellipsoid.ply")
    angles = ["--azimuth", "0", "--elevation", "0"]
    assert main(["render", str(directory / "ellipsoid.ply"), "-o", str(directory / "view.png"), *angles]) == 0
    return directory


@pytest.fixture
def edit_argv(view_directory, tmp_path):
    mesh_path = view_directory / "ellipsoid.ply"
    return "edit", mesh_path, "--camera", view_directory / "view.json", "-o", tmp_path / "edited.glb"


def test_edit_regenerates_geometry_inside_box(box_edit_mesh, ellipsoid):
    assert box_edit_mesh.is_watertight
    assert box_edit_mesh.body_count == 1
    assert box_edit_mesh.volume == pytest.approx(ellipsoid.volume, rel=0.15)
    assert box_edit_mesh.bounds[1, 0] > 0.9


def test_edit_preserves_surface_outside_box(box_edit_result, box_edit_mesh, ellipsoid):
    outside_vertices = box_edit_mesh.vertices[box_edit_mesh.vertices[:, 0] < 0.2]
    distances = ProximityQuery(ellipsoid.triangles).find_closest_points(outside_vertices).distances
    assert np.percentile(distances, 99) < 1e-6
    assert box_edit_result.drift.share_within == 1
    assert box_edit_result.drift.mean < 1e-4 * WORLD_SCALE


def test_edit_keeps_original_faces_outside_box(box_edit_result, ellipsoid):
    expected = ellipsoid.triangles[ellipsoid.triangles[..., 0].max(1) < 0.19] * WORLD_SCALE + WORLD_OFFSET
    actual = box_edit_result.mesh.triangles
    assert {face.tobytes() for face in expected} <= {face.tobytes() for face in actual}


def test_edit_preserves_vertex_colors(box_edit_result):
    actual = box_edit_result.mesh.visual.vertex_colors[:, :3].astype(int)
    assert abs(actual - ELLIPSOID_COLOR).max() <= 1


def test_edit_rejects_unchanged_view(run_cli, edit_argv, view_directory):
    assert "unchanged" in run_cli(*edit_argv, "--view", view_directory / "view.png", expect_error=True)


def test_edit_rejects_empty_mask(run_cli, edit_argv, view_directory, tmp_path):
    mask_path = tmp_path / "mask.png"
    Image.new("L", (512, 512)).save(mask_path)
    message = run_cli(*edit_argv, "--view", view_directory / "view.png", "--mask", mask_path, expect_error=True)
    assert "mask.png: the mask is empty" in message


def test_edit_matches_painted_view(run_cli, edit_argv, view_directory, tmp_path):
    image = Image.open(view_directory / "view.png")
    draw = ImageDraw.Draw(image)
    draw.rectangle((235, 140, 277, 205), "red")  # Adds a protrusion toward +y.
    draw.rectangle((340, 0, 512, 512), "white")  # Erases the +x end.
    image.resize((768, 768)).save(tmp_path / "painted.jpg")
    options = ("--faces", 20000, "--picture", tmp_path / "figure.png")
    report = run_cli(*edit_argv, "--view", tmp_path / "painted.jpg", *options)
    assert report["drift"]["share_within"] > 0.99
    assert not report["remeshed"]
    assert trimesh.load_mesh(tmp_path / "edited.glb").is_watertight

    mesh = read_mesh(tmp_path / "edited.glb")
    actual_xy_bounds = [mesh.triangles.min((0, 1))[:2], mesh.triangles.max((0, 1))[:2]]
    np.testing.assert_allclose(actual_xy_bounds, [[-1, -0.45], [0.63, 0.87]], atol=0.06)
    protrusion_front_mask = (mesh.triangles[..., 1] > 0.6) & (mesh.triangles[..., 2] > 0.05)
    red, _, blue = mesh.colors[protrusion_front_mask].mean(0)
    assert red - blue > 0.7


def test_edit_rejects_box_outside_mesh(nano_model, ellipsoid):
    expected = r"box does not intersect the mesh surface, which spans -1 -0.45 -0.45 to 1 0.45 0.45"
    with pytest.raises(ax.InputError, match=expected):
        ax.edit(nano_model, ellipsoid, EDIT_BOX + 5)


def test_edit_rejects_box_that_covers_mesh(nano_model, ellipsoid):
    with pytest.raises(ax.InputError, match="box covers the whole mesh"):
        ax.edit(nano_model, ellipsoid, [-2, -2, -2, 2, 2, 2])


def test_edit_rejects_mask_outside_mesh(nano_model, ellipsoid):
    view = render_editable_view(to_textured_mesh(ellipsoid))
    corner_mask = np.zeros((512, 512), bool)
    corner_mask[:20, :20] = True
    with pytest.raises(ax.InputError, match="mask does not intersect the mesh"):
        ax.edit(nano_model, ellipsoid, painting=Painting(view.image, view.camera, corner_mask))


def test_blend_meshes_preserves_cavity():
    outer_sphere = trimesh.creation.icosphere(3, 0.5).triangles
    inner_sphere = trimesh.creation.icosphere(3, 0.35).triangles
    hollow_sphere = np.concatenate([outer_sphere, inner_sphere[:, ::-1]])
    region = EditRegion.from_box(EDIT_BOX + 0.2, Frame(), outer_sphere[:, 0])
    blended = blend_meshes(ProximityQuery(hollow_sphere), ProximityQuery(outer_sphere), region)
    actual = trimesh.Trimesh(blended.vertices, blended.faces).volume
    expected = np.linalg.det(hollow_sphere).sum() / 6
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("winding", [1, -1])
def test_fill_open_interior_distinguishes_cut_from_cup(rng, winding):
    sphere = trimesh.creation.icosphere(3, 0.8).triangles
    cut_sphere = sphere[sphere[..., 2].min(1) < 0.5]
    cup = trimesh.creation.revolve([[0, -0.8], [0.6, -0.8], [0.6, 0.6], [0.5, 0.6], [0.5, -0.7], [0, -0.7]]).triangles
    origin = np.zeros((1, 3))
    for triangles, expected_inside in ((cut_sphere, True), (cup, False)):
        sdf_grid = compute_sdf_grid(triangles, 48)
        region_mask = np.broadcast_to(sdf_grid.node_coordinates > 0.4, sdf_grid.sdf.shape)
        samples = sample_surface(rng, triangles[:, ::winding], 5000)
        assert sdf_grid.sample_sdf(origin) < 0
        actual_inside = fill_open_interior(sdf_grid, region_mask, samples).sample_sdf(origin) > 0
        assert actual_inside == expected_inside


def test_render_refuses_to_overwrite_unrelated_json(run_cli, mesh_directory, tmp_path):
    (tmp_path / "view.json").write_text("{}")
    message = run_cli("render", mesh_directory / "box.glb", "-o", tmp_path / "view.png", expect_error=True)
    assert "refusing to overwrite" in message
    assert (tmp_path / "view.json").read_text() == "{}"


def test_render_rejects_mesh_in_missing_directory(run_cli, tmp_path):
    message = run_cli("render", tmp_path / "missing" / "mesh.glb", "-o", tmp_path / "view.png", expect_error=True)
    assert "no such file" in message
