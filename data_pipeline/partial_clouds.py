"""Point clouds with parts removed, for the `clouds` training regime and the `clouds` sweep."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.schema import Fraction, PositiveFloat, PositiveInt, check_ranges


@dataclass(frozen=True)
class CloudConfig:
    """The distribution of the `clouds` regime. Lengths are relative to half the object's longest side."""

    cut_probability: Fraction = 0.6
    """Probability that a plane removes one end."""
    axis_cut_probability: Fraction = 0.7
    """Probability that this plane is normal to a coordinate axis, and not to a random direction."""
    retained_extent: tuple[Fraction, Fraction] = (0.45, 0.9)
    """Range of the fraction of the extent that a cut retains."""
    hole_probabilities: tuple[Fraction, Fraction] = (0.7, 0.2)
    """Probability of spherical holes in a cloud without a cut, and in one with a cut."""
    max_hole_count: PositiveInt = 7
    """Maximum number of holes."""
    hole_radii: tuple[PositiveFloat, PositiveFloat] = (0.1, 0.4)
    """Range of a hole's radius."""
    underside_probability: Fraction = 0.15
    """Probability that the downward-facing surface is removed, as in a scan of an object on a table."""
    noise_probability: Fraction = 0.25
    """Probability of Gaussian noise."""
    max_noise: PositiveFloat = 0.012
    """Maximum standard deviation of that noise."""
    sparse_probability: Fraction = 0.08
    """Probability that the cloud is subsampled."""
    sparse_point_counts: tuple[PositiveInt, PositiveInt] = (128, 2048)
    """Range of the size of a subsampled cloud, which is log-uniform."""

    def __post_init__(self) -> None:
        check_ranges(self, "retained_extent", "hole_radii", "sparse_point_counts")


def sample_partial_cloud(
    rng: np.random.Generator,
    points: Float[np.ndarray, "points 3"],
    normals: Float[np.ndarray, "points 3"],
    config: CloudConfig,
) -> Float[np.ndarray, "retained 3"]:
    """Returns the surface samples `points`, which are in random order, after random cuts, holes and noise."""
    half_size = np.ptp(points, axis=0).max() / 2
    keep_mask = np.ones(len(points), bool)
    is_cut = rng.random() < config.cut_probability
    if is_cut:
        direction = rng.normal(size=3)
        if rng.random() < config.axis_cut_probability:
            direction = np.eye(3)[rng.choice(3, p=(0.4, 0.2, 0.4))] * rng.choice([-1, 1])
        keep_mask &= ~find_cut_points(points, direction, rng.uniform(*config.retained_extent))
    if rng.random() < config.hole_probabilities[is_cut]:
        hole_count = rng.integers(1, config.max_hole_count + 1)
        radii = half_size * rng.uniform(*config.hole_radii, hole_count)
        keep_mask &= ~find_hole_points(points, rng.choice(points, hole_count), radii)
    if rng.random() < config.underside_probability:
        keep_mask &= normals[:, 1] > -rng.uniform(0.3, 0.9)
    if keep_mask.sum() >= config.sparse_point_counts[0]:
        points = points[keep_mask]
    if rng.random() < config.sparse_probability:
        points = points[: round(np.exp(rng.uniform(*np.log(config.sparse_point_counts))))]
    if rng.random() < config.noise_probability:
        points = points + rng.normal(0, half_size * rng.uniform(0, config.max_noise), points.shape)
    return points.astype(np.float32)


def find_cut_points(
    points: Float[np.ndarray, "points 3"], direction: Float[np.ndarray, "3"], retained_extent: float
) -> Bool[np.ndarray, " points"]:
    """Returns the mask of the `points` beyond the fraction `retained_extent` of their extent along `direction`."""
    heights = points @ direction
    return heights > heights.min() + retained_extent * np.ptp(heights)


def find_hole_points(
    points: Float[np.ndarray, "points 3"], centers: Float[np.ndarray, "holes 3"], radii: Float[np.ndarray, " holes"]
) -> Bool[np.ndarray, " points"]:
    """Returns the mask of the `points` inside any of the balls with these `centers` and `radii`."""
    squared_distances = np.square(points.T - centers[..., None]).sum(1)
    return (squared_distances < np.square(radii)[:, None]).any(0)
