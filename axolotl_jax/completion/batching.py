"""Merges the sampler calls of concurrent completions, such as several seeds or objects, into batches."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

import jax
import numpy as np

from axolotl_jax.arrays import PyTree

MAX_BATCH_SIZE = 4
# The KV cache of one sample of the paper's model takes 1.6 GB, beside 8 GB of weights.
DEVICE_BYTES_PER_SAMPLE = 10 * 2**30

_active_batcher: ContextVar[CallBatcher | None] = ContextVar("active_batcher", default=None)


class _Call(NamedTuple):
    """A call that waits for its batch. Calls with equal `signature` can share one."""

    signature: Hashable
    inputs: PyTree
    result: Future[PyTree]


class CallBatcher:
    """Runs the `call_in_batch` calls of the threads that have joined it, `batch_size` at a time.

    A batch runs when it is full, or when every thread is waiting. It is always padded to `batch_size`, so one program
    is compiled, and no result depends on which calls shared a batch.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._condition = threading.Condition()
        self._thread_count = 0
        self._pending_calls: list[_Call] = []

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Batches the calls that this thread makes in the `with` block."""
        with self._condition:
            self._thread_count += 1
        try:
            with _active_batcher.set(self):
                yield
        finally:
            with self._condition:
                self._thread_count -= 1
                self._condition.notify_all()

    def call(self, function: Callable[[PyTree], PyTree], key: Hashable, inputs: PyTree) -> PyTree:
        """Returns `function(inputs)`. The arguments are those of `call_in_batch`."""
        leaves, structure = jax.tree.flatten(inputs)
        call = _Call((key, structure, *((leaf.shape, leaf.dtype) for leaf in leaves)), inputs, Future())
        with self._condition:
            self._pending_calls.append(call)
            self._condition.wait_for(lambda: not self._is_pending(call) or self._select_batch(call))
            batch = self._select_batch(call) if self._is_pending(call) else []
            taken_results = {member.result for member in batch}
            self._pending_calls = [other for other in self._pending_calls if other.result not in taken_results]
            self._condition.notify_all()
        if batch:
            self._run_batch(function, batch)
        return call.result.result()

    def _is_pending(self, call: _Call) -> bool:
        return any(other is call for other in self._pending_calls)

    def _select_batch(self, call: _Call) -> list[_Call]:
        """Returns a batch that starts with the pending `call`, or an empty list if it should wait for more calls."""
        matches = [other for other in self._pending_calls if other is not call and other.signature == call.signature]
        batch = [call, *matches][: self._batch_size]
        is_ready = len(batch) == self._batch_size or len(self._pending_calls) == self._thread_count
        return batch if is_ready else []

    def _run_batch(self, function: Callable[[PyTree], PyTree], batch: list[_Call]) -> None:
        padded_batch = batch + batch[:1] * (self._batch_size - len(batch))
        try:
            inputs = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(call.inputs for call in padded_batch))
            outputs = jax.device_get(function(inputs))
        except BaseException as error:  # Every thread of the batch raises it.
            for call in batch:
                call.result.set_exception(error)
        else:
            for index, call in enumerate(batch):
                call.result.set_result(jax.tree.map(lambda leaf, index=index: leaf[index : index + 1], outputs))


def call_in_batch(function: Callable[[PyTree], PyTree], key: Hashable, inputs: PyTree) -> PyTree:
    """Returns `function(inputs)`, computed together with other threads' calls if this one has joined a `CallBatcher`.

    Args:
        function: Maps a batch of inputs to a batch of outputs, each sample independently.
        key: Equal only for calls whose `function` is the same.
        inputs: A batch of size 1.
    """
    batcher = _active_batcher.get()
    return function(inputs) if batcher is None else batcher.call(function, key, inputs)


def map_in_batches[Item, Output](function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    """Returns `function` of each of `items`, computed on threads that share a `CallBatcher` if that is faster."""
    batch_size = min(get_max_batch_size(), len(items))
    if batch_size == 1 or _active_batcher.get():
        return list(map(function, items))
    batcher = CallBatcher(batch_size)
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def call_function(item: Item) -> Output:
        with jax.default_device(device), batcher.join():
            return function(item)

    with ThreadPoolExecutor(batch_size) as executor:
        return list(executor.map(call_function, items))


def get_max_batch_size() -> int:
    """Returns the sampler's batch size for the local devices. It is 1 on a CPU, where a batch is no faster."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return 1
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit", 0)
    return min(max(memory_bytes // DEVICE_BYTES_PER_SAMPLE, 1), MAX_BATCH_SIZE)
