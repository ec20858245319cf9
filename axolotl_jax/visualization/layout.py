"""The layout that all figures share: a grid of titled panels."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

TEXT_COLOR = (50, 50, 50)
BORDER_COLOR = (215, 215, 215)
# The font size as a fraction of a title's height.
FONT_SIZE_FRACTION = 0.56


class Panel(NamedTuple):
    """One cell of an image grid. `image` is None for an empty cell."""

    title: str
    image: Image.Image | None


def make_image_grid(
    rows: Sequence[Sequence[Panel]], panel_size: tuple[int, int], title_height: int, captions: Sequence[str] = ()
) -> Image.Image:
    """Returns `rows` of panels on white, each centered under its title.

    Args:
        rows: The panels of each row. Rows may differ in length.
        panel_size: The `(width, height)` of a cell without its title, in pixels. No image may be larger.
        title_height: The height of a line of text, in pixels.
        captions: One line of text above each row, or none.
    """
    width, height = panel_size
    caption_height = title_height if captions else 0
    row_height = caption_height + title_height + height
    grid = Image.new("RGB", (width * max(map(len, rows)), row_height * len(rows)), "white")
    draw = ImageDraw.Draw(grid)
    font = ImageFont.load_default(round(FONT_SIZE_FRACTION * title_height))
    for row_index, caption in enumerate(captions):
        top = row_index * row_height
        draw.line((0, top, grid.width, top), BORDER_COLOR)
        draw.text((4, top + caption_height / 2), _to_ascii(caption), TEXT_COLOR, font, "lm")
    for row_index, panels in enumerate(rows):
        top = row_index * row_height + caption_height
        for column_index, (title, image) in enumerate(panels):
            left = column_index * width
            draw.text((left + width / 2, top + title_height / 2), _to_ascii(title), TEXT_COLOR, font, "mm")
            if image is not None:
                grid.paste(
                    image, (left + (width - image.width) // 2, top + title_height + (height - image.height) // 2)
                )
    return grid


def add_border(image: Image.Image) -> Image.Image:
    """Returns a copy of `image` whose outermost pixels have `BORDER_COLOR`."""
    image = image.copy()
    ImageDraw.Draw(image).rectangle((0, 0, image.width - 1, image.height - 1), outline=BORDER_COLOR)
    return image


def _to_ascii(text: str) -> str:
    """Returns `text` with "?" for each other character, because the built-in font has few glyphs beyond ASCII."""
    return text.encode("ascii", "replace").decode()
