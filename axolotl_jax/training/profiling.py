"""A JAX profiler trace of a window of training steps, and the peak memory of the devices."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from axolotl_jax.arrays import PyTree
from axolotl_jax.training.dashboards import TENSORBOARD_DIRECTORY_NAME


class ProfilerWindow:
    """Traces the steps from `window[0]` to `window[1]` inclusive in process 0, into the TensorBoard directory."""

    def __init__(self, window: tuple[int, int] | None, directory: Path) -> None:
        self._steps = range(window[0], window[1] + 1) if window and jax.process_index() == 0 else range(0)
        self._directory = directory / TENSORBOARD_DIRECTORY_NAME
        self._is_tracing = False

    @contextmanager
    def trace_step(self, step: int, get_state: Callable[[], PyTree]) -> Iterator[None]:
        """Annotates the block as `step`. At both ends of the window, it waits for the arrays of `get_state()`."""
        if step in self._steps and not self._is_tracing:
            jax.block_until_ready(get_state())
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing every Python call would slow down the loader's threads.
            jax.profiler.start_trace(self._directory, profiler_options=options)
            self._is_tracing = True
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if self._is_tracing and step + 1 not in self._steps:
            jax.block_until_ready(get_state())
            self.close()

    def close(self) -> None:
        """Writes the trace, if one is in progress."""
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()


def get_peak_memory_bytes() -> int:
    """Returns the peak memory in use on any local accelerator or, on a CPU, the peak resident size of this process."""
    device_stats = [stats for device in jax.local_devices() if (stats := device.memory_stats())]
    if device_stats:
        return max(stats["peak_bytes_in_use"] for stats in device_stats)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
