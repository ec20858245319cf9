"""Parameter shapes of the `paper` config against the released checkpoints, without allocating any parameters."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from axolotl_jax import configs
from axolotl_jax.models.networks import init_autoencoder, init_generator
from axolotl_jax.models.variants import HUNYUAN, OMNI
from axolotl_jax.models.vecset import VecSet
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.weights.torch_converter import WeightConverter

MODEL_CONFIG = configs.load_config(TrainConfig, "paper").model
VECSET_CONFIG = MODEL_CONFIG.conditioner.points
KEY = jax.random.key(0)


def count_params(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def test_parameter_counts_match_released_checkpoints(read_manifest):
    params = jax.eval_shape(lambda: init_autoencoder(MODEL_CONFIG, KEY) | init_generator(MODEL_CONFIG, KEY))
    conditioner_params = params["conditioner"]
    assert count_params(params["dit"]) == read_manifest("hunyuan3d_dit")["num_parameters"]
    assert count_params(params["vae"]) == read_manifest("hunyuan3d_vae")["num_parameters"]
    assert count_params(conditioner_params["image_encoder"]) == read_manifest("hunyuan3d_conditioner")["num_parameters"]

    vecset_manifest = read_manifest("vecsetx_learnable_vec1024x32_dim1024_depth24_sdf_nb")
    points = np.zeros((1, 8192, 3), np.float32)
    vecset_params = jax.eval_shape(VecSet(VECSET_CONFIG).init, KEY, points, points)
    assert count_params(vecset_params) == vecset_manifest["num_parameters"]
    encoder_prefixes = ("latents", "point_embed.mlp", "cross_attend_blocks", "bottleneck.pre_")
    encoder_shapes = [shape for name, shape in vecset_manifest["shapes"].items() if name.startswith(encoder_prefixes)]
    assert count_params(conditioner_params["point_encoder"]) == sum(map(math.prod, encoder_shapes))


@pytest.mark.parametrize(
    ("manifest_name", "config", "prefix"),
    [
        ("hunyuan3d_dit", HUNYUAN.dit, ""),
        ("hunyuan3d_vae", HUNYUAN.vae, ""),
        ("hunyuan3d_conditioner", HUNYUAN.conditioner.images, "main_image_encoder.model."),
        ("omni_cond_encoder", OMNI.conditioner.omni_points, ""),
        ("vecsetx_learnable_vec1024x32_dim1024_depth24_sdf_nb", VECSET_CONFIG, ""),
        ("vecsetx_point_vec1024x32_dim1024_depth24_sdf_nb", replace(VECSET_CONFIG, queries="points"), ""),
        ("vecsetx_learnable_vec1024_dim1024_depth24_sdf", replace(VECSET_CONFIG, channels=None), ""),
    ],
)
def test_weight_converter_maps_every_released_tensor(read_manifest, manifest_name, config, prefix):
    manifest = read_manifest(manifest_name)
    expected = {name: tuple(shape) for name, shape in manifest["shapes"].items() if name not in manifest["buffers"]}
    actual = {prefix + name: shape for name, shape in WeightConverter.from_config(config).get_torch_shapes().items()}
    assert actual == expected
