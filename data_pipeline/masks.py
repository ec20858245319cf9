"""Random occlusion masks in the style of LaMa: brush strokes or boxes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageDraw

from axolotl_jax.schema import Fraction, NonNegativeInt, PositiveInt, check_ranges


@dataclass(frozen=True)
class MaskConfig:
    """The defaults are LaMa's training preset. Ranges are inclusive, and lengths are in pixels of the canvas."""

    stroke_share: Fraction = 0.5
    """The probability that a mask consists of brush strokes instead of boxes."""
    canvas: PositiveInt = 256
    """The size in pixels of the square canvas on which a mask is drawn, before it is resized to the image."""
    strokes: tuple[PositiveInt, PositiveInt] = (1, 6)
    """The range of the number of strokes."""
    segments: tuple[PositiveInt, PositiveInt] = (1, 5)
    """The range of the number of segments per stroke."""
    length: tuple[PositiveInt, PositiveInt] = (10, 209)
    """The range of a segment's length, in canvas pixels."""
    width: tuple[PositiveInt, PositiveInt] = (5, 104)
    """The range of a segment's width, in canvas pixels."""
    boxes: tuple[PositiveInt, PositiveInt] = (1, 4)
    """The range of the number of boxes."""
    box_side: tuple[PositiveInt, PositiveInt] = (30, 150)
    """The range of a box's width and height, in canvas pixels."""
    margin: NonNegativeInt = 10
    """The minimum distance from a box to the border, in canvas pixels."""

    def __post_init__(self) -> None:
        check_ranges(self, "strokes", "segments", "length", "width", "boxes", "box_side")
        if self.box_side[1] + 2 * self.margin > self.canvas:
            raise ValueError(
                f"the maximum box_side ({self.box_side[1]}) plus twice the margin ({self.margin}) "
                f"must not exceed canvas ({self.canvas})"
            )


def sample_mask(rng: np.random.Generator, image_size: int, config: MaskConfig) -> Bool[np.ndarray, "size size"]:
    """Returns a random square mask of `image_size` pixels, which is True where the image is occluded."""
    canvas = Image.new("1", (config.canvas, config.canvas))
    if rng.random() < config.stroke_share:
        _draw_random_strokes(rng, ImageDraw.Draw(canvas), config)
    else:
        _draw_random_boxes(rng, ImageDraw.Draw(canvas), config)
    return np.asarray(canvas.resize((image_size, image_size), Image.Resampling.NEAREST).convert("L")) > 0


def _draw_random_strokes(rng: np.random.Generator, draw: ImageDraw.ImageDraw, config: MaskConfig) -> None:
    for stroke_index in range(rng.integers(*config.strokes, endpoint=True)):
        start = rng.integers(config.canvas, size=2)
        for _ in range(rng.integers(*config.segments, endpoint=True)):
            angle = (0.01 + rng.integers(4)) * (1 if stroke_index % 2 else -1)
            length = int(rng.integers(*config.length, endpoint=True))
            width = int(rng.integers(*config.width, endpoint=True))
            end = (start + length * np.array([np.sin(angle), np.cos(angle)])).astype(int).clip(0, config.canvas)
            draw.line([*start.tolist(), *end.tolist()], fill=1, width=width)
            for endpoint in (start, end):
                draw.circle(endpoint.tolist(), width / 2, fill=1)
            start = end


def _draw_random_boxes(rng: np.random.Generator, draw: ImageDraw.ImageDraw, config: MaskConfig) -> None:
    for _ in range(rng.integers(*config.boxes, endpoint=True)):
        extents = rng.integers(*config.box_side, size=2, endpoint=True)
        corner = rng.integers(config.margin, config.canvas - config.margin - extents, endpoint=True)
        draw.rectangle([*corner.tolist(), *(corner + extents - 1).tolist()], fill=1)
