"""Converts masks of any encoding to the labels FREE, OBJECT and UNKNOWN. Ambiguous masks are rejected."""

from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Int, Real, UInt8

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.io.images import open_image
from axolotl_jax.io.read_options import ReadOptions
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN

# How far compression and matting may perturb an 8-bit level.
LEVEL_TOLERANCE = 24
# A level is significant if its uniform regions cover more than this fraction of the image.
MIN_LEVEL_AREA_FRACTION = 0.002
# In a mask with at most this many distinct levels, every level is intentional.
MAX_DISCRETE_LEVEL_COUNT = 8
# A mask with more distinct levels than this is an alpha matte.
MAX_NON_MATTE_LEVEL_COUNT = 64
# A trimap holds 0 for black, 1 for gray and 2 for white.
TRIMAP_WHITE = np.uint8(2)
# A mask may be inverted if more than this fraction of its border is white.
MAX_WHITE_BORDER_FRACTION = 0.75
# Amodal3R's masks are white for background, this gray for the visible object, and black for occluders.
AMODAL3R_VISIBLE_LEVEL = 188
MULTIPLE_LABELS_MESSAGE = "contains multiple labels ({}); select the object's label with `instance`"


def read_mask_labels(path: Path, options: ReadOptions) -> UInt8[np.ndarray, "height width"]:
    """Returns the labels of the mask at `path`, as `to_labels` does. The EXIF orientation is not applied."""
    with wrap_read_errors(path, "a mask"):
        mask_values = _read_mask_values(path, as_instance_ids=options.instance is not None)
    with attribute_errors_to(path):
        return to_labels(mask_values, options)


def read_instance_ids(path: Path) -> Real[np.ndarray, "height width"]:
    """Returns the instance ID of each pixel of the label image at `path`."""
    with wrap_read_errors(path, "a mask"):
        return _read_mask_values(path, as_instance_ids=True).astype(np.int64)


def find_background_id(instance_ids: Real[np.ndarray, "height width"]) -> float:
    """Returns the most frequent of `instance_ids` on the image border."""
    return _find_mode(get_border_pixels(instance_ids))


def to_labels(mask_values: Real[np.ndarray, "height width"], options: ReadOptions) -> UInt8[np.ndarray, "height width"]:
    """Returns FREE, OBJECT or UNKNOWN for each of `mask_values`, according to `options.instance` or `.mask_means`.

    If `mask_means` is "valid", no pixel is OBJECT yet, and FREE only means that the pixel is not excluded.
    """
    if options.instance is not None:
        # Every other instance may occlude the object, except the background.
        background_id = find_background_id(mask_values)
        other_labels = np.where((mask_values == 0) | (mask_values == background_id), FREE, UNKNOWN)
        return np.where(mask_values == options.instance, OBJECT, other_labels).astype(np.uint8)
    trimap, gray_level = _quantize_to_trimap(mask_values)
    white_meaning = options.mask_means or _infer_white_meaning(trimap, gray_level)
    # The labels of black, gray and white.
    lookup_tables = {
        "object": (FREE, UNKNOWN, OBJECT),
        "valid": (UNKNOWN, UNKNOWN, FREE),
        "background": (UNKNOWN, OBJECT, FREE) if gray_level else (OBJECT, OBJECT, FREE),
    }
    return np.array(lookup_tables[white_meaning], np.uint8)[trimap]


def describe_gray_mask(path: Path) -> str | None:
    """Returns a sentence on how the mask at `path` is read by default, or None if it has no gray region."""
    with wrap_read_errors(path, "a mask"):
        mask_values = _read_mask_values(path, as_instance_ids=False)
    trimap, gray_level = _quantize_to_trimap(mask_values)
    if not gray_level:
        return None
    if _infer_white_meaning(trimap, gray_level) == "background":
        return f"Read {path.name} as an Amodal3R mask: gray is the object, black is unknown and white is background."
    return f"Read {path.name} as a trimap: white is the object, gray is unknown and black is background."


def get_border_pixels(image: Real[np.ndarray, "height width"]) -> Real[np.ndarray, " pixels"]:
    """Returns the first and last rows and columns of `image`, concatenated."""
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _infer_white_meaning(trimap: UInt8[np.ndarray, "height width"], gray_level: int | None) -> str:
    """Returns the `mask_means` of a mask, or raises `InputError` if its border and its gray level disagree."""
    has_white_border = (get_border_pixels(trimap) == TRIMAP_WHITE).mean() > MAX_WHITE_BORDER_FRACTION
    has_amodal3r_gray = gray_level is not None and abs(gray_level - AMODAL3R_VISIBLE_LEVEL) < LEVEL_TOLERANCE / 2
    if has_white_border and has_amodal3r_gray:
        return "background"
    if has_white_border:
        raise InputError(
            f"the mask is white on over {MAX_WHITE_BORDER_FRACTION:.0%} of the image border, so it may be inverted; "
            "specify what white denotes by setting `mask_means` to background, valid or object"
        )
    if has_amodal3r_gray:
        raise InputError(
            f"the mask has the gray level {gray_level} of Amodal3R's object, but not its white background; "
            "set `mask_means` to background if gray is the object, or to object if white is"
        )
    return "object"


def _quantize_to_trimap(
    mask_values: Real[np.ndarray, "height width"],
) -> tuple[UInt8[np.ndarray, "height width"], int | None]:
    """Returns `(trimap, gray_level)`. `gray_level` is the 8-bit level of gray, or None for a binary mask."""
    if mask_values.dtype.kind in "bf":
        # Negative values imply logits, which are thresholded at zero.
        threshold = np.nanmax(mask_values) / 2 if np.nanmin(mask_values) >= 0 else 0
        return TRIMAP_WHITE * (mask_values > threshold), None
    has_few_levels = mask_values.dtype in (np.uint8, np.uint16)  # `bincount` allocates a counter for each level.
    levels = np.flatnonzero(np.bincount(mask_values.ravel())) if has_few_levels else np.unique(mask_values)
    max_level = int(levels[-1])
    binary_trimap = TRIMAP_WHITE * (mask_values > max(levels[-1], 0) / 2)
    if len(levels[levels > 0]) < 2:
        return binary_trimap, None
    if max_level not in range(128, 256) and max_level != 65535:
        raise InputError(MULTIPLE_LABELS_MESSAGE.format(_format_levels(levels)))
    if max_level > 255:
        mask_values = mask_values >> 8
        max_level = 255
    mask_values = mask_values.astype(np.uint8)
    region_levels = _find_uniform_region_levels(mask_values)
    gray_levels = region_levels[(region_levels > LEVEL_TOLERANCE) & (region_levels < max_level - LEVEL_TOLERANCE)]
    near_black_levels = region_levels[(region_levels > 0) & (region_levels <= LEVEL_TOLERANCE)]
    has_near_black_label = len(near_black_levels) > 0 and len(levels) <= MAX_DISCRETE_LEVEL_COUNT
    has_multiple_grays = len(gray_levels) > 0 and np.ptp(gray_levels) > LEVEL_TOLERANCE
    if has_near_black_label or (has_multiple_grays and len(levels) <= MAX_NON_MATTE_LEVEL_COUNT):
        raise InputError(MULTIPLE_LABELS_MESSAGE.format(_format_levels(levels)))
    if not len(gray_levels) or has_multiple_grays:
        return binary_trimap, None
    gray_level = int(np.median(gray_levels))
    return np.digitize(mask_values, [gray_level / 2, (gray_level + max_level) / 2]).astype(np.uint8), gray_level


def _read_mask_values(path: Path, as_instance_ids: bool) -> Real[np.ndarray, "height width"]:
    """Returns one value per pixel. With `as_instance_ids`, a color becomes its palette index, or else 0xRRGGBB."""
    if path.suffix.lower() == ".npy":
        values = np.load(path).squeeze()
        if values.ndim != 2 or values.dtype.kind not in "biuf":
            raise InputError(f"is {values.dtype} of shape {values.shape}, expected numbers of shape (height, width)")
        return values
    with open_image(path) as image:
        if image.mode.startswith(("I", "F")) or (image.mode == "L" and not image.has_transparency_data):
            return np.asarray(image)
        if image.mode == "P" and as_instance_ids:
            return np.asarray(image)
        rgba = np.asarray(image.convert("RGBA"))
    red, green, blue, alpha = cv2.split(rgba)
    if np.ptp(alpha) and not as_instance_ids:
        return alpha > alpha.max() / 2
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red
    if as_instance_ids:
        return rgba[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32)
    brightness = np.maximum(np.maximum(red, green), blue)
    hue_codes = sum((channel > brightness // 2).view(np.uint8) << bit for bit, channel in enumerate((red, green, blue)))
    if np.count_nonzero(_find_uniform_region_levels(hue_codes * (brightness > 2 * LEVEL_TOLERANCE))) > 1:
        raise InputError(MULTIPLE_LABELS_MESSAGE.format("as colors, identified by palette index or 0xRRGGBB"))
    return brightness


def _find_uniform_region_levels(mask_values: UInt8[np.ndarray, "height width"]) -> Int[np.ndarray, " levels"]:
    """Returns the levels that fill uniform regions, as opposed to those that occur only along edges."""
    uniform_mask = cv2.morphologyEx(mask_values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    pixel_counts = np.bincount(mask_values[uniform_mask], minlength=1)
    return np.flatnonzero(pixel_counts > MIN_LEVEL_AREA_FRACTION * mask_values.size)


def _find_mode(values: Real[np.ndarray, " values"]) -> float:
    unique_values, counts = np.unique(values, return_counts=True)
    return unique_values[counts.argmax()]


def _format_levels(levels: Int[np.ndarray, " levels"]) -> str:
    text = ", ".join(map(str, levels[:8]))
    return f"{text}, ..." if len(levels) > 8 else text
