"""Simulates the errors of real captures in rendered views: camera noise, depth noise and sparse points."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from axolotl_jax.geometry import Cameras
from axolotl_jax.observation.downsampling import select_downsample_indices
from axolotl_jax.observation.observation import Observation
from axolotl_jax.schema import Degrees, Fraction

# The longest extent of an object in the model frame.
OBJECT_EXTENT = 2.0


@dataclass(frozen=True)
class CameraNoise:
    """The magnitude of random camera perturbations."""

    rotation: Degrees = 0.0
    """Standard deviation of the rotation angle about a random axis, in degrees."""
    translation: Fraction = 0.0
    """Standard deviation of the translation in a random direction, as a fraction of the camera's distance."""
    focal: Fraction = 0.0
    """Maximum relative error of the focal length, which is sampled uniformly."""


def perturb_cameras(rng: np.random.Generator, cameras: Cameras, noise: CameraNoise) -> Cameras:
    """Returns `cameras` with `noise` on their focal lengths and extrinsics [R | t] (section 4.1.3).

    Perturbing R orbits a camera around the origin.
    """
    view_count = len(cameras)

    def sample_vectors(length_std: float) -> Float[np.ndarray, "views 3"]:
        directions = rng.normal(size=(view_count, 3))
        unit_directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return unit_directions * rng.normal(0, length_std, (view_count, 1))

    extrinsics = np.linalg.inv(cameras.poses)
    rotations = Rotation.from_rotvec(sample_vectors(noise.rotation), degrees=True).as_matrix()
    extrinsics[:, :3, :3] = rotations @ extrinsics[:, :3, :3]
    extrinsics[:, :3, 3] += sample_vectors(noise.translation) * np.linalg.norm(cameras.centers, axis=1, keepdims=True)
    intrinsics = np.array(cameras.intrinsics)
    intrinsics[:, :2] *= 1 + rng.uniform(-noise.focal, noise.focal, (view_count, 1))
    return Cameras(intrinsics, np.linalg.inv(extrinsics))


def sample_depth_errors(
    rng: np.random.Generator, shape: tuple[int, ...], noise_std: float, outlier_fraction: float
) -> Float[np.ndarray, " *shape"]:
    """Returns additive depth errors of the given `shape`, in model frame units.

    They are Gaussian with a standard deviation of `noise_std` times the object's extent. With probability
    `outlier_fraction`, an error is instead uniform within half of that extent.
    """
    is_outlier = rng.random(shape) < outlier_fraction
    outlier_errors = rng.uniform(-0.5, 0.5, shape)
    gaussian_errors = rng.normal(0, noise_std, shape)
    return OBJECT_EXTENT * np.where(is_outlier, outlier_errors, gaussian_errors)


def sparsify_points(observation: Observation, point_count: int) -> Observation:
    """Returns `observation` with at most `point_count` evenly spaced points, and depth at their pixels only.

    `observation.points` must be the back-projection of `observation.depths`.
    """
    assert observation.depths is not None and observation.points is not None
    point_indices = np.sort(select_downsample_indices(observation.points, point_count))
    pixel_indices = np.flatnonzero(observation.depths > 0)[point_indices]
    depths = np.zeros_like(observation.depths)
    depths.flat[pixel_indices] = observation.depths.flat[pixel_indices]
    return replace(observation, depths=depths, points=observation.points[point_indices])
