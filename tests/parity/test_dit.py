"""Parity of the DiT's activations, loss and gradients with upstream's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from axolotl_jax.models.dit import Context, Dit, compute_timestep_embedding, split_into_stages
from axolotl_jax.models.flow_matching import compute_flow_matching_loss
from axolotl_jax.models.moe import compute_load_balancing_loss, route_tokens
from axolotl_jax.weights.torch_converter import WeightConverter
from axolotl_jax.weights.upstream_configs import parse_dit_config


def iter_blocks(config):
    """Yields `(block_index, stage, stage_path, index_in_stage)` for each block."""
    for stage_index, stage in enumerate(split_into_stages(config)):
        for index_in_stage, block_index in enumerate(stage.block_indices):
            yield block_index, stage, f"stages_{stage_index}", index_in_stage


@pytest.mark.parametrize("case_name", ["dit", "dit_eps"])
def test_dit_matches_upstream(open_case, apply_with_intermediates, case_name):
    case = open_case(case_name)
    config = parse_dit_config(case.config)
    model = Dit(config)
    params = case.load_params(config)
    x = case["x"]
    t = case["t"]
    context_tokens = case["context"]
    (output, _), get_intermediate = apply_with_intermediates(model, params, x, t, Context(context_tokens))
    case.assert_matches("out", output)

    @jax.jit
    def predict(context):
        return model.apply({"params": params}, x, t, context, method=None if context else "predict")[0]

    case.assert_matches("out_zero_context", predict(Context(0 * context_tokens)))
    case.assert_matches("out_zero_context", predict(None))
    if "out_masked" in case:
        case.assert_matches("out_masked", predict(Context(context_tokens, case["context_keep"].astype(bool))))

    activations = {
        "t_embedder": get_intermediate("time_embedding"),
        "t_embedder.time_embed": compute_timestep_embedding(t, config.width),
        "x_embedder": get_intermediate("embedding"),
    }
    for block_index, stage, stage_path, index_in_stage in iter_blocks(config):
        stage_activations = {
            "attn1": get_intermediate(f"{stage_path}/attention"),
            "attn2": get_intermediate(f"{stage_path}/cross"),
            "norm3": get_intermediate(f"{stage_path}/mlp_norm"),
        }
        if stage.has_experts:
            stage_activations["moe"] = get_intermediate(f"{stage_path}/experts")[0]
        else:
            stage_activations["mlp"] = get_intermediate(f"{stage_path}/mlp")
        if stage.has_skip_connections:
            stage_activations["skip_norm"] = get_intermediate(f"{stage_path}/skip_norm")
        for layer_name, stacked_activations in stage_activations.items():
            activations[f"blocks.{block_index}.{layer_name}"] = stacked_activations[index_in_stage]
        activations[f"blocks.{block_index}"] = get_intermediate(stage_path)[0][index_in_stage]
    case.assert_recorded_match({f"tap.{name}": value for name, value in activations.items()})
    if "train.loss" in case:
        assert_training_step_matches(case, apply_with_intermediates, model, params)


def assert_training_step_matches(case, apply_with_intermediates, model, params):
    config = model.config
    data, noise, timesteps = (jnp.asarray(case[f"train.{name}"]) for name in ("x1", "x0", "t"))
    context_tokens = jnp.asarray(case["context"])

    def compute_loss(params, context_tokens, batch_indices=slice(None)):
        def compute_velocity(x_t, t):
            velocity, load_balancing_loss = model.apply(
                {"params": params}, x_t, t, Context(context_tokens[batch_indices])
            )
            return velocity, (x_t, velocity, load_balancing_loss)

        flow_loss, _, (x_t, velocity, load_balancing_loss) = compute_flow_matching_loss(
            compute_velocity, data[batch_indices], noise[batch_indices], timesteps[batch_indices]
        )
        return flow_loss + load_balancing_loss, (flow_loss, x_t, velocity)

    @jax.jit
    def compute_sample_loss(sample_index):
        _, (flow_loss, _, _) = compute_loss(params, context_tokens, sample_index[None])
        return flow_loss

    compute_gradients = jax.jit(jax.grad(compute_loss, argnums=(0, 1), has_aux=True))
    (param_gradients, context_gradients), (flow_loss, x_t, velocity) = compute_gradients(params, context_tokens)
    actual = {
        "loss": flow_loss,
        "xt": x_t,
        "pred": velocity,
        "loss_per_sample": [compute_sample_loss(np.int32(sample_index)) for sample_index in range(len(data))],
        "grad_norm": np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(param_gradients))),
        "aux_loss": [],
    }

    _, get_intermediate = apply_with_intermediates(model, params, x_t, timesteps, Context(context_tokens))
    for block_index, stage, stage_path, index_in_stage in iter_blocks(config):
        if stage.has_experts:
            router_logits = get_intermediate(f"{stage_path}/experts/router")[index_in_stage]
            router_probabilities, expert_weights, expert_indices = route_tokens(router_logits, config.experts_per_token)
            sort_indices = np.argsort(expert_indices)
            actual[f"blocks.{block_index}.topk_index"] = np.sort(expert_indices)
            actual[f"blocks.{block_index}.topk_weight"] = np.take_along_axis(expert_weights, sort_indices, -1)
            actual["aux_loss"].append(compute_load_balancing_loss(router_probabilities, expert_indices))
    case.assert_recorded_match({f"train.{name}": value for name, value in actual.items()})

    torch_gradients = dict(WeightConverter.from_config(config).to_torch(param_gradients), context=context_gradients)
    case.assert_recorded_match({f"grad.{name}": value for name, value in torch_gradients.items()})
