"""Distributes the objects of a test set over every device of every host, several objects at a time.

Each object runs on its own thread, and an accelerator's threads go through the sampler in batches. A device has threads
for two batches, so that it is busy while the host renders or extracts meshes.
"""

import itertools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
from tqdm import tqdm

from axolotl_jax.completion.batching import CallBatcher, get_max_batch_size
from axolotl_jax.eval.datasets import EvalObject

BATCHES_PER_DEVICE = 2


def map_over_devices(
    function: Callable[[EvalObject], None], eval_objects: Sequence[EvalObject], batch_size: int, progress_label: str
) -> None:
    """Calls `function` on this host's shard of `eval_objects`, each call with a local device as JAX's default.

    Args:
        function: Called once for each object, on a worker thread. Its first exception cancels the pending calls.
        eval_objects: All objects, in the same order on every host.
        batch_size: The number of concurrent calls; 0 means `BATCHES_PER_DEVICE` sampler batches on each local device.
        progress_label: The description of the progress bar.
    """
    devices = jax.local_devices()
    local_objects = eval_objects[jax.process_index() :: jax.process_count()]
    thread_count = batch_size or BATCHES_PER_DEVICE * get_max_batch_size() * len(devices)
    sampler_batch_size = min(get_max_batch_size(), -(-thread_count // len(devices)))
    batchers = {device: CallBatcher(sampler_batch_size) for device in devices}
    available_devices: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in itertools.islice(itertools.cycle(devices), thread_count):
        available_devices.put(device)

    def call_on_device(eval_object: EvalObject) -> None:
        device = available_devices.get()
        try:
            with jax.default_device(device), batchers[device].join():
                function(eval_object)
        finally:
            available_devices.put(device)

    executor = ThreadPoolExecutor(thread_count)
    try:
        futures = [executor.submit(call_on_device, eval_object) for eval_object in local_objects]
        hide_progress = not local_objects or jax.process_index() > 0
        for future in tqdm(as_completed(futures), progress_label, len(futures), unit="mesh", disable=hide_progress):
            future.result()
    finally:
        executor.shutdown(cancel_futures=True)
