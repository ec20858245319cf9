"""The three ways in which a run obtains its first state: initialization, resumption and branching."""

import logging
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from axolotl_jax.distributed import run_on_primary_host
from axolotl_jax.sharding import make_state_shardings
from axolotl_jax.training.checkpoints import restore_checkpoint
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.data import TrainingData
from axolotl_jax.training.initialization import init_sharded_params, load_pretrained_weights
from axolotl_jax.training.state import TrainState, create_train_state, get_state_shapes, init_params
from axolotl_jax.training.workdir import Workdir
from axolotl_jax.weights.run_directory import StepSelector

logger = logging.getLogger(__name__)


class StartingPoint(NamedTuple):
    """The sharded `state` after `step`, and the `log_state` that its checkpoint stored."""

    step: int
    state: TrainState
    log_state: dict[str, Any]


def start_new_run(
    config: TrainConfig, data: TrainingData, workdir: Workdir, shapes: TrainState, mesh: Mesh
) -> StartingPoint:
    """Initializes `workdir`, and returns step 0."""
    shardings = make_state_shardings(shapes, mesh)
    pretrained = load_pretrained_weights(config, shapes.params, data.autoencoder)
    run_on_primary_host(lambda: workdir.initialize_run(config, data, pretrained))
    pretrained_params = pretrained.params if pretrained else {}
    if data.autoencoder and config.uses_frozen_vae:
        pretrained_params = pretrained_params | data.autoencoder.params
    key = jax.random.key(config.seed)
    params = init_sharded_params(partial(init_params, config), key, pretrained_params, shardings.params)
    state = jax.jit(partial(create_train_state, config), out_shardings=shardings, donate_argnums=0)(params)
    return StartingPoint(0, state, {})


def resume_run(workdir: Workdir, step: int, shapes: TrainState, mesh: Mesh) -> StartingPoint:
    """Restores `step` of `workdir`."""
    return StartingPoint(step, *restore_checkpoint(workdir.checkpoint_directory / str(step), shapes, mesh))


def start_branch(
    config: TrainConfig,
    data: TrainingData,
    workdir: Workdir,
    shapes: TrainState,
    mesh: Mesh,
    parent: Workdir,
    selector: StepSelector,
) -> StartingPoint:
    """Initializes `workdir` as a branch of `parent`, and returns the state of `parent` at step `selector`.

    State that `parent` lacks is newly initialized, such as the optimizer moments of a parameter that it froze.
    """
    step = run_on_primary_host(lambda: parent.select_branch_step(config, data, selector))
    start = resume_run(parent, step, get_state_shapes(parent.read_config()), mesh)
    run_on_primary_host(lambda: workdir.initialize_branch(config, data, parent, step))
    if jax.tree.structure(start.state) == jax.tree.structure(shapes):  # type: ignore[operator]
        return start

    shardings = make_state_shardings(shapes, mesh)
    params = {network: tree for network, tree in start.state.params.items() if network in shapes.params}
    if data.autoencoder and config.uses_frozen_vae and "vae" not in params:
        params |= init_sharded_params(lambda _: {}, jax.random.key(0), data.autoencoder.params, shardings.params)
    transfer_fn = jax.jit(partial(transfer_state, config), out_shardings=shardings, donate_argnums=0)
    return start._replace(state=transfer_fn(start.state._replace(params=params)))


def transfer_state(config: TrainConfig, source: TrainState) -> TrainState:
    """Returns the initial state of `config` for `source.params`, with every leaf that `source` has at the same path."""
    source_leaves = dict(jax.tree.leaves_with_path(source))
    initial_state = create_train_state(config, source.params)
    new_count = sum(path not in source_leaves for path, _ in jax.tree.leaves_with_path(initial_state))
    if new_count:
        logger.info(
            "%d arrays of the optimizer state and the EMA are not in the parent run, and are initialized", new_count
        )
    return jax.tree.map_with_path(source_leaves.get, initial_state)
