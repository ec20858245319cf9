"""The role of a parameter, given its path, such as `("dit", "stages_0", "attention", "query", "kernel")`.

The labels of the optimizer and the set of LoRA matrices determine the structure of a checkpoint, and must not change.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import jax

type ParamPath = tuple[str, ...]

# The linear layers of transformer blocks and gated FFNs, with the kernel axis that tensor parallelism shards. A
# column-parallel layer (-1) needs no communication, and the row-parallel layer (-2) after it needs one all-reduce.
BLOCK_LAYER_TENSOR_AXES = {
    "query": -1,
    "key": -1,
    "value": -1,
    "out": -2,
    "up": -1,
    "gate": -1,
    "down": -2,
    "skip": None,
}
# The submodules of the conditioner that can be pretrained, and that `ConditionerConfig.frozen_encoders` freezes.
ENCODER_NAMES = ("image_encoder", "point_encoder")
# The stored names of LoRA's A (inputs × rank) and B (rank × outputs) matrices.
LORA_PARAM_NAMES = ("adapter_in", "adapter_out")
# In the DiT and the VAE, every kernel with at least this many elements is multiplied in `ModelConfig.dtype`.
MIN_CAST_KERNEL_SIZE = 2**20


def to_param_path(key_path: jax.tree_util.KeyPath) -> ParamPath:
    """Returns the names in `key_path`, as `jax.tree.map_with_path` passes it."""
    return tuple(jax.tree_util.keystr(key_path, simple=True, separator="/").split("/"))


def is_block_stack(module_name: str) -> bool:
    """Returns whether the submodule `module_name` of the DiT or the VAE stacks its blocks along axis 0."""
    return module_name.startswith("stages_") or module_name in ("encoder", "trunk")


def is_block_kernel(path: ParamPath) -> bool:
    """Returns whether `path` is the kernel of a block's linear layer, other than a routed expert. Muon updates it."""
    # A path of three names is an input or output layer of a network, such as dit/out/kernel.
    return len(path) > 3 and path[-1] == "kernel" and path[-2] in BLOCK_LAYER_TENSOR_AXES


def is_lora_target(path: ParamPath) -> bool:
    """Returns whether LoRA adapts the kernel at `path`."""
    return path[0] == "dit" and is_block_stack(path[1]) and is_block_kernel(path)


def is_encoder_param(path: ParamPath) -> bool:
    """Returns whether `path` is in the image encoder or the point encoder."""
    return path[0] == "conditioner" and path[1] in ENCODER_NAMES


def is_cast_for_inference(path: ParamPath, element_count: int) -> bool:
    """Returns whether inference holds the parameter in `ModelConfig.dtype` instead of float32."""
    return path[0] != "conditioner" and path[-1].endswith("kernel") and element_count >= MIN_CAST_KERNEL_SIZE


def get_tensor_parallel_axis(path: ParamPath) -> int | None:
    """Returns the axis that tensor parallelism shards, or None. `path` may have a prefix, as in an optimizer state."""
    if path[-1] == "kernel":
        return BLOCK_LAYER_TENSOR_AXES.get(path[-2])
    if path[-1].endswith("_kernel"):  # The routed experts, such as experts/up_kernel.
        return BLOCK_LAYER_TENSOR_AXES.get(path[-1].removesuffix("_kernel"))
    return None


def list_matching_patterns(path: ParamPath, patterns: Iterable[str]) -> list[str]:
    """Returns the shell-style `patterns` that match `path`, joined by slashes, or a module that contains it."""
    text = "/".join(path)
    return [pattern for pattern in patterns if fnmatchcase(text, pattern) or fnmatchcase(text, f"{pattern}/*")]
