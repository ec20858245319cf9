"""Training metrics: their aggregation over steps, and their output as JSON Lines and to dashboards."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from axolotl_jax.filesystem import is_gcs_path, write_file_atomically
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.cost_model import estimate_training_flops
from axolotl_jax.training.dashboards import Dashboard, TensorBoardDashboard, WandbDashboard
from axolotl_jax.training.losses import Metrics
from axolotl_jax.training.planner import get_peak_flops
from axolotl_jax.training.profiling import get_peak_memory_bytes
from axolotl_jax.weights.orbax_errors import wrap_write_errors

METRICS_FILE_NAME = "metrics.jsonl"
VALIDATION_FILE_NAME = "validation.jsonl"
UPLOAD_INTERVAL_SECONDS = 60


class MetricsAccumulator:
    """Averages the metrics of the steps in a logging interval, and measures their throughput.

    Args:
        config: The training config.
        pending_metrics: The per-step metrics since the last log record, as restored from a checkpoint.
    """

    def __init__(self, config: TrainConfig, pending_metrics: list[dict[str, float]]) -> None:
        self._config = config
        self._peak_flops = get_peak_flops()
        self._pending_metrics = list(pending_metrics)
        self._in_flight_metrics: Metrics | None = None
        self.consecutive_skip_count = 0
        self._reset_timer()

    def measure_input_wait[Batch](self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields `batches`, and records the time spent waiting for each."""
        wait_start_time = time.monotonic()
        for batch in batches:
            self._input_wait_seconds += time.monotonic() - wait_start_time
            yield batch
            wait_start_time = time.monotonic()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Excludes the duration of the `with` block from the throughput."""
        self.fetch_pending_metrics()
        pause_start_time = time.monotonic()
        yield
        self._start_time += time.monotonic() - pause_start_time

    def add_metrics(self, metrics: Metrics) -> None:
        """Adds the `metrics` of a step that was just dispatched.

        Blocks on the previous step only, so that the host is one step ahead and the devices are never idle.
        """
        self.fetch_pending_metrics()
        self._in_flight_metrics = metrics
        self._step_count += 1

    def fetch_pending_metrics(self) -> list[dict[str, float]]:
        """Blocks on the step in flight, and returns the per-step metrics since the last `flush_metrics`."""
        if self._in_flight_metrics:
            metrics = {name: float(value) for name, value in jax.device_get(self._in_flight_metrics).items()}
            self._in_flight_metrics = None
            self._pending_metrics.append(metrics)
            self.consecutive_skip_count = 0 if _is_finite(metrics) else self.consecutive_skip_count + 1
        return self._pending_metrics

    def flush_metrics(self) -> dict[str, Any]:
        """Returns the log record of the current interval, and starts the next interval.

        The record has the throughput, and the mean of each metric over the steps that were not skipped. Its `loss` is
        None if every step was skipped. `model_flops_use` is the model FLOPs utilization (MFU).
        """
        finite_steps = list(filter(_is_finite, self.fetch_pending_metrics()))
        record: dict[str, Any] = {"loss": None}
        if finite_steps:
            for name in finite_steps[-1]:
                record[name] = float(np.mean([metrics[name] for metrics in finite_steps if name in metrics]))
        elapsed_seconds = time.monotonic() - self._start_time
        samples_per_second = self._step_count * self._config.batch_size / elapsed_seconds
        flops_per_sample = estimate_training_flops(self._config, record.get("views", 0))
        record |= {
            "skipped_steps": len(self._pending_metrics) - len(finite_steps),
            "samples_per_second": samples_per_second,
            "model_flops_use": samples_per_second * flops_per_sample / self._peak_flops,
            "input_wait": self._input_wait_seconds / elapsed_seconds,
            "peak_memory_bytes": get_peak_memory_bytes(),
        }
        self._pending_metrics = []
        self._reset_timer()
        return record

    def _reset_timer(self) -> None:
        self._start_time = time.monotonic()
        self._step_count = 0
        self._input_wait_seconds = 0.0


class MetricsWriter:
    """Writes `metrics.jsonl`, `validation.jsonl`, `validation.png` and the dashboards, in process 0 only.

    Args:
        config: The training config.
        directory: The work directory, local or on Cloud Storage.
        start_step: The step from which the run resumes. Later records, which a killed run wrote after its last
            checkpoint, are deleted.
        run_id: Identifies the run to Weights & Biases, across resumptions.
        extra_dashboards: Dashboards in addition to those that `config` selects.
    """

    def __init__(
        self, config: TrainConfig, directory: Path, start_step: int, run_id: str, extra_dashboards: Sequence[Dashboard]
    ) -> None:
        self._directory = directory
        self.local_directory = directory
        self._dashboards: list[Dashboard] = []
        self._last_upload_time = time.monotonic()
        if jax.process_index() > 0:
            return
        if is_gcs_path(directory):
            # Cloud Storage objects cannot be appended to, so the logs are written locally and uploaded periodically.
            self._temporary_directory = tempfile.TemporaryDirectory(prefix="axolotl-")
            self._upload_executor = ThreadPoolExecutor(1)
            self.local_directory = Path(self._temporary_directory.name, "logs")
        self._truncate_log(METRICS_FILE_NAME, start_step)
        # A run validates when it starts, so the validation record of `start_step` is about to be written again.
        self._truncate_log(VALIDATION_FILE_NAME, start_step - 1)
        self._dashboards = [TensorBoardDashboard(self.local_directory, start_step), *extra_dashboards]
        if config.wandb_project:
            wandb_directory = self.local_directory.parent if is_gcs_path(directory) else directory
            self._dashboards.append(WandbDashboard(config, wandb_directory, directory.resolve().name, run_id))

    def write_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Logs the training `metrics` of the interval that ends at `step`."""
        if self._dashboards:
            self._append_record(METRICS_FILE_NAME, "", step, metrics)

    def write_validation(self, step: int, metrics: dict[str, Any], figure: Image.Image) -> None:
        """Logs the validation `metrics` at `step` and their `figure`. Scores of training objects get their own tags."""
        tag_prefix = "validation/" if metrics["split"] == "validation" else "train_objects/"
        for dashboard in self._dashboards:
            dashboard.write_image(step, f"{tag_prefix}samples", figure)
        figure_path = self._directory / "validation.png"
        with wrap_write_errors(figure_path), write_file_atomically(figure_path) as temporary_path:
            figure.save(temporary_path)
        self._append_record(VALIDATION_FILE_NAME, tag_prefix, step, metrics)

    def flush(self) -> None:
        """Flushes and uploads the logs. Call it before each checkpoint, so that no checkpoint is ahead of the logs."""
        for dashboard in self._dashboards:
            dashboard.flush()
        self._wait_for_upload()

    def close(self) -> None:
        """Closes the dashboards, and uploads the logs."""
        for dashboard in self._dashboards:
            dashboard.close()
        self._wait_for_upload()

    def _wait_for_upload(self) -> None:
        if self._dashboards and is_gcs_path(self._directory):
            self._upload_executor.submit(self._upload_logs).result()

    def _truncate_log(self, file_name: str, max_step: int) -> None:
        """Writes the complete records of the log `file_name`, up to `max_step`, to the local directory."""
        path = self._directory / file_name
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        retained_lines = [line for line in lines if _is_complete_line(line) and json.loads(line)["step"] <= max_step]
        with write_file_atomically(self.local_directory / file_name) as temporary_path:
            temporary_path.write_text("".join(retained_lines))

    def _append_record(self, file_name: str, tag_prefix: str, step: int, metrics: dict[str, Any]) -> None:
        line = json.dumps({"step": step, **metrics}, allow_nan=False)
        with wrap_write_errors(self._directory / file_name), (self.local_directory / file_name).open("a") as file:
            file.write(f"{line}\n")
        scalars = {tag_prefix + name: value for name, value in metrics.items() if isinstance(value, int | float)}
        for dashboard in self._dashboards:
            dashboard.write_scalars(step, scalars)
        if is_gcs_path(self._directory) and time.monotonic() - self._last_upload_time > UPLOAD_INTERVAL_SECONDS:
            self._last_upload_time = time.monotonic()
            # Best effort: training does not wait for this upload, and ignores its errors.
            self._upload_executor.submit(self._upload_logs)

    def _upload_logs(self) -> None:
        for path in self.local_directory.rglob("*"):
            if path.is_file():
                relative_path = path.relative_to(self.local_directory).as_posix()
                (self._directory / relative_path).write_bytes(path.read_bytes())


def _is_finite(metrics: dict[str, float]) -> bool:
    return bool(np.isfinite(list(metrics.values())).all())


def _is_complete_line(line: str) -> bool:
    """Returns False for a line that SIGKILL truncated, or that a machine crash filled with null bytes."""
    return line.endswith("}\n") and "\0" not in line
