"""Images and their labels side by side, as one image."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

LIGHT_GREY = (225, 225, 225)

Row = Sequence[Image.Image | None]


def label(text: str, width: int, font_size: int, most_lines: int) -> Image.Image:
    """Text that is wrapped to `width` pixels. One that is too long loses its middle, since names differ at the end."""
    font = ImageFont.load_default(font_size)  # It has no accents and no other scripts; the HTML pages show those.
    for characters in range(width // 4, 0, -1):
        lines = textwrap.wrap(text, characters)
        if all(font.getlength(line) <= width for line in lines):
            break
    if len(lines) > most_lines:
        lines = [*lines[: most_lines - 2], "...", lines[-1]]

    line_height = font_size + 4
    image = Image.new("RGB", (width, line_height * len(lines)), LIGHT_GREY)
    pen = ImageDraw.Draw(image)
    for number, line in enumerate(lines):
        pen.text((0, number * line_height), line, "black", font)
    return image


def image_grid(
    rows: Sequence[Row], column_width: int, gap: int, background: tuple[int, int, int] = LIGHT_GREY
) -> Image.Image:
    """Paste rows of images into one image.

    Each row is as high as its highest cell. None leaves a cell empty, and a wider cell spans the next columns.
    """
    heights = [max(cell.height for cell in row if cell) for row in rows]
    columns = max(map(len, rows))
    grid_width = gap + columns * (column_width + gap)
    grid_height = gap + sum(height + gap for height in heights)
    grid = Image.new("RGB", (grid_width, grid_height), background)

    top = gap
    for row, height in zip(rows, heights, strict=True):
        for column, cell in enumerate(row):
            if cell:
                grid.paste(cell, (gap + column * (column_width + gap), top))
        top += height + gap
    return grid
