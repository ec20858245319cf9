import numpy as np
import pytest
import trimesh

from axolotl_jax.eval.protocol import Scenario, render_observation
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.models.inputs import _make_cell_centers, compute_carving_features, to_conditions
from axolotl_jax.models.variants import TINY
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN, Observation


@pytest.fixture(scope="module")
def sphere_observation():
    """Six views of a sphere of radius 0.7."""
    mesh = TexturedMesh.from_triangles(trimesh.creation.icosphere(3, 0.7).triangles)
    return render_observation(np.random.default_rng(0), mesh, Scenario(6, occluders=0), 256)[0]


@pytest.fixture
def black_image_conditions():
    """The conditions of a black image that has one unknown pixel, and the object in its bottom quarter."""
    labels = np.full((1, 112, 112), FREE, np.uint8)
    labels[0, 28, 83] = UNKNOWN
    labels[0, 84:] = OBJECT
    return to_conditions(Observation(np.zeros((1, 112, 112, 3), np.uint8), labels), TINY.conditioner)


def test_to_conditions_masks_only_patches_with_unknown_pixels(black_image_conditions):
    assert np.argwhere(~black_image_conditions.patch_mask.reshape(4, 4)).tolist() == [[1, 2]]


def test_to_conditions_composites_object_on_white(black_image_conditions):
    assert (black_image_conditions.images[0, 0] == 255).all()
    assert (black_image_conditions.images[0, -1] == 0).all()


@pytest.mark.parametrize("point_count", [5, 200, 5000])
def test_to_conditions_selects_subset_of_input_points(rng, point_count):
    points = rng.uniform(0.2, 0.9, (point_count, 3)).astype(np.float32)
    conditions = to_conditions(Observation(points=points), TINY.conditioner)
    selected_points = set(map(tuple, conditions.points[conditions.point_mask]))
    assert len(selected_points) == min(point_count, 128)
    assert selected_points <= set(map(tuple, points))


def test_carving_features_separate_free_space_from_interior(sphere_observation):
    radii = np.linalg.norm(_make_cell_centers(216, 4), axis=-1)
    features = compute_carving_features(sphere_observation, 216, 4)
    free_space, interior, silhouette_fraction = np.moveaxis(features, -1, 0)
    assert free_space[radii < 0.62].max() == 0
    assert free_space[radii > 0.85].mean() > 0.98
    assert interior[(radii > 0.6) & (radii < 0.7)].mean() > 2 * interior[radii < 0.35].mean() > 0
    assert silhouette_fraction[radii < 0.6].min() == pytest.approx(1)


def test_carving_features_are_zero_without_cameras(sphere_observation):
    assert not compute_carving_features(sphere_observation.replace(cameras=None), 216, 4).any()
