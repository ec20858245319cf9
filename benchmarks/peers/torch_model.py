"""The peer: Hunyuan3D-2.1's DiT and the paper's conditioner in eager PyTorch, as functions of the released tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from flax.traverse_util import flatten_dict
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from axolotl_jax.arrays import IMAGENET_MEAN, IMAGENET_STD, Array, PyTree
from axolotl_jax.models.config import DinoConfig, DitConfig, VecSetConfig
from axolotl_jax.weights.torch_converter import NetworkConfig, WeightConverter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

type Tokens = Float[Tensor, "batch tokens width"]
type HeadTokens = Float[Tensor, "batch heads tokens channels"]


@dataclass(frozen=True)
class TorchLayers:
    """The layers of a PyTorch state dict whose tensor names start with `prefix`."""

    tensors: dict[str, Tensor]
    prefix: str = ""

    @classmethod
    def from_flax(cls, config: NetworkConfig, params: PyTree, dtype: torch.dtype) -> TorchLayers:
        """Returns the Flax `params` under upstream's names. `params` may be a subset of the network's parameters."""
        converter = WeightConverter.from_config(config)
        flat_params = flatten_dict(params, sep="/")
        mappings = tuple(mapping for mapping in converter.mappings if mapping.flax_paths[0] in flat_params)
        named_arrays = replace(converter, mappings=mappings).to_torch(params)
        return cls({name: to_tensor(array, dtype) for name, array in named_arrays})

    def get_submodule(self, name: str) -> TorchLayers:
        """Returns the layers under `name`."""
        return TorchLayers(self.tensors, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def get_optional(self, name: str) -> Tensor | None:
        """Returns the tensor `name`, or None if there is none."""
        return self.tensors.get(self.prefix + name)

    def apply_linear(self, name: str, x: Tokens) -> Tokens:
        """Returns the output of the linear layer `name`, including its LoRA update if it has one."""
        y = functional.linear(x, self[f"{name}.weight"], self.get_optional(f"{name}.bias"))
        lora_a = self.get_optional(f"{name}.lora_a")
        return y if lora_a is None else y + x @ lora_a @ self[f"{name}.lora_b"]

    def apply_layer_norm(self, name: str, x: Tokens, epsilon: float = 1e-6) -> Tokens:
        """Returns the output of the LayerNorm `name`."""
        return functional.layer_norm(x, x.shape[-1:], self[f"{name}.weight"], self[f"{name}.bias"], epsilon)

    def apply_mlp(self, up_name: str, down_name: str, x: Tokens) -> Tokens:
        """Returns the output of the linear layers `up_name` and `down_name`, with a GELU between them."""
        return self.apply_linear(down_name, functional.gelu(self.apply_linear(up_name, x)))


def to_tensor(array: Array, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a copy of `array` on `DEVICE`."""
    return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=DEVICE)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Returns `tensor` as a float32 array on the host."""
    return tensor.detach().float().cpu().numpy()


def apply_dit(
    layers: TorchLayers,
    config: DitConfig,
    x: Tokens,
    t: Float[Tensor, " batch"],
    context: Tokens,
    context_mask: Bool[Tensor, "batch keys"] | None = None,
) -> tuple[Tokens, Tensor]:
    """Returns the velocity at `(x, t)` and the MoE load-balancing loss."""

    def apply_attention(
        attention: TorchLayers, queries: HeadTokens, keys: HeadTokens, values: HeadTokens, mask: Tensor | None = None
    ) -> Tokens:
        queries = functional.rms_norm(queries, queries.shape[-1:], attention["q_norm.weight"].to(queries.dtype), 1e-6)
        keys = functional.rms_norm(keys, keys.shape[-1:], attention["k_norm.weight"].to(keys.dtype), 1e-6)
        return attention.apply_linear("out_proj", _compute_attention(queries, keys, values, mask))

    def project_heads(attention: TorchLayers, layer_names: tuple[str, ...], tokens: Tokens) -> tuple[HeadTokens, ...]:
        projections = torch.cat([attention.apply_linear(name, tokens) for name in layer_names], -1)
        return _split_heads(projections, config.heads, len(layer_names))

    angles = t[:, None] * 10000 ** -(torch.arange(config.width // 2, device=DEVICE) / (config.width // 2))
    timestep_embedding = torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)
    time_token = layers.apply_mlp("t_embedder.mlp.0", "t_embedder.mlp.2", timestep_embedding)
    hidden = torch.cat([time_token[:, None], layers.apply_linear("x_embedder", x)], 1)
    block_outputs: list[Tensor] = []
    load_balancing_loss = torch.zeros((), device=DEVICE)
    for block_index in range(config.depth):
        block = layers.get_submodule(f"blocks.{block_index}")
        if block_index > config.depth // 2:
            concatenated = torch.cat([block_outputs[config.depth - 1 - block_index], hidden], -1)
            hidden = block.apply_layer_norm("skip_norm", block.apply_linear("skip_linear", concatenated))

        self_attention = block.get_submodule("attn1")
        normalized = block.apply_layer_norm("norm1", hidden)
        queries, keys, values = project_heads(self_attention, ("to_q", "to_k", "to_v"), normalized)
        hidden = hidden + apply_attention(self_attention, queries, keys, values)

        cross_attention = block.get_submodule("attn2")
        normalized = block.apply_layer_norm("norm2", hidden)
        (queries,) = _split_heads(cross_attention.apply_linear("to_q", normalized), config.heads)
        keys, values = project_heads(cross_attention, ("to_k", "to_v"), context)
        hidden = hidden + apply_attention(cross_attention, queries, keys, values, context_mask)

        normalized = block.apply_layer_norm("norm3", hidden)
        if block_index < config.depth - config.expert_blocks:
            update = block.apply_mlp("mlp.fc1", "mlp.fc2", normalized)
        else:
            update, block_loss = _apply_moe(block.get_submodule("moe"), config, normalized)
            load_balancing_loss = load_balancing_loss + block_loss
        hidden = hidden + update
        block_outputs.append(hidden)
    normalized = layers.apply_layer_norm("final_layer.norm_final", hidden[:, 1:])
    return layers.apply_linear("final_layer.linear", normalized), load_balancing_loss


def _apply_moe(layers: TorchLayers, config: DitConfig, x: Tokens) -> tuple[Tokens, Tensor]:
    tokens = x.flatten(0, 1)
    router_probabilities = layers.apply_linear("gate", tokens).softmax(-1)
    expert_weights, expert_indices = router_probabilities.topk(config.experts_per_token)
    output = layers.apply_mlp("shared_experts.net.0.proj", "shared_experts.net.2", tokens).clone()
    token_counts = expert_indices.ravel().bincount(minlength=config.experts)
    assignment_groups = expert_indices.ravel().argsort().split(token_counts.tolist())
    for expert_index, assignment_indices in enumerate(assignment_groups):
        token_indices = assignment_indices // config.experts_per_token
        expert = layers.get_submodule(f"experts.{expert_index}.net")
        expert_output = expert.apply_mlp("0.proj", "2", tokens[token_indices])
        weighted_output = expert_output * expert_weights.ravel()[assignment_indices, None]
        output.index_add_(0, token_indices, weighted_output.to(output.dtype))
    loss = 0.01 * config.experts * (router_probabilities.mean(0) * token_counts).sum() / expert_indices.numel()
    return output.view_as(x), loss


def sample_latents(
    layers: TorchLayers, config: DitConfig, noise: Tokens, context: Tokens, step_count: int, guidance_scale: float
) -> Tokens:
    """Returns latents sampled as upstream does: both guidance branches in one batch. Omits its last, empty step."""
    timesteps = np.linspace(0, 1, step_count).tolist()
    batched_context = torch.cat([context, torch.zeros_like(context)])
    x = noise
    for step_index in range(step_count - 1):
        t = torch.full((2,), timesteps[step_index], device=DEVICE)
        velocities, _ = apply_dit(layers, config, torch.cat([x, x]).to(context.dtype), t, batched_context)
        conditional, unconditional = velocities.float().chunk(2)
        step_size = timesteps[step_index + 1] - timesteps[step_index]
        x = x + step_size * (unconditional + guidance_scale * (conditional - unconditional))
    return x


def apply_dino(layers: TorchLayers, config: DinoConfig, images: Float[Tensor, "batch size size 3"]) -> Tokens:
    """Returns the DINOv2 tokens of RGB `images` in [0, 255]."""
    embeddings = layers.get_submodule("embeddings")
    pixels = (images / 255 - to_tensor(IMAGENET_MEAN)) / to_tensor(IMAGENET_STD)
    kernel = embeddings["patch_embeddings.projection.weight"]
    bias = embeddings["patch_embeddings.projection.bias"]
    x = functional.conv2d(pixels.permute(0, 3, 1, 2).to(kernel.dtype), kernel, bias, config.patch_size).flatten(2).mT
    x = torch.cat([embeddings["cls_token"].expand(len(x), -1, -1), x], 1) + embeddings["position_embeddings"]
    for block_index in range(config.depth):
        block = layers.get_submodule(f"encoder.layer.{block_index}")
        normalized = block.apply_layer_norm("norm1", x)
        queries, keys, values = (
            _split_heads(block.apply_linear(f"attention.attention.{name}", normalized), config.heads)[0]
            for name in ("query", "key", "value")
        )
        attention_output = block.apply_linear("attention.output.dense", _compute_attention(queries, keys, values))
        x = x + block["layer_scale1.lambda1"] * attention_output
        mlp_output = block.apply_mlp("mlp.fc1", "mlp.fc2", block.apply_layer_norm("norm2", x))
        x = x + block["layer_scale2.lambda1"] * mlp_output
    return layers.apply_layer_norm("layernorm", x)


def apply_vecset_encoder(layers: TorchLayers, config: VecSetConfig, points: Float[Tensor, "batch points 3"]) -> Tokens:
    """Returns the VecSetX latents of `points`."""
    features = torch.cat([_compute_fourier_features(points * np.pi, config.octaves), points], -1)
    point_tokens = layers.apply_linear("point_embed.mlp", features)
    x = layers["latents.weight"].expand(len(points), -1, -1)
    block = layers.get_submodule("cross_attend_blocks")
    queries = block.apply_linear("0.fn.to_q", block.apply_layer_norm("0.norm", x, 1e-5))
    keys, values = block.apply_linear("0.fn.to_kv", point_tokens).chunk(2, -1)
    queries, keys, values = (_split_heads(tokens, config.heads)[0] for tokens in (queries, keys, values))
    x = x + block.apply_linear("0.fn.to_out", _compute_attention(queries, keys, values))
    hidden, gate = block.apply_linear("1.fn.net.0", block.apply_layer_norm("1.norm", x, 1e-5)).chunk(2, -1)
    x = x + block.apply_linear("1.fn.net.2", hidden * functional.gelu(gate))
    latents = layers.apply_linear("bottleneck.pre_bottleneck_proj", x)
    return functional.layer_norm(latents, latents.shape[-1:], eps=1e-6)


def apply_fusion(params: Mapping[str, Tensor], name: str, x: Tokens) -> Tokens:
    """Returns the output of the gated FFN `name` (Equation 3). It has no released names, so `params` has Flax paths."""
    gate, up, down = (params[f"{name}/{layer_name}/kernel"] for layer_name in ("gate", "up", "down"))
    return (functional.silu(x @ gate) * (x @ up)) @ down + params[f"{name}/modality"]


def _split_heads(x: Tokens, head_count: int, projection_count: int = 1) -> tuple[HeadTokens, ...]:
    return x.unflatten(-1, (head_count, projection_count, -1)).transpose(1, 2).unbind(3)


def _compute_attention(queries: HeadTokens, keys: HeadTokens, values: HeadTokens, mask: Tensor | None = None) -> Tokens:
    attention_mask = None if mask is None else mask[:, None, None]
    return functional.scaled_dot_product_attention(queries, keys, values, attention_mask).transpose(1, 2).flatten(2)


def _compute_fourier_features(points: Float[Tensor, "batch points 3"], octave_count: int) -> Tokens:
    angles = (points[..., None] * 2 ** torch.arange(octave_count, device=DEVICE)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)
