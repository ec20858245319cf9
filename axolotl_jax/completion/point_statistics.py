"""Estimates the sampling density and the noise of observed points."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

PROBE_COUNT = 1024
NEIGHBOR_COUNT = 32
# Edges and thin walls are not smooth surfaces, so the noise is a low quantile of the local estimates.
NOISE_QUANTILE = 0.3
LAYER_ITERATION_COUNT = 2
# That quantile for Gaussian noise with a standard deviation of 1, part of which the two quadrics explain.
GAUSSIAN_RESIDUAL_FRACTION = 0.45
MIN_SUPPORT_RADIUS = 0.015
MAX_SUPPORT_RADIUS = 0.2
MAX_CLEAN_NOISE_STD = 0.002


class PointStatistics(NamedTuple):
    """Lengths that describe a point cloud, in its own units.

    Attributes:
        spacing: The side of a square of surface that holds one point on average.
        noise_std: The standard deviation of the points about a smooth surface.
    """

    spacing: float
    noise_std: float

    @classmethod
    def from_tree(cls, tree: cKDTree) -> PointStatistics:
        """Returns the statistics of the shuffled points of `tree`, from quadrics fitted to their neighborhoods."""
        points = tree.data
        if len(points) < NEIGHBOR_COUNT:
            return cls(MAX_SUPPORT_RADIUS, 0.0)
        distances, indices = tree.query(points[:PROBE_COUNT], NEIGHBOR_COUNT)
        radius = max(float(np.median(distances[:, -1])), 1e-6)
        offsets = (points[indices] - points[indices].mean(1, keepdims=True)) / radius
        _, axes = np.linalg.eigh(offsets.mT @ offsets)
        heights, u, v = np.moveaxis(offsets @ axes, -1, 0)
        # The two sides of a thin wall are not noise, so the model is a pair of parallel quadrics.
        layer_signs = np.sign(heights)
        for _ in range(LAYER_ITERATION_COUNT):
            basis = np.stack([layer_signs, np.ones_like(u), u, v, u * u, u * v, v * v], -1)
            gram = basis.mT @ basis + 1e-9 * np.eye(basis.shape[-1])
            coefficients = np.linalg.solve(gram, basis.mT @ heights[..., None])[..., 0]
            residuals = heights - np.matvec(basis, coefficients)
            layer_signs = np.sign(residuals + coefficients[:, :1] * layer_signs)
        noise_stds = radius * residuals.std(1) / GAUSSIAN_RESIDUAL_FRACTION
        return cls(radius * (np.pi / NEIGHBOR_COUNT) ** 0.5, float(np.quantile(noise_stds, NOISE_QUANTILE)))

    @property
    def is_noisy(self) -> bool:
        """Whether the points, in the model frame, are too noisy to resolve features of the size of a grid cell."""
        return self.noise_std >= MAX_CLEAN_NOISE_STD

    @property
    def support_radius(self) -> float:
        """The distance from a point within which the surface counts as observed, in the model frame."""
        return float(np.clip(1.5 * self.spacing + 2 * self.noise_std, MIN_SUPPORT_RADIUS, MAX_SUPPORT_RADIUS))
