"""Corruptions that simulate the errors of real captures (Appendix E). They are applied after the regime."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from axolotl_jax.geometry import Frame
from axolotl_jax.observation import Observation
from axolotl_jax.observation.noise import CameraNoise, perturb_cameras, sample_depth_errors
from axolotl_jax.schema import Fraction, PositiveInt, check_ranges


@dataclass(frozen=True)
class CorruptionConfig:
    """The probability and the strength of each corruption. The paper uses none."""

    edge_points: Fraction = 0.0
    """The probability of keeping depth only at image edges, as structure from motion does."""
    misaligned: Fraction = 0.0
    """The probability of perturbing the cameras and back-projecting the depth through them."""
    noisy: Fraction = 0.0
    """The probability of adding Gaussian noise and outliers to the depth and the points."""
    sparse: Fraction = 0.0
    """The probability of keeping a small random subset of the points, and no depth."""
    inexact_cameras: Fraction = 0.0
    """The probability of perturbing the cameras and removing the depth, while the points stay exact."""
    no_depth: Fraction = 0.0
    """The probability of removing the depth maps, which leaves the images and the point cloud."""
    inexact_frame: Fraction = 0.0
    """The probability of applying a small similarity transform to the observation but not to the target."""
    unposed: Fraction = 0.0
    """The probability of removing the cameras and the depth maps."""

    most_depth_noise: Fraction = 0.02
    """The maximum standard deviation of the `noisy` depth error, as a fraction of the object's size."""
    most_outliers: Fraction = 0.03
    """The maximum fraction of outliers for `noisy`."""
    point_counts: tuple[PositiveInt, PositiveInt] = (64, 2048)
    """The range of the log-uniform point count for `sparse` and `edge_points`."""
    misalignment: CameraNoise = CameraNoise(1, 0.005, 0.005)
    """The camera noise for `misaligned`."""
    camera_noise: CameraNoise = CameraNoise(5, 0.05, 0.05)
    """The camera noise for `inexact_cameras`."""
    frame_noise: Fraction = 0.05
    """The standard deviation of the log scale, the translation and the rotation in radians, for `inexact_frame`."""

    def __post_init__(self) -> None:
        check_ranges(self, "point_counts")


def apply_corruptions(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    """Returns `observation`, which must have cameras and points, after each corruption that `config` samples."""
    for name, apply_corruption in CORRUPTIONS.items():
        probability = getattr(config, name)
        if probability and rng.random() < probability:
            observation = apply_corruption(rng, observation, config)
    return observation


def _keep_edge_points(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    if observation.depths is None or observation.images is None or not observation.depths.any():
        return observation
    edge_strength = np.hypot(*np.gradient(observation.images.mean(-1), axis=(1, 2))) * (observation.depths > 0)
    thresholds = rng.random(edge_strength.shape) * max(edge_strength.sum(), 1)
    keep_mask = thresholds < edge_strength * _sample_point_count(rng, config)
    return observation.replace_depths(observation.depths * keep_mask)


def _misalign_views(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    if observation.depths is None or observation.cameras is None or not observation.depths.any():
        return observation
    cameras = perturb_cameras(rng, observation.cameras, config.misalignment)
    return replace(observation, cameras=cameras).replace_depths(observation.depths)


def _add_depth_noise(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    assert observation.points is not None and observation.cameras is not None
    points = observation.points
    noise_std = rng.uniform(0, config.most_depth_noise)
    outlier_fraction = rng.uniform(0, config.most_outliers)
    rays = points - rng.choice(observation.cameras.centers, len(points))
    point_errors = sample_depth_errors(rng, (len(points), 1), noise_std, outlier_fraction)
    offsets = point_errors * rays / np.linalg.norm(rays, axis=1, keepdims=True)
    depths = observation.depths
    if depths is not None:
        depth_errors = sample_depth_errors(rng, depths.shape, noise_std, outlier_fraction)
        depths = (depths + depth_errors * (depths > 0)).astype(np.float32)
    return replace(observation, points=(points + offsets).astype(np.float32), depths=depths)


def _keep_random_points(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    assert observation.points is not None
    shuffled_points = rng.permutation(observation.points)
    return replace(observation, points=shuffled_points[: _sample_point_count(rng, config)], depths=None)


def _add_camera_noise(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    assert observation.cameras is not None
    return replace(observation, cameras=perturb_cameras(rng, observation.cameras, config.camera_noise), depths=None)


def _remove_depths(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    return replace(observation, depths=None)


def _perturb_frame(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    translation, rotation_vector, (log_scale, *_) = rng.normal(0, config.frame_noise, (3, 3))
    frame = Frame(translation, float(np.exp(log_scale)), Rotation.from_rotvec(rotation_vector).as_matrix())
    return observation.transform_to_frame(frame)


def _remove_cameras(rng: np.random.Generator, observation: Observation, config: CorruptionConfig) -> Observation:
    return replace(observation, cameras=None, depths=None)


def _sample_point_count(rng: np.random.Generator, config: CorruptionConfig) -> int:
    return round(np.exp(rng.uniform(*np.log(config.point_counts))))


# Keyed by the fields of `CorruptionConfig`, and ordered so that none removes an input of a later one.
CORRUPTIONS: dict[str, Callable[[np.random.Generator, Observation, CorruptionConfig], Observation]] = {
    "edge_points": _keep_edge_points,
    "misaligned": _misalign_views,
    "noisy": _add_depth_noise,
    "sparse": _keep_random_points,
    "inexact_cameras": _add_camera_noise,
    "no_depth": _remove_depths,
    "inexact_frame": _perturb_frame,
    "unposed": _remove_cameras,
}
