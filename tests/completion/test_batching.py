import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from axolotl_jax.completion.batching import CallBatcher, call_in_batch


def run_threads(batcher, functions):
    """Returns the future of each of `functions`, which all join `batcher` before any starts."""
    barrier = threading.Barrier(len(functions))

    def call_function(function):
        with batcher.join():
            barrier.wait()
            return function()

    with ThreadPoolExecutor(len(functions)) as executor:
        return [executor.submit(call_function, function) for function in functions]


def test_call_batcher_merges_equal_signatures_and_pads():
    batch_shapes = []

    def double(batch):
        batch_shapes.append(batch.shape)
        return 2 * batch

    inputs = [np.full((1, width), index) for index, width in enumerate([2, 2, 2, 2, 5])]
    functions = [lambda values=values: call_in_batch(double, "double", values) for values in inputs]
    futures = run_threads(CallBatcher(3), [*functions, lambda: None])
    for future, values in zip(futures, inputs, strict=False):
        np.testing.assert_array_equal(future.result(), 2 * values)
    assert sorted(batch_shapes) == [(3, 2), (3, 2), (3, 5)]


def test_call_batcher_separates_keys():
    functions = [lambda key=key: call_in_batch(lambda batch: key * batch, key, np.ones(1)) for key in (2, 3, 2, 3, 2)]
    assert [future.result().item() for future in run_threads(CallBatcher(2), functions)] == [2, 3, 2, 3, 2]


def test_call_batcher_raises_in_every_thread():
    def raise_error(batch):
        raise MemoryError

    for future in run_threads(CallBatcher(2), [lambda: call_in_batch(raise_error, "key", np.ones(1))] * 2):
        with pytest.raises(MemoryError):
            future.result()
