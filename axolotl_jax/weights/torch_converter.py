"""Converts the weights of one network between PyTorch and Flax, and checks that every tensor is accounted for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from axolotl_jax.arrays import PyTree
from axolotl_jax.errors import InputError
from axolotl_jax.models.config import DinoConfig, DitConfig, OmniConfig, VaeConfig, VecSetConfig
from axolotl_jax.models.dino import Dino
from axolotl_jax.models.dit import Context, Dit
from axolotl_jax.models.omni import OmniPointEncoder
from axolotl_jax.models.vae import ShapeVae
from axolotl_jax.models.vecset import VecSet
from axolotl_jax.weights.streaming import ArrayChunk, StreamedArray
from axolotl_jax.weights.torch_mapping import (
    TensorMapping,
    iter_dino_mappings,
    iter_dit_mappings,
    iter_omni_mappings,
    iter_vae_mappings,
    iter_vecset_mappings,
)
from axolotl_jax.weights.torch_reader import LazyTensor

NetworkConfig = DitConfig | VaeConfig | VecSetConfig | DinoConfig | OmniConfig
# An error message lists at most this many tensor names.
MAX_REPORTED_NAME_COUNT = 3


@dataclass(frozen=True)
class WeightConverter:
    """Converts between the PyTorch state dict and the Flax parameter tree of one network.

    Attributes:
        mappings: The mappings of the layers that the network has.
        flax_shapes: The shape of each Flax parameter, by its `/`-separated path.
    """

    mappings: tuple[TensorMapping, ...]
    flax_shapes: dict[str, tuple[int, ...]]

    @classmethod
    def from_config(cls, config: NetworkConfig) -> WeightConverter:
        """Returns the converter of the network `config`. Raises `InputError` if a parameter has no PyTorch tensor."""
        all_mappings, module, input_shapes = _describe_network(config)
        params = jax.eval_shape(module.init, jax.random.key(0), *input_shapes)["params"]
        flax_shapes = {path: leaf.shape for path, leaf in flatten_dict(params, sep="/").items()}
        mappings = tuple(mapping for mapping in all_mappings if mapping.flax_paths[0] in flax_shapes)
        unmapped_paths = flax_shapes.keys() - {path for mapping in mappings for path in mapping.flax_paths}
        if unmapped_paths:
            raise InputError(f"parameter {min(unmapped_paths)} has no counterpart in the upstream model")
        return cls(mappings, flax_shapes)

    def to_torch(self, params: PyTree) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the `(name, tensor)` items of the PyTorch state dict that corresponds to the Flax `params`."""
        flat_params = flatten_dict(params, sep="/")
        for mapping in self.mappings:
            flax_slices = [np.asarray(flat_params[path])[mapping.index] for path in mapping.flax_paths]
            yield from zip(mapping.torch_names, mapping.to_torch_tensors(flax_slices), strict=True)

    def get_torch_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each tensor of the PyTorch state dict, by name."""
        placeholders = {path: np.broadcast_to(False, shape) for path, shape in self.flax_shapes.items()}
        return {name: tensor.shape for name, tensor in self.to_torch(unflatten_dict(placeholders, sep="/"))}

    def from_torch(self, tensors: Mapping[str, LazyTensor]) -> PyTree:
        """Returns the Flax parameter tree of the state dict `tensors`, with `StreamedArray` leaves.

        Names, shapes and dtypes are validated immediately. Values are read, and checked to be finite, on demand.
        """
        _validate_tensors(self.get_torch_shapes(), tensors)

        def iter_chunks(path: str, mappings: list[TensorMapping]) -> Iterator[ArrayChunk]:
            for mapping in mappings:
                values = [_read_finite_tensor(name, tensors[name]) for name in mapping.torch_names]
                yield mapping.index, mapping.to_flax_slice(values, path)

        def make_streamed_array(path: str) -> StreamedArray:
            mappings = [mapping for mapping in self.mappings if path in mapping.flax_paths]
            dtype = jnp.result_type(*(tensors[name].dtype for mapping in mappings for name in mapping.torch_names))
            stacked_axis_count = len(mappings[0].index)
            return StreamedArray(
                self.flax_shapes[path], dtype, stacked_axis_count, partial(iter_chunks, path, mappings)
            )

        return unflatten_dict({path: make_streamed_array(path) for path in self.flax_shapes}, sep="/")


def _read_finite_tensor(name: str, tensor: LazyTensor) -> np.ndarray:
    values = tensor.read()
    if not np.isfinite(values).all():
        raise InputError(f"{name} has NaN or infinite values; the file is corrupt", path=tensor.path)
    return values


def _validate_tensors(expected_shapes: dict[str, tuple[int, ...]], tensors: Mapping[str, LazyTensor]) -> None:
    """Raises `InputError` unless `tensors` are floating-point, with exactly the names and `expected_shapes`."""
    errors = []
    if missing_names := expected_shapes.keys() - tensors.keys():
        errors.append(f"missing tensors: {_format_names(missing_names)}")
    if unexpected_names := tensors.keys() - expected_shapes.keys():
        errors.append(f"unexpected tensors: {_format_names(unexpected_names)}")
    if errors:
        raise InputError("; ".join(errors))
    for name, expected_shape in expected_shapes.items():
        if tensors[name].shape != expected_shape:
            raise InputError(f"{name} has shape {tensors[name].shape}, expected {expected_shape}")
        if not jnp.issubdtype(tensors[name].dtype, np.floating):
            raise InputError(f"{name} has dtype {tensors[name].dtype}, expected a floating-point dtype")


def _format_names(names: Iterable[str]) -> str:
    sorted_names = sorted(names)
    text = ", ".join(sorted_names[:MAX_REPORTED_NAME_COUNT])
    omitted_count = len(sorted_names) - MAX_REPORTED_NAME_COUNT
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _describe_network(config: NetworkConfig) -> tuple[Iterable[TensorMapping], nn.Module, tuple[PyTree, ...]]:
    """Returns the network's mappings, Flax module, and abstract inputs for which `init` creates all parameters."""

    def make_input(*shape: int) -> PyTree:
        return jax.ShapeDtypeStruct((1, *shape), np.float32)

    match config:
        case DitConfig():
            if config.self_reach:
                raise InputError("an anchored DiT (model.dit.self_reach is set) has no counterpart in Hunyuan3D")
            latents = make_input(config.tokens, config.channels)
            context = Context(make_input(1, config.context_width))
            return iter_dit_mappings(config), Dit(config), (latents, make_input(), context)
        case VaeConfig():
            surface = make_input(config.tokens, 6)
            return iter_vae_mappings(config), ShapeVae(config), (surface, make_input(1, 3), jax.random.key(0))
        case VecSetConfig():
            return iter_vecset_mappings(config), VecSet(config), (make_input(config.tokens, 3), make_input(1, 3))
        case DinoConfig():
            return iter_dino_mappings(config), Dino(config), (make_input(config.image_size, config.image_size, 3),)
        case OmniConfig():
            return iter_omni_mappings(), OmniPointEncoder(config), (make_input(1, 3),)
