"""Scores an autoencoder's reconstruction of a record from 0 to 1, using the decoded field and no mesh extraction.

The score is the harmonic mean of two fractions:

- Surface recall: the surface points at which the field changes sign within `SURFACE_TOLERANCE` along the normal.
- Sign accuracy: the points farther than `SURFACE_TOLERANCE` from the surface at which the field has the correct sign.

The manifest stores it as `round_trip`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.data_pipeline.augmentation import transform_surface
from axolotl_jax.data_pipeline.records import Record
from axolotl_jax.geometry import Frame

SURFACE_TOLERANCE = 0.05
# The spacing is less than the thickness that an open surface has in the SDF.
NORMAL_OFFSETS = np.linspace(-SURFACE_TOLERANCE, SURFACE_TOLERANCE, 25)
SURFACE_PROBE_COUNT = 128
VOLUME_PROBE_COUNT = 1024


class Probes(NamedTuple):
    """The points at which the decoded field is evaluated."""

    points: Float[np.ndarray, "*batch probes 3"]
    """The probes along the surface normals, followed by the volume probes."""
    is_inside: Bool[np.ndarray, "*batch volume_probes"]
    """The ground truth of the volume probes."""


def sample_probes(rng: np.random.Generator, record: Record, frame: Frame) -> Probes:
    """Returns random probes of `record`, in the model coordinates of `frame`."""
    surface = transform_surface(rng.choice(record["surface"], SURFACE_PROBE_COUNT), frame)
    normal_probes = surface[:, None, :3] + NORMAL_OFFSETS[:, None] * surface[:, None, 3:]
    positions = frame.to_model(record["queries"][:, :3])
    signed_distances = record["queries"][:, 3] * frame.scale
    is_eligible = (abs(signed_distances) > SURFACE_TOLERANCE) & (abs(positions) < 1).all(1)
    indices = rng.choice(np.flatnonzero(is_eligible) if is_eligible.any() else len(positions), VOLUME_PROBE_COUNT)
    points = np.concatenate([normal_probes.reshape(-1, 3), positions[indices]], dtype=np.float32)
    return Probes(points, signed_distances[indices] > 0)


def compute_reconstruction_score(
    field_values: Float[np.ndarray, " probes"], is_inside: Bool[np.ndarray, " volume_probes"]
) -> float:
    """Returns the score to three decimals, given the `field_values` at `Probes.points`, and `Probes.is_inside`."""
    is_positive = field_values[:-VOLUME_PROBE_COUNT].reshape(SURFACE_PROBE_COUNT, -1) > 0
    surface_recall = (is_positive.any(1) & ~is_positive.all(1)).mean()
    sign_accuracy = ((field_values[-VOLUME_PROBE_COUNT:] > 0) == is_inside).mean()
    return round(float(2 * surface_recall * sign_accuracy / max(surface_recall + sign_accuracy, 1e-9)), 3)
