"""Times image-to-mesh generation against upstream's default pipeline, with random weights."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import torch

from axolotl_jax.arrays import PyTree
from axolotl_jax.completion.latents import sample_latents
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.networks import init_autoencoder, init_generator
from axolotl_jax.models.variants import HUNYUAN
from axolotl_jax.weights.model_directory import License, Weights
from benchmarks.peers import torch_model
from benchmarks.peers.decoding import benchmark_decoding
from benchmarks.peers.torch_model import TorchLayers, to_numpy, to_tensor
from benchmarks.peers.weights import DTYPE, IS_CPU, TORCH_DTYPE, assert_close, make_random_params, scale_model_depth
from benchmarks.timing import TimingComparison, compare_timings, print_comparison

FULL_DIT_DEPTH = HUNYUAN.dit.depth
FULL_STEP_COUNT = HUNYUAN.sampling.steps
# On a CPU, a smaller workload is timed and extrapolated to the full size.
DIT_DEPTH = 3 if IS_CPU else FULL_DIT_DEPTH
STEP_COUNT = 2 if IS_CPU else FULL_STEP_COUNT


@torch.inference_mode()
def benchmark_generation(meshes: list[TexturedMesh]) -> None:
    """Prints the timings of sampling, of decoding the shape of `meshes[0]`, and of both together."""
    config = scale_model_depth(HUNYUAN, DIT_DEPTH)
    shapes = jax.eval_shape(lambda key: init_generator(config, key) | init_autoencoder(config, key), jax.random.key(0))
    host_params = make_random_params(shapes)
    jax_params = Weights(config, host_params, License(), {}).to_inference_params()
    label_suffix = f", {DTYPE}" + ", projected" * IS_CPU

    # Upstream's last step has size zero. The JAX sampler skips it, and the peer's time is scaled to include it.
    depth_scale = FULL_DIT_DEPTH / DIT_DEPTH / (STEP_COUNT - 1)
    scales = ((FULL_STEP_COUNT - 1) * depth_scale, FULL_STEP_COUNT * depth_scale)
    sampling = _compare_sampling(config, jax_params, host_params).scale_times(scales)
    print_comparison(f"Sampling, {FULL_STEP_COUNT} guided steps{label_suffix}", "PyTorch", sampling, 1.2)

    decoding = benchmark_decoding(config, jax_params["vae"], host_params["vae"], meshes[0])
    total = TimingComparison(
        sampling.times + decoding.times, sampling.results, sampling.compile_seconds + decoding.compile_seconds
    )
    print_comparison(f"Image to mesh{label_suffix}", "PyTorch, dense grid", total, 3)


def _compare_sampling(config: ModelConfig, jax_params: PyTree, host_params: PyTree) -> TimingComparison:
    """Returns the timings of `STEP_COUNT` sampling steps, and asserts that both implementations agree."""
    rng = np.random.default_rng(0)
    image_config = config.conditioner.images
    conditions = jax.tree.map(lambda leaf: leaf[None], Conditions.make_empty(config.conditioner, 1))
    images = rng.uniform(0, 255, conditions.images.shape).astype(np.float32)
    conditions = conditions._replace(images=images, view_mask=np.ones_like(conditions.view_mask))
    noise = rng.standard_normal((1, config.dit.tokens, config.dit.channels), np.float32)
    dit_layers = TorchLayers.from_flax(config.dit, host_params["dit"], TORCH_DTYPE)
    dino_layers = TorchLayers.from_flax(image_config, host_params["conditioner"]["image_encoder"], TORCH_DTYPE)

    def sample_with_torch(step_count: int) -> np.ndarray:
        context = torch_model.apply_dino(dino_layers, image_config, to_tensor(images[0]))
        latents = torch_model.sample_latents(
            dit_layers, config.dit, to_tensor(noise), context, step_count, config.sampling.guidance
        )
        return to_numpy(latents) / config.vae.latent_scale

    def sample_with_jax(step_count: int) -> jax.Array:
        sampling_config = replace(config.sampling, steps=step_count)
        return sample_latents(replace(config, sampling=sampling_config), jax_params, conditions, noise)

    comparison = compare_timings(
        partial(sample_with_jax, STEP_COUNT), partial(sample_with_torch, STEP_COUNT), repeat_count=1 if IS_CPU else 2
    )
    # Compare after one solver step: guidance amplifies rounding errors, which routes some tokens to other experts.
    actual, expected = comparison.results if STEP_COUNT == 2 else (sample_with_jax(2), sample_with_torch(2))
    assert_close(actual, expected, 0.15 if IS_CPU else 0.4)
    return comparison
