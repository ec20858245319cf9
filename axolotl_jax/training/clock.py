"""The training time of a run, which `TrainConfig.time_budget_seconds` limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from axolotl_jax.distributed import PREEMPTION_CHECK_INTERVAL, run_on_primary_host


class TrainingClock:
    """Measures training time across resumptions. It excludes startup, compilation and validation.

    Args:
        budget_seconds: The time budget of the run, or None if it has none.
        elapsed_seconds: The training time that the restored checkpoint records, or 0 for a new run.
    """

    def __init__(self, budget_seconds: float | None, elapsed_seconds: float) -> None:
        self._budget_seconds = budget_seconds
        self._last_step_time: float | None = None
        self.elapsed_seconds = elapsed_seconds
        self.budget_fraction = self._compute_budget_fraction()
        """The fraction of the budget that is used, or 0 without a budget. It is equal in every process."""

    def record_step(self, step: int) -> None:
        """Adds the time since the previous call. Every process must call it after each step."""
        now = time.monotonic()
        if self._last_step_time is not None:
            self.elapsed_seconds += now - self._last_step_time
        self._last_step_time = now
        # A broadcast blocks on the devices, so it runs only at the steps at which the check for SIGTERM does.
        if self._budget_seconds and (jax.process_count() == 1 or step % PREEMPTION_CHECK_INTERVAL == 0):
            self.elapsed_seconds = run_on_primary_host(lambda: self.elapsed_seconds)
            self.budget_fraction = self._compute_budget_fraction()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Excludes the duration of the `with` block from the training time."""
        pause_start_time = time.monotonic()
        yield
        if self._last_step_time is not None:
            self._last_step_time += time.monotonic() - pause_start_time

    def _compute_budget_fraction(self) -> float:
        return self.elapsed_seconds / self._budget_seconds if self._budget_seconds else 0.0
