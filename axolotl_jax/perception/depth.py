"""Monocular depth estimation, and the scale-and-shift alignment of its output to measured depth."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.perception.loading import load_pretrained

RELATIVE_DEPTH_SUFFIXES = (".npy", ".npz")
DEFAULT_METRIC_DEPTH_MODEL = "Intel/zoedepth-nyu-kitti"
METRIC_MODEL_TYPES = ("zoedepth", "glpn")

# A prediction is depth or inverse depth, up to an unknown scale and shift.
type DepthMaps = Float[np.ndarray, "views height width"]
type DepthModel = Callable[[UInt8[np.ndarray, "views height width 3"]], DepthMaps]


def load_depth_model(name: str, metric: bool = False) -> DepthModel:
    """Returns a function that predicts a depth map for each of a batch of RGB images, at the images' resolution.

    Args:
        name: The Hugging Face Hub ID or the local directory of a transformers depth estimation model.
        metric: Whether to reject a relative depth model, whose output has an unknown shift.
    """
    description = "a directory of depth maps or a depth model"
    processor = load_pretrained("AutoImageProcessor", name, description)
    model = load_pretrained("AutoModelForDepthEstimation", name, description)
    config = model.config
    is_metric = config.model_type in METRIC_MODEL_TYPES or getattr(config, "depth_estimation_type", None) == "metric"
    if metric and not is_metric:
        raise InputError(
            "predicts relative depth, which does not determine a shape; "
            f"choose a metric model, such as {DEFAULT_METRIC_DEPTH_MODEL}",
            path=name,
        )

    def predict_depth(image: UInt8[np.ndarray, "height width 3"]) -> Float[np.ndarray, "height width"]:
        inputs = processor(images=Image.fromarray(image), do_pad=False, return_tensors="pt")
        depth = model(**inputs.to(model.device, model.dtype)).predicted_depth[0].float().cpu().numpy()
        # Resized with OpenCV, because the processor's post-processing requires torchvision.
        return cv2.resize(depth, image.shape[1::-1], interpolation=cv2.INTER_LINEAR)

    return lambda images: np.stack([predict_depth(image) for image in images])


def read_relative_depth(path: Path, view_count: int) -> DepthMaps:
    """Returns `view_count` maps from an .npy file, or from the key `depth` of an .npz file of Depth Anything 3."""
    with wrap_read_errors(path, "depth maps"):
        content = np.load(path)
        depths = content if isinstance(content, np.ndarray) else content["depth"]
        depths = depths.astype(np.float32).squeeze()
    expected_batch_shape = (view_count,) if view_count > 1 else ()
    if depths.ndim < 2 or depths.shape[:-2] != expected_batch_shape:
        raise InputError(f"has shape {depths.shape}, but ({view_count}, height, width) was expected", path=path)
    return depths.reshape(view_count, *depths.shape[-2:])


def align_depth_scale_shift(predicted_depths: DepthMaps, measured_depths: DepthMaps) -> DepthMaps:
    """Returns `predicted_depths` after a per-view least-squares fit of scale and shift to `measured_depths`.

    A prediction that correlates negatively with the measurement is inverse depth, and is fitted to the inverse of
    the measurement. The result has the shape of `measured_depths`, and is 0 wherever that is 0.
    """
    aligned_depths = np.zeros_like(measured_depths)
    for predicted, measured, aligned in zip(predicted_depths, measured_depths, aligned_depths, strict=True):
        # Linear interpolation would put silhouette pixels between the object and the background.
        predicted = cv2.resize(predicted, measured.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        predicted = predicted.astype(np.float64)
        valid_mask = (measured > 0) & np.isfinite(predicted)
        if not valid_mask.any():
            continue
        centered = predicted[valid_mask] - predicted[valid_mask].mean()
        exponent = -1.0 if centered @ measured[valid_mask] < 0 else 1.0
        targets = measured[valid_mask] ** exponent
        fitted = centered * (centered @ targets) / (centered @ centered or 1) + targets.mean()
        aligned[valid_mask] = np.power(fitted, exponent, out=np.zeros_like(fitted), where=fitted > 0)
    if not aligned_depths.any():
        raise InputError("the predicted depth is NaN or infinite at every object pixel")
    return aligned_depths
