"""`pick` and `box` on depth with the waves, ramps and holes of a stereo sensor."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

import axolotl_jax as ax
from axolotl_jax.geometry.cameras import project_points
from axolotl_jax.io.capture import View, label_pixels
from axolotl_jax.observation import FREE, OBJECT
from axolotl_jax.observation.depth_filters import find_depth_ramps, has_sharp_edges
from axolotl_jax.scene import Scene
from benchmarks.picking import grade_selection, make_tabletop_scene, render_tabletop, sample_selections

DISH_PROFILE = np.array([[0, 0], [0.07, 0], [0.07, 0.04], [0.064, 0.04], [0.064, 0.002], [0, 0.002]])


def make_box(low, high):
    return trimesh.creation.box(bounds=[low, high]).triangles


def pick_point(tabletop, point):
    pixel, _ = project_points(tabletop.capture.views[0].camera, np.array(point))
    return replace(tabletop.capture, pick=np.asarray(pixel))


@pytest.fixture(scope="module")
def tabletop():
    """A dish with a thin floor, a low bar, and a block whose outline overlaps that of a tall box behind it."""
    objects = [
        trimesh.creation.revolve(DISH_PROFILE).triangles,
        make_box([-0.07, -0.16, 0], [0.07, -0.12, 0.018]),
        make_box([0.12, -0.05, 0], [0.18, 0.01, 0.1]),
        make_box([0.1, 0.05, 0], [0.22, 0.12, 0.2]),
    ]
    # This seed smears outlines by 2.9 pixels, and makes waves of 1.7 mm.
    return render_tabletop(np.random.default_rng(3), objects, elevation=50)


@pytest.mark.parametrize(
    ("object_index", "point"),
    [(0, [0, 0.01, 0.002]), (1, [0, -0.14, 0.018]), (2, [0.15, -0.02, 0.1])],
    ids=["dish", "bar", "block"],
)
def test_pick_selects_object_on_wavy_table(tabletop, object_index, point):
    assert grade_selection(tabletop, object_index, pick_point(tabletop, point)) == "object"


def test_pick_on_table_is_refused(tabletop):
    with pytest.raises(ax.InputError, match="`pick` is on the table"):
        Scene.from_capture(pick_point(tabletop, [-0.17, 0, 0]), 1)


def test_box_keeps_no_scraps_of_table_and_does_not_carve_floor_of_dish(tabletop):
    scene = Scene.from_capture(replace(tabletop.capture, box=[[-0.2, -0.1, -0.05], [0.09, 0.2, 0.1]]), 1)
    np.testing.assert_allclose(scene.bounds, tabletop.object_bounds[0], atol=0.012)
    assert (scene.views[0].images.labels[tabletop.get_interior_mask(0)] == FREE).mean() < 0.02


def test_box_on_empty_table_is_refused(tabletop):
    with pytest.raises(ax.InputError, match="`box` contains only a table"):
        Scene.from_capture(replace(tabletop.capture, box=[[-0.22, -0.05, -0.05], [-0.1, 0.07, 0.05]]), 1)


def test_pick_selects_every_object_of_seeded_scene():
    scene = make_tabletop_scene(0)
    outcomes = [grade_selection(scene, index, captures["pick"]) for index, captures in sample_selections(scene, 0)]
    assert outcomes == ["object"] * 4


def test_pick_on_side_of_large_object_keeps_its_flat_top():
    roll_of_tape = trimesh.creation.annulus(0.05, 0.12, 0.06).apply_translation([0, 0, 0.03]).triangles
    tabletop = render_tabletop(np.random.default_rng(0), [roll_of_tape], elevation=45)
    assert grade_selection(tabletop, 0, pick_point(tabletop, [0, -0.12, 0.03])) == "object"


def test_up_is_table_normal_under_steep_rolled_camera():
    block = make_box([-0.04, -0.06, 0], [0.04, 0.06, 0.05])
    tabletop = render_tabletop(np.random.default_rng(0), [block], elevation=62, roll=120)
    view = tabletop.capture.views[0]
    camera_frame_view = replace(view, camera=replace(view.camera, poses=np.eye(4)))
    scene = Scene.from_capture(ax.Capture([camera_frame_view], pick=pick_point(tabletop, [0, 0, 0.05]).pick), 1)
    assert scene.orientation.rotation[1] @ view.camera.rotations[2] > 0.999


def test_pick_that_fills_image_is_refused():
    rows, columns = np.indices((60, 80))
    depth = 1 + np.hypot(rows - 30, columns - 40) ** 2 / 5000
    capture = ax.Capture.from_rgbd(np.zeros((60, 80, 3), np.uint8), depth, None, [80, 80, 40, 30])
    with pytest.raises(ax.InputError, match="table"):
        Scene.from_capture(replace(capture, pick=[40, 30]), 1)


@pytest.fixture
def flat_object_capture(rng):
    """A masked square that is no higher than the noise of its table."""
    rows, columns = np.indices((120, 160))
    mask = (abs(rows - 60) < 20) & (abs(columns - 80) < 20)
    depth = 1 / (1 + rows / 300) + rng.normal(0, 0.001, mask.shape)
    return ax.Capture.from_rgbd(np.zeros((120, 160, 3), np.uint8), depth, mask, [160, 160, 80, 60])


def test_masked_flat_object_keeps_its_points_above_ground(flat_object_capture):
    scene = Scene.from_capture(flat_object_capture, 1)
    assert scene.point_count == 39 * 39
    assert (scene.views[0].images.labels == OBJECT).sum() == 39 * 39
    assert (scene.ground.compute_heights(scene.points) > 0).all()


def test_pick_outside_mask_names_mask(flat_object_capture):
    with pytest.raises(ax.InputError, match="outside the object mask of image"):
        Scene.from_capture(replace(flat_object_capture, pick=[5, 5]), 1)


def test_ramps_are_found_only_on_smeared_edges():
    step = np.tile(np.where(np.arange(40) < 20, 0.5, 0.6), (8, 1))
    ramp = np.tile(np.interp(np.arange(40), [15, 25], [0.5, 0.6]), (8, 1))
    assert has_sharp_edges(step, 600)
    assert not has_sharp_edges(ramp, 600)
    assert np.flatnonzero(find_depth_ramps(ramp, 600)[0]).tolist() == list(range(16, 25))


@pytest.mark.parametrize(
    ("pixel", "expected_window"),
    [
        pytest.param((385, 320), (335, 270, 445, 380), id="brush"),
        pytest.param((445, 60), (385, 0, 505, 145), id="can"),
        pytest.param((665, 285), (610, 245, 735, 352), id="blocks"),
        pytest.param((480, 250), (400, 120, 535, 415), id="bottle"),
    ],
)
def test_pick_selects_real_object(data_directory, pixel, expected_window):
    view = ax.read(data_directory / "captures" / "bottle_rgbd").views[0]
    images = view.load()
    unmasked_images = label_pixels(images.image, None, images.depth + images.background_depth)
    scene = Scene.from_capture(ax.Capture([View("frame", view.camera, lambda: unmasked_images)], pick=pixel), 1)
    left, top, right, bottom = expected_window
    object_mask = scene.views[0].images.labels == OBJECT
    window_mask = object_mask[top:bottom, left:right]
    assert window_mask.sum() > 0.97 * object_mask.sum()
    assert window_mask.mean() > 0.2
