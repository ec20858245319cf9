"""Parses upstream config files into network configs. A size that a file omits defaults to the released model's."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from axolotl_jax.errors import InputError
from axolotl_jax.models.config import DinoConfig, DitConfig, VaeConfig, VecSetConfig
from axolotl_jax.models.variants import PAPER
from axolotl_jax.schema import parse_dataclass
from axolotl_jax.weights.torch_reader import LazyTensor

VECSET_HEAD_WIDTH = 64
# The only implemented value of each setting. Others change what a network computes, some without changing any shape.
SUPPORTED_SETTINGS = {
    "include_pi": False, "use_pos_emb": False, "qk_norm_type": "rms",
    "hidden_act": "gelu", "layer_norm_eps": 1e-6, "use_cls_token": True, "model_type": "dinov2",
}  # fmt: skip


def parse_dit_config(section: Mapping[str, Any]) -> DitConfig:
    """Returns the `DitConfig` that the DiT `section` of a Hunyuan3D config describes."""
    return _translate_config(
        PAPER.dit,
        section,
        tokens="input_size",
        channels="in_channels",
        context_width="context_dim",
        width="hidden_size",
        heads="num_heads",
        depth="depth",
        expert_blocks="num_moe_layers",
        experts="num_experts",
        experts_per_token="moe_top_k",
    )


def parse_vae_config(section: Mapping[str, Any]) -> VaeConfig:
    """Returns the `VaeConfig` that the VAE `section` of a Hunyuan3D config describes."""
    return _translate_config(
        PAPER.vae,
        section,
        tokens="num_latents",
        channels="embed_dim",
        width="width",
        heads="heads",
        encoder_depth="num_encoder_layers",
        decoder_depth="num_decoder_layers",
        input_points="pc_size",
        sharp_edge_points="pc_sharpedge_size",
        octaves="num_freqs",
        latent_scale="scale_factor",
    )


def parse_dino_config(section: Mapping[str, Any]) -> DinoConfig:
    """Returns the `DinoConfig` of `section`, a DINOv2 config or the conditioner section of a Hunyuan3D config."""
    return _translate_config(
        PAPER.conditioner.images,
        section,
        width="hidden_size",
        heads="num_attention_heads",
        depth="num_hidden_layers",
        image_size="image_size",
        patch_size="patch_size",
    )


def infer_vecset_config(tensors: Mapping[str, LazyTensor]) -> VecSetConfig:
    """Returns the `VecSetConfig` that the names and shapes of `tensors` imply. VecSetX has no config file."""
    default_config = PAPER.conditioner.points
    if not default_config or "point_embed.mlp.weight" not in tensors:
        raise InputError("missing tensors: point_embed.mlp.weight")
    width = tensors["point_embed.mlp.weight"].shape[0]
    latent_queries = tensors.get("latents.weight")
    bottleneck = tensors.get("bottleneck.pre_bottleneck_proj.weight")
    return VecSetConfig(
        tokens=latent_queries.shape[0] if latent_queries else default_config.tokens,
        width=width,
        heads=max(width // VECSET_HEAD_WIDTH, 1),
        depth=len({name.split(".")[1] for name in tensors if name.startswith("layers.")}),
        input_points=default_config.input_points,
        channels=bottleneck.shape[0] if bottleneck else None,
        queries="learnable" if latent_queries else "points",
    )


def flatten_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every setting of `section`, at any depth of `target` and `params` wrappers. Inner overrides outer."""
    settings = dict(section)
    for value in section.values():
        if isinstance(value, Mapping):
            settings |= flatten_settings(value)
    return settings


def check_supported_settings(settings: Mapping[str, Any], names: Iterable[str]) -> None:
    """Raises `InputError` if `settings` gives any of `names` a value other than the one in `SUPPORTED_SETTINGS`."""
    for name in names:
        supported_value = SUPPORTED_SETTINGS[name]
        if settings.get(name, supported_value) != supported_value:
            raise InputError(f"{name} is {settings[name]!r}, and only {supported_value!r} is supported")


def _translate_config[Config: (DinoConfig, DitConfig, VaeConfig)](
    default_config: Config, section: Mapping[str, Any], **upstream_names: str
) -> Config:
    """Returns `default_config` with the settings of `section`. Each keyword is `field_name=upstream_name`."""
    settings = flatten_settings(section)
    check_supported_settings(settings, SUPPORTED_SETTINGS)
    overrides = {field_name: settings[name] for field_name, name in upstream_names.items() if name in settings}
    return parse_dataclass(type(default_config), asdict(default_config) | overrides)
