"""Full-width models with random weights, which both the JAX and the PyTorch implementations load."""

from dataclasses import replace

import jax
import numpy as np
import torch

from axolotl_jax.arrays import Array, PyTree
from axolotl_jax.models.compiler_options import is_cpu_limited_to_avx2
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.parameter_roles import LORA_PARAM_NAMES

IS_CPU = jax.default_backend() == "cpu"
if torch.cuda.is_available() == IS_CPU:
    raise SystemExit(
        f"JAX and PyTorch must both use the GPU or both use the CPU, but JAX uses {jax.default_backend()} and "
        f"torch.cuda.is_available() is {torch.cuda.is_available()}; see the `cuda` extra and CUDA_VISIBLE_DEVICES"
    )
# Each side gets its fastest dtype. Without bfloat16 instructions, PyTorch is many times slower in bfloat16.
DTYPE = "float32" if IS_CPU and is_cpu_limited_to_avx2() else "bfloat16"
TORCH_DTYPE = getattr(torch, DTYPE)


def scale_model_depth(config: ModelConfig, dit_depth: int) -> ModelConfig:
    """Returns `config` in `DTYPE` with `dit_depth` DiT blocks, and MoE blocks, DINOv2 and VAE decoder in proportion."""

    def scale_depth(depth: int) -> int:
        return round(depth * dit_depth / config.dit.depth)

    image_config = config.conditioner.images
    return replace(
        config,
        dtype=DTYPE,
        dit=replace(config.dit, depth=dit_depth, expert_blocks=scale_depth(config.dit.expert_blocks)),
        vae=replace(config.vae, decoder_depth=scale_depth(config.vae.decoder_depth)),
        conditioner=replace(config.conditioner, images=replace(image_config, depth=scale_depth(image_config.depth))),
    )


def make_random_params(param_shapes: PyTree) -> PyTree:
    """Returns uniform random parameters on the host, many times faster than the models' own initializers."""
    rng = np.random.default_rng(0)

    def sample_leaf(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = path[-1].key
        values = rng.random(leaf.shape, np.float32)
        values -= 0.5
        if name.endswith("kernel"):
            values *= (12 / leaf.shape[-2]) ** 0.5  # A variance of 1 / fan_in.
        elif name == LORA_PARAM_NAMES[1]:
            values *= 0
        else:
            values *= 0.1
        return values + 1 if name.startswith("scale") else values

    return jax.tree.map_with_path(sample_leaf, param_shapes)


def assert_close(actual: Array, expected: np.ndarray, tolerance: float) -> None:
    """Asserts that the relative L2 error of `actual` is below `tolerance`."""
    relative_error = np.linalg.norm(np.asarray(actual, np.float32) - expected) / np.linalg.norm(expected)
    assert relative_error < tolerance, f"relative error is {relative_error:.1%}, expected below {tolerance:.1%}"
