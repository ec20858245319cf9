import jax
import numpy as np

from axolotl_jax.models.attention import Attention, BlockConfig
from axolotl_jax.models.spatial_attention import TokenPositions, compute_distance_bias


def test_spatial_attention_depends_only_on_relative_positions(rng):
    layer = Attention(BlockConfig(16, 2, "float32", bandwidths=(0.3, 0.6)))
    x = rng.normal(size=(1, 20, 16))
    positions = rng.uniform(-0.5, 0.5, (1, 20, 3))
    layer = layer.bind(layer.init(jax.random.key(0), x, None, positions))
    expected = layer(x, None, positions)
    np.testing.assert_allclose(layer(x, None, positions + 0.37), expected, atol=1e-4)
    assert abs(layer(x, None, -positions) - expected).max() > 0.1


def test_distance_bias_uses_distance_to_line_for_ray_keys():
    # A ray along +Z, and a point, which has a zero direction.
    key_positions = TokenPositions(np.zeros((1, 2, 3)), np.array([[[0.0, 0, 1], [0, 0, 0]]]))
    actual = compute_distance_bias(np.array([[[3.0, 0, 4]]]), key_positions, (1.0,))
    np.testing.assert_allclose(actual.ravel(), [-9 / 2, -25 / 2])
