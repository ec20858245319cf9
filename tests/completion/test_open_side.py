import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

import axolotl_jax as ax
from axolotl_jax.completion.open_side import EXPECTED_EXTENSION_FRACTION, find_open_side
from axolotl_jax.mesh.sampling import sample_surface_points

POINT_COUNT = 30_000
ELLIPSOID = trimesh.creation.icosphere(4).apply_scale([1, 0.5, 0.7])
BOX = trimesh.creation.box([2, 1, 0.6])
CONE = trimesh.creation.cone(0.6, 2, transform=trimesh.transformations.rotation_matrix(np.pi / 2, [0, 1, 0]))
WHOLE_SHAPES = {
    "ellipsoid": ELLIPSOID,
    "box": BOX,
    "cone": CONE,
    "card": trimesh.creation.box([2, 0.002, 1]),
    "pipe": trimesh.creation.annulus(0.47, 0.5, 2),
    "torus": trimesh.creation.torus(0.7, 0.3),
}


def sample_cut_points(rng, mesh, max_x):
    points = sample_surface_points(rng, mesh.triangles, POINT_COUNT)
    return points[points[:, 0] < max_x]


@pytest.mark.parametrize("name", WHOLE_SHAPES)
def test_find_open_side_returns_none_for_whole_shape(rng, name):
    assert find_open_side(sample_cut_points(rng, WHOLE_SHAPES[name], np.inf)) is None


def test_find_open_side_ignores_duplicate_points(rng):
    for points in np.split(sample_cut_points(rng, ELLIPSOID, np.inf), 15):
        assert find_open_side(points.repeat(16, 0)) is None


def test_find_open_side_ignores_missing_underside(rng):
    points = sample_cut_points(rng, ELLIPSOID, np.inf)
    assert find_open_side(points[points[:, 1] > -0.2]) is None


@pytest.mark.parametrize(
    "points", [np.zeros((5000, 3)), np.linspace(0, [1, 0, 1], 5000), np.linspace(0, [0, 1, 0], 5000)]
)
def test_find_open_side_accepts_degenerate_cloud(points):
    assert find_open_side(points) is None


@pytest.mark.parametrize(("max_x", "yaw"), [(0.15, 0.0), (0.4, 1.0), (0.6, 4.0)])
def test_open_side_mirrors_symmetric_shape_at_any_pose(rng, max_x, yaw):
    rotation = Rotation.from_euler("y", yaw)
    points = 50 * rotation.apply(sample_cut_points(rng, ELLIPSOID, max_x)) + 300
    open_side = find_open_side(points)
    np.testing.assert_allclose(open_side.direction, rotation.apply([1, 0, 0]), atol=0.02)
    extended_points = rotation.inv().apply(open_side.extend_points(points) - 300) / 50
    distances, _ = cKDTree(extended_points).query(ELLIPSOID.vertices)
    assert distances.max() < 0.06


def test_open_side_of_box_follows_prior_or_known_center(rng):
    points = sample_cut_points(rng, BOX, 0.6)
    assert find_open_side(points).missing_length == pytest.approx(1.6 * EXPECTED_EXTENSION_FRACTION, abs=0.05)
    assert find_open_side(points, center=np.zeros(3)).missing_length == pytest.approx(0.4, abs=0.01)
    assert find_open_side(points, center=np.array([-0.2, 0, 0])).reflection is None


def test_open_side_leaves_room_for_asymmetric_shape(rng):
    points = sample_cut_points(rng, CONE, 1.1)
    open_side = find_open_side(points)
    assert open_side.reflection is None
    assert open_side.extend_points(points)[:, 0].max() > 1.5


def test_complete_extends_cut_cloud(rng, nano_model):
    points = sample_cut_points(rng, ELLIPSOID, 0.3)
    result = nano_model.complete(ax.Capture(points=points), up="+y")
    np.testing.assert_allclose(result.mesh.bounds, ELLIPSOID.bounds, atol=0.05)
    assert not result.observed[result.mesh.vertices[:, 0] > 0.4].any()
    assert any("mirror-symmetric" in message for message in result.assumed)
