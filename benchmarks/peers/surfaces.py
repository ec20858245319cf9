"""Benchmarks of point visibility (Algorithm 1), the distance field, the renderer and marching cubes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cv2
import igl
import jax
import numpy as np
from embreex import mesh_construction, rtcore_scene
from jaxtyping import Bool, Float, UInt8
from skimage import measure

from axolotl_jax.geometry.cameras import Cameras, sample_trellis_cameras
from axolotl_jax.geometry.distance_field import compute_distance_field
from axolotl_jax.geometry.marching_cubes import find_surface_cells, marching_cubes
from axolotl_jax.geometry.platform_dispatch import CPU_CORE_COUNT
from axolotl_jax.geometry.visibility import VISIBILITY_TOLERANCE, Z_BUFFER_CELL_SIZE, compute_point_visibility
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.sdf import compute_sdf_grid
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering.shading import AMBIENT_INTENSITY, DIFFUSE_INTENSITY, LIGHT_DIRECTION, iter_rendered_views
from benchmarks.timing import TimingComparison, compare_timings, print_comparison

type ImageAndDepth = tuple[UInt8[np.ndarray, "size size 3"], Float[np.ndarray, "size size"]]

IMAGE_SIZE = 512
VIEW_COUNT = 24
POINT_COUNT = 124_928
DISTANCE_GRID_SIZE = 256
MAX_DISTANCE = 1.55  # in cells
MARCHING_CUBES_GRID_SIZE = 385
CAMERAS = sample_trellis_cameras(np.random.default_rng(0), VIEW_COUNT, IMAGE_SIZE)


def benchmark_visibility(meshes: list[TexturedMesh]) -> None:
    """Prints the time per view of Algorithm 1 on each of `meshes`."""
    _print_comparisons(meshes, _compare_visibility, "Algorithm 1, per view", "NumPy, OpenCV", 2)


def benchmark_distance_field(meshes: list[TexturedMesh]) -> None:
    """Prints the time of the narrow-band distance field of each of `meshes`."""
    title = f"Distance field at {DISTANCE_GRID_SIZE}³"
    _print_comparisons(meshes, _compare_distance_field, title, "libigl, narrow band", 5)


def benchmark_rendering(meshes: list[TexturedMesh]) -> None:
    """Prints the time per view of rendering each of `meshes`."""
    _print_comparisons(meshes, _compare_rendering, f"Depth and color at {IMAGE_SIZE}²", "embreex", 2)


def benchmark_marching_cubes(meshes: list[TexturedMesh]) -> None:
    """Prints the time of marching cubes on the SDF grid of each of `meshes`."""
    title = f"Marching cubes at {MARCHING_CUBES_GRID_SIZE}³"
    _print_comparisons(meshes, _compare_marching_cubes, title, "scikit-image", 3)


def _print_comparisons(
    meshes: list[TexturedMesh],
    compare_mesh: Callable[[TexturedMesh], TimingComparison],
    title: str,
    peer_name: str,
    target_speedup: float,
) -> None:
    for mesh in meshes:
        print_comparison(f"{title}, {len(mesh.triangles):,} faces", peer_name, compare_mesh(mesh), target_speedup)


def _compare_visibility(mesh: TexturedMesh) -> TimingComparison:
    samples = sample_surface(np.random.default_rng(0), mesh.triangles, POINT_COUNT)
    points = np.ascontiguousarray(samples.points.T, np.float32)
    normals = np.ascontiguousarray(samples.normals.T, np.float32)
    occlusion_mask = np.broadcast_to(np.arange(IMAGE_SIZE) < 200, (IMAGE_SIZE, IMAGE_SIZE)).copy()
    z_buffer_size = IMAGE_SIZE // Z_BUFFER_CELL_SIZE
    device_points, device_normals = jax.device_put((points, normals))

    def compute_with_jax(camera: Cameras) -> Bool[np.ndarray, " points"]:
        return np.asarray(compute_point_visibility(device_points, device_normals, camera, occlusion_mask))

    def compute_with_numpy(camera: Cameras) -> Bool[np.ndarray, " points"]:
        offsets = points - camera.centers[:, None]
        x, y, depths = camera.rotations.T @ offsets
        x = x / depths * camera.intrinsics[0] + IMAGE_SIZE / 2
        y = y / depths * camera.intrinsics[0] + IMAGE_SIZE / 2
        in_view = (x >= 0) & (x < IMAGE_SIZE) & (y >= 0) & (y < IMAGE_SIZE)
        columns = x.astype(np.int32).clip(0, IMAGE_SIZE - 1)
        rows = y.astype(np.int32).clip(0, IMAGE_SIZE - 1)
        z_buffer = np.full(z_buffer_size**2, 1e30, np.float32)
        cell_indices = rows // Z_BUFFER_CELL_SIZE * z_buffer_size + columns // Z_BUFFER_CELL_SIZE
        np.minimum.at(z_buffer, cell_indices, np.where(in_view, depths, 1e30))
        surface_depth = cv2.resize(z_buffer.reshape(z_buffer_size, z_buffer_size), (IMAGE_SIZE, IMAGE_SIZE))
        pixel_indices = rows * IMAGE_SIZE + columns
        is_front_facing = np.einsum("cp,cp->p", normals, offsets) < 0
        passes_depth_test = abs(depths - surface_depth.take(pixel_indices)) < VISIBILITY_TOLERANCE
        return in_view & is_front_facing & passes_depth_test & ~occlusion_mask.take(pixel_indices)

    comparison = compare_timings(partial(_map_views, compute_with_jax), partial(_map_views, compute_with_numpy), 7)
    assert np.equal(*comparison.results).mean() > 0.98
    return comparison.scale_times(1 / VIEW_COUNT)


def _compare_distance_field(mesh: TexturedMesh) -> TimingComparison:
    triangles = (mesh.triangles + 1) * (DISTANCE_GRID_SIZE - 5) / 2 + 2
    vertices = triangles.reshape(-1, 3)
    faces = np.arange(3 * len(triangles)).reshape(-1, 3)
    area = np.linalg.norm(np.cross(*(triangles[:, 1:] - triangles[:, :1]).swapaxes(0, 1)), axis=1).sum() / 2
    grid_shape = (DISTANCE_GRID_SIZE,) * 3

    def compute_with_libigl() -> Float[np.ndarray, "x y z"]:
        """Evaluates only the narrow band, which is the nodes within two cells of a surface sample."""
        points = np.concatenate([vertices, igl.random_points_on_mesh(int(2 * area), vertices, faces)[2]])
        band_mask = np.zeros(grid_shape, bool)
        band_mask[tuple(points.round().astype(int).T)] = True
        for axis in (0, 1, 2) * 2:
            mask_view = np.moveaxis(band_mask, axis, 0)
            mask_view[1:] |= mask_view[:-1]
            mask_view[:-1] |= mask_view[1:]
        nodes = np.column_stack(np.unravel_index(np.flatnonzero(band_mask), grid_shape)).astype(float)
        distances = np.full(grid_shape, MAX_DISTANCE, np.float32)
        distances[band_mask] = np.sqrt(igl.point_mesh_squared_distance(nodes, vertices, faces)[0]).clip(
            max=MAX_DISTANCE
        )
        return distances

    comparison = compare_timings(
        partial(compute_distance_field, triangles, DISTANCE_GRID_SIZE, MAX_DISTANCE), compute_with_libigl, 3
    )
    assert (abs(np.subtract(*comparison.results)) < 0.01).mean() > 0.9999
    return comparison


def _compare_rendering(mesh: TexturedMesh) -> TimingComparison:
    triangles = mesh.triangles.astype(np.float32)
    corner_attributes = np.dstack([mesh.colors, mesh.uvs]).astype(np.float32)
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-20)
    pixel_count = IMAGE_SIZE**2
    pixel_centers = np.indices((IMAGE_SIZE, IMAGE_SIZE))[::-1].reshape(2, -1).T + 0.5
    normalized_coordinates = (pixel_centers - IMAGE_SIZE / 2) / CAMERAS.intrinsics[0, 0]
    local_rays = np.column_stack([normalized_coordinates, np.ones(pixel_count)]).astype(np.float32)

    def ray_cast_view(scene: Any, camera: Cameras) -> ImageAndDepth:
        hits = scene.run(np.tile(camera.centers, (pixel_count, 1)), local_rays @ camera.rotations.T, output=1)
        pixel_indices = np.flatnonzero(hits["primID"] >= 0)
        face_indices, u, v = (hits[key].take(pixel_indices) for key in ("primID", "u", "v"))
        barycentrics = np.column_stack([1 - u - v, u, v])
        attributes = np.einsum("pk,pkc->pc", barycentrics, corner_attributes.take(face_indices, 0))
        albedo = attributes[:, :3] * 255
        for texture_index, texture in enumerate(mesh.textures):
            hit_indices = np.flatnonzero(mesh.texture_indices.take(face_indices) == texture_index)
            wrapped_uvs = attributes[hit_indices, 3:] * np.array([1, -1], np.float32) % 1
            texels = (wrapped_uvs * (np.array(texture.shape[1::-1]) - 1e-3)).astype(int)
            albedo[hit_indices] *= texture[texels[:, 1], texels[:, 0]] / np.float32(255)
        normal_signs = -np.sign(np.einsum("fc,fc->f", normals, triangles[:, 0] - camera.centers))
        light_cosines = normal_signs * (normals @ (camera.rotations @ LIGHT_DIRECTION))
        intensities = AMBIENT_INTENSITY + DIFFUSE_INTENSITY * np.maximum(light_cosines, 0)
        image = np.full((pixel_count, 3), 255, np.uint8)
        image[pixel_indices] = (albedo * intensities.take(face_indices)[:, None]).round()
        depth = np.zeros(pixel_count, np.float32)
        depth[pixel_indices] = hits["tfar"].take(pixel_indices)
        return image.reshape(IMAGE_SIZE, IMAGE_SIZE, 3), depth.reshape(IMAGE_SIZE, IMAGE_SIZE)

    def render_with_embree() -> list[ImageAndDepth]:
        """Includes the mesh setup in the timing, as `render_with_jax` does."""
        scene = rtcore_scene.EmbreeScene()
        mesh_construction.TriangleMesh(scene, triangles)
        scene.run(*np.ones((2, 1, 3), np.float32))  # Embree builds its BVH on the first ray.
        return _map_views(partial(ray_cast_view, scene))

    def render_with_jax() -> list[list[ImageAndDepth]]:
        def render_shard(thread_index: int) -> list[ImageAndDepth]:
            return list(iter_rendered_views(mesh, CAMERAS[thread_index::CPU_CORE_COUNT], IMAGE_SIZE))

        with ThreadPoolExecutor(CPU_CORE_COUNT) as pool:
            return list(pool.map(render_shard, range(CPU_CORE_COUNT)))

    comparison = compare_timings(render_with_jax, render_with_embree, 3)
    actual_image, actual_depth = comparison.results[0][0][0]
    expected_image, expected_depth = comparison.results[1][0]
    assert (abs(actual_depth - expected_depth) < 1e-3).mean() > 0.999
    assert (abs(actual_image.astype(int) - expected_image) <= 2).mean() > 0.98
    return comparison.scale_times(1 / VIEW_COUNT)


def _compare_marching_cubes(mesh: TexturedMesh) -> TimingComparison:
    sdf = compute_sdf_grid(mesh.triangles, MARCHING_CUBES_GRID_SIZE - 5).sdf
    comparison = compare_timings(
        lambda: marching_cubes(sdf, find_surface_cells(sdf)), partial(measure.marching_cubes, sdf, 0), 3
    )
    actual_volume, expected_volume = (
        abs(np.linalg.det(vertices[faces]).sum()) / 6 for vertices, faces, *_ in comparison.results
    )
    assert abs(actual_volume / expected_volume - 1) < 1e-3
    return comparison


def _map_views(function: Callable[[Cameras], Any]) -> list[Any]:
    """Returns `function(camera)` for each of `CAMERAS`, computed on a thread pool."""
    with ThreadPoolExecutor(CPU_CORE_COUNT) as pool:
        return list(pool.map(function, (CAMERAS[view_index] for view_index in range(VIEW_COUNT))))
