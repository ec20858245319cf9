"""The data type of a 3D Gaussian splat scene."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int


class Splats(NamedTuple):
    """A set of anisotropic 3D Gaussians, each with one color."""

    centers: Float[np.ndarray, "gaussians 3"]
    scales: Float[np.ndarray, "gaussians 3"]  # standard deviations along the local axes
    quaternions: Float[np.ndarray, "gaussians 4"]  # (w, x, y, z), not necessarily normalized
    opacities: Float[np.ndarray, " gaussians"]
    colors: Float[np.ndarray, "gaussians 3"]  # in [0, 1]

    def take(self, indices: Int[np.ndarray, " selected"] | Bool[np.ndarray, " gaussians"]) -> Splats:
        """Returns the Gaussians that `indices`, an integer array or a boolean mask, selects."""
        return Splats(*(array[indices] for array in self))
