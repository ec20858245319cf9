"""Samples latents from the flow model, encodes meshes to latents, and decodes latents to a field."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Array, Points, PyTree, pad_rows
from axolotl_jax.completion.batching import call_in_batch
from axolotl_jax.completion.refinement import PaddedConstraints, refine_latents
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.isosurface import FieldGrid, ScalarField
from axolotl_jax.geometry.platform_dispatch import get_platform_batch_size
from axolotl_jax.mesh.holes import cap_holes
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.sdf import compute_sdf_grid
from axolotl_jax.models.attention import KVCache
from axolotl_jax.models.compiler_options import get_compiler_options
from axolotl_jax.models.conditioning import encode_conditions, make_unconditional_context
from axolotl_jax.models.config import ModelConfig, SamplingConfig
from axolotl_jax.models.dit import Context
from axolotl_jax.models.flow_matching import (
    VelocityFn,
    apply_classifier_free_guidance,
    apply_steering,
    predict_velocity,
    solve_ode,
)
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.networks import Networks
from axolotl_jax.models.spatial_attention import TokenPositions
from axolotl_jax.models.vae import ShapeVae
from axolotl_jax.trace_cache import jit_with_trace_cache, register_output_type

# The resolution limit of the SDF grid from which the encoder's input is sampled.
MAX_SDF_RESOLUTION = 256
# The last iterations of isosurface extraction query few points, so the decoder is compiled for two batch sizes.
SMALL_QUERY_BATCH_SIZE = 256
LARGE_QUERY_BATCH_SIZE = 2048

register_output_type(KVCache)
register_output_type(TokenPositions)


@dataclass(frozen=True, eq=False)
class Latents:
    """The autoencoder's representation of one mesh.

    Attributes:
        tokens: A sample of the posterior, not multiplied by `vae.latent_scale`.
        frame: The transform from the mesh's world coordinates to the model frame.
    """

    tokens: Float[np.ndarray, "tokens channels"]
    frame: Frame = field(default_factory=Frame)


class DecodedLatents:
    """The `tokens` of one shape, and their field. The decoder runs when first needed, and its grids are reused."""

    def __init__(self, config: ModelConfig, vae_params: PyTree, tokens: Float[jax.Array, "1 tokens channels"]) -> None:
        self.tokens = tokens
        self._config = config
        self._vae_params = vae_params
        self._last_grid: FieldGrid | None = None

    @cached_property
    def field(self) -> ScalarField:
        """The decoded field, positive inside."""
        return make_latent_field(Networks.from_config(self._config).vae, self._vae_params, self.tokens)

    def compute_grid(self, resolution: int) -> FieldGrid:
        """Returns `field` on a grid of at least `resolution` cells per axis. The caller must not modify it."""
        self._last_grid = FieldGrid.from_field(self.field, resolution, self._config.sampling.bound, self._last_grid)
        return self._last_grid


def _jit_network(static_argname: str, get_width: Callable[[Any], int]) -> Callable[..., Callable[..., Any]]:
    """Returns a decorator that jits a function with the compiler options of its network.

    The function's first parameter, `static_argname`, is static. `get_width` maps it to the width of the network.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def jit_for_width(width: int) -> Callable[..., Any]:
            options = get_compiler_options(width)
            return jit_with_trace_cache(function, static_argnames=static_argname, compiler_options=options)

        return lambda static_value, *args: jit_for_width(get_width(static_value))(static_value, *args)

    return decorate


def sample_latents(
    config: ModelConfig,
    params: PyTree,
    conditions: Conditions,
    noise: Float[Array, "batch tokens channels"],
    constraints: PaddedConstraints | None = None,
) -> Float[jax.Array, "batch tokens channels"]:
    """Solves the flow matching ODE with classifier-free guidance, as one compiled program.

    The conditions are encoded and projected to the cross-attention KV cache once, before the solver's steps.

    Args:
        config: The model, including its solver and guidance settings.
        params: The parameters of `vae`, `conditioner` and `dit`.
        conditions: A batch of conditioner inputs.
        noise: The Gaussian noise at which the ODE starts.
        constraints: If given, they steer the steps after `sampling.steering_from`. Requires a batch size of 1.

    Returns:
        Latents at the autoencoder's scale, that is, divided by `vae.latent_scale`.
    """
    # Only the settings that change the program are static, so that changing another does not trace the DiT again.
    sampling = config.sampling
    static_sampling = SamplingConfig(
        solver=sampling.solver,
        guidance=sampling.guidance,
        guidance_interval=sampling.guidance_interval,
        steering_steps=0 if constraints is None else sampling.steering_steps,
        steering_from=sampling.steering_from,
    )
    static_config = replace(config, sampling=static_sampling)

    def sample_batch(inputs: tuple[Conditions, Array]) -> Float[jax.Array, "batch tokens channels"]:
        return _sample_latents(static_config, params, *inputs, sampling.steps, constraints)

    if constraints is not None or len(noise) > 1:
        return sample_batch((conditions, noise))
    return call_in_batch(sample_batch, (static_config, id(params), sampling.steps), (conditions, noise))


@partial(jit_with_trace_cache, static_argnames="shape")
def sample_noise(seed: np.uint32, shape: tuple[int, ...]) -> Float[jax.Array, " *shape"]:
    """Returns the Gaussian noise of `seed`, from the first of the two keys that its PRNG key splits into."""
    noise_key, _ = jax.random.split(jax.random.key(seed))
    return jax.random.normal(noise_key, shape)


@_jit_network("config", lambda config: config.dit.width)
def _sample_latents(
    config: ModelConfig,
    params: PyTree,
    conditions: Conditions,
    noise: Float[Array, "batch tokens channels"],
    step_count: int,
    constraints: PaddedConstraints | None,
) -> Float[jax.Array, "batch tokens channels"]:
    networks = Networks.from_config(config)
    sampling = config.sampling
    latent_scale = config.vae.latent_scale
    dit_variables = {"params": params["dit"]}
    context = encode_conditions(config, params, conditions)

    def make_velocity_fn(context: Context | None) -> VelocityFn:
        context_cache = None if context is None else networks.dit.bind(dit_variables).precompute_context(context)
        network_fn = partial(networks.dit.apply, dit_variables, context_cache=context_cache, method="predict")
        return lambda x, t: predict_velocity(network_fn, x, t, config.flow)[0]

    unconditional_fn = make_velocity_fn(make_unconditional_context(config.conditioner, context))
    conditional_fn = make_velocity_fn(context)
    velocity_fn = apply_classifier_free_guidance(
        conditional_fn, unconditional_fn, sampling.guidance, sampling.guidance_interval
    )
    if constraints is not None:
        refine_fn = partial(
            refine_latents,
            networks.vae,
            params["vae"],
            constraints=constraints,
            key=jax.random.key(0),
            step_count=sampling.steering_steps,
        )
        velocity_fn = apply_steering(
            velocity_fn, lambda denoised: refine_fn(denoised / latent_scale) * latent_scale, sampling.steering_from
        )
    latents = solve_ode(velocity_fn, jnp.asarray(noise), step_count, sampling.solver, sampling.guidance_interval)
    return latents / latent_scale


def encode_mesh(config: ModelConfig, params: PyTree, triangles: Float[np.ndarray, "faces 3 3"], seed: int) -> Latents:
    """Returns the latents of `triangles`, given the autoencoder's `params`.

    As in training, the encoder's input is sampled from the isosurface of the mesh's SDF and not from `triangles`, so
    that interior faces and flipped normals have no effect.
    """
    frame = Frame.from_bounding_box(triangles.reshape(-1, 3))
    capped_triangles = cap_holes(frame.to_model(triangles))
    sdf_grid = compute_sdf_grid(capped_triangles, min(config.sampling.resolution, MAX_SDF_RESOLUTION))
    samples = sample_surface(np.random.default_rng(seed), sdf_grid.extract_triangles(), config.vae.input_points)
    surface = np.concatenate([samples.points, samples.normals], 1, dtype=np.float32)
    noise = jax.random.normal(jax.random.key(seed), (1, config.vae.tokens, config.vae.channels))
    tokens = sample_posterior(Networks.from_config(config).vae, params, surface[None], noise)
    return Latents(np.asarray(tokens)[0], frame)


def make_latent_field(vae: ShapeVae, params: PyTree, latents: Float[Array, "1 tokens channels"]) -> ScalarField:
    """Returns a function that evaluates the decoded field of `latents`, positive inside, at any number of points."""
    kv_cache = _decode_latents(vae, params, latents)
    small_batch_size = get_platform_batch_size(SMALL_QUERY_BATCH_SIZE)
    large_batch_size = get_platform_batch_size(LARGE_QUERY_BATCH_SIZE)

    def evaluate_field(points: Points) -> Float[np.ndarray, " points"]:
        batch_size = small_batch_size if len(points) <= 4 * small_batch_size else large_batch_size
        batch_values = [
            _query_field(vae, params, kv_cache, pad_rows(points[start : start + batch_size], batch_size))
            for start in range(0, len(points), batch_size)
        ]
        return np.concatenate(batch_values)[: len(points)]

    return evaluate_field


@partial(jax.jit, static_argnames="vae")
def sample_posterior(
    vae: ShapeVae,
    params: PyTree,
    surfaces: Float[Array, "batch points 6"],
    noise: Float[Array, "batch tokens channels"],
) -> Float[jax.Array, "batch tokens channels"]:
    """Returns the sample of the posterior of `surfaces` that the standard normal `noise` maps to."""
    return vae.bind({"params": params}).encode(surfaces).reparameterize(noise)


@_jit_network("vae", lambda vae: vae.config.width)
def _decode_latents(vae: ShapeVae, params: PyTree, latents: Float[Array, "1 tokens channels"]) -> KVCache:
    return vae.bind({"params": params}).decode(latents)


@_jit_network("vae", lambda vae: vae.config.width)
def _query_field(
    vae: ShapeVae, params: PyTree, kv_cache: KVCache, points: Float[Array, "points 3"]
) -> Float[jax.Array, " points"]:
    return vae.bind({"params": params}).query_field(kv_cache, points[None])[0]
