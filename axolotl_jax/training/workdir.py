"""Writes the work directory of a run, and checks that a config may resume a run or branch from it."""

import tempfile
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from axolotl_jax.errors import InputError, attribute_errors_to
from axolotl_jax.filesystem import copy_directory, write_json
from axolotl_jax.schema import diff_fields, parse_dataclass
from axolotl_jax.training.checkpoints import quarantine_corrupt_checkpoints
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.data import TrainingData
from axolotl_jax.training.metrics import METRICS_FILE_NAME
from axolotl_jax.weights.model_directory import MODEL_OUTPUT_TYPE, RUN_FILE_NAME, Weights, write_model_files
from axolotl_jax.weights.orbax_errors import wrap_write_errors
from axolotl_jax.weights.run_directory import RUN_FORMAT_VERSION, RunDirectory, StepSelector

# The config fields, with their subfields, that may change when a run resumes. Any other change defines a new run.
RESUMABLE_FIELDS = (
    "steps", "time_budget_seconds", "dataset", "prepare", "autoencoder", "random_encoders", "licence",
    "replicas", "fsdp", "tensor", "micro_batch", "rematerialization", "loader_workers",
    "checkpoint_every", "checkpoints_kept", "keep_every", "log_every", "validate_every", "validation_objects",
    "wandb_project", "profile_steps", "model.sampling", "model.conditioner.full_precision",
)  # fmt: skip
# The fields that define the parameters and their meaning. A branch may change any other field.
ARCHITECTURE_FIELDS = ("stage", "adapter_rank", "model.vae", "model.dit", "model.conditioner", "model.flow.prediction")
NON_ARCHITECTURE_FIELDS = ("model.conditioner.frozen_encoders", "model.conditioner.full_precision")


@dataclass(frozen=True)
class Workdir(RunDirectory):
    """A `RunDirectory` that training writes to."""

    def read_config(self) -> TrainConfig:
        """Returns the config with which the run was last started."""
        with attribute_errors_to(self.run_path):
            return parse_dataclass(TrainConfig, self.read_metadata()["config"])

    def prepare_resume(self, config: TrainConfig, data: TrainingData) -> int:
        """Returns the step from which to resume, or 0 if there is no checkpoint.

        If there is one, this also quarantines later corrupt checkpoints and writes `config` to `run.json`.

        Raises:
            InputError: If the directory holds a run whose config or data are incompatible, or conflicting files.
        """
        if not self.run_path.exists():
            for path in (self.checkpoint_directory, self.directory / METRICS_FILE_NAME, self.autoencoder_directory):
                if path.exists():
                    reason = f"contains {path.name} but no {RUN_FILE_NAME}; use a new `workdir`"
                    raise InputError(reason, path=self.directory)
            return 0
        metadata = self.read_metadata()
        stored_config = self.read_config()
        step = self.find_latest_step()
        if step == 0:
            return 0
        changes = [name for name in _diff_configs(stored_config, config) if not _is_within(name, RESUMABLE_FIELDS)]
        changes += [f"the {name}" for name in diff_fields(metadata["data"], data.identity)]
        if changes:
            raise InputError(
                f"contains a run that differs in {', '.join(changes)}; "
                "use a new `workdir`, with `resume_from` to branch from this run",
                path=self.directory,
            )
        quarantine_corrupt_checkpoints(self.checkpoint_directory, step)
        # A later change of `keep_every` must not release the checkpoints that the stored value has kept.
        interval = stored_config.keep_every
        kept_steps = {saved_step for saved_step in self.list_steps() if interval and saved_step % interval == 0}
        metadata["kept_steps"] = sorted(kept_steps.union(metadata.get("kept_steps", ())))
        self._write_metadata(config, data, metadata)
        return step

    def select_branch_step(self, config: TrainConfig, data: TrainingData, selector: StepSelector) -> int:
        """Returns the step of this run from which `config` branches, or raises `InputError` if it cannot."""
        step = self.select_step(selector)
        changes = [
            name
            for name in _diff_configs(self.read_config(), config)
            if _is_within(name, ARCHITECTURE_FIELDS) and name not in NON_ARCHITECTURE_FIELDS
        ]
        if self.read_metadata()["data"].get("encoder") != data.encoder_fingerprint:
            changes.append("the autoencoder")
        if changes:
            reason = f"a branch needs the same architecture, but this config differs in {', '.join(changes)}"
            raise InputError(reason, path=self.directory)
        if step >= config.steps:
            raise InputError(f"steps={config.steps} leaves nothing to train after step {step} of {self.directory}")
        return step

    def check_is_branch_of(self, parent: Workdir, selector: StepSelector) -> None:
        """Raises `InputError` unless this run branched from `parent`, and at step `selector` if that is a number."""
        parents = self.read_metadata().get("parents")
        is_same_run = parents and parents[-1]["directory"] == str(parent.directory.resolve())
        if not (parents and is_same_run and selector in (None, "best", parents[-1]["step"])):
            reason = f"contains a run that is not this branch of {parent.directory}; use a new `workdir`"
            raise InputError(reason, path=self.directory)

    def initialize_run(self, config: TrainConfig, data: TrainingData, pretrained: Weights | None) -> None:
        """Writes `run.json` for a new run that starts from `pretrained`, and copies the VAE of `data`, if any."""
        started_from = None
        if pretrained:
            started_from = {"licence": asdict(pretrained.license), "provenance": pretrained.provenance}
        self._write_metadata(config, data, {"started_from": started_from})
        self._write_autoencoder(data)

    def initialize_branch(self, config: TrainConfig, data: TrainingData, parent: Workdir, step: int) -> None:
        """Like `initialize_run`, for a run that continues from `step` of `parent` and inherits its licenses."""
        parent_metadata = parent.read_metadata()
        origin = {
            "directory": str(parent.directory.resolve()),
            "step": step,
            "licence": parent_metadata["config"]["licence"],
        }
        parents = [*parent_metadata.get("parents", ()), origin]
        self._write_metadata(config, data, {"started_from": parent_metadata["started_from"], "parents": parents})
        self._write_autoencoder(data)

    def _write_autoencoder(self, data: TrainingData) -> None:
        if data.autoencoder:
            with tempfile.TemporaryDirectory(prefix="axolotl-") as name, wrap_write_errors(self.autoencoder_directory):
                write_model_files(Path(name), data.autoencoder)
                copy_directory(Path(name), self.autoencoder_directory, MODEL_OUTPUT_TYPE)

    def _write_metadata(self, config: TrainConfig, data: TrainingData, metadata: dict[str, Any]) -> None:
        current_fields = {"format_version": RUN_FORMAT_VERSION, "config": asdict(config), "data": data.identity}
        with wrap_write_errors(self.run_path):
            write_json(self.run_path, {"id": uuid.uuid4().hex} | metadata | current_fields)


def _diff_configs(first: TrainConfig, second: TrainConfig) -> list[str]:
    return diff_fields(asdict(first), asdict(second))


def _is_within(field_name: str, parent_names: tuple[str, ...]) -> bool:
    return any(field_name == name or field_name.startswith(f"{name}.") for name in parent_names)
