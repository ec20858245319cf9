"""The bidirectional mapping between the tensors of upstream PyTorch models and Flax parameter trees.

In Flax, the kernels of linear layers are transposed, blocks are stacked along a leading axis, and fused attention
projections are split into `query`, `key` and `value`. Each `iter_*_mappings` function yields every layer that a
network can have, and `WeightConverter` discards those that a given config lacks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from axolotl_jax.models.config import DinoConfig, DitConfig, VaeConfig, VecSetConfig
from axolotl_jax.models.dit import split_into_stages

QKV_NAMES = ("query", "key", "value")
KV_NAMES = ("key", "value")


class AxisTransform(NamedTuple):
    """A pair of inverse functions between the PyTorch layout and the Flax layout of one tensor."""

    to_flax: Callable[[np.ndarray], np.ndarray]
    to_torch: Callable[[np.ndarray], np.ndarray]


IDENTITY = AxisTransform(np.asarray, np.asarray)
TRANSPOSE = AxisTransform(np.transpose, np.transpose)
SQUEEZE_BATCH_AXIS = AxisTransform(lambda tensor: tensor[0], lambda array: array[None])


@dataclass(frozen=True)
class TensorMapping:
    """A set of PyTorch tensors, and the slices of Flax arrays that hold the same values.

    A mapping with several `flax_paths` is a fused projection. The rows of its PyTorch tensors, once concatenated, have
    the layout `(group_count, len(flax_paths), rows_per_group)`.

    Attributes:
        torch_names: The keys in the PyTorch state dict.
        flax_paths: The paths in the Flax parameter tree, separated by `/`.
        index: The index of the slice along the stacked leading axes (block, expert) of each Flax array.
        transform: The change of layout, for a mapping that is not fused.
        group_count: The number of interleaved groups of a fused projection, usually the number of heads.
    """

    torch_names: tuple[str, ...]
    flax_paths: tuple[str, ...]
    index: tuple[int, ...]
    transform: AxisTransform = TRANSPOSE
    group_count: int = 1

    def to_flax_slice(self, tensors: Sequence[np.ndarray], flax_path: str) -> np.ndarray:
        """Returns the slice of the array at `flax_path`, given `tensors` in the order of `torch_names`."""
        if len(self.flax_paths) == 1:
            return self.transform.to_flax(tensors[0])
        input_width = tensors[0].shape[1]
        grouped_rows = np.concatenate(tensors).reshape(self.group_count, len(self.flax_paths), -1, input_width)
        return grouped_rows[:, self.flax_paths.index(flax_path)].reshape(-1, input_width).T

    def to_torch_tensors(self, flax_slices: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the tensors of `torch_names`, given `flax_slices` in the order of `flax_paths`."""
        if len(self.flax_paths) == 1:
            return [self.transform.to_torch(flax_slices[0])]
        input_width = len(flax_slices[0])
        grouped_rows = np.stack([kernel.T.reshape(self.group_count, -1, input_width) for kernel in flax_slices], 1)
        return list(grouped_rows.reshape(len(self.torch_names), -1, input_width))


@dataclass(frozen=True)
class _Scope:
    """A module in both models. Every method takes the Flax name before the PyTorch name."""

    flax_prefix: str = ""
    torch_prefix: str = ""
    index: tuple[int, ...] = ()

    def get_child(self, flax_name: str, torch_name: str) -> _Scope:
        """Returns the scope of a submodule. An empty name means that the model has no such level of nesting."""
        flax_prefix = f"{self.flax_prefix}{flax_name}/" if flax_name else self.flax_prefix
        torch_prefix = f"{self.torch_prefix}{torch_name}." if torch_name else self.torch_prefix
        return _Scope(flax_prefix, torch_prefix, self.index)

    def iter_stack(self, flax_name: str, torch_name: str, torch_indices: Iterable[int]) -> Iterator[_Scope]:
        """Yields a scope for each of `torch_indices` in a `ModuleList`, which Flax stacks along a new axis."""
        for stack_index, torch_index in enumerate(torch_indices):
            child = self.get_child(flax_name, f"{torch_name}.{torch_index}")
            yield replace(child, index=(*self.index, stack_index))

    def map_tensor(
        self, flax_name: str, torch_name: str, transform: AxisTransform = IDENTITY, index: tuple[int, ...] = ()
    ) -> TensorMapping:
        """Returns the mapping of one tensor. `index` is appended to the index of this scope."""
        torch_names = (self.torch_prefix + torch_name,)
        flax_paths = (self.flax_prefix + flax_name,)
        return TensorMapping(torch_names, flax_paths, self.index + index, transform)

    def map_layers(self, **layer_names: str) -> Iterator[TensorMapping]:
        """Yields the mappings of linear and normalization layers, each given as `flax_name=torch_name`."""
        for flax_name, torch_name in layer_names.items():
            for flax_leaf, torch_leaf in (("kernel", "weight"), ("scale", "weight"), ("bias", "bias")):
                yield self.map_tensor(f"{flax_name}/{flax_leaf}", f"{torch_name}.{torch_leaf}", TRANSPOSE)

    def map_fused_layers(
        self, flax_layers: Sequence[str], torch_layers: Sequence[str], group_count: int
    ) -> TensorMapping:
        """Returns the mapping of projections whose rows PyTorch interleaves in `group_count` groups."""
        torch_names = tuple(f"{self.torch_prefix}{name}.weight" for name in torch_layers)
        flax_paths = tuple(f"{self.flax_prefix}{name}/kernel" for name in flax_layers)
        return TensorMapping(torch_names, flax_paths, self.index, group_count=group_count)


def iter_dit_mappings(config: DitConfig) -> Iterator[TensorMapping]:
    """Yields the mappings between `Dit` and Hunyuan3D's `HunYuanDiTPlain`."""
    root = _Scope()
    yield from root.map_layers(embedding="x_embedder", norm="final_layer.norm_final", out="final_layer.linear")
    yield from root.get_child("time_embedding", "t_embedder.mlp").map_layers(up="0", down="2")
    for stage_index, stage in enumerate(split_into_stages(config)):
        for block in root.iter_stack(f"stages_{stage_index}", "blocks", stage.block_indices):
            yield from block.map_layers(skip="skip_linear", skip_norm="skip_norm")
            yield from block.map_layers(attention_norm="norm1", cross_norm="norm2", mlp_norm="norm3")
            self_attention = block.get_child("attention", "attn1")
            cross_attention = block.get_child("cross", "attn2")
            # Upstream concatenates the projections before it splits the heads, so `to_q` holds keys and values too.
            yield self_attention.map_fused_layers(QKV_NAMES, ("to_q", "to_k", "to_v"), config.heads)
            yield cross_attention.map_fused_layers(KV_NAMES, ("to_k", "to_v"), config.heads)
            yield from cross_attention.map_layers(query="to_q")
            for attention in (self_attention, cross_attention):
                yield from attention.map_layers(query_norm="q_norm", key_norm="k_norm", out="out_proj")
            yield from block.get_child("mlp", "mlp").map_layers(up="fc1", down="fc2")

            moe = block.get_child("experts", "moe")
            yield from moe.map_layers(router="gate")
            yield from moe.get_child("shared", "shared_experts.net").map_layers(up="0.proj", down="2")
            for expert in moe.iter_stack("", "experts", range(config.experts)):
                for flax_name, torch_name in (("up", "net.0.proj"), ("down", "net.2")):
                    yield expert.map_tensor(f"{flax_name}_kernel", f"{torch_name}.weight", TRANSPOSE)
                    yield expert.map_tensor(f"{flax_name}_bias", f"{torch_name}.bias")


def iter_vae_mappings(config: VaeConfig) -> Iterator[TensorMapping]:
    """Yields the mappings between `ShapeVae` and Hunyuan3D's `ShapeVAE`."""

    def map_block(block: _Scope, is_cross_attention: bool) -> Iterator[TensorMapping]:
        attention = block.get_child("attention", "attn")
        if is_cross_attention:
            yield from attention.map_layers(query="c_q")
            yield attention.map_fused_layers(KV_NAMES, ["c_kv"], config.heads)
        else:
            yield attention.map_fused_layers(QKV_NAMES, ["c_qkv"], config.heads)
        yield from attention.map_layers(query_norm="attention.q_norm", key_norm="attention.k_norm", out="c_proj")
        yield from block.map_layers(attention_norm="ln_1", mlp_norm="ln_3" if is_cross_attention else "ln_2")
        yield from block.get_child("mlp", "mlp").map_layers(up="c_fc", down="c_proj")

    root = _Scope()
    encoder = root.get_child("", "encoder")
    decoder = root.get_child("", "geo_decoder")
    yield from root.map_layers(to_posterior="pre_kl", from_latents="post_kl")
    yield from encoder.map_layers(
        surface_embedding="input_proj", surface_norm="cross_attn.ln_2", encoder_norm="ln_post"
    )
    yield from decoder.map_layers(query_embedding="query_proj", trunk_norm="cross_attn_decoder.ln_2")
    yield from decoder.map_layers(field_norm="ln_post", to_field="output_proj")
    yield from map_block(encoder.get_child("gather", "cross_attn"), is_cross_attention=True)
    yield from map_block(decoder.get_child("read", "cross_attn_decoder"), is_cross_attention=True)
    for block in (
        *encoder.iter_stack("encoder", "self_attn.resblocks", range(config.encoder_depth)),
        *root.iter_stack("trunk", "transformer.resblocks", range(config.decoder_depth)),
    ):
        yield from map_block(block, is_cross_attention=False)


def iter_vecset_mappings(config: VecSetConfig) -> Iterator[TensorMapping]:
    """Yields the mappings between `VecSet` and the VecSetX autoencoder."""

    def map_attention(attention: _Scope) -> Iterator[TensorMapping]:
        yield from attention.map_layers(query="to_q", out="to_out")
        yield attention.map_fused_layers(KV_NAMES, ["to_kv"], group_count=1)

    root = _Scope()
    yield root.map_tensor("latents", "latents.weight")
    yield root.map_tensor("widen/scale", "bottleneck.gamma")
    yield root.map_tensor("widen/shift", "bottleneck.beta")
    yield from root.map_layers(embedding="point_embed.mlp", narrow="bottleneck.pre_bottleneck_proj")
    yield from root.get_child("widen", "bottleneck").map_layers(linear="post_bottleneck_proj")
    yield from root.map_layers(query_norm="decoder_cross_attn.norm", field_norm="to_outputs.0", to_field="to_outputs.1")
    yield from map_attention(root.get_child("read", "decoder_cross_attn.fn"))
    for block in (
        root.get_child("gather", "cross_attend_blocks"),
        *root.iter_stack("trunk", "layers", range(config.depth)),
    ):
        yield from block.map_layers(attention_norm="0.norm", mlp_norm="1.norm")
        yield from map_attention(block.get_child("attention", "0.fn"))
        yield from block.get_child("mlp", "1.fn.net").map_layers(up="0", down="2")


def iter_dino_mappings(config: DinoConfig) -> Iterator[TensorMapping]:
    """Yields the mappings between `Dino` and the `Dinov2Model` of `transformers`."""
    # The patch embedding is a strided convolution in PyTorch, and a linear layer on flattened patches in Flax.
    flatten_convolution = AxisTransform(
        lambda tensor: tensor.transpose(2, 3, 1, 0).reshape(-1, config.width),
        lambda kernel: kernel.reshape(config.patch_size, config.patch_size, 3, -1).transpose(3, 2, 0, 1),
    )
    root = _Scope()
    embeddings = root.get_child("", "embeddings")
    yield embeddings.map_tensor("class_token", "cls_token", SQUEEZE_BATCH_AXIS)
    yield embeddings.map_tensor("mask_token", "mask_token")
    yield embeddings.map_tensor("positions", "position_embeddings", SQUEEZE_BATCH_AXIS)
    yield embeddings.map_tensor("embedding/kernel", "patch_embeddings.projection.weight", flatten_convolution)
    yield embeddings.map_tensor("embedding/bias", "patch_embeddings.projection.bias")
    yield from root.map_layers(norm="layernorm")
    projection_names = {name: f"attention.{name}" for name in QKV_NAMES}
    for block in root.iter_stack("blocks", "encoder.layer", range(config.depth)):
        yield from block.map_layers(attention_norm="norm1", mlp_norm="norm2")
        yield from block.get_child("attention", "attention").map_layers(**projection_names, out="output.dense")
        yield from block.get_child("mlp", "mlp").map_layers(up="fc1", down="fc2")
        yield block.map_tensor("scales", "layer_scale1.lambda1", index=(0,))
        yield block.map_tensor("scales", "layer_scale2.lambda1", index=(1,))


def iter_omni_mappings() -> Iterator[TensorMapping]:
    """Yields the mappings between `OmniPointEncoder` and the condition encoder of Hunyuan3D-Omni."""
    root = _Scope()
    yield root.map_tensor("signals", "cond_signal_embedding.weight")
    yield from root.map_layers(embedding="linear.0", norm="linear.1", signal_embedding="cond_signal_linear")
