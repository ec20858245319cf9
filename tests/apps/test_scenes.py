from unittest.mock import Mock

import mujoco
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation
from trimesh import creation

import axolotl_jax as ax
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.io.scene_file import read_floor, read_scene_objects
from axolotl_jax.mesh.decimation import to_manifold
from axolotl_jax.rendering.rasterizer import rasterize_triangles

IMAGE_SIZE = 256
FOCAL_LENGTH = 400


def make_box_result(bounds, observed_bounds=None, ground_height=0, color=(200, 30, 30)):
    """Returns the result of a box, with points on the box `observed_bounds` and the ground y = `ground_height`."""
    mesh = creation.box(bounds=bounds).subdivide()
    mesh.visual.vertex_colors = color
    frame = Frame.from_bounding_box(mesh.vertices)
    points = frame.to_model(creation.box(bounds=observed_bounds or bounds).subdivide().vertices)
    ground = frame.plane_to_model(np.array([0, ground_height, 0]), np.array([0, 1, 0]))
    return ax.Result(mesh, ax.Observation(points=points, ground=ground), frame)


def complete_stub_scene(*results):
    """Returns the scene of a model that returns or raises each of `results`, for the instance IDs 1, 2, ..."""
    return ax.complete_scene(Mock(complete=Mock(side_effect=results)), dict.fromkeys(range(1, len(results) + 1)))


def write_rgbd_frame(directory, labels, depth):
    """Writes one frame, and returns the keywords of `read` for it."""
    Image.fromarray(np.full((*labels.shape, 3), 150, np.uint8)).save(directory / "color.png")
    Image.fromarray(labels.astype(np.uint8)).save(directory / "labels.png")
    Image.fromarray(np.round(1000 * depth).astype(np.uint16)).save(directory / "depth.png")
    intrinsics = [FOCAL_LENGTH, FOCAL_LENGTH, IMAGE_SIZE / 2, IMAGE_SIZE / 2]
    return {"mask": directory / "labels.png", "depth": directory / "depth.png", "intrinsics": intrinsics}


def test_complete_scene_assigns_overlap_to_object_observed_nearer():
    # The first box was observed only for x < 0.3, and its completion reaches into the second.
    first = make_box_result([[0, 0, 0], [1.25, 1, 1]], observed_bounds=[[0, 0, 0], [0.3, 1, 1]])
    second = make_box_result([[1, 0, -0.5], [2, 2, 1.5]])
    scene = complete_stub_scene(first, second)
    assert scene.objects[2] is second
    mesh = scene.objects[1].mesh
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(1, abs=1e-3)
    assert (mesh.visual.vertex_colors[:, :3] == (200, 30, 30)).all()


def test_complete_scene_takes_floor_from_table_not_from_stacked_object():
    stacked = make_box_result([[0.2, 1, 0.2], [0.8, 1.5, 0.8]], ground_height=1)
    lower = make_box_result([[0, -0.2, 0], [1, 1, 1]], observed_bounds=[[0, 0, 0], [1, 1, 1]])
    scene = complete_stub_scene(stacked, lower)
    assert scene.floor.point[1] == pytest.approx(0, abs=1e-6)
    assert scene.objects[2].mesh.bounds[:, 1] == pytest.approx([0, 1], abs=1e-3)


def test_complete_scene_skips_invalid_instance_and_labeled_table():
    boxes = [make_box_result([[x, 0, 0], [x + 1, 1, 1]]) for x in (0, 2)]
    table = make_box_result([[-3, -2, -3], [5, 0, 3]], ground_height=-2)
    scene = complete_stub_scene(*boxes, ax.InputError("too few points"), table)
    assert list(scene.objects) == [1, 2]
    assert scene.skipped[3] == "too few points"
    assert "supporting surface" in scene.skipped[4]


def test_complete_scene_propagates_internal_error():
    with pytest.raises(ZeroDivisionError):
        complete_stub_scene(make_box_result([[0, 0, 0], [1, 1, 1]]), ZeroDivisionError())


def test_read_instances_omits_background_and_edge_values(tmp_path):
    labels = np.full((IMAGE_SIZE, IMAGE_SIZE), 9)
    labels[20:60, 20:60] = 3
    labels[20:60, 60] = 5  # A value between 3 and 7, as interpolation produces.
    labels[20:60, 61:90] = 7
    labels[100:120, 100:120] = 0
    captures = ax.read_instances(tmp_path / "color.png", **write_rgbd_frame(tmp_path, labels, np.ones(labels.shape)))
    assert list(captures) == [3, 7]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"mask": None}, "no instance labels; set"), ({}, "is a binary"), ({"pick": [1, 1]}, "applies to one object")],
)
def test_read_instances_explains_missing_labels(tmp_path, options, expected_message):
    labels = np.pad(np.full((128, 128), 255), 64)
    with pytest.raises(ax.InputError, match=expected_message):
        ax.read_instances(tmp_path / "color.png", **write_rgbd_frame(tmp_path, labels, np.ones(labels.shape)) | options)


def test_complete_all_instances_explains_point_cloud(run_cli, tmp_path):
    np.save(tmp_path / "cloud.npy", creation.icosphere(2).vertices)
    argv = ("complete", tmp_path / "cloud.npy", "--instance", "all", "-o", tmp_path / "scene.glb")
    assert "has no instance labels" in run_cli(*argv, expect_error=True)


def test_write_physics_scene_separates_hulls_of_neighbors(tmp_path):
    # The single convex hull of the L shape reaches into the box that stands in its corner.
    l_shape = [creation.box(bounds=[[0, 0, 0], [4, 1, 1]]), creation.box(bounds=[[0, 0, 0], [1, 1, 4]])]
    scene = trimesh.Scene()
    scene.graph.update("root")
    scene.add_geometry(trimesh.boolean.union(l_shape), "../a", parent_node_name="root")
    scene.add_geometry(creation.box(bounds=[[2, 0, 2], [4, 1, 4]]), "___A", parent_node_name="root")
    scene.export(tmp_path / "scene.glb")
    bodies = ax.write_physics_scene(tmp_path / "scene.glb", tmp_path / "out", mass=11, parts=1)
    assert {name: round(body.mass, 6) for name, body in bodies.items()} == {"___a": 7, "___A_": 4}
    first, second = (
        to_manifold(body.convex_hulls[0].vertices + body.position, body.convex_hulls[0].faces)
        for body in bodies.values()
    )
    assert (first ^ second).volume() < 1e-9
    assert second.volume() > 3


def test_complete_all_instances_and_physics_yield_resting_scene(run_cli, tmp_path):
    boxes = {4: [[-0.12, 0, -0.04], [-0.01, 0.08, 0.05]], 7: [[0, 0, -0.05], [0.1, 0.12, 0.03]]}
    parts = {0: creation.box(bounds=[[-0.4, -0.01, -0.4], [0.4, 0, 0.3]])}
    parts |= {instance_id: creation.box(bounds=bounds) for instance_id, bounds in boxes.items()}
    poses = look_at(np.array([[0.25, 0.35, 0.45]]), np.array([[0, 0.04, 0]]), IMAGE_SIZE).poses
    cameras = Cameras(np.float32([[FOCAL_LENGTH, FOCAL_LENGTH, IMAGE_SIZE / 2, IMAGE_SIZE / 2]]), poses)
    triangles = np.concatenate([part.triangles for part in parts.values()])
    [(depth, face_indices)] = rasterize_triangles(triangles, cameras, IMAGE_SIZE, IMAGE_SIZE)
    labels = np.append(np.repeat(list(parts), 12), 0)[face_indices]
    options = write_rgbd_frame(tmp_path, labels, depth)
    flags = ("--mask", options["mask"], "--depth", options["depth"], "--intrinsics", *options["intrinsics"])
    flags += ("--depth-scale", 1000)

    scene_path = tmp_path / "table.glb"
    run_cli("complete", tmp_path / "color.png", *flags, "--instance", "all", "-o", scene_path, "--faces", 500)
    assert list(read_scene_objects(scene_path)) == ["instance_4", "instance_7"]
    # The world frame is the camera's, so the floor is oblique to every axis.
    assert read_floor(scene_path).normal == pytest.approx(poses[0, 1, :3], abs=0.01)
    with pytest.raises(ax.InputError, match="write_physics_scene"):
        ax.write_physics(scene_path, tmp_path / "body")

    report = run_cli("physics", scene_path, "-o", tmp_path / "physics", "--parts", 1)
    heights = [body["size"][2] for body in report["bodies"].values()]
    assert heights == pytest.approx([0.08, 0.12], abs=0.015)
    model = mujoco.MjModel.from_xml_path(str(tmp_path / "physics" / "scene.xml"))
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, 1500)
    assert abs(data.xpos - model.body_pos).max() < 0.01
    assert Rotation.from_quat(data.xquat[1:], scalar_first=True).magnitude().max() < np.radians(5)
