"""Estimates the model frame of a scene, the bounding box of its complete shape, from a coarse completion."""

from dataclasses import replace

import numpy as np

from axolotl_jax.arrays import PyTree
from axolotl_jax.completion.input_checks import check_model_inputs
from axolotl_jax.completion.open_side import find_open_side
from axolotl_jax.completion.pipeline import generate_mesh
from axolotl_jax.geometry import Frame
from axolotl_jax.models.config import ModelConfig, SamplingConfig
from axolotl_jax.scene import Scene

# The fraction of the model frame that Hunyuan3D-Omni expects its input points to fill.
OMNI_FILL_FRACTION = 0.98
# A coarse completion takes this fraction of the sampling steps, and at least one evaluation of the DiT.
COARSE_STEP_FRACTION = 0.2
COARSE_RESOLUTION = 48
# A coarse completion that extends beyond this coordinate was limited by its frame, which is then enlarged.
FRAME_EDGE_COORDINATE = 0.95
ENLARGED_FILL_FRACTION = 0.7
MAX_ENLARGEMENT_COUNT = 1
# A scene retains points within 0.04 of a given extent, in the model frame. If more than this fraction of its points lie
# beyond the tolerance, the surface continues through the extent.
MAX_OUTSIDE_FRACTION = 0.002
EXTENT_TOLERANCE = 0.03


def estimate_frame(config: ModelConfig, params: PyTree, scene: Scene, image_size: int, seed: int) -> Frame:
    """Returns the model frame of `scene`, from a coarse completion in a frame that has a margin on every side.

    A point cloud that a plane has cut off needs no coarse completion: its frame is extended on the open side.
    """
    conditioner = config.conditioner
    if scene.extent is not None:
        return scene.estimate_initial_frame()
    if not conditioner.points and not conditioner.uses_cameras:
        # Hunyuan3D's models fill the frame for any input, and Omni expects its input points to fill it too.
        return scene.estimate_initial_frame(OMNI_FILL_FRACTION)

    coarse_config = replace(config, sampling=make_coarse_sampling_config(config.sampling))
    # Without views, no silhouette limits the object's size.
    fill_fraction = None if scene.views else config.sampling.cloud_fill_fraction
    frame = scene.estimate_initial_frame(fill_fraction)
    if fill_fraction and scene.points is not None:
        points = frame.to_model(scene.points)
        if open_side := find_open_side(points):
            return frame.compose(Frame.from_bounding_box(open_side.extend_points(points)))
    for _ in range(1 + MAX_ENLARGEMENT_COUNT):
        observation = scene.make_observation(frame, image_size)
        check_model_inputs(observation, conditioner)
        vertices = generate_mesh(coarse_config, params, observation, seed, is_exact_frame=False).vertices
        world_points = frame.to_world(vertices)
        if scene.points is not None:
            world_points = np.concatenate([world_points, scene.points])
        tight_frame = Frame.from_bounding_box(world_points, frame.rotation)
        if fill_fraction is None or abs(vertices).max() < FRAME_EDGE_COORDINATE:
            break
        frame = replace(tight_frame, scale=tight_frame.scale * ENLARGED_FILL_FRACTION)
    return tight_frame


def make_coarse_sampling_config(sampling: SamplingConfig) -> SamplingConfig:
    """Returns `sampling` with few steps, a low resolution, and none of the stages that only add detail."""
    return replace(
        sampling,
        steps=max(round(COARSE_STEP_FRACTION * sampling.steps), 2),
        resolution=min(sampling.resolution, COARSE_RESOLUTION),
        refinement_steps=0,
        steering_steps=0,
        surface_fitting=False,
        ensemble_size=1,
        smoothing=0.0,
    )


def describe_points_outside_extent(scene: Scene) -> tuple[str, ...]:
    """Returns a complaint if the extent that the user gave cuts through the observed surface of `scene`."""
    if scene.extent is None or scene.points is None:
        return ()
    margin = EXTENT_TOLERANCE * np.ptp(scene.extent, axis=0).max() / 2
    is_outside = ((scene.points < scene.extent[0] - margin) | (scene.points > scene.extent[1] + margin)).any(1)
    if is_outside.mean() <= MAX_OUTSIDE_FRACTION:
        return ()
    return ("The observed surface continues outside the given `extent`, which cuts off the mesh.",)
