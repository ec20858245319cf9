"""The initial parameters of a run: pretrained where the initial models provide them, and random elsewhere."""

from collections.abc import Callable
from dataclasses import asdict

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from axolotl_jax.arrays import PyTree
from axolotl_jax.errors import InputError
from axolotl_jax.models.dino import interpolate_position_embeddings
from axolotl_jax.parameter_roles import ENCODER_NAMES
from axolotl_jax.schema import diff_fields
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.weights.model_directory import License, Weights
from axolotl_jax.weights.registry import load_weights


def load_pretrained_weights(config: TrainConfig, param_shapes: PyTree, autoencoder: Weights | None) -> Weights | None:
    """Loads `config.initial_model` and `config.initial_encoders`, and checks them against `config`.

    Args:
        config: The training config.
        param_shapes: The shapes of all the parameters of the run.
        autoencoder: The VAE that encoded the dataset's latents, or None in the autoencoder stage.

    Returns:
        The subtree of the parameters that those models provide, with their combined license. None if `config` names
        no model.
    """
    models = {name: load_weights(name) for name in (config.initial_model, *config.initial_encoders) if name}
    if not models and config.random_encoders:
        return None
    conditioner_shapes = param_shapes.get("conditioner", {})
    params: dict[str, PyTree] = {"conditioner": {}}
    for model_name, weights in models.items():
        if model_name == config.initial_model:
            network = "dit" if config.stage == "flow" else "vae"
            _check_initial_model(model_name, weights, config, network, autoencoder)
            params[network] = weights.params[network]
        params["conditioner"] |= _select_conditioner_params(model_name, weights, config, conditioner_shapes)
    if config.model.conditioner.frozen_encoders:
        missing_encoders = (set(ENCODER_NAMES) & conditioner_shapes.keys()) - params["conditioner"].keys()
        if missing_encoders:
            source = f"{', '.join(models)}: has" if models else "without an initial_model, there is"
            raise InputError(
                f"{source} no {min(missing_encoders)}, which is frozen and would stay random; "
                "add a model that has one to initial_encoders, or set model.conditioner.frozen_encoders=False"
            )
    if not models:
        return None
    combined_license = sum((weights.license for weights in models.values()), License())
    provenance = {"models": [weights.provenance for weights in models.values()]}
    return Weights(config.model, params, combined_license, provenance)


def init_sharded_params(
    init_fn: Callable[[jax.Array], PyTree], key: jax.Array, pretrained_params: PyTree, shardings: PyTree
) -> PyTree:
    """Returns float32 parameters with the given `shardings`.

    The leaves of `pretrained_params` are loaded, and only the other leaves of `init_fn(key)` are computed.
    """
    flat_shardings = flatten_dict(shardings)
    flat_pretrained = flatten_dict(pretrained_params)
    missing_shardings = {path: sharding for path, sharding in flat_shardings.items() if path not in flat_pretrained}

    def init_missing_params(key: jax.Array) -> dict[tuple[str, ...], jax.Array]:
        return {path: leaf for path, leaf in flatten_dict(init_fn(key)).items() if path in missing_shardings}

    # Unlike `device_put`, this does not send each array to every host to check that the hosts agree.
    loaded_params = {
        path: jax.make_array_from_callback(leaf.shape, flat_shardings[path], leaf.__getitem__).astype(np.float32)
        for path, leaf in flat_pretrained.items()
    }
    random_params = jax.jit(init_missing_params, out_shardings=missing_shardings)(key)
    return unflatten_dict(random_params | loaded_params)


def _check_initial_model(
    model_name: str, weights: Weights, config: TrainConfig, network: str, autoencoder: Weights | None
) -> None:
    """Raises `InputError` unless `weights` has `network` as `config` describes it, and its VAE is `autoencoder`."""
    if network not in weights.params:
        raise InputError(f"initial_model {model_name}: has no {network} parameters")
    actual_fields = asdict(getattr(weights.config, network))
    expected_fields = asdict(getattr(config.model, network))
    changed_fields = diff_fields(actual_fields, expected_fields, f"model.{network}")
    if changed_fields:
        raise InputError(f"initial_model {model_name}: differs from this config in {', '.join(changed_fields)}")
    if autoencoder and autoencoder.compute_autoencoder_fingerprint() != weights.compute_autoencoder_fingerprint():
        if not config.cache_latents:
            raise InputError(f"autoencoder {config.autoencoder}: differs from the VAE of initial_model {model_name}")
        raise InputError(
            f"was encoded by a different autoencoder than that of initial_model {model_name}; "
            "run `axolotl encode` on it with that model, and replace its latents",
            path=config.dataset,
        )


def _select_conditioner_params(
    model_name: str, weights: Weights, config: TrainConfig, conditioner_shapes: PyTree
) -> PyTree:
    """Returns the conditioner modules of `weights` that the run uses: all of `initial_model`'s, else the encoders."""
    is_initial_model = model_name == config.initial_model
    available_params = weights.params.get("conditioner", {})
    params = {
        module_name: available_params[module_name]
        for module_name in conditioner_shapes
        if module_name in available_params and (is_initial_model or module_name in ENCODER_NAMES)
    }
    if not params and not is_initial_model:
        raise InputError(f"{model_name} in initial_encoders: has no encoder that this run uses")
    # The number of heads does not affect any shape, so it needs its own check.
    for encoder_name, field_name in zip(ENCODER_NAMES, ("images", "points"), strict=True):
        if encoder_name not in params:
            continue
        actual_head_count = getattr(weights.config.conditioner, field_name).heads
        expected_head_count = getattr(config.model.conditioner, field_name).heads
        if actual_head_count != expected_head_count:
            raise InputError(
                f"{model_name}: model.conditioner.{field_name}.heads is {actual_head_count}, "
                f"but this config has {expected_head_count}"
            )
    if "image_encoder" in params:
        dino_config = config.model.conditioner.images
        params["image_encoder"] = interpolate_position_embeddings(params["image_encoder"], dino_config)
    actual_shapes = jax.tree.map(np.shape, params)
    expected_shapes = jax.tree.map(np.shape, {module_name: conditioner_shapes[module_name] for module_name in params})
    mismatched_paths = diff_fields(actual_shapes, expected_shapes)
    if mismatched_paths:
        raise InputError(
            f"{model_name}: the conditioner's parameter shapes do not match this config, first at {mismatched_paths[0]}"
        )
    return params
