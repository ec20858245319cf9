"""Reads the work directory of a training run: its checkpoint steps, and the model at any of them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from axolotl_jax.arrays import merge_params
from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.filesystem import read_versioned_json
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.lora import merge_lora_params
from axolotl_jax.schema import parse_dataclass
from axolotl_jax.weights.checkpoint_integrity import find_latest_valid_step, is_valid_checkpoint, list_steps
from axolotl_jax.weights.model_directory import RUN_FILE_NAME, License, Weights, read_param_tree, read_weights

RUN_FORMAT_VERSION = 2
FINE_TUNING_NOTICE = "These weights were changed by further training. Their provenance lists its stages."

# A step number, the step with the highest validation score, or None for the latest step.
type StepSelector = int | Literal["best"] | None


@dataclass(frozen=True)
class RunDirectory:
    """The files of the run in `directory`, which is local or on Cloud Storage."""

    directory: Path

    @property
    def run_path(self) -> Path:
        """The path of `run.json`, which holds the config, the identity of the data and the initial model's license."""
        return self.directory / RUN_FILE_NAME

    @property
    def checkpoint_directory(self) -> Path:
        """The directory that has one subdirectory for each saved step."""
        return self.directory / "checkpoints"

    @property
    def autoencoder_directory(self) -> Path:
        """The model directory of the VAE that encoded the training latents."""
        return self.directory / "autoencoder"

    def read_metadata(self) -> dict[str, Any]:
        """Returns the content of `run.json`."""
        if not self.run_path.exists():
            reason = f"not the work directory of a training run; it has no {RUN_FILE_NAME}"
            raise InputError(reason, path=self.directory)
        metadata = read_versioned_json(self.run_path, RUN_FORMAT_VERSION)
        missing_keys = {"config", "data", "started_from"} - metadata.keys()
        if missing_keys:
            raise InputError(f"has no key '{min(missing_keys)}'", path=self.run_path)
        return metadata

    def list_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in ascending order."""
        return list_steps(self.checkpoint_directory)

    def find_latest_step(self) -> int:
        """Returns the latest step whose checkpoint is intact, or 0 if there is no checkpoint."""
        return find_latest_valid_step(self.checkpoint_directory, self._list_item_names())

    def select_step(self, selector: StepSelector) -> int:
        """Returns the step that `selector` denotes, or raises `InputError` unless it has an intact checkpoint."""
        item_names = self._list_item_names()
        steps = self.list_steps()
        if not steps:
            raise InputError("the run has no checkpoint yet", path=self.directory)
        if selector is None:
            return self.find_latest_step()
        step = self._find_best_step() if selector == "best" else selector
        if step not in steps:
            reason = f"step {step} was not kept; the kept steps are {', '.join(map(str, steps))}"
            raise InputError(reason, path=self.directory)
        if not is_valid_checkpoint(self.checkpoint_directory / str(step), item_names):
            raise InputError(f"the checkpoint of step {step} is corrupt", path=self.directory)
        return step

    def _list_item_names(self) -> list[str]:
        has_ema = self.read_metadata()["config"].get("ema_decay")
        return ["params", "optimiser", "average"] if has_ema else ["params", "optimiser"]

    def _find_best_step(self) -> int:
        scored_steps = []
        for step in self.list_steps():
            path = self.checkpoint_directory / str(step) / "metrics" / "metrics"
            if path.exists():
                with wrap_read_errors(path, "JSON"):
                    f_score = json.loads(path.read_bytes())["f_score"]
                if f_score is not None:
                    scored_steps.append((f_score, step))
        if not scored_steps:
            raise InputError("has no best step, because no checkpoint has a validation score", path=self.directory)
        return max(scored_steps)[1]


def parse_step_selector(text: str) -> StepSelector:
    """Returns `text`, which is a step number or "best", as a `StepSelector`."""
    if text == "best":
        return "best"
    if not text.isdecimal():
        raise InputError(f"a step must be a number or 'best', got {text!r}")
    return int(text)


def export_weights(directory: Path, use_ema: bool = True, step: StepSelector = None) -> Weights:
    """Reads the model of one checkpoint of a run.

    Args:
        directory: The work directory of the run.
        use_ema: Whether to take the EMA of the parameters, if the run has one, instead of their last values.
        step: The checkpoint to read. The default is the latest intact one.

    Returns:
        The weights on the host, with any LoRA adapters merged into their kernels. A flow model includes the VAE that
        encoded its training data. The license combines the run's own with those of the initial models and the VAE.
    """
    run = RunDirectory(directory)
    step = run.select_step(step)
    metadata = run.read_metadata()
    config = metadata["config"]
    with attribute_errors_to(run.run_path):
        model_config = parse_dataclass(ModelConfig, config["model"])
    step_directory = run.checkpoint_directory / str(step)
    with wrap_read_errors(step_directory, "a checkpoint"):
        params = read_param_tree(step_directory / "params")
        if use_ema and config.get("ema_decay"):
            params = merge_params(params, read_param_tree(step_directory / "average"))

    started_from = metadata["started_from"]
    provenance = {
        "stage": config["stage"],
        "steps": step,
        "batch_size": config["batch_size"],
        "objects": metadata["data"]["object_count"],
        "started_from": started_from["provenance"] if started_from else None,
    }
    parents = metadata.get("parents", [])
    if parents:
        provenance["branched_at_steps"] = [parent["step"] for parent in parents]
    license_names = [source["licence"] for source in (config, *parents) if source["licence"]]
    combined_license = License() + License(tuple(license_names))
    if started_from:
        combined_license += parse_dataclass(License, started_from["licence"]) + License(notices=(FINE_TUNING_NOTICE,))
    if config["stage"] == "flow":
        autoencoder = read_weights(run.autoencoder_directory, "vae")
        params = params | autoencoder.params
        provenance["autoencoder"] = autoencoder.provenance
        combined_license += autoencoder.license
    return Weights(model_config, merge_lora_params(params), combined_license, provenance)
