"""The loss of each training stage. Each function returns `(total_loss, metrics)`, and `metrics` has the key `loss`."""

import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Array, PyTree
from axolotl_jax.data_pipeline.loader import FieldSample, FlowSample
from axolotl_jax.errors import InputError
from axolotl_jax.models.conditioning import drop_conditions, encode_conditions
from axolotl_jax.models.flow_matching import compute_flow_matching_loss, predict_velocity, sample_timesteps
from axolotl_jax.models.networks import Networks
from axolotl_jax.plugins import LOSS_TERMS
from axolotl_jax.sharding import deinterleave_samples
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.view_buckets import ViewGrouping, split_conditions

type Scalar = Float[jax.Array, ""]
type Metrics = dict[str, Scalar]


class LossInputs(NamedTuple):
    """What a registered loss term receives. Its gradient flows through `predicted_latents` and `params`."""

    config: TrainConfig
    params: PyTree
    """All the parameters. They include `vae` if `config.uses_frozen_vae`."""
    batch: FlowSample
    latents: Float[jax.Array, "batch tokens channels"]
    """The true latents, multiplied by `vae.latent_scale`."""
    predicted_latents: Float[jax.Array, "batch tokens channels"]
    """The DiT's estimate of `latents`."""
    timesteps: Float[jax.Array, " batch"]
    """From 0 for noise to 1 for data."""
    key: jax.Array
    """A PRNG key for this term alone."""


@jax.named_scope("autoencoder_loss")
def compute_autoencoder_loss(
    config: TrainConfig, params: PyTree, batch: FieldSample, key: jax.Array
) -> tuple[Scalar, Metrics]:
    """Returns the VAE loss and its metrics: the L1 error of the truncated SDF (`loss`) plus the weighted KL (`kl`)."""
    vae = Networks.from_config(config.model).vae.bind({"params": params["vae"]})
    predicted_field, posterior = vae(batch.surface, batch.queries, key)
    sdf_loss = _compute_sdf_loss(config, predicted_field, batch.signed_distances)
    kl_divergence = posterior.compute_kl_divergence()
    return sdf_loss + config.kl_weight * kl_divergence, {"loss": sdf_loss, "kl": kl_divergence}


def compute_generator_loss(
    config: TrainConfig, params: PyTree, batch: FlowSample, key: jax.Array, grouping: ViewGrouping | None = None
) -> tuple[Scalar, Metrics]:
    """Returns the loss of the conditioner and the DiT, and its metrics.

    The total is the sum of the flow matching loss (`loss`), the MoE load-balancing loss (`expert_balance`) and, if
    `batch` has SDF queries, `config.field_weight` times the SDF loss of the decoded estimate (`field_error`).
    Each of `config.loss_terms` is added with its weight, and logged without it (`loss_NAME`).
    A `grouping` that fits `compute_required_view_mask` saves the work on padded views, and does not change the result.
    """
    networks = Networks.from_config(config.model)
    flow_config = config.model.flow
    latent_scale = config.model.vae.latent_scale
    posterior_key, noise_key, time_key, _ = jax.random.split(key, 4)
    posterior = batch.posterior
    if posterior is None:
        assert batch.surface is not None
        with jax.named_scope("encode_targets"):
            posterior = networks.vae.bind({"params": params["vae"]}).encode(batch.surface)
    latents = posterior.sample(posterior_key) * latent_scale
    batch_size = len(latents)

    grouping = grouping or ViewGrouping((batch.conditions.view_mask.shape[1],))
    conditions, dropout_mask = grouping.sort_samples((batch.conditions, _sample_dropout_mask(config, key, batch_size)))
    condition_groups = split_conditions(conditions, grouping.bucket)
    dropout_masks = deinterleave_samples(dropout_mask, len(condition_groups))
    contexts = [
        drop_conditions(config.model.conditioner, encode_conditions(config.model, params, group), group_dropout_mask)
        for group, group_dropout_mask in zip(condition_groups, dropout_masks, strict=True)
    ]

    @jax.named_scope("dit")
    def apply_dit(
        x: Float[jax.Array, "batch tokens channels"], t: Float[jax.Array, " batch"]
    ) -> tuple[Float[jax.Array, "batch tokens channels"], tuple[Scalar, PyTree]]:
        (output, balancing_loss), intermediates = networks.dit.apply(
            {"params": params["dit"]}, *grouping.sort_samples((x, t)), contexts, mutable="intermediates"
        )
        return grouping.unsort_samples(output), (balancing_loss, jax.tree.leaves(intermediates))

    noise = jax.random.normal(noise_key, latents.shape)
    timesteps = sample_timesteps(time_key, batch_size, flow_config)
    flow_loss, predicted_latents, (balancing_loss, expert_loads) = compute_flow_matching_loss(
        lambda x, t: predict_velocity(apply_dit, x, t, flow_config), latents, noise, timesteps, flow_config.late_floor
    )
    metrics = {
        "loss": flow_loss,
        "expert_balance": balancing_loss,
        "views": jnp.sum(batch.conditions.view_mask) / batch_size,
    }
    if expert_loads:
        # The extremes over all blocks and experts, as multiples of the uniform load.
        relative_loads = jnp.concatenate(expert_loads) * config.model.dit.experts
        metrics["expert_load_max"] = relative_loads.max()
        metrics["expert_load_min"] = relative_loads.min()
    if batch.queries is not None and batch.signed_distances is not None:
        # Most of the variance of a latent does not move the surface. This term concentrates the capacity of a small
        # model on the directions that do.
        vae = networks.vae.bind({"params": params["vae"]})
        with jax.named_scope("decode_field"):
            predicted_field = vae.query_field(vae.decode(predicted_latents / latent_scale), batch.queries)
        metrics["field_error"] = _compute_sdf_loss(config, predicted_field, batch.signed_distances)
    total_loss = flow_loss + balancing_loss + config.field_weight * metrics.get("field_error", 0)
    for name, weight in config.loss_terms.items():
        term_key = jax.random.fold_in(noise_key, zlib.crc32(name.encode()))
        inputs = LossInputs(config, params, batch, latents, predicted_latents, timesteps, term_key)
        metrics[f"loss_{name}"] = _compute_loss_term(name, inputs)
        total_loss += weight * metrics[f"loss_{name}"]
    return total_loss, metrics


def compute_required_view_mask(config: TrainConfig, batch: FlowSample, key: jax.Array) -> Bool[Array, "batch views"]:
    """Returns True for the views of `batch` on which `compute_generator_loss` with the same `key` depends."""
    view_mask = batch.conditions.view_mask
    if config.model.conditioner.omni_points:  # Its zeroed view tokens still take attention weight from the points.
        return view_mask
    return view_mask & ~_sample_dropout_mask(config, key, len(view_mask))[:, None]


def _sample_dropout_mask(config: TrainConfig, key: jax.Array, batch_size: int) -> Bool[jax.Array, " batch"]:
    """Returns True for the samples that train the unconditional branch of classifier-free guidance."""
    *_, dropout_key = jax.random.split(key, 4)
    return jax.random.bernoulli(dropout_key, config.condition_dropout, (batch_size,))


def _compute_loss_term(name: str, inputs: LossInputs) -> Scalar:
    with jax.named_scope(f"loss_{name}"):
        value = LOSS_TERMS.get_implementation(name)(inputs)
    if jnp.shape(value) != ():
        raise InputError(f"the loss term {name!r} must return a scalar, got shape {jnp.shape(value)}")
    return value


def _compute_sdf_loss(
    config: TrainConfig, predicted_field: Float[Array, "batch queries"], signed_distances: Float[Array, "batch queries"]
) -> Scalar:
    """Returns the L1 error against `signed_distances` (positive inside), truncated and normalized to [-1, 1]."""
    target_field = jnp.clip(signed_distances / config.model.vae.truncation, -1, 1)
    return jnp.abs(predicted_field - target_field).mean()
