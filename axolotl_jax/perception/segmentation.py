"""Object segmentation with SAM 2, from point or box prompts."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy.typing import ArrayLike
from PIL import Image

from axolotl_jax.arrays import IMAGENET_MEAN, IMAGENET_STD
from axolotl_jax.errors import InputError
from axolotl_jax.perception.loading import load_pretrained, to_tensor

DEFAULT_SEGMENTATION_MODEL = "facebook/sam2.1-hiera-tiny"
INPUT_SIZE = 1024
# SAM's stability score is the area of a mask at a logit threshold of 1, divided by its area at -1.
MIN_STABILITY_SCORE = 0.75
# Smaller connected components are removed, and smaller holes are filled. Both are fractions of the mask's area.
MIN_COMPONENT_FRACTION = 0.02
MIN_HOLE_FRACTION = MIN_COMPONENT_FRACTION**2


def segment_object(
    image: UInt8[np.ndarray, "height width 3"],
    clicks: Sequence[Sequence[float]] = (),
    box: Sequence[float] | None = None,
    excluded_clicks: Sequence[Sequence[float]] = (),
    model_name: str = DEFAULT_SEGMENTATION_MODEL,
) -> Bool[np.ndarray, "height width"]:
    """Returns the mask of the object that the prompts select in `image`.

    Args:
        image: An RGB image.
        clicks: Positive point prompts: pixels (x, y) on the object.
        box: A box prompt, (x0, y0, x1, y1) in pixels.
        excluded_clicks: Negative point prompts: pixels (x, y) outside the object.
        model_name: The Hugging Face Hub ID or the local directory of a SAM 2 checkpoint.
    """
    size = np.array(image.shape[1::-1])
    image_description = f"the image, which is {size[0]} wide and {size[1]} high"
    points = np.array([*clicks, *excluded_clicks], float).reshape(-1, 2)
    outside_points = points[~((points >= 0) & (points < size)).all(1)]
    if len(outside_points):
        x, y = outside_points[0]
        raise InputError(f"click ({x:g}, {y:g}) is outside {image_description}")
    prompts: dict[str, list] = {}
    if len(points):
        prompts["input_points"] = [[(points * INPUT_SIZE / size).tolist()]]
        prompts["input_labels"] = [[[1] * len(clicks) + [0] * len(excluded_clicks)]]
    if box is not None:
        corners = np.sort(np.reshape(box, (2, 2)), 0).clip(0, size)
        if not (np.ptp(corners, axis=0) >= 1).all():
            raise InputError(f"box {np.ravel(box).tolist()} does not overlap {image_description}")
        prompts["input_boxes"] = [[(corners * INPUT_SIZE / size).ravel().tolist()]]

    is_ambiguous = len(points) == 1 and box is None
    logits, iou_scores = _predict_masks(model_name, image, prompts, multimask_output=is_ambiguous)
    selected_logits = logits[_select_mask_index(logits, iou_scores)]
    mask = cv2.resize(selected_logits, size.tolist(), interpolation=cv2.INTER_LINEAR) > 0
    if not mask.any():
        raise InputError("no object was found: the predicted mask is empty; try another click, or a box")
    area = mask.sum()
    mask = _remove_small_components(mask, MIN_COMPONENT_FRACTION * area)
    return ~_remove_small_components(~mask, MIN_HOLE_FRACTION * area)


def _select_mask_index(logits: Float[np.ndarray, "masks rows columns"], iou_scores: Float[np.ndarray, " masks"]) -> int:
    """Returns the index of the mask with the best predicted IoU, among those near the largest stable area.

    One click may select a bottle or only its label, and SAM often scores the label higher.
    """
    inner_areas, areas, outer_areas = ((logits > threshold).sum((1, 2)) for threshold in (1, 0, -1))
    stable_areas = areas * (inner_areas > MIN_STABILITY_SCORE * outer_areas)
    is_large = stable_areas >= stable_areas.max() / 2
    return int(np.argmax(iou_scores + is_large))


def _predict_masks(
    model_name: str, image: UInt8[np.ndarray, "height width 3"], prompts: dict[str, list], multimask_output: bool
) -> tuple[Float[np.ndarray, "masks rows columns"], Float[np.ndarray, " masks"]]:
    """Returns the low-resolution mask logits and the predicted IoU scores of SAM 2 for `image` and `prompts`."""
    # The released checkpoints are of the video model, which contains the image model.
    config = load_pretrained("AutoConfig", model_name, "SAM 2")
    model = load_pretrained("Sam2Model", model_name, "SAM 2", config=config, dtype="float32")
    # Preprocessed here, because SAM 2's own processor requires torchvision.
    resized = Image.fromarray(image).resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR)
    normalized = (np.asarray(resized, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    inputs: dict[str, ArrayLike] = {"pixel_values": normalized.transpose(2, 0, 1)[None], **prompts}
    tensors = {name: to_tensor(values, model) for name, values in inputs.items()}
    outputs = model(**tensors, multimask_output=multimask_output)
    return outputs.pred_masks[0, 0].cpu().numpy(), outputs.iou_scores[0, 0].cpu().numpy()


def _remove_small_components(
    mask: Bool[np.ndarray, "height width"], min_area: float
) -> Bool[np.ndarray, "height width"]:
    """Returns `mask` without its connected components of fewer than `min_area` pixels."""
    _, component_labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (statistics[:, cv2.CC_STAT_AREA] >= min_area)[component_labels.astype(int)]
