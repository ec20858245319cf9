"""Gaussian splat input: a red sphere on a gray table, made of flat Gaussians far from the origin."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import axolotl_jax as ax
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import back_project_depth, look_at
from axolotl_jax.io.nerfstudio import write_nerfstudio
from axolotl_jax.mesh.splats import Splats
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering import render_mesh
from axolotl_jax.rendering.splatting import render_splats
from axolotl_jax.scene import Scene

FRAME = Frame(np.array([3e5, 10, -2e6]), 0.1)
RADIUS = 0.6
SPHERE = trimesh.creation.icosphere(4, RADIUS)
CAMERAS = look_at(np.array([[2.0, 2, 3], [-3, 1, 1]]), np.zeros((1, 3)), 128)


@pytest.fixture(scope="module")
def splat_path(tmp_path_factory):
    coordinates = np.arange(-1.8, 1.8, 0.04)
    table_points = np.stack(np.meshgrid(coordinates, -RADIUS, coordinates), -1).reshape(-1, 3)
    centers = FRAME.to_world(np.concatenate([SPHERE.vertices, table_points]))
    normals = np.concatenate([SPHERE.vertex_normals, np.tile([0, 1, 0], (len(table_points), 1))])
    # Unnormalized quaternions that rotate +Z to each normal. The offset avoids the singularity at -Z.
    quaternions = np.column_stack([1.0001 + normals[:, 2], np.cross([0, 0, 1], normals)])
    quaternions[:, 1] += 1e-3
    is_sphere = np.arange(len(centers)) < len(SPHERE.vertices)

    properties = dict(zip("xyz", centers.T, strict=True))
    properties |= {f"rot_{index}": 3 * component for index, component in enumerate(quaternions.T)}
    properties["opacity"] = 2
    properties |= {f"scale_{index}": np.log(scale / FRAME.scale) for index, scale in enumerate([0.025, 0.025, 1e-4])}
    properties |= {f"f_dc_{index}": is_sphere * value for index, value in enumerate([1.5, -1.5, -1.5])}
    header_lines = [
        "ply",
        "format ascii 1.0",
        f"element vertex {len(centers)}",
        *(f"property double {name}" for name in properties),
        "end_header",
    ]
    path = tmp_path_factory.mktemp("splat") / "scene.ply"
    rows = np.column_stack(np.broadcast_arrays(*properties.values()))
    np.savetxt(path, rows, header="\n".join(header_lines), comments="")
    return path


@pytest.fixture(scope="module")
def sphere_renders():
    return render_mesh(TexturedMesh.from_triangles(SPHERE.triangles, (1, 0.1, 0.1)), CAMERAS, 128)


@pytest.fixture(scope="module")
def capture_directory(tmp_path_factory, sphere_renders):
    """A nerfstudio capture of the sphere, with masks and without depth."""
    observation = ax.Observation.from_renders(sphere_renders, CAMERAS, np.zeros((2, 128, 128), bool))
    directory = tmp_path_factory.mktemp("capture")
    write_nerfstudio(directory, ax.Capture.from_observation(observation.replace(depths=None, points=None), FRAME))
    return directory


def compute_radial_errors(world_points):
    return abs(np.linalg.norm(FRAME.to_model(world_points), axis=1) - RADIUS)


def test_render_splats_composites_front_to_back():
    splats = Splats(
        centers=np.array([[0, 0, -1.0], [0, 0, 1], [0, 0, 0]]),
        scales=np.full((3, 3), 0.3),
        quaternions=np.tile([1.0, 0, 0, 0], (3, 1)),
        opacities=np.array([0.9, 0.3, 0.4]),
        colors=np.eye(3),
    )
    camera = look_at(np.array([[0, 0, 4.0]]), np.zeros((1, 3)), 65)[0]
    image, depth = render_splats(splats, camera, 65, 65)
    weights = np.array([0.7 * 0.6 * 0.9, 0.3, 0.7 * 0.4])
    np.testing.assert_allclose(image[32, 32], 255 * weights / weights.sum(), atol=1)
    assert depth[32, 32] == pytest.approx(4)
    assert depth[0, 0] == 0


def test_render_splats_returns_planar_depth_for_tilted_gaussian():
    rotation = Rotation.from_euler("y", 0.7)
    splats = Splats(
        centers=np.zeros((1, 3)),
        scales=np.array([[0.2, 0.2, 0]]),
        quaternions=rotation.as_quat(scalar_first=True)[None],
        opacities=np.ones(1),
        colors=np.ones((1, 3)),
    )
    camera = look_at(np.array([[0, 0, 4.0]]), np.zeros((1, 3)), 128)[0]
    _, depth = render_splats(splats, camera, 128, 128)
    points = back_project_depth(camera, depth)
    assert np.ptp(points[:, 2]) > 0.2
    assert abs(rotation.inv().apply(points)[:, 2]).max() < 0.01


def test_complete_recovers_colored_object_from_splat_with_box(nano_model, splat_path):
    box = FRAME.to_world(np.array([[-0.8] * 3, [0.8] * 3]))
    result = nano_model.complete(ax.read(splat_path, box=box))
    assert np.percentile(compute_radial_errors(result.mesh.vertices), 90) < 0.02
    assert np.median(result.mesh.visual.vertex_colors[:, :3], 0) == pytest.approx([235, 19, 19], abs=10)


def test_scene_keeps_surface_of_sparse_large_gaussians():
    dense_centers = trimesh.creation.icosphere(4).vertices
    dense_centers = dense_centers[dense_centers[:, 1] > 0]
    sparse_centers = trimesh.creation.icosphere(2).vertices
    sparse_centers = sparse_centers[sparse_centers[:, 1] <= 0]
    centers = np.concatenate([dense_centers, sparse_centers])
    scales = np.repeat([0.04, 0.16], [len(dense_centers), len(sparse_centers)])
    splats = Splats(
        centers=centers,
        scales=np.tile(scales[:, None], (1, 3)),
        quaternions=np.ones((len(centers), 4)),
        opacities=np.ones(len(centers)),
        colors=np.ones((len(centers), 3)),
    )
    points = Scene.from_capture(ax.Capture(points=centers, splats=splats), 6).points
    assert (points[:, 1] < 0).mean() == pytest.approx(0.5, abs=0.1)


def test_scene_separates_masked_splat_from_ground(splat_path, capture_directory):
    scene = Scene.from_capture(ax.read(capture_directory, splat=splat_path), 6)
    assert np.percentile(compute_radial_errors(scene.points), 95) < 0.02
    assert scene.ground.normal[1] > 0.999


def test_scene_rejects_empty_predicted_depth_directory(splat_path, capture_directory, tmp_path):
    with pytest.raises(ax.InputError, match="no predicted depth for any view"):
        Scene.from_capture(ax.read(capture_directory, splat=splat_path, predicted_depth=tmp_path), 6)


def test_scene_aligns_predicted_depth_to_splat_depth(splat_path, capture_directory, sphere_renders, tmp_path):
    # The prediction is an affine function of inverse depth, with a local offset that the splat does not have.
    depth = sphere_renders.depths[1].copy()
    depth[60:68, 60:68] += 0.08
    np.save(tmp_path / "001.npy", 3 / np.where(depth > 0, depth, 9) + 2)
    scene = Scene.from_capture(ax.read(capture_directory, splat=splat_path, predicted_depth=tmp_path), 6)
    assert [view.name for view in scene.views] == ["images/001.png"]
    errors = compute_radial_errors(scene.points)
    assert np.median(errors) < 0.01
    assert errors.max() > 0.06


def test_scene_rejects_splat_in_another_frame(splat_path, capture_directory):
    capture = ax.read(capture_directory, splat=splat_path)
    shifted_splats = capture.splats._replace(centers=capture.splats.centers + np.array([12, 4, 12]))
    with pytest.raises(ax.InputError, match="frame of the cameras"):
        Scene.from_capture(ax.Capture(capture.views, splats=shifted_splats), 6)
