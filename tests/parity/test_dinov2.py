"""Parity of DINOv2 with transformers, on the released weights. This test downloads 1.3 GB."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from axolotl_jax.apps.demo_mesh import make_demo_mesh, make_front_cameras
from axolotl_jax.arrays import IMAGENET_MEAN, IMAGENET_STD
from axolotl_jax.models.dino import Dino, interpolate_position_embeddings
from axolotl_jax.rendering import render_mesh
from axolotl_jax.weights.convert import convert_checkpoint
from axolotl_jax.weights.hub import RELEASES
from axolotl_jax.weights.model_directory import read_weights


@pytest.mark.parametrize("release_name", ["dinov2-small", "dinov2-large"])
def test_dino_matches_transformers_on_released_weights(tmp_path, release_name):
    torch = pytest.importorskip("torch", reason="requires the `photo` extra")
    transformers = pytest.importorskip("transformers", reason="requires the `photo` extra")
    convert_checkpoint(release_name, tmp_path / "model")
    weights = read_weights(tmp_path / "model")
    release = RELEASES[release_name]
    torch_model = transformers.Dinov2Model.from_pretrained(release.repository, revision=release.revision)
    for image_size in (518, 224):
        config = replace(weights.config.conditioner.images, image_size=image_size)
        params = interpolate_position_embeddings(weights.params["conditioner"]["image_encoder"], config)
        images = render_mesh(make_demo_mesh(), make_front_cameras(image_size)[:1], image_size).images / np.float32(255)
        actual = jax.jit(Dino(config).apply)({"params": params}, images)
        with torch.no_grad():
            pixels = torch.from_numpy((images - IMAGENET_MEAN) / IMAGENET_STD).permute(0, 3, 1, 2)
            expected = torch_model(pixels).last_hidden_state.numpy()
        assert abs(actual - expected).max() < 5e-5 * abs(expected).max()
