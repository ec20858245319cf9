"""The optimizer and its learning rate schedule.

The structure of the Optax chain and the labels `muon` and `adam` are stored in checkpoints, and must not change.
"""

import math

import jax
import optax
from jax.typing import ArrayLike

from axolotl_jax.arrays import PyTree
from axolotl_jax.parameter_roles import is_block_kernel, list_matching_patterns, to_param_path
from axolotl_jax.training.config import OptimizerConfig

# Muon orthogonalizes over the last two axes of a kernel. Any leading axis indexes the blocks of a stack.
MUON_DIMENSION_NUMBERS = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)


def make_optimizer(config: OptimizerConfig, rate_factor: ArrayLike = 1.0) -> optax.GradientTransformation:
    """Returns gradient clipping followed by AdamW, at `rate_factor` times the peak learning rate.

    If `config.muon_rate` is set, the kernels of transformer blocks are updated by Muon instead.
    """

    def make_schedule(peak_rate: float) -> optax.Schedule:
        # Given a schedule instead of a number, Optax stores the step count that checkpoints have.
        return optax.constant_schedule(peak_rate * rate_factor)

    schedule = make_schedule(config.learning_rate)
    optimizer = optax.adamw(schedule, *config.betas, config.epsilon, weight_decay=config.weight_decay)
    if config.muon_rate:
        muon = optax.chain(
            optax.contrib.scale_by_muon(
                weight_dimension_numbers=lambda params: jax.tree.map(lambda _: MUON_DIMENSION_NUMBERS, params)
            ),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(make_schedule(config.muon_rate)),
        )
        optimizer = optax.partition({"muon": muon, "adam": optimizer}, _label_params)
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)


def compute_rate_factor(
    config: OptimizerConfig, step_count: int, completed_steps: int, budget_fraction: float = 0.0
) -> float:
    """Returns the learning rate of the step after `completed_steps`, as a fraction of its peak.

    The decay ends at `step_count`. It follows `budget_fraction`, the used fraction of the time budget, if that is
    ahead of the steps. The schedule runs on the host, so that changing it does not recompile the train step.
    """
    warmup_factor = (completed_steps + 1) / max(config.warmup_steps, 1)
    decay_fraction = config.decay_share if config.schedule == "wsd" else 1 - config.warmup_steps / step_count
    decay_steps = max(decay_fraction * step_count, 1)
    match config.schedule:
        case "constant":
            decay = optax.constant_schedule(1.0)
        case "cosine":
            decay = optax.cosine_decay_schedule(1.0, decay_steps)
        case "linear" | "wsd":
            decay = optax.linear_schedule(1.0, 0.0, decay_steps)
    position = max(completed_steps, budget_fraction * step_count)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return min(warmup_factor, float(decay(max(position - (step_count - decay_steps), 0.0))))


def apply_rate_multipliers(config: OptimizerConfig, updates: PyTree) -> PyTree:
    """Returns each of `updates` times all the `config.rate_multipliers` whose pattern matches its path."""

    def scale_update(path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
        patterns = list_matching_patterns(to_param_path(path), config.rate_multipliers)
        return update * math.prod(config.rate_multipliers[pattern] for pattern in patterns) if patterns else update

    return jax.tree.map_with_path(scale_update, updates)


def _label_params(params: PyTree) -> PyTree:
    """Returns a tree like `params`, with `muon` for the kernels of transformer blocks and `adam` elsewhere."""
    return jax.tree.map_with_path(lambda path, _: "muon" if is_block_kernel(to_param_path(path)) else "adam", params)
