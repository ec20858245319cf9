"""Timing and Markdown output for benchmarks. Compared functions are interleaved, so both see the same machine load."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

type Workload = Callable[[], Any]


class TimingComparison(NamedTuple):
    """The timings of this project's implementation and of a peer library's.

    Attributes:
        times: The seconds of each repetition: this project in column 0, and the peer in column 1.
        results: The return values of the two first calls, in the same order.
        compile_seconds: The time by which this project's first call exceeded its median.
    """

    times: Float[np.ndarray, "repeats 2"]
    results: tuple[Any, Any]
    compile_seconds: float

    def scale_times(self, factors: float | tuple[float, float]) -> TimingComparison:
        """Returns a copy with `times` multiplied by `factors`: one for both columns, or one for each."""
        return self._replace(times=self.times * factors)


def time_call(function: Workload) -> tuple[float, Any]:
    """Calls `function` and blocks until its arrays are ready. Returns the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start_time, result


def measure_seconds(function: Workload) -> float:
    """Returns the elapsed seconds of one call of `function`."""
    elapsed_seconds, _ = time_call(function)
    return elapsed_seconds


def compare_timings(function: Workload, peer_function: Workload, repeat_count: int = 5) -> TimingComparison:
    """Returns the timings of `repeat_count` alternating calls of `function` and `peer_function`, after a warmup."""
    first_call_seconds, result = time_call(function)
    peer_result = peer_function()
    times = np.array([(measure_seconds(function), measure_seconds(peer_function)) for _ in range(repeat_count)])
    compile_seconds = max(first_call_seconds - float(np.median(times[:, 0])), 0)
    return TimingComparison(times, (result, peer_result), compile_seconds)


def format_duration(seconds: float) -> str:
    """Returns `seconds` as text in milliseconds or seconds, with at least three significant digits."""
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 999:
        return f"{seconds:.3g} s"
    return f"{seconds:,.0f} s"


def print_table_header(*headings: str) -> None:
    """Prints the header of a Markdown table with the given `headings`."""
    print_table_row(*headings)
    print("|---" * len(headings) + "|", flush=True)


def print_table_row(*cells: object) -> None:
    """Prints `cells` as one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_comparison(
    workload_name: str, peer_name: str, comparison: TimingComparison, target_speedup: float | None
) -> None:
    """Prints a table row: the median times of `comparison`, the speedup with its range, and `target_speedup`."""
    median_seconds, peer_median_seconds = np.median(comparison.times, 0)
    speedup = peer_median_seconds / median_seconds
    speedups = comparison.times[:, 1] / comparison.times[:, 0]
    speedup_text = f"{speedup:.1f}×"
    if len(speedups) > 1:
        speedup_text += f" ({speedups.min():.1f} to {speedups.max():.1f})"
    target_text = ""
    if target_speedup:
        target_text = f"{target_speedup:g}× {'met' if speedup >= target_speedup else '**missed**'}"
    print_table_row(
        workload_name,
        peer_name,
        format_duration(median_seconds),
        format_duration(peer_median_seconds),
        speedup_text,
        target_text,
        f"{comparison.compile_seconds:.1f} s",
    )
