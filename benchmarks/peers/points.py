"""Benchmarks of nearest neighbors, mesh scoring and farthest-point sampling.

A pair of shapes that "agree" is a mesh and a copy that is 1% larger and rotated by 2°. The pair that "differ" is the
first two meshes.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import fpsample
import jax
import jax.numpy as jnp
import numpy as np
import trimesh
from jaxtyping import Float
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from axolotl_jax.arrays import Points
from axolotl_jax.eval.metrics import score
from axolotl_jax.eval.surface_metrics import FINE_F_SCORE_THRESHOLD, QUERY_COUNT
from axolotl_jax.geometry import chamfer_distance, farthest_points, nearest
from axolotl_jax.geometry.nearest_neighbors import PointTiles
from axolotl_jax.geometry.point_metrics import (
    F_SCORE_THRESHOLD,
    ICP_SOURCE_POINT_COUNT,
    ICP_TARGET_POINT_COUNT,
    VOXEL_RESOLUTION,
)
from axolotl_jax.geometry.vectors import compute_squared_norm
from axolotl_jax.mesh.sampling import sample_surface_points
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from benchmarks.timing import compare_timings, measure_seconds, print_comparison

type MeshPair = tuple[trimesh.Trimesh, trimesh.Trimesh]
type BidirectionalDistances = list[Float[np.ndarray, " points"]]

# The speedup targets, by point count.
NEIGHBOR_TARGETS = {10_000: 1.5, 1_000_000: 3.0}
SCORING_TARGETS = {10_000: 1.5, 1_000_000: 4.0}
REPEAT_COUNTS = {10_000: 7, 1_000_000: 2}
FPS_TARGET = 3
MAX_PEER_SELECTION_POINT_COUNT = 100_000
# Brute force is quadratic in the point count.
GRADIENT_POINT_COUNTS = (2048, 50_000)
BRUTE_FORCE_BATCH_SIZE = 256
FPS_INPUT_COUNT = 100_000
FPS_OUTPUT_COUNT = 8192


def benchmark_neighbors(meshes: list[TexturedMesh]) -> None:
    """Prints the timings of `nearest` in both directions on `meshes`. Only the peer gets presorted points."""
    for point_count, title, mesh_pair in _iter_cases(meshes, agreeing_pair_count=2):
        shuffled_clouds = [_sample_shuffled_points(mesh.triangles, point_count) for mesh in mesh_pair]
        sorted_clouds = [_sort_by_hilbert_order(points) for points in shuffled_clouds]
        peer_name = _select_fastest_peer(mesh_pair, point_count)
        comparison = compare_timings(
            partial(search_with_nearest, *shuffled_clouds),
            partial(PEER_SEARCHES[peer_name], *sorted_clouds),
            REPEAT_COUNTS[point_count],
        )
        actual, expected = comparison.results
        np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-6)
        print_comparison(f"`nearest` both ways, {title}", peer_name, comparison, NEIGHBOR_TARGETS[point_count])


def benchmark_chamfer_gradient(meshes: list[TexturedMesh]) -> None:
    """Prints the timings of the Chamfer distance and its gradient on the first two `meshes`, against brute force."""
    for point_count in GRADIENT_POINT_COUNTS:
        clouds = [_sample_shuffled_points(mesh.triangles, point_count).astype(np.float32) for mesh in meshes[:2]]
        functions = [
            partial(jax.jit(jax.value_and_grad(function)), *clouds)
            for function in (chamfer_distance, compute_brute_force_chamfer_distance)
        ]
        comparison = compare_timings(functions[0], functions[1], 3)
        (actual, actual_gradient), (expected, expected_gradient) = comparison.results
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
        # Neighbors that are tied within rounding error may differ.
        assert np.isclose(actual_gradient, expected_gradient, atol=1e-3 / point_count).mean() > 0.99
        print_comparison(f"Chamfer distance and gradient, {point_count:,} points", "JAX, brute force", comparison, None)


def benchmark_scoring(meshes: list[TexturedMesh]) -> None:
    """Prints the timings of `score` on pairs of `meshes`, against the same metrics from peer libraries."""
    for point_count, title, mesh_pair in _iter_cases(meshes, agreeing_pair_count=1):
        peer_name = _select_fastest_peer(mesh_pair, point_count)
        comparison = compare_timings(
            partial(score, *mesh_pair, samples=point_count),
            partial(score_with_peers, *mesh_pair, point_count, PEER_SEARCHES[peer_name]),
            REPEAT_COUNTS[point_count],
        )
        actual, expected = comparison.results
        assert all(abs(actual[name] - value) < 0.03 for name, value in expected.items()), comparison.results
        print_comparison(f"Score, {title}", f"trimesh, Open3D, {peer_name}", comparison, SCORING_TARGETS[point_count])


def benchmark_farthest_points(meshes: list[TexturedMesh]) -> None:
    """Prints the timings of farthest-point sampling on the first of `meshes`, against fpsample's best tree height."""
    for point_count in FPS_INPUT_COUNT, 10 * FPS_INPUT_COUNT:
        points = _sample_shuffled_points(meshes[0].triangles, point_count)
        peer_functions = [
            partial(fpsample.bucket_fps_kdline_sampling, points, FPS_OUTPUT_COUNT, tree_height, start_idx=0)
            for tree_height in range(5, 12)
        ]
        comparison = compare_timings(
            partial(farthest_points, points, FPS_OUTPUT_COUNT), min(peer_functions, key=measure_seconds)
        )
        # Ties may be broken differently, so the two selections are compared by their covering radius.
        radii = [cKDTree(points[np.asarray(indices)]).query(points)[0].max() for indices in comparison.results]
        assert radii[0] < 1.02 * radii[1], radii
        target_speedup = FPS_TARGET if point_count == FPS_INPUT_COUNT else None
        title = f"Farthest points, {point_count:,} to {FPS_OUTPUT_COUNT:,}"
        print_comparison(title, "fpsample", comparison, target_speedup)


def compute_brute_force_chamfer_distance(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the Chamfer distance from all pairs of points. Only the nearest pairs are differentiated."""

    def compute_mean_distance(queries: jax.Array, points: jax.Array) -> jax.Array:
        def find_nearest_index(query: jax.Array) -> jax.Array:
            return compute_squared_norm(points.T - query[:, None]).argmin()

        indices = jax.lax.map(find_nearest_index, queries, batch_size=BRUTE_FORCE_BATCH_SIZE)
        return jnp.linalg.norm(queries - points[indices], axis=1).mean()

    return (compute_mean_distance(first, second) + compute_mean_distance(second, first)) / 2


def search_with_nearest(first: Points, second: Points) -> list[jax.Array]:
    """Returns the nearest-neighbor distances from `first` to `second` and back, using `nearest`."""
    return [nearest(first, second)[0], nearest(second, first)[0]]


def search_with_pykdtree(first: Points, second: Points) -> BidirectionalDistances:
    """Returns the nearest-neighbor distances from `first` to `second` and back, using pykdtree."""
    return [KDTree(points).query(queries)[0] for queries, points in ((first, second), (second, first))]


def search_with_scipy(first: Points, second: Points) -> BidirectionalDistances:
    """Returns the nearest-neighbor distances from `first` to `second` and back, using SciPy."""
    directions = ((first, second), (second, first))
    return [cKDTree(points, balanced_tree=False).query(queries, workers=-1)[0] for queries, points in directions]


PEER_SEARCHES = {"pykdtree": search_with_pykdtree, "SciPy": search_with_scipy}


def score_with_peers(
    prediction: trimesh.Trimesh,
    truth: trimesh.Trimesh,
    point_count: int,
    search_neighbors: Callable[[Points, Points], BidirectionalDistances],
) -> dict[str, float]:
    """Returns the metrics of `score` but `solid_iou`, for `prediction` against `truth`, from `point_count` samples.

    ICP uses as many points as `score` does, and `search_neighbors` runs once. Enclosed components are not removed.
    """
    import open3d  # Imported lazily, because it has wheels for fewer platforms than the other peers.

    def to_open3d_cloud(points: Points) -> open3d.geometry.PointCloud:
        return open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))

    def measure_to_surface(points: Points, normals: Points, mesh: trimesh.Trimesh) -> tuple[float, float]:
        """Returns the fraction of `points` near `mesh`, and the mean absolute cosine of `normals` with its faces'."""
        scene = open3d.t.geometry.RaycastingScene()
        scene.add_triangles(mesh.vertices.astype(np.float32), mesh.faces.astype(np.uint32))
        closest = scene.compute_closest_points(points)
        is_near = np.linalg.norm(closest["points"].numpy() - points, axis=1) < FINE_F_SCORE_THRESHOLD
        return is_near.mean(), abs((closest["primitive_normals"].numpy() * normals).sum(1)).mean()

    predicted_points, predicted_faces = trimesh.sample.sample_surface(prediction, point_count)
    true_points, true_faces = trimesh.sample.sample_surface(truth, point_count)
    source = to_open3d_cloud(predicted_points[:ICP_SOURCE_POINT_COUNT])
    target = to_open3d_cloud(true_points[:ICP_TARGET_POINT_COUNT])
    registration = open3d.pipelines.registration
    criteria = registration.ICPConvergenceCriteria(max_iteration=50)
    transform = registration.registration_icp(source, target, 10.0, criteria=criteria).transformation
    clouds = [trimesh.transform_points(predicted_points, transform).astype(np.float32), true_points.astype(np.float32)]

    voxel_strides = [VOXEL_RESOLUTION**2, VOXEL_RESOLUTION, 1]
    voxel_keys = [
        ((points + 1) * VOXEL_RESOLUTION / 2).astype(np.int32).clip(0, VOXEL_RESOLUTION - 1) @ voxel_strides
        for points in clouds
    ]
    # The peer's queries are much faster in voxel order, even including the time to sort them.
    sorted_clouds = [points.take(np.argsort(keys), 0) for points, keys in zip(clouds, voxel_keys, strict=True)]
    distances_to_true, distances_to_predicted = search_neighbors(*sorted_clouds)
    precision = (distances_to_true < F_SCORE_THRESHOLD).mean()
    recall = (distances_to_predicted < F_SCORE_THRESHOLD).mean()
    predicted_voxels, true_voxels = (np.bincount(keys, minlength=VOXEL_RESOLUTION**3) > 0 for keys in voxel_keys)
    aligned = trimesh.Trimesh(trimesh.transform_points(prediction.vertices, transform), prediction.faces, process=False)
    fine_precision, forward_cosine = measure_to_surface(
        clouds[0][:QUERY_COUNT], aligned.face_normals[predicted_faces[:QUERY_COUNT]], truth
    )
    fine_recall, backward_cosine = measure_to_surface(
        clouds[1][:QUERY_COUNT], truth.face_normals[true_faces[:QUERY_COUNT]], aligned
    )
    return {
        "f_score_fine": 2 * fine_precision * fine_recall / max(fine_precision + fine_recall, 1e-12),
        "normal_consistency": (forward_cosine + backward_cosine) / 2,
        "f_score": 2 * precision * recall / (precision + recall),
        "chamfer": (distances_to_true.mean() + distances_to_predicted.mean()) / 2,
        "voxel_iou": (predicted_voxels & true_voxels).sum() / (predicted_voxels | true_voxels).sum(),
    }


def _iter_cases(meshes: list[TexturedMesh], agreeing_pair_count: int) -> Iterator[tuple[int, str, MeshPair]]:
    """Yields `(point_count, title, (prediction, truth))` for each point count and each pair of shapes.

    The first `agreeing_pair_count` of `meshes` each make a pair that agrees.
    """
    shapes = [trimesh.Trimesh(**trimesh.triangles.to_kwargs(mesh.triangles)) for mesh in meshes[:2]]
    rotation = Rotation.from_euler("y", 2, degrees=True)
    pairs = [
        (
            f"agree, {len(shape.faces):,} faces",
            (trimesh.Trimesh(rotation.apply(shape.vertices * 1.01), shape.faces), shape),
        )
        for shape in shapes[:agreeing_pair_count]
    ]
    pairs.append(("differ", (shapes[1], shapes[0])))
    for point_count, (name, pair) in itertools.product(REPEAT_COUNTS, pairs):
        yield point_count, f"{point_count:,} points that {name}", pair


def _select_fastest_peer(mesh_pair: MeshPair, point_count: int) -> str:
    """Returns the key of `PEER_SEARCHES` that is fastest on up to `point_count` samples of `mesh_pair`."""
    sample_count = min(point_count, MAX_PEER_SELECTION_POINT_COUNT)
    clouds = [_sort_by_hilbert_order(_sample_shuffled_points(mesh.triangles, sample_count)) for mesh in mesh_pair]

    def measure_peer(name: str) -> float:
        return min(measure_seconds(partial(PEER_SEARCHES[name], *clouds)) for _ in range(2))

    return min(PEER_SEARCHES, key=measure_peer)


def _sort_by_hilbert_order(points: Points) -> Points:
    return points[np.asarray(PointTiles.from_points(points).indices).ravel()[: len(points)]]


def _sample_shuffled_points(triangles: Float[np.ndarray, "faces 3 3"], point_count: int) -> Points:
    rng = np.random.default_rng(len(triangles) + int(1000 * abs(triangles).sum()))
    return rng.permutation(sample_surface_points(rng, triangles, point_count))
