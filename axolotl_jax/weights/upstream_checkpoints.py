"""Detects and opens checkpoints of Hunyuan3D-2.1, Hunyuan3D-Omni, VecSetX and DINOv2 in their upstream layouts."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from axolotl_jax.arrays import PyTree
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.models.config import ConditionerConfig, ModelConfig, RecenteringConfig
from axolotl_jax.models.variants import HUNYUAN, OMNI, PAPER
from axolotl_jax.models.vecset import ENCODER_PARAM_NAMES
from axolotl_jax.weights.hub import DINO_TERMS, HUNYUAN_TERMS, OMNI_TERMS, VECSET_TERMS, LicenseTerms
from axolotl_jax.weights.torch_converter import MAX_REPORTED_NAME_COUNT, NetworkConfig, WeightConverter
from axolotl_jax.weights.torch_reader import WEIGHT_SUFFIXES, LazyTensor, open_tensors, select_by_prefix
from axolotl_jax.weights.upstream_configs import (
    check_supported_settings,
    flatten_settings,
    infer_vecset_config,
    parse_dino_config,
    parse_dit_config,
    parse_vae_config,
)

HUNYUAN_DIT_DIRECTORY_NAME = "hunyuan3d-dit-v2-1"
HUNYUAN_VAE_DIRECTORY_NAME = "hunyuan3d-vae-v2-1"
HUNYUAN_DINO_PREFIX = "conditioner.main_image_encoder.model."


@dataclass(frozen=True, eq=False)
class UpstreamCheckpoint:
    """An upstream checkpoint whose tensor names and shapes are validated, and whose values are not yet read.

    Attributes:
        name: The name of the upstream model.
        config: The model config. For a network that `params` lacks, it has the paper's settings.
        params: The Flax parameter trees, with `StreamedArray` leaves.
        release_directory: The root of the release, which contains its license files.
        weight_paths: The files from which `params` is read.
        terms: The license terms that apply.
    """

    name: str
    config: ModelConfig
    params: dict[str, PyTree]
    release_directory: Path
    weight_paths: list[Path]
    terms: list[LicenseTerms]


def open_upstream_checkpoint(path: Path, get_dino_directory: Callable[[], Path]) -> UpstreamCheckpoint:
    """Detects which upstream model `path` holds, and returns its checkpoint.

    Args:
        path: The directory of a release, one of its subdirectories, or a weights file.
        get_dino_directory: Returns the directory of a DINOv2 checkpoint. It is called for Hunyuan3D-Omni only.
    """
    if path.is_file() and path.suffix.lower() not in WEIGHT_SUFFIXES:
        raise InputError(f"expected a directory or a weights file ({', '.join(WEIGHT_SUFFIXES)})", path=path)
    directory = path.parent if path.is_file() else path
    weights_path = path if path.is_file() else None
    for candidate in (directory, directory / HUNYUAN_DIT_DIRECTORY_NAME, directory / HUNYUAN_VAE_DIRECTORY_NAME):
        if (candidate / "config.yaml").exists() or (_has_hunyuan_directory_name(candidate) and candidate.is_dir()):
            return _open_hunyuan(candidate, weights_path if candidate == directory else None)
    for candidate in (directory, directory.absolute().parent):
        if (candidate / "cond_encoder").is_dir():
            return _open_omni(candidate, weights_path, _open_dino(get_dino_directory(), None))
    if (directory / "config.json").exists():
        return _open_dino(directory, weights_path)
    if weights_path:
        return _open_vecset(weights_path)
    vecset_paths = sorted([*directory.glob("*.pth"), *directory.glob("*/checkpoint-*.pth")])
    if not vecset_paths:
        raise InputError("contains no checkpoint of Hunyuan3D-2.1, Hunyuan3D-Omni, VecSetX or DINOv2", path=path)
    if len(vecset_paths) > 1:
        raise InputError(f"contains {len(vecset_paths)} checkpoints; specify one, such as {vecset_paths[0]}", path=path)
    return _open_vecset(vecset_paths[0])


def _open_hunyuan(directory: Path, weights_path: Path | None) -> UpstreamCheckpoint:
    """Opens the DiT directory of Hunyuan3D-2.1, which has all three networks, or its VAE directory."""
    upstream_config = _read_config_file(directory / "config.yaml")
    weights_path = weights_path or _find_weights_file(directory)
    tensors = open_tensors(weights_path)
    with wrap_read_errors(directory / "config.yaml", "a config of Hunyuan3D-2.1"):
        config = _parse_hunyuan_config(upstream_config)
    release_directory = directory.absolute().parent if _has_hunyuan_directory_name(directory) else directory
    if "model" not in upstream_config:
        params = {"vae": _convert_tensors(weights_path, tensors, config.vae)}
        return UpstreamCheckpoint("Hunyuan3D-2.1", config, params, release_directory, [weights_path], [HUNYUAN_TERMS])

    unexpected_names = [name for name in tensors if not name.startswith(("model.", "vae.", HUNYUAN_DINO_PREFIX))]
    if unexpected_names:
        raise InputError(
            f"unexpected tensors: {', '.join(unexpected_names[:MAX_REPORTED_NAME_COUNT])}", path=weights_path
        )
    dino_tensors = select_by_prefix(tensors, HUNYUAN_DINO_PREFIX)
    params = {
        "dit": _convert_tensors(weights_path, select_by_prefix(tensors, "model."), config.dit),
        "conditioner": {"image_encoder": _convert_tensors(weights_path, dino_tensors, config.conditioner.images)},
    }
    # Prefer the separate VAE file, with which upstream encodes. Upstream loads the copy in the DiT's file without
    # checking its keys.
    weight_paths = [weights_path]
    vae_directory = release_directory / HUNYUAN_VAE_DIRECTORY_NAME
    if vae_directory.is_dir():
        vae_path = _find_weights_file(vae_directory)
        weight_paths.append(vae_path)
        params["vae"] = _convert_tensors(vae_path, open_tensors(vae_path), config.vae)
    else:
        params["vae"] = _convert_tensors(weights_path, select_by_prefix(tensors, "vae."), config.vae)
    terms = [HUNYUAN_TERMS, DINO_TERMS]
    return UpstreamCheckpoint("Hunyuan3D-2.1", config, params, release_directory, weight_paths, terms)


def _parse_hunyuan_config(upstream_config: dict[str, Any]) -> ModelConfig:
    vae_config = parse_vae_config(upstream_config.get("vae", upstream_config))
    dit_config = replace(HUNYUAN.dit, tokens=vae_config.tokens, channels=vae_config.channels)
    config = replace(HUNYUAN, vae=vae_config, dit=dit_config)
    if "model" not in upstream_config:
        return config
    image_processor = flatten_settings(upstream_config["image_processor"])
    conditioner_config = replace(
        HUNYUAN.conditioner,
        images=parse_dino_config(upstream_config["conditioner"]),
        recentring=RecenteringConfig(image_processor["size"], image_processor["border_ratio"]),
    )
    return replace(config, dit=parse_dit_config(upstream_config["model"]), conditioner=conditioner_config)


def _open_omni(release_directory: Path, weights_path: Path | None, dino: UpstreamCheckpoint) -> UpstreamCheckpoint:
    """Opens Hunyuan3D-Omni with the image encoder `dino`. `weights_path` may select a file in `model/`."""
    if weights_path and weights_path.absolute().parent.name == "model":
        dit_path = weights_path
    else:
        dit_path = _find_weights_file(release_directory / "model")
    vae_path = _find_weights_file(release_directory / "vae")
    point_encoder_path = _find_weights_file(release_directory / "cond_encoder")
    dit_settings = _read_config_file(release_directory / "model" / "config.json")
    vae_settings = _read_config_file(release_directory / "vae" / "config.json")
    with wrap_read_errors(release_directory, "the configs of Hunyuan3D-Omni"):
        assert OMNI.conditioner.omni_points
        point_encoder_config_path = release_directory / "cond_encoder" / "config.json"
        if point_encoder_config_path.exists():
            check_supported_settings(flatten_settings(_read_config_file(point_encoder_config_path)), ["include_pi"])
        dit_config = parse_dit_config(dit_settings)
        vae_config = parse_vae_config({"scale_factor": OMNI.vae.latent_scale} | vae_settings)
        omni_config = replace(OMNI.conditioner.omni_points, width=dit_config.context_width)
        conditioner_config = replace(OMNI.conditioner, images=dino.config.conditioner.images, omni_points=omni_config)
        config = replace(OMNI, dit=dit_config, vae=vae_config, conditioner=conditioner_config)
    vae_tensors = {name.removeprefix("sal."): tensor for name, tensor in open_tensors(vae_path).items()}
    params = {
        "dit": _convert_tensors(dit_path, open_tensors(dit_path), dit_config),
        "vae": _convert_tensors(vae_path, vae_tensors, vae_config),
        "conditioner": {
            **dino.params["conditioner"],
            "omni_points": _convert_tensors(point_encoder_path, open_tensors(point_encoder_path), omni_config),
        },
    }
    weight_paths = [dit_path, vae_path, point_encoder_path, *dino.weight_paths]
    terms = [OMNI_TERMS, *dino.terms]
    return UpstreamCheckpoint("Hunyuan3D-Omni", config, params, release_directory, weight_paths, terms)


def _open_dino(directory: Path, weights_path: Path | None) -> UpstreamCheckpoint:
    upstream_config = _read_config_file(directory / "config.json")
    with wrap_read_errors(directory / "config.json", "a config of DINOv2"):
        # The default of None rejects a config that has no `model_type`.
        dino_config = parse_dino_config({"model_type": None} | upstream_config)
    weights_path = weights_path or _find_weights_file(directory)
    params = {"image_encoder": _convert_tensors(weights_path, open_tensors(weights_path), dino_config)}
    conditioner_config = replace(PAPER.conditioner, images=dino_config)
    return _make_encoder_checkpoint("DINOv2", conditioner_config, params, weights_path, DINO_TERMS)


def _open_vecset(weights_path: Path) -> UpstreamCheckpoint:
    """Opens a VecSetX autoencoder, and keeps its encoder only."""
    all_tensors = open_tensors(weights_path)
    # A training checkpoint has the model under `model`, beside the optimizer state.
    tensors = select_by_prefix(all_tensors, "model.") or all_tensors
    tensors.pop("point_embed.basis", None)  # The Fourier frequencies are constants, which `VecSet` computes.
    if not any(name.startswith(("point_embed.", "cross_attend_blocks.")) for name in tensors):
        raise InputError("is not VecSetX, and its directory has no config.yaml or config.json", path=weights_path)
    with wrap_read_errors(weights_path, "VecSetX"):
        vecset_config = infer_vecset_config(tensors)
    vecset_params = _convert_tensors(weights_path, tensors, vecset_config)
    params = {"point_encoder": {name: tree for name, tree in vecset_params.items() if name in ENCODER_PARAM_NAMES}}
    conditioner_config = replace(PAPER.conditioner, points=vecset_config)
    return _make_encoder_checkpoint("VecSetX", conditioner_config, params, weights_path, VECSET_TERMS)


def _make_encoder_checkpoint(
    name: str, conditioner_config: ConditionerConfig, params: PyTree, weights_path: Path, terms: LicenseTerms
) -> UpstreamCheckpoint:
    # The VecSetX release has one subdirectory for each variant, and all their names contain `_vec1024`.
    directory = weights_path.absolute().parent
    release_directory = directory.parent if "_vec1024" in directory.name else weights_path.parent
    config = replace(PAPER, conditioner=conditioner_config)
    return UpstreamCheckpoint(name, config, {"conditioner": params}, release_directory, [weights_path], [terms])


def _has_hunyuan_directory_name(directory: Path) -> bool:
    return directory.absolute().name in (HUNYUAN_DIT_DIRECTORY_NAME, HUNYUAN_VAE_DIRECTORY_NAME)


def _convert_tensors(weights_path: Path, tensors: Mapping[str, LazyTensor], config: NetworkConfig) -> PyTree:
    with wrap_read_errors(weights_path, "a checkpoint"):
        return WeightConverter.from_config(config).from_torch(tensors)


def _find_weights_file(directory: Path) -> Path:
    for stem in ("model.fp16", "model", "pytorch_model"):
        for suffix in WEIGHT_SUFFIXES:
            path = directory / f"{stem}{suffix}"
            if path.exists():
                return path
    raise InputError("contains no weights file, such as model.fp16.ckpt or pytorch_model.bin", path=directory)


def _read_config_file(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "a config"):
        content = path.read_bytes()
        return dict(yaml.safe_load(content) if path.suffix == ".yaml" else json.loads(content))
