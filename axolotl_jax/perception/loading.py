"""Loads transformers models from the Hugging Face Hub or a local directory."""

from typing import Any

from numpy.typing import ArrayLike

from axolotl_jax.errors import InputError, require_extra

# The commits of the default models, so that a change on the Hub does not change results. Other models load from main.
PINNED_REVISIONS = {
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "Intel/zoedepth-nyu-kitti": "f364d4c7936e91f465abba182208dd68142bf0ca",
    "facebook/dinov3-vitl16-pretrain-lvd1689m": "ea8dc2863c51be0a264bab82070e3e8836b02d51",
}


def load_pretrained(class_name: str, name: str, description: str, **options: Any) -> Any:
    """Returns `transformers.<class_name>.from_pretrained(name, **options)`, without running the repository's code.

    A model is moved to the accelerator, if there is one.

    Args:
        class_name: A model, config or processor class of transformers, such as "AutoModel".
        name: A Hub ID or a local directory.
        description: What `name` is expected to be, for the error message, such as "a depth model".
        **options: Further keywords of `from_pretrained`.
    """
    with require_extra("photo"):
        import torch
        import transformers
    pretrained_class = getattr(transformers, class_name)
    try:
        loaded = pretrained_class.from_pretrained(
            name, revision=PINNED_REVISIONS.get(name, "main"), trust_remote_code=False, **options
        )
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"cannot be loaded as {description} ({cause}). "
            "For a gated model, accept its license on the Hub and run 'hf auth login'",
            path=name,
        ) from error
    if isinstance(loaded, torch.nn.Module):
        loaded.to(torch.accelerator.current_accelerator(check_available=True) or "cpu").requires_grad_(False)
    return loaded


def to_tensor(values: ArrayLike, model: Any) -> Any:
    """Returns `values` as a tensor on the device of `model`, in its dtype if they are floats."""
    import torch

    tensor = torch.as_tensor(values, device=model.device)
    return tensor.to(model.dtype) if tensor.is_floating_point() else tensor
