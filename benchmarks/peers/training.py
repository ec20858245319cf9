"""Times a training step of the paper's model against PyTorch, with float32 weights and computation in `DTYPE`.

The batch has samples with one, three and five views, whose mean is that of the training regimes, and each is one
micro-batch. The peer pads all to six views and uses no rematerialization. Each implementation runs in its own process,
because both do not fit in memory together. On a CPU, the latents, the points and the images have a quarter of their
tokens.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import jax
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from axolotl_jax import configs
from axolotl_jax.arrays import PyTree
from axolotl_jax.data_pipeline.loader import FlowSample
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.networks import Networks
from axolotl_jax.models.vecset import CUBE_TO_BALL
from axolotl_jax.sharding import make_device_mesh, make_state_shardings, shard_batch
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.planner import resolve_rematerialization
from axolotl_jax.training.state import create_train_state, get_state_shapes
from axolotl_jax.training.step import jit_train_step
from benchmarks.peers import torch_model
from benchmarks.peers.torch_model import DEVICE, TorchLayers, to_numpy, to_tensor
from benchmarks.peers.weights import DTYPE, IS_CPU, TORCH_DTYPE, assert_close, make_random_params, scale_model_depth
from benchmarks.regime_batches import make_random_batch
from benchmarks.timing import TimingComparison, measure_seconds, print_comparison

# Returns the first sample's velocity before training, and a function that runs one training step.
type StepBuilder = Callable[[TrainConfig, PyTree, FlowSample], tuple[np.ndarray, Callable[[], None]]]

DIT_DEPTH = 1 if IS_CPU else 7
REPEAT_COUNT = 1 if IS_CPU else 5
VIEW_COUNTS = (1, 3, 5)
TIMESTEPS = np.array([0.3, 0.6, 0.9], np.float32)
# The config name, the workload name and the target speedup.
WORKLOADS = (("paper", "Training step", 1.3 if IS_CPU else 1.5), ("adapter", "Training step with adapters", 2))


def benchmark_training(_meshes: list[TexturedMesh]) -> None:
    """Prints the timings of a full fine-tuning step and of a LoRA step."""
    for config_name, workload_name, target_speedup in WORKLOADS:
        config = configs.load_config(TrainConfig, config_name, {})
        model_config = scale_model_depth(config.model, DIT_DEPTH)
        model_config = replace(model_config, conditioner=replace(model_config.conditioner, warm_start=False))
        if IS_CPU:
            model_config = _quarter_token_counts(model_config)
        config = replace(
            config, model=model_config, batch_size=len(VIEW_COUNTS), micro_batch=1, fsdp=1, condition_dropout=0.0
        )
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            jax_result, torch_result = pool.map(partial(_measure_steps, config), (_build_jax_step, _build_torch_step))
        actual, first_step_seconds, jax_seconds = jax_result
        expected, _, torch_seconds = torch_result
        assert_close(actual, expected, 0.05)
        compile_seconds = first_step_seconds - min(jax_seconds)
        comparison = TimingComparison(
            np.column_stack([jax_seconds, torch_seconds]), (actual, expected), compile_seconds
        )
        label = f"{workload_name}, {DTYPE}, depth {DIT_DEPTH}, {model_config.dit.tokens:,} tokens"
        print_comparison(label, "PyTorch, six padded views", comparison, target_speedup)


def _quarter_token_counts(config: ModelConfig) -> ModelConfig:
    images = config.conditioner.images
    points = config.conditioner.points
    assert points is not None
    conditioner = replace(
        config.conditioner,
        images=replace(images, image_size=images.grid_size // 2 * images.patch_size),
        points=replace(points, tokens=points.tokens // 4, input_points=points.input_points // 4),
    )
    token_count = config.dit.tokens // 4
    return replace(
        config,
        vae=replace(config.vae, tokens=token_count),
        dit=replace(config.dit, tokens=token_count),
        conditioner=conditioner,
    )


def _measure_steps(config: TrainConfig, build_step: StepBuilder) -> tuple[np.ndarray, float, list[float]]:
    """Returns the first sample's velocity before training, the seconds of the first step, and those of later steps."""
    params = make_random_params(get_state_shapes(config).params)
    velocity, run_step = build_step(config, params, make_random_batch(config, VIEW_COUNTS))
    del params  # Release the host copy before the steps allocate their activations.
    first_step_seconds = measure_seconds(run_step)
    return velocity, first_step_seconds, [measure_seconds(run_step) for _ in range(REPEAT_COUNT)]


def _build_jax_step(config: TrainConfig, params: PyTree, batch: FlowSample) -> tuple[np.ndarray, Callable[[], None]]:
    networks = Networks.from_config(config.model)
    mesh = make_device_mesh(1, 1, 1)

    @jax.jit
    def predict_velocity(params: PyTree, sample: FlowSample) -> jax.Array:
        context = networks.conditioner.apply({"params": params["conditioner"]}, sample.conditions.select_first_views(1))
        return networks.dit.apply({"params": params["dit"]}, sample.posterior.mean, TIMESTEPS[:1], context)[0]

    initial_velocity = np.asarray(predict_velocity(params, jax.tree.map(lambda leaf: leaf[:1], batch)))
    shapes = get_state_shapes(config)
    config = replace(config, rematerialization=resolve_rematerialization(config, shapes, mesh))
    shardings = make_state_shardings(shapes, mesh)
    state = jax.jit(partial(create_train_state, config), out_shardings=shardings)(params)
    sharded_batch = shard_batch(batch, mesh, len(VIEW_COUNTS))
    train_step = jit_train_step(config, mesh, shardings)

    def run_step() -> None:
        nonlocal state
        state, metrics = jax.block_until_ready(train_step(state, batch=sharded_batch, step=1))
        assert np.isfinite(metrics["gradient_norm"])

    return initial_velocity, run_step


def _build_torch_step(config: TrainConfig, params: PyTree, batch: FlowSample) -> tuple[np.ndarray, Callable[[], None]]:
    dit_config = config.model.dit
    image_config = config.model.conditioner.images
    point_config = config.model.conditioner.points
    assert point_config is not None
    conditioner_params = params["conditioner"]
    dit_layers = TorchLayers.from_flax(dit_config, params["dit"], torch.float32)
    dino_layers = TorchLayers.from_flax(image_config, conditioner_params.pop("image_encoder"), TORCH_DTYPE)
    vecset_layers = TorchLayers.from_flax(point_config, conditioner_params.pop("point_encoder"), torch.float32)
    fusion_params = {path: to_tensor(array) for path, array in flatten_dict(conditioner_params, sep="/").items()}

    trainable_params = list(fusion_params.values())
    if config.adapter_rank:
        trainable_params.extend(_add_lora_tensors(dit_layers, config.adapter_rank))
    else:
        trainable_params.extend(dit_layers.tensors.values())
    for param in trainable_params:
        param.requires_grad_()
    optimizer_config = config.optimiser
    optimizer = torch.optim.AdamW(
        trainable_params, optimizer_config.learning_rate, optimizer_config.betas, optimizer_config.epsilon, fused=True
    )
    conditions = jax.tree.map(to_tensor, batch.conditions)
    data = to_tensor(batch.posterior.mean, torch.float32)

    @torch.autocast(DEVICE, torch.bfloat16, enabled=DTYPE == "bfloat16")
    def predict_velocity(x: torch.Tensor, batch_slice: slice) -> tuple[torch.Tensor, torch.Tensor]:
        view_mask = conditions.view_mask[batch_slice]
        with torch.no_grad():
            images = conditions.images[batch_slice].flatten(0, 1)
            image_features = torch_model.apply_dino(dino_layers, image_config, images).unflatten(0, view_mask.shape)
            points = conditions.points[batch_slice] * CUBE_TO_BALL
            point_features = torch_model.apply_vecset_encoder(vecset_layers, point_config, points)
        rays = conditions.rays[batch_slice]
        rays = torch.cat([rays.mean(2, keepdim=True), rays], 2)
        view_features = image_features + rays @ fusion_params["camera_code/kernel"] + fusion_params["camera_code/bias"]
        point_tokens = torch_model.apply_fusion(fusion_params, "point_fusion", point_features)
        view_tokens = torch_model.apply_fusion(fusion_params, "view_fusion", view_features.flatten(1, 2))
        context = torch.cat([point_tokens, view_tokens], 1)
        view_token_mask = view_mask.repeat_interleave(rays.shape[2], 1)
        context_mask = torch.nn.functional.pad(view_token_mask, (point_config.tokens, 0), value=True)
        return torch_model.apply_dit(
            dit_layers, dit_config, x, to_tensor(TIMESTEPS)[batch_slice], context, context_mask
        )

    def run_step() -> None:
        optimizer.zero_grad()
        for sample_index, t in enumerate(TIMESTEPS):
            batch_slice = slice(sample_index, sample_index + 1)
            noise = torch.randn_like(data[:1])
            velocity, load_balancing_loss = predict_velocity(t * data[batch_slice] + (1 - t) * noise, batch_slice)
            loss = (velocity - data[batch_slice] + noise).square().mean() + load_balancing_loss
            (loss / len(TIMESTEPS)).backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(trainable_params, optimizer_config.clip_norm)
        optimizer.step()
        assert np.isfinite(gradient_norm.item())

    with torch.no_grad():
        initial_velocity, _ = predict_velocity(data[:1], slice(1))
    return to_numpy(initial_velocity), run_step


def _add_lora_tensors(dit_layers: TorchLayers, rank: int) -> list[torch.Tensor]:
    """Adds LoRA matrices to the same layers as `add_lora_params`, and returns them.

    Those are the linear layers of the blocks, except the MoE router and the routed experts.
    """
    lora_tensors = {}
    for name, weight in dit_layers.tensors.items():
        if name.startswith("blocks") and weight.ndim == 2 and ".gate." not in name and ".experts." not in name:
            output_width, input_width = weight.shape
            layer_name = name.removesuffix(".weight")
            lora_tensors[f"{layer_name}.lora_a"] = torch.randn(input_width, rank, device=DEVICE) * input_width**-0.5
            lora_tensors[f"{layer_name}.lora_b"] = torch.zeros(rank, output_width, device=DEVICE)
    dit_layers.tensors.update(lora_tensors)
    return list(lora_tensors.values())
