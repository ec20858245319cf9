"""Object selection on a table with a second object, also in a world that is tilted, scaled and far from the origin."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import axolotl_jax as ax
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import back_project_depth, look_at
from axolotl_jax.io.capture import View, label_pixels
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering import render_mesh
from axolotl_jax.scene import NoObjectSelectedError, Scene

TILTED_FRAME = Frame(np.array([4e5, -5e6, 30]), 20.0, Rotation.from_rotvec([0.5, 0.2, -0.7]).as_matrix())
OBJECT_BOUNDS = np.array([[-0.3, -0.4, -0.5], [0.3, 0.4, 0.5]])
FLOOR = trimesh.creation.box(bounds=[[-3, -0.5, -3], [3, -0.4, 3]])
WALL = trimesh.creation.box(bounds=[[-3, -0.5, -0.65], [3, 3, -0.55]])


def render_meshes(meshes, cameras):
    triangles = np.concatenate([mesh.triangles for mesh in meshes])
    return render_mesh(TexturedMesh.from_triangles(triangles), cameras, 256)


@pytest.fixture(scope="module")
def table_renders():
    """The `(cameras, renders)` of three views of the object, a neighboring box and the table."""
    all_bounds = OBJECT_BOUNDS, [[0.7, -0.4, 0], [1, 0, 0.3]], [[-2, -0.5, -2], [2, -0.4, 2]]
    cameras = look_at(np.array([[2.0, 2, 3], [-3, 2, 1], [0, 2.5, -3]]), np.zeros((1, 3)), 256)
    return cameras, render_meshes([trimesh.creation.box(bounds=bounds) for bounds in all_bounds], cameras)


def make_table_capture(table_renders, frame, with_masks=False, **selection):
    """Returns `table_renders` as a capture in the world of `frame`. `selection` is a `box` or a `pick`."""
    cameras, renders = table_renders
    views = []
    for index, depth in enumerate(renders.depths):
        object_mask = None
        if with_masks:
            points = back_project_depth(cameras[index], depth)
            object_mask = np.zeros(depth.shape, bool)
            # The margin makes the mask include a little of the table.
            object_mask[depth > 0] = (abs(points) < OBJECT_BOUNDS[1] + 0.03).all(1)
        images = label_pixels(renders.images[index], object_mask, depth / np.float32(frame.scale))
        camera = frame.inverse().cameras_to_model(cameras[index])
        views.append(View(str(index), camera, lambda images=images: images))
    return ax.Capture(views, **selection)


def convert_to_point_cloud(capture):
    points = np.concatenate([back_project_depth(view.camera, view.load().background_depth) for view in capture.views])
    return replace(capture, views=(), points=points)


def make_single_view_scene(meshes, camera_center, masked_mesh_count=0, **selection):
    """Returns the scene of one view of `meshes`, with a mask on the first `masked_mesh_count` of them, if any."""
    cameras = look_at(np.array([camera_center], float), np.zeros((1, 3)), 256)
    renders = render_meshes(meshes, cameras)
    object_mask = None
    if masked_mesh_count:
        object_depth = render_meshes(meshes[:masked_mesh_count], cameras).depths[0]
        object_mask = (object_depth > 0) & (object_depth < renders.depths[0] + 1e-4)
    images = label_pixels(renders.images[0], object_mask, renders.depths[0])
    return Scene.from_capture(ax.Capture([View("view", cameras[0], lambda: images)], **selection), 6)


def assert_selects_object(capture, frame):
    """Asserts that the scene of `capture` has the object's bounds and orientation in the world of `frame`."""
    scene = Scene.from_capture(capture, 6)
    points = frame.to_model(scene.points)
    np.testing.assert_allclose([points.min(0), points.max(0)], OBJECT_BOUNDS, atol=0.035)
    assert scene.orientation.rotation[1] @ frame.rotation[1] > 0.999
    assert abs(scene.orientation.rotation[2] @ frame.rotation[2]) > 0.98


@pytest.mark.parametrize("as_point_cloud", [False, True])
def test_point_pick_selects_object_without_table(table_renders, as_point_cloud):
    capture = make_table_capture(table_renders, TILTED_FRAME, pick=TILTED_FRAME.to_world(np.array([0, 0.4, 0])))
    assert_selects_object(convert_to_point_cloud(capture) if as_point_cloud else capture, TILTED_FRAME)


@pytest.mark.parametrize("as_point_cloud", [False, True])
def test_box_selects_object_without_table(table_renders, as_point_cloud):
    capture = make_table_capture(table_renders, Frame(), box=1.3 * OBJECT_BOUNDS)
    assert_selects_object(convert_to_point_cloud(capture) if as_point_cloud else capture, Frame())


def test_pixel_pick_selects_object_without_table(table_renders):
    assert_selects_object(make_table_capture(table_renders, TILTED_FRAME, pick=[128, 128]), TILTED_FRAME)


def test_approximate_mask_selects_object_without_table(table_renders):
    assert_selects_object(make_table_capture(table_renders, TILTED_FRAME, with_masks=True), TILTED_FRAME)


def test_scene_rejects_capture_without_selection(table_renders):
    with pytest.raises(NoObjectSelectedError, match="`box` or `pick`"):
        Scene.from_capture(make_table_capture(table_renders, TILTED_FRAME), 6)


@pytest.mark.parametrize(
    ("selection", "expected_message"),
    [({"box": OBJECT_BOUNDS + 9}, "contains none"), ({"pick": [0, 9, 0]}, "away"), ({"pick": [300, 0]}, "outside")],
)
def test_scene_rejects_selection_that_misses_points(table_renders, selection, expected_message):
    with pytest.raises(ax.InputError, match=expected_message):
        Scene.from_capture(make_table_capture(table_renders, Frame(), **selection), 6)


def test_complete_rests_on_table_in_any_world_frame(nano_model, table_renders):
    reference_mesh = nano_model.complete(make_table_capture(table_renders, Frame(), with_masks=True)).mesh
    tilted_mesh = nano_model.complete(make_table_capture(table_renders, TILTED_FRAME, with_masks=True)).mesh
    vertices = TILTED_FRAME.to_model(tilted_mesh.vertices)
    assert tilted_mesh.is_watertight
    assert vertices[:, 1].min() > OBJECT_BOUNDS[0, 1] - 0.002
    np.testing.assert_allclose([vertices.min(0), vertices.max(0)], reference_mesh.bounds, atol=0.01)
    np.testing.assert_allclose(reference_mesh.bounds, OBJECT_BOUNDS, atol=0.04)


def test_up_is_estimated_from_cameras_without_ground(table_renders):
    capture = make_table_capture(table_renders, TILTED_FRAME, with_masks=True)
    views = [
        replace(view, load=lambda view=view: view.load()._replace(background_depth=None)) for view in capture.views
    ]
    assert Scene.from_capture(ax.Capture(views), 6).orientation.rotation[1] @ TILTED_FRAME.rotation[1] > 0.999


def test_scene_excludes_wall_depth_when_mask_is_too_wide():
    radii = np.hypot(*(np.indices((200, 200)) - 100.0))
    depth = np.where(radii < 50, 1 - np.sqrt(np.maximum(2500 - radii**2, 0)) / 500, 1.6)
    capture = ax.Capture.from_rgbd(np.zeros((200, 200, 3), np.uint8), depth, radii < 52.5, [500, 500, 100, 100])
    np.testing.assert_allclose(Scene.from_capture(capture, 6).bounds[:, 2], [0.9, 1], atol=0.02)


@pytest.mark.parametrize("selection", [{"masked_mesh_count": 1}, {"box": 1.5 * OBJECT_BOUNDS}, {"pick": [128, 128]}])
@pytest.mark.parametrize(
    ("camera_center", "background_meshes"),
    [
        pytest.param((2, 2, 3), [FLOOR, WALL], id="wall"),
        pytest.param((0, 4, 0.1), [FLOOR], id="top_down"),
        pytest.param((0, 3, 3), [FLOOR], id="oblique"),
    ],
)
def test_scene_separates_sphere_from_ground_in_single_view(selection, camera_center, background_meshes):
    scene = make_single_view_scene([trimesh.creation.icosphere(3, 0.4), *background_meshes], camera_center, **selection)
    np.testing.assert_allclose(np.linalg.norm(scene.points, axis=1), 0.4, atol=0.01)
    assert np.ptp(scene.points[:, 0]) > 0.6
    assert scene.ground.normal[1] > 0.999
    assert scene.orientation.up == "+y"


@pytest.mark.parametrize(("background_meshes", "selection"), [([FLOOR], {}), ([], {"box": 3 * OBJECT_BOUNDS})])
def test_scene_keeps_flat_base_of_object(background_meshes, selection):
    base = trimesh.creation.box(bounds=[[-0.6, -0.4, -0.6], [0.6, -0.37, 0.6]])
    pole = trimesh.creation.box(bounds=[[-0.05, -0.4, -0.05], [0.05, 0.9, 0.05]])
    scene = make_single_view_scene([base, pole, *background_meshes], (2, 2, 3), masked_mesh_count=2, **selection)
    assert np.ptp(scene.points[:, 0]) > 1.15


def test_initial_frame_contains_mask_pixels_without_depth():
    rows, columns = np.indices((200, 200))
    object_mask = (abs(rows - 100) < 60) & (abs(columns - 100) < 15)
    depth = object_mask * (rows > 120)
    capture = ax.Capture.from_rgbd(np.zeros((200, 200, 3), np.uint8), depth, object_mask, [500, 500, 100, 100])
    frame = Scene.from_capture(capture, 6).estimate_initial_frame()
    mask_top = np.array([0, -0.118, 1])
    assert abs(frame.to_model(mask_top)).max() < 1
