"""Projection, inpainting, storage and sampling of mesh colors."""

import numpy as np
import pytest
import trimesh

import axolotl_jax as ax
from axolotl_jax.completion.vertex_colors import compute_vertex_colors
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.io.mesh_reader import read_mesh, to_textured_mesh
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering import render_mesh


def test_compute_vertex_colors_extends_visible_colors_smoothly():
    sphere = trimesh.creation.icosphere(4, 0.8)
    is_upper = sphere.vertices[:, 1] > 0
    sphere.visual.vertex_colors = np.where(is_upper[:, None], [255, 0, 0], [0, 0, 255])
    cameras = look_at(np.array([[0, 0, 4.0]]), np.zeros((1, 3)), 128)
    occlusion_mask = np.zeros((1, 128, 128), bool)
    occlusion_mask[:, :, :55] = True
    views = render_mesh(to_textured_mesh(sphere), cameras, 128)
    observation = ax.Observation.from_renders(views, cameras, occlusion_mask)

    colors = compute_vertex_colors(np.asarray(sphere.vertices), np.asarray(sphere.faces), observation).astype(int)

    assert not colors[:, 1].any()  # The white background or the gray occluder would add green.
    is_red = colors[:, 0] > colors[:, 2]
    is_far_from_equator = abs(sphere.vertices[:, 1]) > 0.3
    assert (is_red == is_upper)[is_far_from_equator].mean() > 0.97
    back_edges = sphere.edges[(sphere.vertices[sphere.edges, 2] < -0.2).all(1)]
    assert abs(np.diff(colors[back_edges], axis=1)).max() < 25


@pytest.mark.parametrize("suffix", [".glb", ".ply"])
@pytest.mark.parametrize("x_offset", [0, 1e6])
def test_write_mesh_round_trips_vertex_colors(suffix, x_offset, tmp_path):
    expected = [200, 128, 70]
    box = trimesh.creation.box().apply_translation([x_offset, 0, 0])
    box.visual.vertex_colors = expected
    path = tmp_path / f"box{suffix}"
    ax.write_mesh(path, box)
    np.testing.assert_allclose(255 * read_mesh(path).colors[0, 0], expected, atol=1.5)


def test_sample_colors_matches_rendered_image_up_to_lighting(rng):
    triangles = np.array([[[-1, -1, 0], [1, -1, 0], [-1, 1, 0.0]]])
    texture = rng.integers(256, size=(3, 2, 3), dtype=np.uint8)
    corner_colors = rng.uniform(0.5, 1, (1, 3, 3))
    mesh = TexturedMesh(triangles, corner_colors, triangles[..., :2] * 0.9, np.zeros(1, int), (texture,))
    cameras = look_at(np.array([[0, 0, 4.0]]), np.zeros((1, 3)), 64)
    views = render_mesh(mesh, cameras, 64)
    points = ax.Observation.from_renders(views, cameras, np.zeros((1, 64, 64), bool)).points
    actual = mesh.sample_colors(np.zeros(len(points), int), points)
    expected = views.images[views.depths > 0]
    np.testing.assert_allclose(actual * expected.sum() / actual.sum(), expected, atol=1.5)
