"""Counts the FLOPs that a train step executes, from its traced program, and compares them with the model's own.

    python -m benchmarks.step_flops [--config paper] [--devices a100-80:8] [--batches 32]

The step is traced at full size with the kernels of the devices, and not run, so the counts do not depend on the
machine. The batches have the view counts and patch masks that the config's regimes draw for the demo mesh.
"""

import argparse
import math
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo
from jax.extend import core

from axolotl_jax import configs
from axolotl_jax.data_pipeline.loader import FlowSample
from axolotl_jax.models.backend import kernel_backend_override
from axolotl_jax.models.rematerialization import CUDNN_FORWARD_PRIMITIVE_NAME, REMATERIALIZATION_MODES
from axolotl_jax.sharding import make_abstract_mesh
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.cost_model import estimate_training_flops
from axolotl_jax.training.losses import compute_required_view_mask
from axolotl_jax.training.planner import parse_devices, plan_training
from axolotl_jax.training.step import list_step_buckets, trace_train_step
from axolotl_jax.training.view_buckets import select_view_bucket
from benchmarks.regime_batches import sample_view_masks
from benchmarks.timing import print_table_header, print_table_row

# Products of the size of the logits in each cuDNN call. The backward pass recomputes the logits.
CUDNN_PRODUCT_COUNTS = {CUDNN_FORWARD_PRIMITIVE_NAME: 2, "dot_product_attention_bwd_wrapper": 5}
# cuDNN skips the keys beyond a sample's length in blocks of this many.
CUDNN_KEY_BLOCK_SIZE = 128
CROSS_ATTENTION = "cross-attention"


def count_flops(jaxpr: Any, branch_index: int, query_count: int) -> Counter[str | tuple[str, int]]:
    """Returns the FLOPs of the matrix products of `jaxpr`, summed over the devices, in the branch `branch_index`.

    The DiT's cross-attention, which has `query_count` queries before padding, is counted per key under
    `(CROSS_ATTENTION, key_count)`, because its cost depends on the batch. Everything else is under "static".
    """
    flops: Counter[str | tuple[str, int]] = Counter()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        shapes = [variable.aval.shape for variable in equation.invars]
        if name == "dot_general":
            (contracted_axes, _), _ = params["dimension_numbers"]
            contracted_size = math.prod(shapes[0][axis] for axis in contracted_axes)
            flops["static"] += 2 * equation.outvars[0].aval.size * contracted_size
        elif name in CUDNN_PRODUCT_COUNTS:
            query_shape, (_, key_count, *_), *_ = shapes
            flops_per_key = 2 * CUDNN_PRODUCT_COUNTS[name] * math.prod(query_shape)
            if query_shape[1] >= query_count and key_count != query_shape[1]:
                flops[CROSS_ATTENTION, key_count] += flops_per_key
            else:
                flops["static"] += flops_per_key * key_count
        else:
            inner_jaxprs = [params["branches"][branch_index]] if name == "cond" else core.jaxprs_in_params(params)
            repeat_count = params["length"] if name == "scan" else 1
            if name == "shard_map":
                repeat_count = params["mesh"].size
            for inner_jaxpr in inner_jaxprs:
                inner_flops = count_flops(inner_jaxpr, branch_index, query_count)
                assert name != "while" or not inner_flops, "a loop of matrix products has no static trip count"
                flops.update({key: repeat_count * count for key, count in inner_flops.items()})
    return flops


def trace_for_gpus(config: TrainConfig, mesh: Any) -> Any:
    """Returns the jaxpr of the train step with cuDNN's attention, without dead code. cuDNN need not be installed."""
    with (
        mock.patch.object(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000),
        kernel_backend_override("cuda"),
    ):
        jaxpr = trace_train_step(config, mesh).jaxpr
    return jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def count_context_lengths(config: TrainConfig, patch_mask: np.ndarray, view_mask: np.ndarray) -> np.ndarray:
    """Returns the keys that cuDNN processes for each sample: its valid tokens, rounded up to whole blocks."""
    points = config.model.conditioner.points
    view_token_counts = (patch_mask.sum(2) + patch_mask.any(2)) * view_mask
    token_counts = view_token_counts.sum(1) + (points.tokens if points else 0) * view_mask.any(1)
    return -(-np.maximum(token_counts, 1) // CUDNN_KEY_BLOCK_SIZE) * CUDNN_KEY_BLOCK_SIZE


def main() -> None:
    """Prints the mean FLOPs of a step for each rematerialization mode."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="paper", help="a config without micro-batches")
    parser.add_argument("--devices", default="a100-80:8", help="NVIDIA GPUs, as for `axolotl plan`")
    parser.add_argument("--batches", type=int, default=32)
    arguments = parser.parse_args()
    config = configs.load_config(TrainConfig, arguments.config)
    device_spec, device_count, _ = parse_devices(arguments.devices)
    mesh = make_abstract_mesh(device_count, config.replicas or 1, config.fsdp, config.tensor)
    buckets = list_step_buckets(config, mesh)
    default_mode = plan_training(config, device_spec, device_count).rematerialization

    masks = sample_view_masks(config, arguments.batches * config.batch_size)
    model_flops = sum(estimate_training_flops(config, count) for count in masks.view_mask.sum(1)) / arguments.batches
    bucket_indices = []
    context_lengths = []
    for step in range(arguments.batches):
        conditions = jax.tree.map(lambda leaf, step=step: leaf[step :: arguments.batches], masks)
        view_mask = np.asarray(compute_required_view_mask(config, FlowSample(None, conditions), jax.random.key(step)))
        bucket_indices.append(int(select_view_bucket(buckets, view_mask)[0]))
        context_lengths.append(count_context_lengths(config, conditions.patch_mask, view_mask))
    print(f"{masks.view_mask.sum(1).mean():.2f} views per sample; the model's own TFLOP: {model_flops / 1e12:,.0f}")
    print("Batches by bucket:", {bucket: bucket_indices.count(index) for index, bucket in enumerate(buckets)})

    print_table_header("Rematerialization", "TFLOP", "Over the model's", "If cuDNN skipped no key")
    for mode in REMATERIALIZATION_MODES:
        jaxpr = trace_for_gpus(replace(config, rematerialization=mode), mesh)
        bucket_flops = [count_flops(jaxpr, index, config.model.dit.tokens + 1) for index in range(len(buckets))]
        executed_flops = []
        unskipped_flops = []
        for bucket_index, lengths in zip(bucket_indices, context_lengths, strict=True):
            attention_flops = dict(bucket_flops[bucket_index])
            static_flops = attention_flops.pop("static")
            executed_flops.append(static_flops + sum(attention_flops.values()) * lengths.mean())
            unskipped_flops.append(static_flops + sum(flops * keys for (_, keys), flops in attention_flops.items()))
        print_table_row(
            f"`{mode}`" + " (default)" * (mode == default_mode),
            f"{np.mean(executed_flops) / 1e12:,.0f}",
            f"{np.mean(executed_flops) / model_flops:.2f}",
            f"{np.mean(unskipped_flops) / model_flops:.2f}",
        )


if __name__ == "__main__":
    main()
