"""Selects the depth of a capture's views: measured, rendered from a splat, or predicted and aligned to either."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import Capture, View
from axolotl_jax.io.images import format_size, has_same_aspect_ratio
from axolotl_jax.io.npz import PATCH_ROUNDING_TOLERANCE
from axolotl_jax.io.path_resolution import PathResolver
from axolotl_jax.io.view_files import find_view_file
from axolotl_jax.observation import OBJECT
from axolotl_jax.observation.rectification import ViewImages
from axolotl_jax.perception.depth import (
    RELATIVE_DEPTH_SUFFIXES,
    DepthModel,
    align_depth_scale_shift,
    load_depth_model,
    read_relative_depth,
)
from axolotl_jax.scene.splat_depth import replace_depth_with_splat_depth
from axolotl_jax.scene.view_selection import DecodedView, decode_diverse_views

# The limit on decoded views when each one's depth has to be rendered or predicted.
MAX_COMPUTED_DEPTH_VIEW_COUNT = 8
NO_REFERENCE_DEPTH_MESSAGE = (
    "predicted depth is aligned to the views' measured depth or to the depth of `splat`, but most views have neither"
)
SPLAT_MISMATCH_MESSAGE = (
    "in most views the rendered splat does not match the photograph; the splat must be in the frame of the cameras "
    "(nerfstudio exports it in the frame of dataparser_transforms.json)"
)


def decode_views_with_depth(capture: Capture) -> tuple[list[DecodedView], list[View]]:
    """Decodes a diverse subset of the views of `capture`, with the depth from its splat or prediction if it has one.

    Returns:
        `(decoded_views, empty_views)`, as `decode_diverse_views` does.
    """
    views = attach_splat_depth(capture)
    prediction_source = capture.predicted_depth
    if not views or (capture.splats is None and not prediction_source):
        return decode_diverse_views(views)

    depth_model_name = None
    if prediction_source:
        path = Path(prediction_source)
        if path.exists() and not (path / "config.json").exists():
            views = _attach_stored_predictions(views, path)
        else:
            depth_model_name = str(prediction_source)

    views = _select_views_facing_box(views, capture.box)
    decoded_views, empty_views = decode_diverse_views(views, MAX_COMPUTED_DEPTH_VIEW_COUNT)
    object_views = [view for view in decoded_views if view.has_object_mask] or decoded_views
    depth_view_count = sum(_get_depth_field_name(view.images) is not None for view in object_views)
    if 2 * depth_view_count < len(object_views):
        raise InputError(NO_REFERENCE_DEPTH_MESSAGE if capture.splats is None else SPLAT_MISMATCH_MESSAGE)
    if depth_model_name:
        depth_model = load_depth_model(depth_model_name)
        decoded_views = [
            view._replace(images=_apply_predicted_depth(view.name, view.images, depth_model)) for view in decoded_views
        ]
    return decoded_views, empty_views


def attach_splat_depth(capture: Capture) -> Sequence[View]:
    """Returns the views of `capture`. If it has a splat, each view renders its depth from the splat when loaded."""
    splats = capture.splats
    if splats is None:
        return capture.views

    def wrap_view(view: View) -> View:
        return replace(view, load=lambda: replace_depth_with_splat_depth(view.load(), view.camera, splats, capture.box))

    return [wrap_view(view) for view in capture.views]


def _select_views_facing_box(views: Sequence[View], box: Float[np.ndarray, "2 3"] | None) -> Sequence[View]:
    """Returns the `views` whose frustum contains the center of `box`, or all of them if none does."""
    if box is None:
        return views
    return [view for view in views if _is_in_frustum(view.camera, box.mean(0))] or views


def _is_in_frustum(camera: Cameras, point: Float[np.ndarray, "3"]) -> bool:
    camera_point = camera.world_to_camera(point)
    return bool((abs(camera_point[:2]) * camera.intrinsics[:2] < camera_point[2] * camera.intrinsics[2:]).all())


def _attach_stored_predictions(views: Sequence[View], prediction_path: Path) -> list[View]:
    """Returns the `views` that have a depth prediction at `prediction_path`. Each applies it when loaded.

    The paper predicts the depth of only one view, because the predictions of several views are inconsistent.
    """

    def wrap_view(view: View, path: Path) -> View:
        def load_images() -> ViewImages:
            return _apply_predicted_depth(view.name, view.load(), lambda _: read_relative_depth(path, 1))

        return replace(view, load=load_images)

    if prediction_path.is_file():
        if len(views) > 1:
            raise InputError(
                f"is one file, but the capture has {len(views)} views; "
                "pass a directory, or select its view with `view`",
                path=prediction_path,
            )
        return [wrap_view(views[0], prediction_path)]

    resolver = PathResolver()
    predicted_views = []
    for view in views:
        if path := find_view_file(resolver, prediction_path, view.name, RELATIVE_DEPTH_SUFFIXES):
            predicted_views.append(wrap_view(view, path))
    if not predicted_views:
        raise InputError(
            f"contains no predicted depth for any view; expected a file such as {Path(views[0].name).stem}.npy",
            path=prediction_path,
        )
    return predicted_views


def _apply_predicted_depth(view_name: str, images: ViewImages, depth_model: DepthModel) -> ViewImages:
    """Returns `images` with its depth replaced by the prediction of `depth_model`, aligned in scale and shift to it."""
    field_name = _get_depth_field_name(images)
    if field_name is None:
        return images
    prediction = depth_model(images.image[None])
    prediction_size = (prediction.shape[2], prediction.shape[1])
    height, width = images.depth.shape
    if not has_same_aspect_ratio(prediction_size, (width, height), PATCH_ROUNDING_TOLERANCE):
        raise InputError(
            f"{view_name} is {width}×{height}, but its predicted depth is {format_size(prediction_size)}; "
            "expected the same aspect ratio"
        )
    aligned_depths = align_depth_scale_shift(prediction, getattr(images, field_name)[None])
    return images._replace(**{field_name: np.asarray(aligned_depths[0])})


def _get_depth_field_name(images: ViewImages) -> str | None:
    """Returns the name of the field of `images` that has the object's depth, or None if that field is empty.

    In a view without a mask, all depth is in `background_depth`.
    """
    field_name = "depth" if (images.labels == OBJECT).any() else "background_depth"
    return field_name if np.any(getattr(images, field_name)) else None
