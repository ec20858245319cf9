"""Checks this machine's kernels against the reference kernels, then times and profiles the full-width train step.

    python -m benchmarks.accelerator_check [--depth 7] [--samples 2] [--minutes 7] [--triton]

Seven blocks, two of them MoE blocks, have the same ratio as the full model and fit a 40 GB GPU. The weights are random,
so nothing is downloaded. The exit status is 1 if a kernel disagrees. `--config tiny` tests the script itself on a CPU.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from axolotl_jax import configs
from axolotl_jax.models.attention import compute_attention
from axolotl_jax.models.backend import get_kernel_backend, kernel_backend_override
from axolotl_jax.models.config import DitConfig, ModelConfig
from axolotl_jax.models.grouped_matmul import grouped_matmul, make_tile_layout
from axolotl_jax.models.layers import MLP_RATIO
from axolotl_jax.models.rematerialization import REMATERIALIZATION_MODES
from axolotl_jax.models.token_masks import PrefixMask
from axolotl_jax.sharding import count_batch_shards, make_device_mesh, make_state_shardings, shard_batch
from axolotl_jax.training import step
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.cost_model import estimate_training_flops
from axolotl_jax.training.gpu_compilation import get_compiled_memory_bytes
from axolotl_jax.training.planner import get_peak_flops, resolve_rematerialization
from axolotl_jax.training.state import create_train_state, get_state_shapes, init_params
from axolotl_jax.training.view_buckets import ViewBucket, select_view_bucket
from benchmarks.profile_summary import print_profile
from benchmarks.regime_batches import make_random_batch
from benchmarks.timing import Workload, format_duration, measure_seconds, print_table_header, print_table_row

# Model FLOPs utilization.
TARGET_MFU = 0.5
MAX_RELATIVE_ERROR = 0.03
TIMED_CALL_COUNT = 5
# The paper's DiT has 6 MoE blocks among 21.
MOE_BLOCK_FRACTION = 6 / 21
# The fraction of the keys that are valid, for each sample of the attention check.
VALID_KEY_FRACTIONS = (0.9, 0.2, 0)
# The views of each pair of samples. Their mean is that of `paper`'s regimes, and so is their most frequent bucket.
VIEW_COUNTS = (4, 2)
TRITON_RAGGED_DOT_OPTIONS = {"xla_gpu_experimental_triton_ragged_dot": True}


def sample_operands(*shapes: tuple[int, ...]) -> list[jax.Array]:
    """Returns a standard normal bfloat16 array for each of `shapes`."""
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16) for shape in shapes]


def measure_median_seconds(function: Workload) -> float:
    """Returns the median duration of `TIMED_CALL_COUNT` calls of the compiled `function`."""
    return float(np.median([measure_seconds(function) for _ in range(TIMED_CALL_COUNT)]))


def check_kernel(
    name: str,
    kernel_fn: Callable[..., jax.Array],
    reference_fn: Callable[..., jax.Array],
    operands: list[jax.Array],
    compiler_options: dict[str, Any] | None = None,
) -> bool:
    """Prints a table row, and returns whether `kernel_fn` matches `reference_fn` in float32, gradients included.

    The last of `operands` is the cotangent of the output.
    """

    def compute_output_and_gradients(function: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        output, vjp_fn = jax.vjp(function, *arrays[:-1])
        return [output, *vjp_fn(arrays[-1])]

    jitted_kernel = jax.jit(partial(compute_output_and_gradients, kernel_fn), compiler_options=compiler_options)
    actual_arrays = jitted_kernel(*operands)
    with kernel_backend_override("plain"), jax.default_matmul_precision("highest"):
        jitted_reference = jax.jit(partial(compute_output_and_gradients, reference_fn))
        expected_arrays = jitted_reference(*(operand.astype(jnp.float32) for operand in operands))
    relative_errors = [
        float(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected))
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True)
    ]
    is_match = all(error < MAX_RELATIVE_ERROR for error in relative_errors)
    seconds = measure_median_seconds(partial(jitted_kernel, *operands))
    print_table_row(name, np.round(relative_errors, 4), "yes" if is_match else "**no**", format_duration(seconds))
    return is_match


def check_attention(config: ModelConfig) -> Iterator[bool]:
    """Yields whether the DiT's self-attention matches the reference, and then its masked cross-attention."""
    dit = config.dit
    conditioner = config.conditioner
    query_count = dit.tokens + 1
    context_length = conditioner.views * (1 + conditioner.images.grid_size**2)
    context_length += conditioner.points.tokens if conditioner.points else 0
    context_mask = PrefixMask(np.multiply(VALID_KEY_FRACTIONS, context_length).astype(np.int32))
    for name, key_count, mask in (("Self", query_count, None), ("Cross", context_length, context_mask)):
        lengths = (query_count, key_count, key_count, query_count)
        shapes = [(len(VALID_KEY_FRACTIONS), dit.heads, length, dit.width // dit.heads) for length in lengths]
        attention_fn = partial(compute_attention, mask=mask)
        yield check_kernel(
            f"{name}-attention, {key_count:,} keys", attention_fn, attention_fn, sample_operands(*shapes)
        )


def check_grouped_matmul(dit: DitConfig, sample_count: int, use_triton: bool = False) -> bool:
    """Returns whether the up projection of unevenly loaded experts matches one product for each expert.

    `use_triton` checks XLA's experimental Triton kernel instead of the one that the model uses.
    """
    row_count = sample_count * (dit.tokens + 1) * dit.experts_per_token
    hidden_width = MLP_RATIO * dit.width
    row_groups = np.sort(np.random.default_rng(0).integers(dit.experts, size=(2, row_count)).min(0))
    operands = sample_operands(
        (row_count, dit.width), (dit.experts, dit.width, hidden_width), (row_count, hidden_width)
    )
    group_sizes = np.bincount(row_groups, minlength=dit.experts)

    def multiply_each_group(rows: jax.Array, kernels: jax.Array) -> jax.Array:
        groups = jnp.split(rows, group_sizes.cumsum()[:-1])
        return jnp.concatenate([group @ kernel for group, kernel in zip(groups, kernels, strict=True)])

    if use_triton:
        ragged_dot = partial(jax.lax.ragged_dot, group_sizes=jnp.asarray(group_sizes))
        return check_kernel("Triton `ragged_dot`", ragged_dot, multiply_each_group, operands, TRITON_RAGGED_DOT_OPTIONS)

    def multiply_in_tiles(rows: jax.Array, kernels: jax.Array) -> jax.Array:
        layout = make_tile_layout(jax.lax.optimization_barrier(row_groups), dit.experts)
        products = grouped_matmul(rows.at[layout.slot_rows].get(mode="fill", fill_value=0), kernels, layout)
        return products.reshape(-1, hidden_width).at[layout.row_slots].get(unique_indices=True)

    return check_kernel(f"Grouped product, {row_count:,} rows", multiply_in_tiles, multiply_each_group, operands)


class StepTimer:
    """Times variants of the train step of `config` on one state and one batch."""

    def __init__(self, config: TrainConfig, samples_per_device: int) -> None:
        self._mesh = make_device_mesh(config.replicas, config.fsdp, config.tensor)
        config = replace(config, batch_size=samples_per_device * count_batch_shards(self._mesh), condition_dropout=0.0)
        self._config = config
        shapes = get_state_shapes(config)
        self.default_mode = resolve_rematerialization(config, shapes, self._mesh)
        self._shardings = make_state_shardings(shapes, self._mesh)
        self._state = jax.jit(
            lambda: create_train_state(config, init_params(config, jax.random.key(0))), out_shardings=self._shardings
        )()
        batch = make_random_batch(config, VIEW_COUNTS)
        self._batch = shard_batch(batch, self._mesh, config.batch_size)
        view_mask = batch.conditions.view_mask
        model_flops = sum(estimate_training_flops(config, view_count) for view_count in view_mask.sum(1))
        self._min_seconds = model_flops / get_peak_flops()
        buckets = step.list_step_buckets(config, self._mesh)
        micro_batch_masks = np.split(view_mask, config.batch_size // (config.micro_batch or config.batch_size))
        self.bucket = buckets[max(int(select_view_bucket(buckets, mask)[0]) for mask in micro_batch_masks)]

    def time_step(self, mode: Any, bucket: ViewBucket) -> Workload:
        """Prints a table row for the step with rematerialization `mode` and only `bucket`, and returns that step."""
        start_time = time.monotonic()
        step_fn = step.jit_train_step(replace(self._config, rematerialization=mode), self._mesh, self._shardings)
        # The other buckets would triple the compilation time, and this batch does not run them.
        with mock.patch.object(step, "list_step_buckets", return_value=[bucket]):
            compiled = step_fn.lower(self._state, self._batch, 1).compile()
        compile_seconds = time.monotonic() - start_time

        def run_step() -> dict[str, jax.Array]:
            self._state, metrics = compiled(self._state, self._batch, 1)
            return metrics

        loss = float(run_step()["loss"])
        seconds = measure_median_seconds(run_step)
        print_table_row(
            f"`{mode}`",
            bucket,
            format_duration(seconds),
            f"{self._min_seconds / seconds:.0%}",
            f"{get_compiled_memory_bytes(compiled) / 2**30:.1f} GiB",
            f"{loss:.4f}",
            f"{compile_seconds:.0f} s",
        )
        return run_step


def time_train_steps(config: TrainConfig, samples_per_device: int, deadline: float) -> None:
    """Prints the step's time with each rematerialization mode and without buckets, and then its profile.

    No variant is started after the `time.monotonic()` of `deadline`.
    """
    timer = StepTimer(config, samples_per_device)
    print(f"\nTrain step. The plan selects `{timer.default_mode}`, and the target MFU is {TARGET_MFU:.0%}.\n")
    print_table_header("Rematerialization", "Views of each group", "Step", "MFU", "Memory", "Loss", "Compilation")
    # A mode before the selected one would not fit in memory.
    default_mode, *other_modes = REMATERIALIZATION_MODES[REMATERIALIZATION_MODES.index(timer.default_mode) :]
    run_default_step = timer.time_step(default_mode, timer.bucket)
    variants = [(mode, timer.bucket) for mode in other_modes] + [(default_mode, (config.model.conditioner.views,))]
    for mode, bucket in variants:
        if time.monotonic() < deadline:
            timer.time_step(mode, bucket)
        else:
            print_table_row(f"`{mode}`", bucket, "skipped: out of time")
    print(f"\nProfile of the step with `{default_mode}`:\n")
    print_profile(run_default_step)


def main() -> int:
    """Runs the checks and the timings, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="paper")
    parser.add_argument("--depth", type=int, default=7, help="the number of DiT blocks")
    parser.add_argument("--samples", type=int, default=2, help="the batch size on each device")
    parser.add_argument("--minutes", type=float, default=7, help="start no variant of the step after this time")
    parser.add_argument("--triton", action="store_true", help="finally, time XLA's experimental `ragged_dot` kernel")
    arguments = parser.parse_args()
    start_time = time.monotonic()
    overrides = {
        "model.dit.depth": str(arguments.depth),
        "model.dit.expert_blocks": str(round(arguments.depth * MOE_BLOCK_FRACTION)),
    }
    config = configs.load_config(TrainConfig, arguments.config, overrides)
    device_kind = jax.devices()[0].device_kind
    print(f"{jax.device_count()} × {device_kind}, JAX {jax.__version__}, with the '{get_kernel_backend()}' kernels\n")

    kernel_headings = ("Kernel", "Errors of output and gradients", f"Below {MAX_RELATIVE_ERROR}", "Both passes")
    print_table_header(*kernel_headings)
    matches = [*check_attention(config.model), check_grouped_matmul(config.model.dit, arguments.samples)]
    time_train_steps(config, arguments.samples, start_time + 60 * arguments.minutes)
    if arguments.triton:
        print()
        print_table_header(*kernel_headings)
        check_grouped_matmul(config.model.dit, arguments.samples, use_triton=True)
    print(f"\nTotal: {time.monotonic() - start_time:.0f} s")
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())
