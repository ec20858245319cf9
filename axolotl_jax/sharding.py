"""The device mesh, and the sharding of parameters, batches and activations over it.

The mesh has four axes, from the slowest interconnect to the fastest:

- `replica`: data parallelism across TPU slices, one replica per slice, which communicate only to sum gradients;
- `data`: data parallelism within a slice, where each device has its own samples and its own copy of the state;
- `fsdp`: fully sharded data parallelism (FSDP), where devices have their own samples but shard one copy of the state,
  and all-gather each block's parameters when they need them;
- `tensor`: tensor parallelism, where devices have the same samples and split each block's heads and hidden channels.

Models request sharding with `constrain_activations` and `get_divisible_axes`, which have no effect outside a mesh.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, Shaped

from axolotl_jax.arrays import PyTree
from axolotl_jax.errors import InputError
from axolotl_jax.parameter_roles import get_tensor_parallel_axis, to_param_path

REPLICA = "replica"
DATA = "data"
FSDP = "fsdp"
TENSOR = "tensor"
MESH_AXES = (REPLICA, DATA, FSDP, TENSOR)
BATCH_AXES = (REPLICA, DATA, FSDP)
# Below this many elements, all-gathering an array costs more than replicating it on every device.
MIN_FSDP_ELEMENT_COUNT = 2**14


def make_abstract_mesh(device_count: int, replicas: int = 1, fsdp: int = 1, tensor: int = 1) -> AbstractMesh:
    """Returns a mesh layout for `device_count` devices. The `data` axis takes those that the other axes do not use.

    Args:
        device_count: The total number of devices.
        replicas: The size of the `replica` axis.
        fsdp: The size of the `fsdp` axis. 0 selects the largest size that `replicas` and `tensor` allow.
        tensor: The size of the `tensor` axis.
    """
    fsdp = fsdp or max(device_count // (replicas * tensor), 1)
    data, remainder = divmod(device_count, replicas * fsdp * tensor)
    if remainder:
        raise InputError(f"replicas={replicas} × fsdp={fsdp} × tensor={tensor} does not divide {device_count} devices")
    return AbstractMesh((replicas, data, fsdp, tensor), MESH_AXES, (AxisType.Auto,) * len(MESH_AXES))


def make_device_mesh(replicas: int = 0, fsdp: int = 1, tensor: int = 1, devices: Sequence[Any] = ()) -> Mesh:
    """Returns a mesh over `devices` (default: all), with the axis sizes of `make_abstract_mesh`.

    `replicas=0` selects the number of TPU slices, or 1 on other platforms.
    """
    devices = devices or jax.devices()
    slice_count = len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1
    layout = make_abstract_mesh(len(devices), replicas or slice_count, fsdp, tensor)
    if slice_count == 1:
        device_grid = mesh_utils.create_device_mesh(layout.axis_sizes, devices, allow_split_physical_axes=True)
    elif layout.shape[REPLICA] == slice_count:
        intra_slice_shape = (1, *layout.axis_sizes[1:])
        inter_slice_shape = (slice_count, 1, 1, 1)
        device_grid = mesh_utils.create_hybrid_device_mesh(
            intra_slice_shape, inter_slice_shape, devices, allow_split_physical_axes=True
        )
    else:
        raise InputError(f"replicas={replicas} must equal the number of TPU slices, but there are {slice_count} slices")
    return Mesh(device_grid, MESH_AXES, layout.axis_types)


def count_batch_shards(mesh: Mesh | AbstractMesh) -> int:
    """Returns the number of shards into which `mesh` splits a batch."""
    return mesh.size // mesh.shape[TENSOR]


def make_replicated_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Returns the sharding that replicates an array on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def make_batch_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Returns the sharding that splits an array's first axis over the `BATCH_AXES` of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def make_state_shardings(state: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """Returns a `NamedSharding` on `mesh` for each leaf of `state`.

    `state` holds parameters, or leaves whose paths end like those of parameters, such as optimizer moments. `tensor`
    shards the linear layers of blocks, and `fsdp` the longest remaining axis that its size divides.
    """

    def make_leaf_sharding(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        axis_names: list[str | None] = [None] * leaf.ndim
        tensor_axis = get_tensor_parallel_axis(to_param_path(path))
        if tensor_axis and leaf.shape[tensor_axis] % mesh.shape[TENSOR] == 0 and mesh.shape[TENSOR] > 1:
            axis_names[tensor_axis] = TENSOR
        divisible_axes = [
            axis for axis, size in enumerate(leaf.shape) if size % mesh.shape[FSDP] == 0 and not axis_names[axis]
        ]
        if divisible_axes and leaf.size >= MIN_FSDP_ELEMENT_COUNT:
            fsdp_axis = max(divisible_axes, key=lambda axis: leaf.shape[axis])
            axis_names[fsdp_axis] = FSDP
        return NamedSharding(mesh, PartitionSpec(*axis_names))

    return jax.tree.map_with_path(make_leaf_sharding, state)


def get_local_batch_indices(batch_size: int, mesh: Mesh) -> list[int]:
    """Returns the sorted indices, in a global batch of `batch_size`, of the samples on this process's devices.

    On a pod they need not be contiguous.
    """
    shard_slices = make_batch_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return sorted({index for slices in shard_slices if slices for index in range(batch_size)[slices[0]]})


def shard_batch(batch: PyTree, mesh: Mesh, batch_size: int) -> PyTree:
    """Returns the global batch of `batch_size`, given this process's samples (`get_local_batch_indices`) as `batch`."""

    def make_global_array(local_array: Shaped[np.ndarray, "local_batch ..."]) -> Shaped[jax.Array, "batch ..."]:
        global_shape = (batch_size, *local_array.shape[1:])
        return jax.make_array_from_process_local_data(make_batch_sharding(mesh), np.asarray(local_array), global_shape)

    return jax.tree.map(make_global_array, batch)


def get_divisible_axes(size: int, *axes: str) -> tuple[str, ...] | None:
    """Returns those of the current mesh's `axes` that can jointly shard a dimension of length `size`, or None."""
    mesh = jax.sharding.get_abstract_mesh()
    selected_axes = []
    for axis in axes:
        if axis in mesh.auto_axes and mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0:
            selected_axes.append(axis)
            size //= mesh.shape[axis]
    return tuple(selected_axes) or None


def constrain_activations(
    x: Shaped[jax.Array, "batch ... channels"], shard_channels: bool = False
) -> Shaped[jax.Array, "batch ... channels"]:
    """Returns `x`, constrained to be sharded by sample and, if `shard_channels`, by channel over `tensor`.

    The constraint makes the compiler all-gather the weights instead of resharding the activations.
    """
    if not _is_multi_device_mesh():
        return x
    batch_axes = get_divisible_axes(len(x), *BATCH_AXES)
    channel_axes = get_divisible_axes(x.shape[-1], TENSOR) if shard_channels else None
    return jax.lax.with_sharding_constraint(x, PartitionSpec(batch_axes, *[None] * (x.ndim - 2), channel_axes))


def constrain_samples(x: Shaped[jax.Array, "batch ..."]) -> Shaped[jax.Array, "batch ..."]:
    """Returns `x`, constrained to be sharded by sample only."""
    if not _is_multi_device_mesh():
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(get_divisible_axes(len(x), *BATCH_AXES)))


def deinterleave_samples(batch: PyTree, group_count: int) -> list[PyTree]:
    """Returns the samples `g::group_count` of `batch` for each group g.

    No sample leaves its device if `group_count` divides the size of a shard.
    """

    def select_group(group_index: int, leaf: Shaped[jax.Array, "batch ..."]) -> Shaped[jax.Array, "group ..."]:
        return leaf.reshape(len(leaf) // group_count, group_count, *leaf.shape[1:])[:, group_index]

    return [jax.tree.map(partial(select_group, group_index), batch) for group_index in range(group_count)]


def interleave_samples(groups: Sequence[Shaped[jax.Array, "group ..."]]) -> Shaped[jax.Array, "batch ..."]:
    """The inverse of `deinterleave_samples`, for one array."""
    return jnp.stack(groups, 1).reshape(-1, *groups[0].shape[1:])


def maybe_shard_map(function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any) -> Callable[..., Any]:
    """Returns `function` under `jax.shard_map` with `in_specs` and `out_specs`, or unchanged on a single device.

    Use it for operations that the compiler partitions poorly, such as a fused kernel or a sort.
    """
    if not _is_multi_device_mesh():
        return function
    axis_names = set(jax.sharding.get_abstract_mesh().auto_axes)
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axis_names, check_vma=False)


def synchronize_branch_index(branch_index: Int[jax.Array, ""]) -> Int[jax.Array, ""]:
    """Returns the maximum of `branch_index` over the shards of the enclosing `jax.shard_map`, if each has many devices.

    The compiler puts collectives in the branches of such a shard. Some, such as a collective permute, wait for every
    device of the mesh, and would deadlock if the shards took different branches.
    """
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.pmax(branch_index, manual_axes) if manual_axes and _is_multi_device_mesh() else branch_index


def _is_multi_device_mesh() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes) > 1
