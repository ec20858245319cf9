import numpy as np
import pytest

from axolotl_jax.errors import InputError
from axolotl_jax.perception.depth import load_depth_model


@pytest.fixture
def depth_model_directory(tmp_path):
    """A small Depth Anything model with random weights, in the format of the transformers library."""
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    backbone_config = transformers.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone_config, reassemble_hidden_size=16, neck_hidden_sizes=[8] * 4, fusion_hidden_size=8
    )
    transformers.DepthAnythingForDepthEstimation(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "DPTImageProcessor", "size": {"height": 56, "width": 56}}'
    )
    return tmp_path


def test_depth_model_returns_one_map_per_view(rng, depth_model_directory):
    images = rng.integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    depth_maps = load_depth_model(str(depth_model_directory))(images)
    assert depth_maps.shape == (2, 64, 64)
    assert np.isfinite(depth_maps).all()


def test_load_depth_model_rejects_directory_without_weights(depth_model_directory):
    (depth_model_directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot be loaded as a directory of depth maps or a depth model"):
        load_depth_model(str(depth_model_directory))
