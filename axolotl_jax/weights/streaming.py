"""Saves a tree of arrays with Orbax, holding only one chunk of one array in memory at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from tqdm import tqdm

from axolotl_jax.arrays import PyTree
from axolotl_jax.weights.orbax_errors import demote_orbax_logs

# `(index, values)`, such that `array[index] == values`.
type ArrayChunk = tuple[tuple[int, ...], np.ndarray]


@dataclass(frozen=True, eq=False)
class StreamedArray:
    """An array that is produced on demand, one chunk at a time. `np.asarray` materializes it.

    Attributes:
        shape: The shape of the full array.
        dtype: The dtype of the full array.
        stacked_axis_count: The number of leading axes that the index of a chunk covers.
        iter_chunks: Returns an iterator over all the chunks.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    stacked_axis_count: int
    iter_chunks: Callable[[], Iterator[ArrayChunk]]

    @property
    def nbytes(self) -> int:
        """The size of the full array in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, dtype or self.dtype)
        for index, chunk in self.iter_chunks():
            array[index] = chunk
        return array


def save_streamed_tree(directory: Path, tree: PyTree, progress_bar: tqdm) -> None:
    """Saves a `tree` of `StreamedArray` to `directory`, from which it restores as an Orbax tree of NumPy arrays.

    `progress_bar` advances by the bytes written.
    """
    registry = ocp.type_handlers.create_type_handler_registry(
        (StreamedArray, _StreamedArrayHandler(progress_bar)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns if a registry lacks it.
    )
    save_tree_single_process(directory, tree, use_ocdbt=False, type_handler_registry=registry)


def save_tree_single_process(directory: Path, tree: PyTree, **handler_options: Any) -> None:
    """Saves `tree` to `directory` from this process only. By default, Orbax would wait for all the other processes.

    `handler_options` are passed to `PyTreeCheckpointHandler`.
    """
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options, **handler_options)
    with demote_orbax_logs(), ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        checkpointer.save(directory.resolve(), tree)


class _StreamedArrayHandler(ocp.type_handlers.NumpyHandler):
    """Writes each chunk of a `StreamedArray` as one Zarr chunk."""

    def __init__(self, progress_bar: tqdm) -> None:
        super().__init__()
        self._progress_bar = progress_bar

    async def serialize(self, values: Sequence[StreamedArray], infos: Sequence[Any], args: Any = None) -> list[Any]:
        for array, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            chunk_shape = (1,) * array.stacked_axis_count + array.shape[array.stacked_axis_count :]
            spec = ocp.type_handlers.get_json_tspec_write(info, False, array.shape, chunk_shape, array.dtype)
            spec["metadata"]["compressor"] = None  # Trained weights are nearly incompressible.
            store = await tensorstore.open(spec, create=True)
            for index, chunk in array.iter_chunks():
                await store[index].write(chunk.astype(array.dtype, copy=False))
                self._progress_bar.update(chunk.size * array.dtype.itemsize)
        return []
