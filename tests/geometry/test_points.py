"""Nearest neighbors, farthest-point sampling and registration."""

import jax
import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from axolotl_jax.geometry import chamfer_distance, farthest_point_sampling, farthest_points, nearest, nearest_neighbors
from axolotl_jax.geometry.hilbert import radix_argsort
from axolotl_jax.geometry.registration import fit_rigid_transform, icp, transform_points


@pytest.fixture(params=["cpu", "accelerator"])
def implementation(request, monkeypatch):
    """Runs a test with the CPU implementation of each loop, and again with the accelerator's, both on the CPU."""
    if request.param == "accelerator":
        for module in (nearest_neighbors, farthest_point_sampling):
            monkeypatch.setattr(module, "dispatch_by_platform", lambda _, function, *operands: function(*operands))
        monkeypatch.setattr(nearest_neighbors, "BLOCKS_PER_BATCH", 16)
        # Removing the inner `jit` prevents the reuse of a trace of the other implementation.
        for name in ("_find_nearest_single_threaded", "_query_chunk"):
            monkeypatch.setattr(nearest_neighbors, name, getattr(nearest_neighbors, name).__wrapped__)


def run_nearest_uncached(queries, points):
    """Calls `nearest` under a new `jit`, so that it is traced with the current `implementation`."""
    return jax.jit(lambda queries, points: nearest(queries, points))(queries, points)


def run_farthest_points_uncached(points, count):
    """Calls `farthest_points` under a new `jit`, so that it is traced with the current `implementation`."""
    return np.asarray(jax.jit(lambda points: farthest_points.__wrapped__(points, count))(points))


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize(("query_count", "point_count"), [(1, 1), (5, 900), (70, 2), (33, 40), (3000, 5001)])
@pytest.mark.compile_bound
def test_nearest_is_exact(rng, query_count, point_count):
    queries = rng.normal(size=(query_count, 3)).astype(np.float32) * 2
    points = rng.normal(size=(point_count, 3)).astype(np.float32).round(1)  # Rounding produces ties and duplicates.
    distances, indices = run_nearest_uncached(queries, points)
    np.testing.assert_allclose(distances, cKDTree(points).query(queries)[0], atol=1e-5)
    np.testing.assert_allclose(distances, np.linalg.norm(queries - points[indices], axis=1), atol=1e-5)


@pytest.mark.usefixtures("implementation")
@pytest.mark.compile_bound
def test_nearest_is_exact_for_other_queries_when_one_is_nan(rng):
    queries, points = rng.normal(size=(2, 300, 3)).astype(np.float32)
    queries[7] = np.nan
    distances, _ = run_nearest_uncached(queries, points)
    expected, _ = cKDTree(points).query(np.delete(queries, 7, 0))
    np.testing.assert_allclose(np.delete(distances, 7), expected, atol=1e-5)


def test_nearest_is_exact_when_multithreaded_with_distant_outlier(rng):
    queries, points = rng.normal(size=(2, 131_105, 3)).astype(np.float32)
    points[0] = 1e9
    distances, indices = nearest(queries, points)
    np.testing.assert_allclose(distances[::50], cKDTree(points).query(queries[::50])[0], atol=1e-5)
    np.testing.assert_allclose(distances, np.linalg.norm(queries - points[indices], axis=1), atol=1e-5)
    tile_extents = np.ptp(nearest_neighbors.PointTiles.from_points(points).points, axis=2)
    assert np.median(tile_extents) < 0.5


def compute_reference_chamfer_distance(first, second):
    return (cKDTree(second).query(first)[0].mean() + cKDTree(first).query(second)[0].mean()) / 2


@pytest.mark.compile_bound
def test_chamfer_gradient_matches_finite_differences_under_jit_and_vmap(rng):
    clouds = [rng.normal(size=(2, count, 3)).astype(np.float32).astype(np.float64) for count in (33, 40)]
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(chamfer_distance, (0, 1))))(*clouds)
    for batch_index, pair in enumerate(zip(*clouds, strict=True)):
        expected_value = compute_reference_chamfer_distance(*pair)
        assert values[batch_index] == pytest.approx(expected_value, rel=1e-5)
        for points, gradient in zip(pair, gradients, strict=True):
            expected = np.zeros_like(points)
            for index in np.ndindex(points.shape):
                points[index] += 1e-7
                expected[index] = (compute_reference_chamfer_distance(*pair) - expected_value) / 1e-7
                points[index] -= 1e-7
            np.testing.assert_allclose(gradient[batch_index], expected, atol=1e-6)


@pytest.mark.compile_bound
def test_nearest_gradient_is_the_unit_offset_and_zero_at_zero_distance():
    queries = np.float32([[0, 0, 0], [3, 4, 10]])
    points = np.int32([[0, 0, 0], [0, 0, 10]])
    actual = jax.jit(jax.grad(lambda queries: nearest(queries, points)[0].sum()))(queries)
    np.testing.assert_allclose(actual, [[0, 0, 0], [0.6, 0.8, 0]], atol=1e-6)


def test_radix_argsort_is_stable(rng):
    keys = rng.integers(2**30, size=500, dtype=np.uint32).repeat(11)[rng.permutation(5500)]
    np.testing.assert_array_equal(jax.jit(radix_argsort)(keys), np.argsort(keys, kind="stable"))


@pytest.mark.usefixtures("implementation")
def test_farthest_points_is_exact(rng):
    points = rng.normal(size=(3000, 3)).astype(np.float32).round(1)  # Rounding produces ties and duplicates.
    min_distances = np.full(len(points), np.inf)
    for index in run_farthest_points_uncached(points, 2990):
        assert min_distances[index] >= min_distances.max() * (1 - 1e-5)
        min_distances = np.minimum(min_distances, np.linalg.norm(points - points[index], axis=1))


@pytest.mark.usefixtures("implementation")
@pytest.mark.compile_bound
def test_farthest_points_ignores_nan_point_marked_invalid(rng):
    points = rng.normal(size=(600, 3)).astype(np.float32)
    points[7] = np.nan
    valid = np.isfinite(points).all(1)
    actual = jax.jit(lambda points, valid: farthest_points.__wrapped__(points, 20, valid))(points, valid)
    expected = np.flatnonzero(valid)[np.asarray(farthest_points(points[valid], 20))]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.usefixtures("implementation")
@pytest.mark.compile_bound
def test_farthest_points_returns_indices_in_range_when_one_point_is_nan(rng):
    points = rng.normal(size=(600, 3)).astype(np.float32)  # More than one tile, or the CPU loop would not be used.
    points[7] = np.nan
    indices = run_farthest_points_uncached(points, 5)
    assert indices[0] == 0
    assert ((indices >= 0) & (indices < len(points))).all()


@pytest.mark.parametrize(("point_count", "count"), [(1, 1), (2, 2), (6, 6), (300, 1), (300, 2), (300, 3)])
@pytest.mark.compile_bound
def test_farthest_points_returns_distinct_indices_for_small_counts(rng, point_count, count):
    indices = farthest_points(rng.normal(size=(point_count, 3)), count)
    assert len(set(indices.tolist())) == count


@pytest.mark.compile_bound
def test_farthest_points_selects_only_valid_points(rng):
    valid = rng.random(500) < 0.05
    indices = farthest_points(rng.normal(size=(500, 3)), 64, valid)
    assert set(indices.tolist()) == set(np.flatnonzero(valid))


@pytest.mark.compile_bound
def test_farthest_points_supports_vmap(rng):
    clouds = rng.normal(size=(2, 600, 3)).astype(np.float32)
    batched_indices = jax.vmap(lambda points: farthest_points(points, 20))(clouds)
    np.testing.assert_array_equal(batched_indices[1], farthest_points(clouds[1], 20))


def test_icp_recovers_small_transform(rng):
    target = rng.uniform(-1, 1, (2000, 3)) * [1, 0.6, 0.3]
    source = Rotation.from_rotvec([0.05, -0.1, 0.08]).apply(target[:500]) + 0.05
    np.testing.assert_allclose(transform_points(source, icp(source, target)), target[:500], atol=1e-4)


def test_fit_rigid_transform_never_returns_reflection(rng):
    points = rng.normal(size=(50, 3))
    rotation = fit_rigid_transform(points, points * [1, 1, -1])[:, :3]
    assert np.linalg.det(rotation) == pytest.approx(1, abs=1e-4)
