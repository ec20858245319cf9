"""Compares an observation with the inputs that a model's conditioner accepts."""

from axolotl_jax.errors import InputError
from axolotl_jax.models.config import ConditionerConfig
from axolotl_jax.observation import OBJECT, UNKNOWN, Observation


def check_model_inputs(observation: Observation, config: ConditionerConfig) -> None:
    """Raises `InputError` if `observation` lacks the images, points or cameras that `config` requires."""
    requires_cameras = config.uses_cameras and not config.optional_cameras
    if not observation.view_count and not config.points:
        raise InputError("this model needs an image, but the input has 0 views")
    if not observation.point_count and config.omni_points:
        raise InputError("this model needs points as well as an image, but the input has 0 points; pass `points`")
    if observation.view_count and observation.cameras is None and requires_cameras:
        raise InputError(
            "this model needs each image's camera, but the input has none; "
            "the model hunyuan3d-2.1 accepts an image without a camera"
        )


def describe_unused_inputs(
    observation: Observation, config: ConditionerConfig, input_view_count: int
) -> tuple[str, ...]:
    """Returns one warning for each part of `observation` that the model ignores or may misinterpret.

    Args:
        observation: The observation that is completed.
        config: The model's conditioner.
        input_view_count: The number of views in the user's input, before view selection.
    """
    labels = observation.labels
    warnings = []
    if input_view_count > config.views:
        warnings.append(f"The model uses {config.views} of the {input_view_count} views.")
    if observation.cameras is not None and not config.uses_cameras:
        warnings.append("The model cannot use cameras.")
    if observation.point_count and not config.uses_points:
        warnings.append("The model cannot use points, so they are only used to register its result.")
    if not config.masking and labels is not None and (labels == UNKNOWN).any():
        warnings.append("The model cannot distinguish occluded pixels from background.")
    if labels is not None and (labels == OBJECT).all():
        warnings.append(
            "The image has no transparent background, so the model takes all of it for the object; "
            "set `mask`, or use an image whose alpha channel is the object mask."
        )
    return tuple(warnings)
