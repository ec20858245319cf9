"""The DiT's mixture of experts (MoE): the top-k MoE router, its load-balancing loss, and the experts.

Routing is dropless, so training computes the same function as inference.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Float, Int

from axolotl_jax.models.attention import BlockConfig
from axolotl_jax.models.grouped_matmul import grouped_matmul, make_tile_layout
from axolotl_jax.models.layers import MLP_RATIO, FeedForward, Tokens, gelu
from axolotl_jax.models.rematerialization import mark_as_product
from axolotl_jax.sharding import BATCH_AXES, TENSOR, get_divisible_axes, maybe_shard_map

LOAD_BALANCING_WEIGHT = 0.01


def route_tokens(
    router_logits: Float[jax.Array, "tokens experts"], experts_per_token: int
) -> tuple[Float[jax.Array, "tokens experts"], Float[jax.Array, "tokens top_k"], Int[jax.Array, "tokens top_k"]]:
    """Selects each token's top `experts_per_token` experts from the logits of the MoE router.

    Returns:
        `(router_probabilities, expert_weights, expert_indices)`. The weights are the top-k probabilities, not
        renormalized.
    """
    router_probabilities = jax.nn.softmax(router_logits)
    expert_weights, expert_indices = jax.lax.top_k(router_probabilities, experts_per_token)
    return router_probabilities, expert_weights, expert_indices


def compute_load_balancing_loss(
    router_probabilities: Float[jax.Array, "tokens experts"], expert_indices: Int[jax.Array, "tokens top_k"]
) -> Float[jax.Array, ""]:
    """Returns the weighted auxiliary loss: the sum over experts of mean probability × fraction of assignments."""
    expert_count = router_probabilities.shape[1]
    token_counts = jnp.bincount(expert_indices.ravel(), length=expert_count)
    weighted_count = (router_probabilities.mean(0) * token_counts).sum()
    return LOAD_BALANCING_WEIGHT * expert_count * weighted_count / expert_indices.size


class MixtureOfExperts(nn.Module):
    """A feed-forward layer with one shared expert and `expert_count` routed experts."""

    config: BlockConfig
    expert_count: int
    experts_per_token: int

    @nn.compact
    def __call__(self, x: Tokens) -> tuple[Tokens, Float[jax.Array, ""]]:
        """Returns the output and the load-balancing loss. Sows each expert's fraction of the assignments as "load"."""
        width = self.config.width
        hidden_width = MLP_RATIO * width
        tokens = x.reshape(-1, x.shape[-1])
        # The router runs in full precision, because rounding would change the selected experts.
        router = nn.Dense(self.expert_count, use_bias=False, dtype=jnp.float32, precision="highest", name="router")
        router_logits = mark_as_product(router(tokens))
        router_probabilities, expert_weights, expert_indices = route_tokens(router_logits, self.experts_per_token)
        token_counts = jnp.bincount(expert_indices.ravel(), length=self.expert_count)
        self.sow("intermediates", "load", token_counts / expert_indices.size)

        def create_expert_params(
            name: str, input_width: int, output_width: int
        ) -> tuple[Float[jax.Array, "experts inputs outputs"], Float[jax.Array, "experts outputs"]]:
            kernel_init = nn.initializers.lecun_normal(batch_axis=0)
            kernel = self.param(f"{name}_kernel", kernel_init, (self.expert_count, input_width, output_width))
            bias = self.param(f"{name}_bias", nn.initializers.zeros, (self.expert_count, output_width))
            return kernel.astype(x.dtype), bias.astype(x.dtype)

        up_kernel, up_bias = create_expert_params("up", width, hidden_width)
        down_kernel, down_bias = create_expert_params("down", hidden_width, width)

        # Each device sorts the tokens of its batch shard, and computes its shard of every expert's hidden channels.
        token_spec = jax.P(get_divisible_axes(len(x), *BATCH_AXES))
        hidden_axes = get_divisible_axes(hidden_width, TENSOR)
        param_specs = (jax.P(None, None, hidden_axes), jax.P(None, hidden_axes), jax.P(None, hidden_axes))
        apply_experts = maybe_shard_map(
            partial(_apply_routed_experts, hidden_axes), (token_spec, token_spec, token_spec, *param_specs), token_spec
        )
        routed_output = apply_experts(tokens, expert_weights, expert_indices, up_kernel, up_bias, down_kernel)
        dense_weights = (jax.nn.one_hot(expert_indices, self.expert_count) * expert_weights[..., None]).sum(1)
        routed_output += dense_weights.astype(x.dtype) @ down_bias

        output = FeedForward(self.config, name="shared")(x) + routed_output.reshape(x.shape)
        return output, compute_load_balancing_loss(router_probabilities, expert_indices)


def _apply_routed_experts(
    hidden_axes: tuple[str, ...] | None,
    tokens: Float[jax.Array, "tokens width"],
    expert_weights: Float[jax.Array, "tokens top_k"],
    expert_indices: Int[jax.Array, "tokens top_k"],
    up_kernel: Float[jax.Array, "experts width hidden"],
    up_bias: Float[jax.Array, "experts hidden"],
    down_kernel: Float[jax.Array, "experts hidden width"],
) -> Float[jax.Array, "tokens width"]:
    """Returns the weighted sum of each token's expert outputs, without the bias of the down projection.

    `hidden_axes` are the mesh axes that shard the hidden channels.
    """
    expert_count = len(up_kernel)
    layout = make_tile_layout(expert_indices.ravel(), expert_count)
    tiles = tokens.at[layout.slot_rows // expert_indices.shape[1]].get(mode="fill", fill_value=0)
    # A one-hot matmul accumulates the bias gradient in float32. A gather would accumulate it in half precision.
    biases = jax.nn.one_hot(layout.tile_groups, expert_count, dtype=up_bias.dtype) @ up_bias
    hidden = gelu(mark_as_product(grouped_matmul(tiles, up_kernel, layout) + biases[:, None]))
    slot_outputs = grouped_matmul(hidden, down_kernel, layout).reshape(-1, tokens.shape[1])
    expert_outputs = mark_as_product(slot_outputs.at[layout.row_slots].get(unique_indices=True))
    weighted_outputs = expert_outputs.reshape(*expert_indices.shape, -1) * expert_weights[..., None]
    output = weighted_outputs.sum(1).astype(tokens.dtype)
    return jax.lax.psum(output, hidden_axes) if hidden_axes else output
