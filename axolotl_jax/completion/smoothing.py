"""Removes the sampling noise of a small model from the unobserved regions of its field. This step is not in the paper.

`average_samples` reduces the variance of the overall shape, and `smooth_unobserved_field` removes high-frequency noise.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from axolotl_jax.arrays import Points
from axolotl_jax.completion.latents import DecodedLatents
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.isosurface import FieldGrid

# Symmetries of the grid that keep +Y up: a diagonal reflection, a half turn, and the other diagonal reflection.
ENSEMBLE_TRANSFORMS = (
    Frame(rotation=np.array([[0.0, 0, -1], [0, 1, 0], [-1, 0, 0]])),
    Frame(rotation=np.diag([-1.0, 1, -1])),
    Frame(rotation=np.array([[0.0, 0, 1], [0, 1, 0], [1, 0, 0]])),
)
# The weight of the smoothed field rises from 0 to 1 between these distances from a preserved node, in the model frame.
SMOOTHING_DISTANCE_RANGE = (0.1, 0.22)
# The field value at which a node's weight as a part of the surface falls to 1/e.
SURFACE_BAND_VALUE = 0.2
# The mean displacement of the surface is not undone where its smoothed weight is below this.
MIN_SURFACE_WEIGHT = 0.01


class TransformedSample(NamedTuple):
    """The `latents` that the model sampled for an observation that was mapped through `transform.to_model`."""

    transform: Frame
    latents: DecodedLatents


def average_samples(grid: FieldGrid, samples: Sequence[TransformedSample]) -> FieldGrid:
    """Returns the mean of `grid` and the fields of `samples`, with the detail of `grid`.

    The mean is computed at half the resolution of `grid`, which must be even, and replaces that part of `grid`.
    """
    if not samples:
        return grid
    coarse_grid = replace(grid, values=grid.values[::2, ::2, ::2])
    shape = coarse_grid.values.shape
    node_positions = coarse_grid.get_node_positions(np.ones(shape, bool)).reshape(*shape, 3)
    differences = sum(
        latents.compute_grid(shape[0] - 1)(transform.to_model(node_positions)) - coarse_grid.values
        for transform, latents in samples
    )
    correction = FieldGrid(np.asarray(differences / (len(samples) + 1)), grid.bound).upsample_grid()
    return replace(grid, values=grid.values + correction.values)


def smooth_unobserved_field(grid: FieldGrid, points: Points, sigma: float) -> FieldGrid:
    """Returns `grid`, filtered far from the observed `points` with a Gaussian of standard deviation `sigma`.

    The filter alone would erode thin walls and convex parts, so its local mean effect on the surface is undone. A
    rod that it would still remove is preserved, like the observed surface.
    """
    if not sigma:
        return grid
    values = grid.values
    sigma_cells = sigma / grid.cell_size
    smoothed_values = ndimage.gaussian_filter(values, sigma_cells)
    surface_weights = np.exp(-((values / SURFACE_BAND_VALUE) ** 2))
    residual_sums, weight_sums = ndimage.gaussian_filter(
        np.stack([surface_weights * (values - smoothed_values), surface_weights]), sigma_cells, axes=(1, 2, 3)
    )
    smoothed_values += residual_sums / (weight_sums + MIN_SURFACE_WEIGHT)

    preserved_mask = (values > 0) & ~ndimage.maximum_filter(smoothed_values > 0, 2 * round(sigma_cells) + 3)
    preserved_mask[tuple(grid.find_nearest_nodes(points).T)] = True
    if not preserved_mask.any():
        return replace(grid, values=smoothed_values)
    distances = ndimage.distance_transform_edt(~preserved_mask, grid.cell_size)
    blend_weights = np.interp(distances, SMOOTHING_DISTANCE_RANGE, (0, 1)).astype(np.float32)
    return replace(grid, values=values + blend_weights * (smoothed_values - values))
