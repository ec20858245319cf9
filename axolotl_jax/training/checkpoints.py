"""Asynchronous Orbax checkpoints, which restore onto any device mesh.

The step of a checkpoint also determines the position of the data loader: see `data_pipeline.loader`.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.sharding import Mesh
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, BestN, CustomSteps, EveryNSteps, LatestN

from axolotl_jax.arrays import PyTree
from axolotl_jax.errors import wrap_read_errors
from axolotl_jax.sharding import make_state_shardings
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.state import TrainState
from axolotl_jax.weights.checkpoint_integrity import list_steps
from axolotl_jax.weights.orbax_errors import wrap_write_errors

QUARANTINE_DIRECTORY_NAME = "damaged-checkpoints"


class CheckpointManager:
    """Saves a `TrainState` in `directory`.

    It retains the latest `config.checkpoints_kept` checkpoints, the one with the best validation score, those at
    multiples of `config.keep_every`, and those at `kept_steps`.
    """

    def __init__(self, config: TrainConfig, directory: Path, kept_steps: Sequence[int]) -> None:
        policies = [
            LatestN(config.checkpoints_kept),
            BestN(get_metric_fn=_get_score, n=1, keep_checkpoints_without_metrics=False),
            CustomSteps(kept_steps),
        ]
        if config.keep_every:
            policies.append(EveryNSteps(config.keep_every))
        # Orbax signals asynchronous directory creation under a per-process counter of saves. Weight conversion
        # increments that counter in one process only, and the shards of the other processes would then be lost.
        async_options = ocp.AsyncOptions(create_directories_asynchronously=False)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=AnyPreservationPolicy(policies),
            best_fn=_get_score,  # Without it, Orbax does not store the scores.
            cleanup_tmp_directories=True,
            async_options=async_options,
        )
        self._directory = directory
        self._manager = ocp.CheckpointManager(str(directory.resolve()), options=options)

    def save_state(self, step: int, state: TrainState, log_state: dict[str, Any], f_score: float | None = None) -> None:
        """Starts to save `state`, the JSON item `log_state` and the validation score, if there is one.

        Returns once the arrays are copied to the host.
        """
        items = {name: ocp.args.StandardSave(tree) for name, tree in _get_checkpoint_items(state).items()}
        args = ocp.args.Composite(**items, log=ocp.args.JsonSave(log_state))
        with wrap_write_errors(self._directory):
            self._manager.save(step, args=args, metrics={"f_score": f_score}, force=True)

    def check_for_errors(self) -> None:
        """Raises the error of a background save, if one has failed."""
        with wrap_write_errors(self._directory):
            self._manager.check_for_errors()

    def close(self) -> None:
        """Blocks until the last save is committed."""
        with wrap_write_errors(self._directory):
            self._manager.close()


def restore_checkpoint(step_directory: Path, shapes: TrainState, mesh: Mesh) -> tuple[TrainState, dict[str, Any]]:
    """Returns `(state, log_state)` as saved in `step_directory`. The arrays have `shapes`, sharded over `mesh`."""
    shardings = make_state_shardings(shapes, mesh)
    target = jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, shardings)
    items = {name: ocp.args.StandardRestore(tree) for name, tree in _get_checkpoint_items(target).items()}
    args = ocp.args.Composite(**items, log=ocp.args.JsonRestore())
    with (
        wrap_read_errors(step_directory, "a checkpoint"),
        ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer,
    ):
        restored = checkpointer.restore(str(step_directory.resolve()), args=args)
    return target._replace(**{name: restored[name] for name in items}), restored["log"]


def quarantine_corrupt_checkpoints(directory: Path, latest_valid_step: int) -> None:
    """Moves the checkpoints after `latest_valid_step` out of `directory`, so that those steps can be saved again."""
    quarantine_directory = directory.with_name(QUARANTINE_DIRECTORY_NAME)
    for step in list_steps(directory):
        if step > latest_valid_step:
            quarantine_directory.mkdir(exist_ok=True)
            (directory / str(step)).rename(quarantine_directory / f"{step}-{time.time():.0f}")


def _get_checkpoint_items(state: TrainState) -> dict[str, PyTree]:
    return {name: tree for name, tree in state._asdict().items() if tree is not None}


def _get_score(metrics: dict[str, float | None]) -> float:
    """Returns the validation F-score of a checkpoint, or a value below every score if it was not validated."""
    return -1.0 if metrics["f_score"] is None else metrics["f_score"]
