"""Parity with upstream's pipeline, from the released file layout and an RGBA image to the decoded field."""

from dataclasses import replace

import jax
import numpy as np

import axolotl_jax as ax
from axolotl_jax.arrays import IMAGENET_MEAN, IMAGENET_STD
from axolotl_jax.completion.latents import sample_latents
from axolotl_jax.geometry import Frame
from axolotl_jax.models.flow_matching import apply_classifier_free_guidance, solve_ode
from axolotl_jax.models.inputs import recenter_image, to_conditions
from axolotl_jax.models.networks import Networks
from axolotl_jax.scene import Scene


def record_trajectory(velocity_fn, noise, step_count):
    """Returns `(x, t)` before each of upstream's steps. Its last step has size zero, so `solve_ode` skips it."""
    states = []

    def record_and_evaluate(x, t):
        states.append((x, t))
        with jax.disable_jit(False):
            return velocity_fn(x, t)

    with jax.disable_jit():
        final_x = solve_ode(record_and_evaluate, noise, step_count)
    return [*states, (final_x, np.ones(len(noise), np.float32))]


def test_image_to_field_pipeline_matches_upstream(open_case, hunyuan_directory, decode_dense_grid):
    case = open_case("sampler")
    upstream_arguments = case.config["call"]
    model = ax.load(hunyuan_directory).with_sampling(
        steps=upstream_arguments["num_inference_steps"], guidance=upstream_arguments["guidance_scale"]
    )
    config = replace(model.config, dtype="float32")
    networks = Networks.from_config(config)
    vae, conditioner, dit = (
        network.bind({"params": model.params[name]}) for name, network in networks._asdict().items()
    )

    # Preprocessing and conditioning.
    images = np.stack([recenter_image(rgba, config.conditioner.recentring) for rgba in case["rgba"]])
    case.assert_matches("image", images.transpose(0, 3, 1, 2) / 127.5 - 1)
    scenes = [Scene.from_capture(ax.Capture(picture=rgba), 1) for rgba in case["rgba"]]
    samples = [to_conditions(scene.make_observation(Frame(), 0), config.conditioner) for scene in scenes]
    conditions = jax.tree.map(lambda *leaves: np.stack(leaves), *samples)
    pixels = (conditions.images[:, 0] / 255 - IMAGENET_MEAN) / IMAGENET_STD
    case.assert_matches("pixel_values", pixels.transpose(0, 3, 1, 2))
    context = conditioner(conditions)
    case.assert_matches("context", context.tokens)

    # Each sampling step.
    def make_velocity_fn(context_cache):
        return jax.jit(lambda x, t: networks.dit.apply(dit.variables, x, t, context_cache, method="predict")[0])

    conditional_fn = make_velocity_fn(dit.precompute_context(context))
    unconditional_fn = make_velocity_fn(None)
    guided_fn = apply_classifier_free_guidance(conditional_fn, unconditional_fn, config.sampling.guidance)
    states = record_trajectory(guided_fn, case["noise"], config.sampling.steps)
    case.assert_matches("velocity_cond", [conditional_fn(*state) for state in states])
    case.assert_matches("velocity_uncond", [unconditional_fn(*state) for state in states])
    case.assert_matches("trajectory", [x for x, _ in [*states[1:], states[-1]]])
    timesteps = [t[0] for _, t in states]
    case.assert_matches("model_t", timesteps)
    case.assert_matches("sigmas", [*timesteps, 1])

    # The compiled sampler, in each precision, and decoding.
    latents = sample_latents(config, model.params, conditions, case["noise"])
    case.assert_matches("latents", latents * config.vae.latent_scale)
    for dtype, tolerance in (("float16", 0.005), ("bfloat16", 0.04)):
        half_precision_latents = sample_latents(replace(config, dtype=dtype), model.params, conditions, case["noise"])
        assert 0 < np.linalg.norm(half_precision_latents - latents) < tolerance * np.linalg.norm(latents)
    case.assert_matches("grid_logits", decode_dense_grid(vae, latents, upstream_arguments["octree_resolution"] + 1))

    # The default schedule of 50 steps.
    default_states = record_trajectory(lambda x, t: x, np.zeros((1, 1, 1), np.float32), 50)
    default_timesteps = np.array([t[0] for _, t in default_states])
    case.assert_recorded_match(
        {
            "model_t_50": default_timesteps,
            "timesteps_50": 1000 * default_timesteps,
            "sigmas_50": [*default_timesteps, 1],
        }
    )
