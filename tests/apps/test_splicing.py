"""How an edit is joined to the original mesh. The generated shape is given, so no model runs."""

import numpy as np
import pytest
import trimesh
from PIL import Image

import axolotl_jax as ax
from axolotl_jax.apps.editing import blending
from axolotl_jax.apps.editing.regions import EditRegion
from axolotl_jax.apps.editing.splicing import remesh_blended, splice_region
from axolotl_jax.geometry import Frame
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.source_reader import to_source_mesh
from axolotl_jax.mesh import proximity
from axolotl_jax.mesh.holes import cap_holes
from axolotl_jax.mesh.proximity import ProximityQuery
from axolotl_jax.mesh.repair import locate_boundaries

BOX = trimesh.creation.box([1.2] * 3)
# It lies within the box's top side, and contains none of its vertices.
REGION = EditRegion.from_box(np.array([[0.0, 0.4, -0.45], [0.5, 1, 0.05]]), Frame(), BOX.vertices)
KNOB = trimesh.creation.box(bounds=[[0.15, 0.5, -0.3], [0.35, 0.9, -0.1]])
KNOB_VOLUME = 0.2 * 0.2 * 0.3
TEXTURE = np.tile(np.array([[[0, 200, 0], [0, 180, 20]]], np.uint8), (4, 2, 1))


@pytest.fixture(autouse=True)
def coarse_sampling(monkeypatch):
    monkeypatch.setattr(blending, "GRID_RESOLUTION", 64)
    monkeypatch.setattr(proximity, "SURFACE_SAMPLE_COUNT", 30_000)


@pytest.fixture
def textured_box():
    """`BOX` with an in-memory texture, and UVs that are a linear function of the position."""
    mesh = BOX.copy()
    mesh.visual = trimesh.visual.TextureVisuals(mesh.vertices[:, ::2] / 2 + 0.5, image=Image.fromarray(TEXTURE))
    return mesh


def blend_with(mesh, generated):
    capped = ProximityQuery(cap_holes(mesh.triangles))
    return blending.blend_meshes(capped, ProximityQuery(generated.triangles), REGION)


def splice_with(mesh, generated, **options):
    return splice_region(to_source_mesh(mesh), Frame(), blend_with(mesh, generated), REGION, **options)


def test_splice_region_cuts_large_faces_and_keeps_their_texture(textured_box, tmp_path):
    mesh = splice_with(textured_box, BOX + KNOB)
    assert mesh.is_volume
    assert mesh.euler_number == 2
    assert mesh.volume - BOX.volume == pytest.approx(KNOB_VOLUME, rel=0.3)

    ax.write_mesh(tmp_path / "edited.glb", mesh)
    actual = read_mesh(tmp_path / "edited.glb")
    np.testing.assert_array_equal(actual.textures[0], TEXTURE)
    is_original = actual.texture_indices == 0
    np.testing.assert_allclose(actual.uvs[is_original], actual.triangles[is_original][..., ::2] / 2 + 0.5, atol=1e-6)
    assert (actual.triangles[is_original, :, 1].min(1) < 0).sum() == 10
    assert abs(255 * actual.colors[~is_original] - [0, 190, 10]).max() < 12


def test_splice_region_fills_holes_outside_region():
    sphere = trimesh.creation.icosphere(3, 0.8)
    holed_sphere = sphere.submesh([np.linalg.norm(sphere.triangles_center - [0, -0.5, 0.6], axis=1) > 0.45])[0]
    mesh = splice_with(holed_sphere, sphere)
    assert mesh.is_volume
    assert mesh.volume == pytest.approx(sphere.volume, rel=0.01)


def test_splice_region_leaves_opening_of_single_walled_cup():
    cup = BOX.submesh([BOX.face_normals[:, 1] < 0.5])[0].apply_translation([-0.3, 0, 0])
    cup.vertices[:, 1] = np.where(cup.vertices[:, 1] > 0, 0.95, -0.5)
    region = EditRegion.from_box(np.array([[0.1, -0.2, -0.2], [0.5, 0.2, 0.2]]), Frame(), cup.vertices)
    surface = ProximityQuery(cup.triangles)
    mesh = splice_region(to_source_mesh(cup), Frame(), blending.blend_meshes(surface, surface, region), region)
    assert [point[1] for point in locate_boundaries(mesh)] == [0.95]


def test_splice_region_closes_mesh_whose_region_was_erased():
    mesh = splice_with(BOX, trimesh.creation.icosphere(1, 0.1))
    assert mesh.is_volume
    # The blend moves each of the pit's walls and its floor inward by about 0.025.
    assert BOX.volume - mesh.volume == pytest.approx(0.45 * 0.45 * 0.175, rel=0.1)


def test_splice_region_removes_separate_component():
    detached_knob = trimesh.creation.box(bounds=[[0.15, 0.7, -0.3], [0.35, 0.9, -0.1]])
    lowered_box = BOX.copy().apply_translation([0, -0.3, 0])
    mesh = splice_with(lowered_box + detached_knob, lowered_box)
    np.testing.assert_array_equal(mesh.triangles, lowered_box.triangles)


def test_face_limit_decimates_new_faces_or_requires_remeshing(textured_box):
    source = to_source_mesh(textured_box)
    blended = blend_with(textured_box, BOX + KNOB)
    max_face_count = len(splice_region(source, Frame(), blended, REGION).faces) - 100
    spliced = splice_region(source, Frame(), blended, REGION, max_face_count=max_face_count)
    assert len(spliced.faces) <= max_face_count
    assert spliced.is_volume
    assert splice_region(source, Frame(), blended, REGION, max_face_count=100) is None
    remeshed = remesh_blended(source.textured, Frame(), blended, REGION, None, 100)
    assert len(remeshed.faces) <= 100
    assert abs(remeshed.visual.vertex_colors[:, :3] - np.array([0, 190, 10])).max() < 12
