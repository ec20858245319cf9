import numpy as np
import pytest

from axolotl_jax.errors import InputError
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.observation import Observation

IMAGES = np.zeros((1, 8, 8, 3), np.uint8)
LABELS = np.zeros((1, 8, 8), np.uint8)


@pytest.mark.parametrize(
    ("observation", "expected_message"),
    [
        (Observation(), "neither views nor points"),
        (Observation(points=np.zeros((0, 3))), "neither views nor points"),
        (Observation(points=np.array([[0, np.nan, 0]])), "NaN"),
        (Observation(points=np.zeros((3, 5))), "shape"),
        (Observation(IMAGES.astype(np.float32)), "images must be uint8 .* got float32"),
        (Observation(points=np.eye(3), cameras=look_at(np.ones((1, 3)), np.zeros((1, 3)), 8)), "cameras but no images"),
        (Observation(IMAGES), "labels"),
        (Observation(IMAGES, LABELS + 7), "labels must be .* got 7"),
        (Observation(IMAGES, LABELS, depths=np.zeros((1, 4, 4))), r"depths .* got \(1, 4, 4\)"),
        (Observation(IMAGES, LABELS, depths=np.full((1, 8, 8), np.inf)), "depths must be finite, got 64"),
    ],
)
def test_validate_rejects_invalid_observation(observation, expected_message):
    with pytest.raises(InputError, match=expected_message):
        observation.validate()
