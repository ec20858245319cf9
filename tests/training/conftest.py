"""The runs that several test files share."""

import pytest

from axolotl_jax.cli import main
from axolotl_jax.training import loop
from axolotl_jax.training.step import jit_train_step
from tests.training.runs import make_train_argv

# Config fields that only the loop around the train step reads.
LOOP_FIELDS = (
    "dataset",
    "initial_model",
    "steps",
    "checkpoint_every",
    "keep_every",
    "validate_every",
    "validation_objects",
)


@pytest.fixture(scope="session")
def uninterrupted_run(dataset_directory, tmp_path_factory):
    """The work directory of a six-step run, with checkpoints at steps 3 and 6."""
    workdir = tmp_path_factory.mktemp("uninterrupted_run")
    assert main(make_train_argv(dataset_directory, workdir, "validate_every=6")) == 0
    return workdir


@pytest.fixture(scope="session")
def base_model_directory(uninterrupted_run, tmp_path_factory):
    """The model exported from `uninterrupted_run`."""
    directory = tmp_path_factory.mktemp("base") / "model"
    assert main(["export", str(uninterrupted_run), "-o", str(directory)]) == 0
    return directory


@pytest.fixture(scope="session")
def jitted_steps():
    return {}


@pytest.fixture(autouse=True)
def reuse_jitted_steps(jitted_steps, monkeypatch):
    """Makes the runs of a test reuse the train step of an earlier run with the same computation, and not trace it."""

    def get_jitted_step(config, mesh, shardings):
        key = repr((mesh, {name: value for name, value in vars(config).items() if name not in LOOP_FIELDS}))
        return jitted_steps.setdefault(key, jit_train_step(config, mesh, shardings))

    monkeypatch.setattr(loop, "jit_train_step", get_jitted_step)
