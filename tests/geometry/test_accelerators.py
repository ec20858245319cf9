"""The accelerator implementations of the geometry kernels. `test_points.py` checks those for points for exactness."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trimesh

from axolotl_jax.geometry import (
    distance_field,
    farthest_point_sampling,
    farthest_points,
    nearest,
    nearest_neighbors,
    triangle_tiling,
)
from axolotl_jax.geometry.cameras import sample_trellis_cameras
from axolotl_jax.geometry.nearest_neighbors import BoundingVolumeHierarchy, PointTiles
from axolotl_jax.geometry.platform_dispatch import ACCELERATOR_BATCH_MULTIPLIER
from axolotl_jax.geometry.point_metrics import point_metrics
from axolotl_jax.models.networks import Networks, init_autoencoder
from axolotl_jax.models.variants import NANO
from axolotl_jax.rendering import rasterizer

CAMERA = sample_trellis_cameras(np.random.default_rng(0), 1, 64)[0]


def rasterize_batch(triangles):
    z_buffer = rasterizer._make_empty_z_buffer(64, 64)
    return rasterizer._rasterize_batch.__wrapped__(z_buffer, triangles.T, 0, len(triangles), CAMERA, 64, 64)


def compute_distances(triangles):
    bits = jnp.full((8**3, 64), 2.0).view(jnp.int32)
    bits = distance_field._update_distances.__wrapped__(bits, 15 * triangles + 16, len(triangles), 2.0, 8)
    return bits.view(jnp.float32)


def query_vae_field(points):
    params = init_autoencoder(NANO, jax.random.key(0))["vae"]
    vae = Networks.from_config(NANO).vae.bind({"params": params})
    return vae.query_field(vae.decode(jnp.zeros((1, 216, 24))), points[None])


def sample_unit_sphere(rng, point_count):
    points = rng.normal(size=(point_count, 3)).astype(np.float32)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.fixture
def iteration_counts(monkeypatch):
    """Selects the accelerator implementations, and records the iteration count of each `while_loop`."""
    counts = []
    original_while_loop = jax.lax.while_loop

    def count_while_loop(condition, body, state):
        count, state = original_while_loop(
            lambda carry: condition(carry[1]), lambda carry: (carry[0] + 1, body(carry[1])), (0, state)
        )
        jax.debug.callback(counts.append, count)
        return state

    monkeypatch.setattr(jax.lax, "while_loop", count_while_loop)
    for module in nearest_neighbors, farthest_point_sampling:
        monkeypatch.setattr(module, "dispatch_by_platform", lambda _, function, *operands: function(*operands))
    return counts


@pytest.mark.parametrize(
    ("kernel", "input_shape", "cpu_batch_size"),
    [
        pytest.param(lambda points: nearest(points, -points), (1_000_000, 3), None, id="nearest"),
        pytest.param(lambda points: point_metrics(points, -points), (1_000_000, 3), None, id="point_metrics"),
        pytest.param(lambda points: farthest_points(points, 8192), (100_000, 3), None, id="farthest_points"),
        pytest.param(rasterize_batch, (16384, 3, 3), 256, id="rasterizer"),
        pytest.param(compute_distances, (16384, 3, 3), 512, id="distance_field"),
        pytest.param(query_vae_field, (65536, 3), None, id="vae_field"),
    ],
)
def test_kernel_lowers_for_accelerators_without_cpu_loops(kernel, input_shape, cpu_batch_size):
    traced = jax.jit(kernel).trace(jax.ShapeDtypeStruct(input_shape, np.float32))
    for platform in "tpu", "cuda":
        stablehlo = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "xla_cpu_small_call" not in stablehlo
        assert "callback" not in stablehlo
        if cpu_batch_size:
            assert f"<{cpu_batch_size * ACCELERATOR_BATCH_MULTIPLIER}x64xf32>" in stablehlo


@pytest.mark.parametrize("kernel", [rasterize_batch, compute_distances])
def test_fold_over_tiles_matches_cpu_result_at_accelerator_batch_size(monkeypatch, kernel):
    triangles = np.float32([*trimesh.creation.icosphere(4).triangles, *trimesh.creation.box([1.5] * 3).triangles])
    # Each new lambda forces a new trace.
    expected = jax.jit(lambda triangles: kernel(triangles))(triangles)
    monkeypatch.setattr(
        triangle_tiling,
        "call_with_platform_batch_size",
        lambda function, cpu_batch_size, state: function(ACCELERATOR_BATCH_MULTIPLIER * cpu_batch_size, state),
    )
    actual = jax.jit(lambda triangles: kernel(triangles))(triangles)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isclose(actual_leaf, expected_leaf, atol=1e-4).mean() > 0.999


def test_farthest_points_needs_few_iterations_on_accelerators(rng, iteration_counts):
    points = sample_unit_sphere(rng, 32768)
    jax.jit(lambda points: farthest_points.__wrapped__(points, 4096))(points).block_until_ready()
    jax.effects_barrier()
    assert 0 < iteration_counts[-1] < 200


def test_nearest_needs_few_iterations_on_accelerators(rng, iteration_counts):
    tiles = PointTiles.from_points(sample_unit_sphere(rng, 32768))
    bvh = BoundingVolumeHierarchy.from_tiles(tiles)
    jax.block_until_ready(jax.jit(nearest_neighbors._find_nearest_leaves)(bvh, 1.01 * tiles.points[:256]))
    jax.effects_barrier()
    assert 0 < max(iteration_counts) < 24
