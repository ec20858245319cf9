"""Tests of the warnings about inputs that a model may misinterpret."""

import numpy as np
import pytest
from PIL import Image

import axolotl_jax as ax
from axolotl_jax.completion.input_checks import describe_unused_inputs
from axolotl_jax.models.variants import SMALL
from axolotl_jax.scene import observe_capture


@pytest.mark.parametrize("has_mask", [False, True])
def test_describe_unused_inputs_warns_about_opaque_image_without_mask(tmp_path, has_mask):
    mask = np.pad(np.full((32, 32), 255, np.uint8), 16)
    Image.fromarray(mask).save(tmp_path / "mask.png")
    Image.fromarray(mask).convert("RGB").save(tmp_path / "image.jpg")
    capture = ax.read(tmp_path / "image.jpg", mask=tmp_path / "mask.png" if has_mask else None)
    _, _, observation = observe_capture(capture, None, None, denoising=False)
    warnings = describe_unused_inputs(observation, SMALL.conditioner, 1)
    assert any("set `mask`" in warning for warning in warnings) != has_mask
