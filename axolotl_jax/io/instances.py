"""`read_instances`: reads one capture for each object in a capture's label images."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from axolotl_jax.errors import InputError, attribute_errors_to
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.capture_reader import read
from axolotl_jax.io.masks import find_background_id, read_instance_ids

MAX_INSTANCE_COUNT = 256
# An instance needs this many interior pixels in one view. The blended values along an antialiased edge have none.
MIN_INTERIOR_PIXEL_COUNT = 16
# The white of a binary mask of 8 or 16 bits.
BINARY_MASK_VALUES = (255, 65535)
LOSSY_SUFFIXES = (".jpg", ".jpeg")
# These select or orient a single object.
SINGLE_OBJECT_PARAMETERS = ("instance", "box", "pick", "extent", "angles", "mask_means")

logger = logging.getLogger(__name__)


def read_instances(path: str | Path, **options: Any) -> dict[int, Capture]:
    """Returns a capture of each labeled object at `path`, by instance ID. The other objects are its occluders.

    ID 0 is the background, and so is an ID that is the most frequent on the border of most images that contain it.

    Args:
        path: Posed views or an RGB-D frame.
        **options: Keywords of `read`. Set `mask` to the label images, unless the capture references them.

    Raises:
        InputError: If the capture has no label images, or an option selects a single object.
    """
    for name in SINGLE_OBJECT_PARAMETERS:
        if options.get(name) is not None:
            raise InputError("applies to one object, not to all instances", parameter=name)
    options.pop("instance", None)
    # Views are decoded lazily, so this reads no mask.
    capture = read(path, **options)
    with attribute_errors_to(path):
        if not capture.views:
            raise InputError("has no instance labels: completing all instances requires posed views with label images")
        instance_ids = _list_instance_ids([view.mask_path for view in capture.views if view.mask_path])
    return {instance_id: read(path, instance=instance_id, **options) for instance_id in instance_ids}


def _list_instance_ids(mask_paths: list[Path]) -> list[int]:
    """Returns the sorted IDs of the objects in the label images `mask_paths`."""
    if not mask_paths:
        raise InputError("has no instance labels; set `mask` to label images, whose pixel values are object IDs")
    foreground_votes: Counter[int] = Counter()
    large_ids = set()
    for mask_path in mask_paths:
        if mask_path.suffix.lower() in LOSSY_SUFFIXES:
            raise InputError("JPEG compression alters instance IDs; store label images as PNG", path=mask_path)
        instance_ids = read_instance_ids(mask_path)
        background_id = find_background_id(instance_ids)
        for instance_id in np.unique(instance_ids).tolist():
            foreground_votes[instance_id] += -1 if instance_id == background_id else 1
        interior_mask = ndimage.minimum_filter(instance_ids, 2) == ndimage.maximum_filter(instance_ids, 2)
        interior_ids, pixel_counts = np.unique(instance_ids[interior_mask], return_counts=True)
        large_ids.update(interior_ids[pixel_counts >= MIN_INTERIOR_PIXEL_COUNT].tolist())

    foreground_ids = {instance_id for instance_id, votes in foreground_votes.items() if instance_id > 0 and votes > 0}
    object_ids = sorted(foreground_ids & large_ids)
    is_binary = len(object_ids) == 1 and object_ids[0] in BINARY_MASK_VALUES
    if not object_ids or is_binary:
        raise InputError(
            f"has no instance labels: {mask_paths[0]} is a binary or empty mask; "
            "omit `instance` to complete its one object, or set `mask` to label images"
        )
    if len(object_ids) > MAX_INSTANCE_COUNT:
        raise InputError(f"instance count {len(object_ids):,} exceeds the limit of {MAX_INSTANCE_COUNT}")
    for background_id in sorted(large_ids - foreground_ids - {0}):
        logger.info("ID %d is the background, because it is the most frequent on the image border", background_id)
    if small_ids := sorted(foreground_ids - large_ids):
        logger.warning(
            "Ignored %d ID(s) with fewer than %d interior pixels in every view, such as %s",
            len(small_ids),
            MIN_INTERIOR_PIXEL_COUNT,
            small_ids[:5],
        )
    return object_ids
