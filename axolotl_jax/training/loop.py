"""The training loop: one jitted step over a device mesh on any number of hosts, with automatic resumption."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import jax
from jax.sharding import Mesh
from tqdm import tqdm

from axolotl_jax.data_pipeline.loader import FieldSample, FlowSample, create_data_loader
from axolotl_jax.distributed import handle_preemption, run_on_primary_host
from axolotl_jax.errors import InputError, TrainingDivergedError
from axolotl_jax.filesystem import parse_path
from axolotl_jax.locks import lock_directory, lock_for_reading
from axolotl_jax.sharding import get_local_batch_indices, make_device_mesh, make_state_shardings, shard_batch
from axolotl_jax.training.checkpoints import CheckpointManager
from axolotl_jax.training.clock import TrainingClock
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.dashboards import Dashboard
from axolotl_jax.training.data import TrainingData
from axolotl_jax.training.metrics import MetricsAccumulator, MetricsWriter
from axolotl_jax.training.optimizer import compute_rate_factor
from axolotl_jax.training.planner import resolve_rematerialization
from axolotl_jax.training.preflight import check_extensions, check_param_patterns, check_shared_memory
from axolotl_jax.training.profiling import ProfilerWindow
from axolotl_jax.training.startup import StartingPoint, resume_run, start_branch, start_new_run
from axolotl_jax.training.state import get_state_shapes
from axolotl_jax.training.step import check_batch_size, jit_train_step
from axolotl_jax.training.validation import Validator
from axolotl_jax.training.workdir import Workdir
from axolotl_jax.weights.orbax_errors import demote_orbax_logs
from axolotl_jax.weights.run_directory import StepSelector

MAX_CONSECUTIVE_SKIPPED_STEPS = 50


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`. The field names are the keys of `axolotl train --json`."""

    resumed_from: int
    """Step of the restored checkpoint, or 0 for a new run."""
    step: int
    """Last completed step."""
    devices: int
    """Number of devices in the mesh."""
    loss: float | None = None
    """Mean loss over the last logging interval; None if nothing was logged, or every step of it was skipped."""
    stopped: bool = False
    """Whether SIGTERM ended the run before its last step."""


def train(
    config: TrainConfig,
    workdir: str | Path,
    resume_from: str | Path | None = None,
    step: StepSelector = None,
    dashboards: Sequence[Dashboard] = (),
) -> TrainResult:
    """Trains until `config.steps` or the end of the time budget. All inputs are validated before anything compiles.

    Args:
        config: The training config.
        workdir: The work directory, local or a `gs://` URL. If it has a checkpoint, the run resumes from the latest.
        resume_from: Another run's work directory, from which a new `workdir` takes its state and data position.
        step: The checkpoint of `resume_from`: a step number, "best", or None for the latest.
        dashboards: Additional destinations of the metrics, which process 0 writes to and closes.

    Raises:
        TrainingDivergedError: If `MAX_CONSECUTIVE_SKIPPED_STEPS` consecutive steps are not finite.
    """
    if step is not None and resume_from is None:
        raise InputError("requires `resume_from`; to go back to a step, branch into a new `workdir`", parameter="step")
    run = Workdir(parse_path(str(workdir)))
    parent = None if resume_from is None else Workdir(parse_path(str(resume_from)))
    mesh = make_device_mesh(config.replicas, config.fsdp, config.tensor)
    check_batch_size(config, mesh)
    check_shared_memory(config, mesh)
    check_extensions(config)
    data = TrainingData.from_config(config)
    with ExitStack() as exit_stack:
        run_on_primary_host(lambda: exit_stack.enter_context(lock_directory(run.directory)))
        exit_stack.enter_context(lock_for_reading(data.dataset.directory))
        if parent:
            run_on_primary_host(lambda: run.check_is_branch_of(parent, step) if run.list_steps() else None)
        latest_step = run_on_primary_host(lambda: run.prepare_resume(config, data))
        if latest_step >= config.steps:
            return TrainResult(resumed_from=latest_step, step=latest_step, devices=mesh.size)
        shapes = get_state_shapes(config)
        check_param_patterns(config, shapes.params)
        # Every host must compile the same program, whatever memory it has free.
        rematerialization = run_on_primary_host(lambda: resolve_rematerialization(config, shapes, mesh))
        exit_stack.enter_context(demote_orbax_logs())
        if latest_step:
            start = resume_run(run, latest_step, shapes, mesh)
        elif parent:
            start = start_branch(config, data, run, shapes, mesh, parent, step)
        else:
            start = start_new_run(config, data, run, shapes, mesh)

        # Entered before the checkpoint manager, so that a second SIGTERM cannot interrupt the final save.
        should_stop = exit_stack.enter_context(handle_preemption())
        metadata = run_on_primary_host(run.read_metadata)
        checkpoints = CheckpointManager(config, run.checkpoint_directory, metadata.get("kept_steps", []))
        exit_stack.enter_context(closing(checkpoints))
        if start.step > latest_step:  # A new branch must not depend on a checkpoint that its parent may delete.
            checkpoints.save_state(*start)
        writer = MetricsWriter(config, run.directory, start.step, metadata["id"], dashboards)
        exit_stack.enter_context(closing(writer))
        step_config = replace(config, rematerialization=rematerialization)
        return _TrainLoop(step_config, mesh, data, start, writer, checkpoints).run(should_stop)


class _TrainLoop:
    """The steps after `start`, with their logging, validation and checkpoints."""

    def __init__(
        self,
        config: TrainConfig,
        mesh: Mesh,
        data: TrainingData,
        start: StartingPoint,
        writer: MetricsWriter,
        checkpoints: CheckpointManager,
    ) -> None:
        self._config = config
        self._mesh = mesh
        self._data = data
        self._writer = writer
        self._checkpoints = checkpoints
        self._step = start.step
        self._state = start.state
        self._loss: float | None = None
        self._clock = TrainingClock(config.time_budget_seconds, start.log_state.get("training_seconds", 0.0))
        self._accumulator = MetricsAccumulator(config, start.log_state.get("pending", []))
        self._step_fn = jit_train_step(config, mesh, make_state_shardings(start.state, mesh))
        self._validator = Validator(config, data, mesh) if config.validate_every else None

    def run(self, should_stop: Callable[[int], bool]) -> TrainResult:
        """Trains until the run is finished, or until `should_stop(step)` is true."""
        config = self._config
        start_step = self._step
        # Validate before the first step, so that an error in validation does not first appear hours into the run.
        self._run_validation()
        if not self._is_finished:
            with create_data_loader(
                self._data.sampler,
                self._data.object_count,
                config.batch_size,
                get_local_batch_indices(config.batch_size, self._mesh),
                range(start_step, config.steps),
                config.seed,
                config.loader_workers,
            ) as batches:
                self._run_steps(batches, should_stop)
        return TrainResult(start_step, self._step, self._mesh.size, self._loss, stopped=not self._is_finished)

    @property
    def _is_finished(self) -> bool:
        return self._step == self._config.steps or self._clock.budget_fraction >= 1

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and (self._step % interval == 0 or self._is_finished)

    def _run_steps(self, batches: Iterator[FlowSample | FieldSample], should_stop: Callable[[int], bool]) -> None:
        config = self._config
        is_quiet = jax.process_index() > 0
        with (
            closing(ProfilerWindow(config.profile_steps, self._writer.local_directory)) as profiler,
            tqdm(
                desc=f"Training {config.stage}", initial=self._step, total=config.steps, unit="step", disable=is_quiet
            ) as progress_bar,
        ):
            for batch in self._accumulator.measure_input_wait(batches):
                with profiler.trace_step(self._step + 1, lambda: self._state):
                    self._take_step(batch)
                progress_bar.update()
                if self._is_due(config.log_every):
                    self._log_metrics()
                    progress_bar.set_postfix(loss=self._loss)
                if self._accumulator.consecutive_skip_count >= MAX_CONSECUTIVE_SKIPPED_STEPS:
                    raise TrainingDivergedError(
                        f"the loss or its gradient was not finite in {MAX_CONSECUTIVE_SKIPPED_STEPS} consecutive "
                        "steps; branch from an earlier `step` with `resume_from`"
                    )
                is_stopping = should_stop(self._step)
                # The score is stored with the checkpoint, but a preempted run has no time to compute it.
                f_score = self._run_validation() if self._is_due(config.validate_every) and not is_stopping else None
                intervals = (config.checkpoint_every, config.keep_every, config.validate_every)
                if is_stopping or any(map(self._is_due, intervals)):
                    self._save_checkpoint(f_score)
                if is_stopping or self._is_finished:
                    return

    def _take_step(self, batch: FlowSample | FieldSample) -> None:
        config = self._config
        rate_factor = compute_rate_factor(config.optimiser, config.steps, self._step, self._clock.budget_fraction)
        global_batch = shard_batch(batch, self._mesh, config.batch_size)
        self._step += 1
        self._state, metrics = self._step_fn(self._state, global_batch, self._step, rate_factor)
        self._accumulator.add_metrics(metrics)
        self._clock.record_step(self._step)

    def _log_metrics(self) -> None:
        metrics = self._accumulator.flush_metrics()
        self._writer.write_metrics(self._step, metrics)
        self._loss = metrics["loss"]
        self._checkpoints.check_for_errors()

    def _run_validation(self) -> float | None:
        """Logs a validation of the current state, and returns its F-score. Returns None if validation is disabled."""
        if not self._validator:
            return None
        with self._accumulator.pause_timer(), self._clock.pause():
            result = self._validator.evaluate_params(self._state.eval_params)
            if result:
                self._writer.write_validation(self._step, result.metrics, result.figure)
            return run_on_primary_host(lambda: result and result.metrics["f_score"])

    def _save_checkpoint(self, f_score: float | None) -> None:
        self._writer.flush()
        pending_metrics = list(self._accumulator.fetch_pending_metrics())
        log_state = {"pending": pending_metrics, "training_seconds": self._clock.elapsed_seconds}
        self._checkpoints.save_state(self._step, self._state, log_state, f_score)
