"""Test inputs that are dense samples of the whole surface, with one end or several balls removed."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import pydantic
from jaxtyping import Float

from axolotl_jax.arrays import Points
from axolotl_jax.data_pipeline.partial_clouds import find_cut_points, find_hole_points
from axolotl_jax.errors import InputError
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.schema import Fraction, PositiveFloat, check_ranges

CUT_DIRECTIONS = np.array([[1, 0, 0], [-1, 0, 0], [0, 0, 1], [0, 0, -1]])


@dataclass(frozen=True)
class DenseCloudConfig:
    """A point cloud of the whole outer surface, and the parts that are removed from it."""

    point_count: Annotated[int, pydantic.Field(gt=0, le=1_000_000)] = 50_000
    """The number of surface samples, before any are removed."""
    cut_fractions: tuple[Fraction, Fraction] = (0.0, 0.0)
    """The range of the fraction of the extent that is removed from one end along x or z."""
    hole_count: Annotated[int, pydantic.Field(ge=0, le=100)] = 0
    """The number of balls, centered on the surface, whose points are removed."""
    hole_radius: PositiveFloat = 0.2
    """The radius of each ball, in the model frame."""

    def __post_init__(self) -> None:
        check_ranges(self, "cut_fractions")


class DenseCloud(NamedTuple):
    """A sampled input.

    Attributes:
        points: The retained points, in random order.
        normals: The normals of their faces.
        recall_points: The points on which each applicable metric of `RECALL_THRESHOLDS` is measured.
    """

    points: Points
    normals: Points
    recall_points: dict[str, Points]


def sample_dense_cloud(
    rng: np.random.Generator, triangles: Float[np.ndarray, "faces 3 3"], config: DenseCloudConfig
) -> DenseCloud:
    """Returns samples of `triangles`, which are in their model frame, without the cut and the holes of `config`."""
    samples = sample_surface(rng, triangles, config.point_count)
    points = samples.points.astype(np.float32)
    is_cut = np.zeros(len(points), bool)
    if config.cut_fractions[1]:
        is_cut = find_cut_points(points, rng.choice(CUT_DIRECTIONS), 1 - rng.uniform(*config.cut_fractions))
    hole_radii = np.full(config.hole_count, config.hole_radius)
    is_in_hole = find_hole_points(points, rng.choice(points, config.hole_count), hole_radii)
    is_retained = ~is_cut & ~is_in_hole
    if not is_retained.any():
        raise InputError(f"no point remains after the cut and {config.hole_count} holes of radius {config.hole_radius}")
    masks = {"cut_recall": is_cut, "hole_recall": is_in_hole & ~is_cut, "detail_recall": is_retained}
    recall_points = {name: points[mask] for name, mask in masks.items() if mask.any()}
    return DenseCloud(points[is_retained], samples.normals[is_retained], recall_points)
