"""The dashboards to which a run sends its metrics: TensorBoard, and optionally Weights & Biases."""

from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image
from tensorboardX import SummaryWriter

from axolotl_jax.errors import InputError, require_extra
from axolotl_jax.training.config import TrainConfig

TENSORBOARD_DIRECTORY_NAME = "tensorboard"


class Dashboard(Protocol):
    """A destination of scalars and images. Pass your own to `train` as one of its `dashboards`."""

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Records the values of `scalars`, by tag, at `step`."""

    def write_image(self, step: int, tag: str, image: Image.Image) -> None:
        """Records `image` under `tag` at `step`."""

    def flush(self) -> None:
        """Makes the records so far durable. It is called before each checkpoint."""

    def close(self) -> None:
        """Flushes, and releases any resources."""


class TensorBoardDashboard(Dashboard):
    """Writes event files under the local `directory`, and hides the events after `start_step` of an earlier attempt."""

    def __init__(self, directory: Path, start_step: int) -> None:
        self._writer = SummaryWriter(
            str(directory / TENSORBOARD_DIRECTORY_NAME), purge_step=start_step + 1, flush_secs=10
        )

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def write_image(self, step: int, tag: str, image: Image.Image) -> None:
        self._writer.add_image(tag, np.asarray(image), step, dataformats="HWC")

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbDashboard(Dashboard):
    """Logs to the run `run_id` of `config.wandb_project`, with its files under the local `directory`.

    The client reads its other settings from its own environment variables, such as `WANDB_MODE` and `WANDB_ENTITY`.
    """

    def __init__(self, config: TrainConfig, directory: Path, run_name: str, run_id: str) -> None:
        with require_extra("wandb"):
            import wandb

        self._image_class = wandb.Image
        try:
            self._run = wandb.init(
                project=config.wandb_project, dir=directory, name=run_name, id=run_id, resume="allow"
            )
        except wandb.Error as error:
            raise InputError(f"Weights & Biases could not start: {error}") from error
        self._run.config.update(asdict(config), allow_val_change=True)
        # The client's own step counter cannot go back, as a run does when it resumes after SIGKILL.
        self._run.define_metric("*", step_metric="step")

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def write_image(self, step: int, tag: str, image: Image.Image) -> None:
        self._run.log({"step": step, tag: self._image_class(image)})

    def flush(self) -> None:
        """Does nothing: the client's service process writes each record as it arrives."""

    def close(self) -> None:
        self._run.finish()
