"""Options that supply what the files of a capture do not specify."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from axolotl_jax.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a keyword of `read`, and a flag of `complete` and `inspect`. See docs/captures.md."""

    images: Path | None = None
    """The image directory of a COLMAP model or a transforms.json."""
    mask: Path | None = None
    """A mask file for a single view, or a directory with one for each view."""
    mask_means: Literal["object", "background", "valid"] | None = None
    """What white pixels of the masks denote. By default it is detected."""
    instance: int | None = None
    """The instance ID of the object, if the masks are label images. The complete command also accepts "all"."""
    depth: Path | None = None
    """A depth file for a single view, or a directory with one for each view."""
    depth_scale: float | None = None
    """Stored depth values per world unit, such as 1000 for millimeters in a world of meters."""
    depth_along: Literal["z", "ray"] = "z"
    """Whether depth is measured along the optical axis or along each pixel's ray."""
    intrinsics: Path | tuple[float, ...] | None = None
    """(fx, fy, cx, cy), a flattened 3×3 matrix, or a file that contains either."""
    view: int | None = None
    """The zero-based index of the only view to read. By default all views are read."""

    def __post_init__(self) -> None:
        if self.depth_scale is not None and not 0 < self.depth_scale < float("inf"):
            raise InputError(
                f"`depth_scale` must be positive and finite, got {self.depth_scale}; "
                "use 1000 for millimeters in a world of meters"
            )
        if self.instance is not None and self.mask_means:
            raise InputError("`instance` and `mask_means` are mutually exclusive")

    def select_views[Item](self, views: Sequence[Item]) -> Sequence[Item]:
        """Returns all of `views`, or only the one at index `self.view` if that is set."""
        if self.view is None:
            return views
        if self.view not in range(len(views)):
            raise InputError(f"view index {self.view} is out of range for {len(views)} view(s); indices start at 0")
        return [views[self.view]]
