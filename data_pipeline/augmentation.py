"""Data augmentation by placements: similarity transforms that rotate, mirror, shrink and shift an object."""

from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from axolotl_jax.geometry import Frame
from axolotl_jax.schema import Fraction, PositiveInt

MIN_LOOSE_SCALE = 0.72
MAX_LOOSE_SHIFT = 0.3
WIDE_SCALE_RANGE = (0.42, 0.85)


@dataclass(frozen=True)
class PlacementConfig:
    """The distribution of placements. The default applies no augmentation, like the paper."""

    count: PositiveInt = 1
    """The number of cached placements per object. Above 1, each has a random 90° yaw and may be mirrored."""
    free_turn_share: Fraction = 0.0
    """The probability of a uniform rotation about +Y, instead of a multiple of 90°."""
    tipped_share: Fraction = 0.0
    """The probability of a rotation about +X by 90°, 180° or 270°."""
    loose_share: Fraction = 0.0
    """The probability of shrinking and shifting the object within the cube, as an estimated frame does."""
    wide_probability: Fraction = 0.0
    """The probability of scaling the object by 0.42 to 0.85 and shifting it anywhere in the cube."""

    @property
    def cache_key_values(self) -> tuple[float, ...]:
        """The values that the keys of cached latents hash. Keys that predate `wide_probability` remain valid."""
        values = (self.count, self.free_turn_share, self.tipped_share, self.loose_share)
        return (*values, self.wide_probability) if self.wide_probability else values


def sample_placement(
    rng: np.random.Generator, points: Float[np.ndarray, "points 3"], surface_offset: float, config: PlacementConfig
) -> Frame:
    """Returns a random frame for an object. Its rotation may include a reflection.

    Args:
        rng: The random generator.
        points: The positions of the record's `surface`.
        surface_offset: The record's `skin`: the distance by which `points` lie outside the mesh.
        config: The distribution of placements.
    """
    if config.count == 1:
        return Frame()
    # Both angles are in multiples of 90°.
    pitch = rng.integers(1, 4) if rng.random() < config.tipped_share else 0
    yaw = rng.uniform(0, 4) if rng.random() < config.free_turn_share else rng.integers(4)
    mirror_signs = [rng.choice([-1, 1]), 1, 1]
    rotation = Rotation.from_euler("xy", np.array([pitch, yaw]) * np.pi / 2).as_matrix() * mirror_signs
    tight_frame = Frame.from_bounding_box(points, rotation)
    scale = 1 / (1 / tight_frame.scale - surface_offset)
    # A probability of 0 consumes no random number, so that the placements of existing caches are reproducible.
    if config.wide_probability and rng.random() < config.wide_probability:
        shrink_factor = rng.uniform(*WIDE_SCALE_RANGE)
        max_shift = 1.0
    elif rng.random() < config.loose_share:
        shrink_factor = rng.uniform(MIN_LOOSE_SCALE, 1)
        max_shift = MAX_LOOSE_SHIFT
    else:
        return Frame(tight_frame.center, scale, rotation)
    margin = np.clip(1 - shrink_factor * tight_frame.to_model(points).max(0), 0, max_shift)
    loose_scale = scale * shrink_factor
    return Frame(tight_frame.center + rng.uniform(-margin, margin) @ rotation / loose_scale, loose_scale, rotation)


def transform_surface(surface: Float[np.ndarray, "points 6"], frame: Frame) -> Float[np.ndarray, "points 6"]:
    """Returns the positions and normals of `surface` in the model coordinates of `frame`."""
    matrix = np.kron(np.diag([frame.scale, 1]), frame.rotation).astype(np.float32)
    translation = np.pad(frame.to_model(np.zeros(3)), (0, 3)).astype(np.float32)
    # OpenCV converts float16 with vector instructions, unlike NumPy.
    values = cv2.multiply(surface.reshape(1, -1), np.ones(1), dtype=cv2.CV_32F).reshape(surface.shape)
    # The result is column-major, because NumPy is slow when the contiguous axis is this short.
    transformed = matrix @ values.T
    transformed += translation[:, None]
    return transformed.T


def transform_queries(
    queries: Float[np.ndarray, "queries 4"], frame: Frame
) -> tuple[Float[np.ndarray, "queries 3"], Float[np.ndarray, " queries"]]:
    """Returns `(positions, signed_distances)` of a record's `queries` in the model coordinates of `frame`."""
    queries = queries.astype(np.float32)
    positions = frame.to_model(queries[:, :3]).astype(np.float32)
    signed_distances = (queries[:, 3] * frame.scale).astype(np.float32)
    return positions, signed_distances


def pack_frame(frame: Frame) -> Float[np.ndarray, "13"]:
    """Returns the center, the scale and the row-major rotation of `frame` as one vector."""
    return np.concatenate([frame.center, [frame.scale], frame.rotation.ravel()], dtype=np.float32)


def unpack_frame(packed: Float[np.ndarray, "13"]) -> Frame:
    """Returns the frame that `pack_frame` stored in `packed`."""
    return Frame(packed[:3], float(packed[3]), packed[4:].reshape(3, 3))
