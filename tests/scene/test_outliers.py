"""Outlier removal in point clouds of uneven density and with distant clusters."""

import numpy as np
import pytest
import trimesh

import axolotl_jax as ax
from axolotl_jax.completion.model import Result
from axolotl_jax.scene import NoObjectSelectedError, Scene, observe_capture

SHAPES = {
    "can": trimesh.creation.cylinder(0.25, 1),
    "box": trimesh.creation.box([0.5, 0.7, 1]),
    "ring": trimesh.creation.torus(0.4, 0.1),
}


def sample_surface(name, count):
    return trimesh.sample.sample_surface(SHAPES[name], count, seed=0)[0]


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(("sparse_count", "scatter_count"), [(1000, 0), (300, 0), (2000, 60)])
def test_scene_keeps_sparse_surface_next_to_dense_patch(rng, name, sparse_count, scatter_count):
    samples = sample_surface(name, 200_000)
    patch = samples[np.linalg.norm(samples - samples[0], axis=1) < 0.08]
    patch = np.tile(patch, (10, 1)) + rng.normal(0, 0.001, (10 * len(patch), 3))
    points = np.concatenate([patch, samples[:sparse_count], rng.uniform(-3, 3, (scatter_count, 3))])
    scene = Scene.from_capture(ax.Capture(points=points), 6)
    np.testing.assert_allclose(scene.bounds, SHAPES[name].bounds, atol=0.1)
    assert scene.dropped_point_count < scatter_count + 0.1 * sparse_count


def test_scene_names_distant_clusters_and_selects_picked_one():
    first = sample_surface("can", 3000)
    second = sample_surface("box", 2000) + np.array([50, 0, 0])
    points = np.concatenate([first, second])
    with pytest.raises(NoObjectSelectedError, match=r"2 clusters.*3,000 points at .*; 2,000 points at (49|50)\."):
        Scene.from_capture(ax.Capture(points=points), 6)
    actual = Scene.from_capture(ax.Capture(points=points, pick=second[0]), 6).bounds
    np.testing.assert_allclose(actual, [second.min(0), second.max(0)], atol=0.01)


def test_scene_keeps_nearby_clusters():
    points = sample_surface("can", 2000)
    scene = Scene.from_capture(ax.Capture(points=np.concatenate([points, points + np.array([2, 0, 0])])), 6)
    assert scene.point_count == 4000


def test_fit_counts_points_that_were_dropped_as_outliers():
    points = sample_surface("can", 4000)
    distant_points = sample_surface("box", 300) + np.array([50, 0, 0])
    scene, frame, observation = observe_capture(
        ax.Capture(points=np.concatenate([points, distant_points])), denoising=False
    )
    assert scene.notes == ("Dropped 300 of 4,300 points as outliers.",)
    result = Result(SHAPES["can"], observation, frame, input_points=frame.to_model(scene.input_points))
    assert result.fit.close_share == pytest.approx(4000 / 4300, abs=0.01)
