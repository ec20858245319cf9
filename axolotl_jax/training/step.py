"""The train step as a pure function, with gradient accumulation, the EMA update and skipping of non-finite steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh

from axolotl_jax.arrays import PyTree, merge_params
from axolotl_jax.data_pipeline.loader import FieldSample, FlowSample
from axolotl_jax.errors import InputError
from axolotl_jax.models.compiler_options import get_compiler_options
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.rematerialization import rematerialization_override
from axolotl_jax.models.vae import Posterior
from axolotl_jax.sharding import (
    BATCH_AXES,
    DATA,
    MESH_AXES,
    REPLICA,
    count_batch_shards,
    get_divisible_axes,
    make_batch_sharding,
    make_replicated_sharding,
    make_state_shardings,
    synchronize_branch_index,
)
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.losses import (
    Metrics,
    Scalar,
    compute_autoencoder_loss,
    compute_generator_loss,
    compute_required_view_mask,
)
from axolotl_jax.training.optimizer import apply_rate_multipliers, make_optimizer
from axolotl_jax.training.state import TrainState, get_state_shapes, get_trainable_params
from axolotl_jax.training.view_buckets import ViewBucket, ViewGrouping, list_view_buckets, select_view_bucket

# Maps `(params, batch, key)` to the gradients of the trainable parameters, and the metrics.
type GradientFn = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, Metrics]]


def check_batch_size(config: TrainConfig, mesh: Mesh | AbstractMesh) -> None:
    """Raises `InputError` unless `config.batch_size` and `config.micro_batch` can be sharded evenly over `mesh`."""
    batch_shard_count = count_batch_shards(mesh)
    if config.batch_size % batch_shard_count:
        raise InputError(
            f"batch_size {config.batch_size} must be a multiple of {batch_shard_count}, "
            f"the number of batch shards on {mesh.size} devices with tensor={config.tensor}"
        )
    micro_batch_shard_count = count_micro_batch_shards(config, mesh)
    if config.micro_batch and config.micro_batch % micro_batch_shard_count:
        raise InputError(
            f"micro_batch {config.micro_batch} must be a multiple of {micro_batch_shard_count}, "
            "the number of devices over which it is sharded"
        )


def count_micro_batch_shards(config: TrainConfig, mesh: Mesh | AbstractMesh) -> int:
    """Returns the number of shards of one micro-batch on `mesh`, or of the full batch if there is no accumulation."""
    if not config.micro_batch:
        return count_batch_shards(mesh)
    accumulation_axes = _get_accumulation_axes(config.batch_size // config.micro_batch, mesh)
    return count_batch_shards(mesh) // math.prod(mesh.shape[axis] for axis in accumulation_axes)


def list_step_buckets(config: TrainConfig, mesh: Mesh | AbstractMesh) -> list[ViewBucket]:
    """Returns the view buckets of one micro-batch of `config` on `mesh`, or of the full batch."""
    batch_size = config.micro_batch or config.batch_size
    return list_view_buckets(config.model, batch_size, count_micro_batch_shards(config, mesh))


def jit_train_step(config: TrainConfig, mesh: Mesh | AbstractMesh, shardings: TrainState) -> Any:
    """Returns `train_step` jitted as a function of `(state, batch, step, rate_factor)`.

    It donates the buffers of `state`, and the new state has the given `shardings`.
    """
    step_fn = partial(train_step, config, mesh.abstract_mesh)
    network = config.model.dit if config.stage == "flow" else config.model.vae
    return jax.jit(
        step_fn,
        out_shardings=(shardings, make_replicated_sharding(mesh)),
        donate_argnums=0,
        compiler_options=get_compiler_options(network.width, is_training=True),
    )


def trace_train_step(config: TrainConfig, mesh: Mesh | AbstractMesh) -> Any:
    """Returns the train step as a `jax.stages.Traced`, which can be lowered for any platform. Nothing is allocated."""
    shapes = get_state_shapes(config)
    shardings = make_state_shardings(shapes, mesh)
    state = jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, shardings)
    batch = jax.tree.map(lambda shape: shape.update(sharding=make_batch_sharding(mesh)), get_batch_shapes(config))
    return jit_train_step(config, mesh, shardings).trace(state, batch, 1, 1.0)


def get_batch_shapes(config: TrainConfig) -> FlowSample | FieldSample:
    """Returns one global batch of `config` as a tree of `jax.ShapeDtypeStruct`."""
    vae = config.model.vae
    conditioner = config.model.conditioner
    make_shape: Any = jax.ShapeDtypeStruct
    surface = make_shape((vae.input_points, 6), "float32")
    queries = make_shape((config.field_queries, 3), "float32")
    signed_distances = make_shape((config.field_queries,), "float32")
    sample: FlowSample | FieldSample
    if config.stage == "flow":
        latents = make_shape((vae.tokens, vae.channels), "float16")
        sample = FlowSample(Posterior(latents, latents), Conditions.make_empty(conditioner, conditioner.views))
        if not config.cache_latents:
            sample = sample._replace(posterior=None, surface=surface)
        if config.flow_query_count:
            sample = sample._replace(queries=queries, signed_distances=signed_distances)
    else:
        sample = FieldSample(surface, queries, signed_distances)
    return jax.tree.map(lambda leaf: make_shape((config.batch_size, *leaf.shape), leaf.dtype), sample)


def count_batch_bytes(config: TrainConfig) -> int:
    """Returns the size of one global batch."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(get_batch_shapes(config)))


def train_step(
    config: TrainConfig, mesh: AbstractMesh, state: TrainState, batch: PyTree, step: int, rate_factor: float = 1.0
) -> tuple[TrainState, Metrics]:
    """Applies one optimizer update to `state`.

    Args:
        config: The training config. `planner.resolve_rematerialization` replaces `rematerialization="auto"`; without
            it, the blocks of wide networks are recomputed.
        mesh: The mesh over which `state` and `batch` are sharded.
        state: The state before the update.
        batch: The global batch, a `FlowSample` or a `FieldSample`.
        step: The step number, from 1. With `config.seed`, it determines the PRNG key.
        rate_factor: The learning rate as a fraction of its peak, from `compute_rate_factor`.

    Returns:
        `(new_state, metrics)`. If a metric, such as the loss, is not finite, `new_state` equals `state`.
    """
    gradient_fn: GradientFn = partial(_compute_gradients, compute_autoencoder_loss, config)
    if config.stage == "flow":
        gradient_fn = partial(_compute_generator_gradients, config, list_step_buckets(config, mesh))
    if config.micro_batch:
        gradient_fn = _accumulate_gradients(gradient_fn, config.batch_size // config.micro_batch, mesh)
    rematerialization = None if config.rematerialization == "auto" else config.rematerialization
    with (
        jax.sharding.use_abstract_mesh(mesh),
        rematerialization_override(rematerialization),
        jax.named_scope("gradients"),
    ):
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        gradients, metrics = gradient_fn(state.params, batch, key)

    trainable_params = get_trainable_params(config, state.params)
    with jax.named_scope("optimizer"):
        optimizer = make_optimizer(config.optimiser, rate_factor)
        updates, optimizer_state = optimizer.update(gradients, state.optimiser, trainable_params)
        updates = apply_rate_multipliers(config.optimiser, updates)
        updated_params = optax.apply_updates(trainable_params, updates)
    ema_params = None
    if config.ema_decay:
        with jax.named_scope("ema"):
            # EMA warmup: the cap keeps the initial weights from biasing the average.
            decay = jnp.minimum(config.ema_decay, (1 + step) / (10 + step))
            ema_params = optax.incremental_update(updated_params, state.average, 1 - decay)
    with jax.named_scope("norms"):
        metrics = metrics | {
            "learning_rate": jnp.float32(config.optimiser.learning_rate * rate_factor),
            "gradient_norm": optax.tree.norm(gradients),
            "update_norm": optax.tree.norm(updates),
            "param_norm": optax.tree.norm(trainable_params),
        }

    is_finite = jnp.isfinite(jnp.stack(list(metrics.values()))).all()
    trainable_state = jax.tree.map(
        partial(jnp.where, is_finite),
        TrainState(updated_params, optimizer_state, ema_params),
        state._replace(params=trainable_params),
    )
    new_state = trainable_state._replace(params=merge_params(state.params, trainable_state.params))
    return new_state, metrics


def _compute_gradients(
    loss_fn: Callable[..., tuple[Scalar, Metrics]], config: TrainConfig, params: PyTree, batch: PyTree, key: jax.Array
) -> tuple[PyTree, Metrics]:
    def compute_loss(trainable_params: PyTree) -> tuple[Scalar, Metrics]:
        return loss_fn(config, merge_params(params, trainable_params), batch, key)

    return jax.grad(compute_loss, has_aux=True)(get_trainable_params(config, params))


def _compute_generator_gradients(
    config: TrainConfig, buckets: list[ViewBucket], params: PyTree, batch: FlowSample, key: jax.Array
) -> tuple[PyTree, Metrics]:
    """Returns the gradients and metrics of the flow stage, computed in the first of `buckets` that fits `batch`."""
    bucket_index, sample_order = select_view_bucket(buckets, compute_required_view_mask(config, batch, key))
    bucket_index = synchronize_branch_index(bucket_index)  # Every later bucket also fits `batch`.

    def compute_bucket_gradients(bucket: ViewBucket) -> tuple[PyTree, Metrics]:
        loss_fn = partial(compute_generator_loss, grouping=ViewGrouping(bucket, sample_order))
        return _compute_gradients(loss_fn, config, params, batch, key)

    # The gradient is inside the branches. Outside, it would allocate the residuals of all of them.
    return jax.lax.switch(bucket_index, [partial(compute_bucket_gradients, bucket) for bucket in buckets])


def _accumulate_gradients(gradient_fn: GradientFn, micro_batch_count: int, mesh: AbstractMesh) -> GradientFn:
    """Wraps `gradient_fn` so that it returns its mean over `micro_batch_count` contiguous micro-batches.

    The samples and the PRNG key of each micro-batch do not depend on `mesh`, so neither does the result.
    """
    accumulation_axes = _get_accumulation_axes(micro_batch_count, mesh)

    def sum_locally(params: PyTree, micro_batches: PyTree, keys: jax.Array) -> tuple[PyTree, Metrics]:
        jitted_gradient_fn = jax.jit(gradient_fn)

        def add_micro_batch(total: PyTree, inputs: tuple[PyTree, jax.Array]) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, jitted_gradient_fn(params, *inputs)), None

        micro_batch_size = jax.tree.leaves(micro_batches)[0].shape[1]
        batch_axes = get_divisible_axes(micro_batch_size, *BATCH_AXES)
        if batch_axes:
            micro_batches = jax.lax.with_sharding_constraint(micro_batches, jax.P(None, batch_axes))
        first_inputs = jax.tree.map(lambda leaf: leaf[0], (micro_batches, keys))
        output_shapes = jitted_gradient_fn.eval_shape(params, *first_inputs)
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), output_shapes)
        total, _ = jax.lax.scan(add_micro_batch, zeros, (micro_batches, keys))
        return total

    def compute_mean_gradients(params: PyTree, batch: PyTree, key: jax.Array) -> tuple[PyTree, Metrics]:
        micro_batches = jax.tree.map(
            lambda leaf: leaf.reshape(micro_batch_count, len(leaf) // micro_batch_count, *leaf.shape[1:]), batch
        )
        sum_fn: Callable[..., tuple[PyTree, Metrics]] = sum_locally
        if accumulation_axes:
            sum_fn = jax.shard_map(
                lambda *local_inputs: jax.lax.psum(sum_locally(*local_inputs), accumulation_axes),
                in_specs=(jax.P(), jax.P(accumulation_axes), jax.P(accumulation_axes)),
                out_specs=jax.P(),
                axis_names={axis for axis in MESH_AXES if axis in accumulation_axes or mesh.shape[axis] == 1},
                check_vma=False,
            )
        total = sum_fn(params, micro_batches, jax.random.split(key, micro_batch_count))
        return jax.tree.map(lambda leaf: leaf / micro_batch_count, total)

    return compute_mean_gradients


def _get_accumulation_axes(micro_batch_count: int, mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    """Returns the data-parallel axes over which entire micro-batches are distributed, if their count divides evenly.

    Gradients are all-reduced over these axes once per step, instead of once per micro-batch.
    """
    axes = tuple(axis for axis in (REPLICA, DATA) if mesh.shape[axis] > 1)
    return axes if micro_batch_count % math.prod(mesh.shape[axis] for axis in axes) == 0 else ()
