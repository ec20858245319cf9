"""The inside of a mesh that has holes or intended openings."""

import numpy as np
import pytest
import trimesh

from axolotl_jax.data_pipeline.records import PrepareConfig, make_record
from axolotl_jax.mesh.holes import cap_holes
from axolotl_jax.mesh.sdf import compute_sdf_grid
from axolotl_jax.mesh.textured_mesh import TexturedMesh

SPHERE = trimesh.creation.icosphere(4).triangles
Z_TO_Y = [1, 2, 0]


def revolve_profile(profile):
    """Returns the surface of revolution of the `(radius, height)` points around +Y, with short edges."""
    mesh = trimesh.creation.revolve(profile, sections=32).subdivide().subdivide().subdivide()
    return mesh.triangles[..., Z_TO_Y]


def cut_holes(triangles, centers, radius):
    distances = np.linalg.norm(triangles.mean(1)[:, None] - np.array(centers), axis=2)
    return triangles[distances.min(1) > radius]


def is_inside(triangles, *points):
    return (compute_sdf_grid(cap_holes(triangles), 64).sample_sdf(np.array(points, float)) > 0).tolist()


HOLED_SPHERE = cut_holes(SPHERE, [[0, 1, 0], [1, 0, 0], [0, -0.6, 0.8]], 0.5)
SHEET_CUP = revolve_profile([[0, -0.9], [0.7, -0.9], [0.7, 0.9]])
THICK_CUP = revolve_profile([[0, -0.9], [0.8, -0.9], [0.8, 0.9], [0.6, 0.9], [0.6, -0.7], [0, -0.7]])
BOX = trimesh.creation.box([1.6] * 3).triangles


def test_cap_holes_leaves_closed_mesh_unchanged():
    np.testing.assert_array_equal(cap_holes(SPHERE), SPHERE)


def test_cap_holes_makes_holed_mesh_solid_despite_flipped_faces(rng):
    triangles = np.where(rng.random((len(HOLED_SPHERE), 1, 1)) < 0.5, HOLED_SPHERE, HOLED_SPHERE[:, ::-1])
    assert compute_sdf_grid(triangles, 64).sample_sdf(np.zeros((1, 3))) < 0
    assert is_inside(triangles, [0, 0, 0], [0.9, 0.9, 0]) == [True, False]


def test_cap_holes_fills_only_the_wall_of_a_holed_cup():
    triangles = cut_holes(THICK_CUP, [[0.7, 0, 0], [0, 0.9, 0.7]], 0.35)
    assert is_inside(triangles, [0, 0, 0], [-0.7, 0, 0], [0.7, 0, 0]) == [False, True, True]


@pytest.mark.parametrize(
    ("triangles", "expect_solid"),
    [
        pytest.param(SHEET_CUP, False, id="single-walled cup"),
        pytest.param(SHEET_CUP[..., Z_TO_Y], False, id="cup on its side"),
        pytest.param(cut_holes(SHEET_CUP, [[0.7, 0, 0]], 0.35), False, id="cup with a hole"),
        pytest.param(revolve_profile([[0.5, -0.9], [0.5, 0.9]]), False, id="pipe"),
        pytest.param(BOX[BOX[..., 1].min(1) < 0], False, id="box without a lid"),
        pytest.param(-SHEET_CUP, True, id="missing base"),
        pytest.param(BOX[BOX[..., 0].min(1) < 0], True, id="box without a side"),
    ],
)
def test_cap_holes_distinguishes_openings_from_holes(triangles, expect_solid):
    assert is_inside(triangles, [0, 0, 0]) == [expect_solid]


def test_cap_holes_leaves_curved_sheet_open():
    sheet = cut_holes(SPHERE, [[0, 1, 0]], 1.8)
    assert len(cap_holes(sheet)) == len(sheet)


def test_make_record_has_no_inner_wall_for_holed_mesh(rng):
    config = PrepareConfig(views=1, image_size=32, resolution=64, surface_points=1024, queries=256)
    surface = make_record(rng, TexturedMesh.from_triangles(HOLED_SPHERE), config)["surface"].astype(float)
    assert ((surface[:, :3] * surface[:, 3:]).sum(1) > 0).all()


def test_encode_gives_holed_mesh_its_volume(nano_model):
    holed_mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(HOLED_SPHERE))
    model = nano_model.with_sampling(resolution=64)
    assert model.decode(model.encode(holed_mesh)).volume == pytest.approx(4 / 3 * np.pi, rel=0.15)
