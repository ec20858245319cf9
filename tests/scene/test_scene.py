"""View selection, consistency checks, outlier removal and frame estimation in `Scene`."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import axolotl_jax as ax
from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.eval.protocol import Scenario, render_observation
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.io.capture import View, label_pixels
from axolotl_jax.observation import OBJECT
from axolotl_jax.scene import Scene


@pytest.fixture(scope="module")
def observation():
    scenario = Scenario(views=6, occluders=0, true_frame=False)
    return render_observation(np.random.default_rng(0), make_demo_mesh(), scenario, 256)[0]


@pytest.fixture
def views_without_depth(observation):
    return ax.Capture.from_observation(observation.replace(depths=np.zeros_like(observation.depths)), Frame()).views


@pytest.fixture(scope="module")
def scene_with_bad_views(observation):
    """A scene of 4 views, selected from 8 copies of one view, 5 other views and one with a wrong pose."""
    views = ax.Capture.from_observation(observation, Frame()).views
    duplicate_views = [replace(views[0], name=f"copy {index}") for index in range(8)]
    camera = views[1].camera
    shifted_camera = Cameras(camera.intrinsics, camera.poses + np.outer([0, 1.5, 0, 0], [0, 0, 0, 1]))
    shifted_view = replace(views[1], name="shifted", camera=shifted_camera)
    return Scene.from_capture(ax.Capture([*duplicate_views, *views[1:], shifted_view]), 4)


def test_initial_frame_is_estimated_from_silhouettes(views_without_depth):
    frame = Scene.from_capture(ax.Capture(views_without_depth), 6).estimate_initial_frame()
    assert np.linalg.norm(frame.center) < 0.3
    assert 0.75 < frame.scale < 1.25


def test_initial_frame_rejects_single_silhouette(views_without_depth):
    with pytest.raises(ax.InputError, match="two directions"):
        Scene.from_capture(ax.Capture(views_without_depth[:1]), 6).estimate_initial_frame()


def test_scene_filters_point_cloud_by_masks(rng, observation, views_without_depth):
    floor_points = rng.uniform(-15, 15, (20_000, 3)) * [1, 0, 1] - [0, 0.6, 0]
    capture = ax.Capture(views_without_depth, np.concatenate([observation.points, floor_points]))
    points = Scene.from_capture(capture, 6).points
    assert len(points) > 0.9 * observation.point_count
    assert abs(points).max() < 1.2


def test_scene_diagnoses_wrong_camera_axes(observation, views_without_depth):
    flipped_views = [
        replace(view, camera=Cameras(view.camera.intrinsics, view.camera.poses * [1, -1, -1, 1]))
        for view in views_without_depth
    ]
    with pytest.raises(ax.InputError, match="other camera axes"):
        Scene.from_capture(ax.Capture(flipped_views, observation.points), 6)


def test_scene_skips_duplicate_views(scene_with_bad_views):
    assert sum(view.name.startswith("copy") for view in scene_with_bad_views.views) <= 1


def test_scene_reports_inconsistent_view(scene_with_bad_views):
    assert scene_with_bad_views.notes[0] == "Skipped shifted, which is inconsistent with the other views."


def test_scene_bounds_exclude_scattered_outliers(rng, observation):
    outliers = rng.uniform(-3, 3, (observation.point_count // 50, 3))
    actual = Scene.from_capture(ax.Capture(points=np.concatenate([observation.points, outliers])), 6).bounds
    expected = [observation.points.min(0), observation.points.max(0)]
    np.testing.assert_allclose(actual, expected, atol=0.07)


def test_scene_rejects_collinear_points(rng):
    with pytest.raises(ax.InputError, match="one line"):
        Scene.from_capture(ax.Capture(points=np.outer(rng.random(500), [1, 2, 3]) + 1e6), 6)


def scale_depths(observation, factors):
    depths = observation.depths * np.float32(factors).reshape(-1, 1, 1)
    return ax.Capture.from_observation(observation.replace(depths=depths), Frame())


@pytest.mark.parametrize("factor", [1.13, 1.3, 0.37, 1000])
def test_scene_reports_depth_scale_that_makes_views_agree(observation, factor):
    with pytest.raises(ax.InputError, match="multiply `depth_scale` by") as error:
        Scene.from_capture(scale_depths(observation, [factor]), 6)
    assert float(str(error.value).split()[-1]) == pytest.approx(factor, rel=0.01)


@pytest.mark.parametrize(("shift", "expected_neighbor"), [(1, "previous"), (-1, "next")])
def test_scene_diagnoses_poses_that_are_off_by_one(observation, shift, expected_neighbor):
    cameras = Cameras(observation.cameras.intrinsics, np.roll(observation.cameras.poses, shift, 0))
    with pytest.raises(ax.InputError, match=f"pose of the {expected_neighbor} one"):
        Scene.from_capture(ax.Capture.from_observation(observation.replace(cameras=cameras), Frame()), 6)


def test_scene_blames_no_single_view_when_depth_scales_differ(observation):
    scene = Scene.from_capture(scale_depths(observation, [0.8, 1.2, 0.9, 1.3, 1, 0.75]), 6)
    assert scene.notes[0].startswith("The views disagree")
    assert len(scene.views) == 6


def test_scene_checks_views_that_box_selects_from(observation):
    def make_unmasked_view(index):
        depth = np.where(observation.labels[index] == OBJECT, 1.15 * observation.depths[index], 99)
        images = label_pixels(observation.images[index], None, depth.astype(np.float32))
        return View(str(index), observation.cameras[index], lambda: images)

    capture = ax.Capture([make_unmasked_view(index) for index in range(6)], box=[[-4] * 3, [4] * 3])
    with pytest.raises(ax.InputError, match="times too large"):
        Scene.from_capture(capture, 6)


def test_inspect_orients_full_scene_by_cameras(run_cli, tmp_path):
    rows, columns = np.indices((48, 64))
    Image.new("RGB", (64, 48)).save(tmp_path / "color.png")
    np.save(tmp_path / "depth.npy", 2 - rows / 48 + columns / 640)
    options = ("--depth", tmp_path / "depth.npy", "--depth-scale", 1, "--intrinsics", 60, 60, 32, 24)
    report = run_cli("inspect", tmp_path / "color.png", *options)
    assert report["up"] == "-y"
    assert report["points"] == 48 * 64


def test_scene_says_why_views_were_not_used(observation):
    images = label_pixels(observation.images[0], None)
    view = View("photo", observation.cameras[0], lambda: images)
    scene = Scene.from_capture(ax.Capture([view], observation.points, box=[[-2] * 3, [2] * 3]), 6)
    assert not scene.views
    assert "none of the 1 view(s) has a mask or depth" in scene.notes[0]
