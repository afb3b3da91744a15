"""grid.png: a column for each set of weights, and a row for each prompt and seed."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ...evaluation.comparison import Column
from ...sampling.prompts import Prompt

SMALLEST_CELL = 160
LARGEST_CELL = 512
WIDEST = 8192
GAP = 6
MOST_LINES = 3


def _lines(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> list[str]:
    """Wrap text to `width` pixels. One that is too long loses its middle, since names end in their step."""
    for length in range(width // 4, 0, -1):
        lines = textwrap.wrap(text, length)
        if all(font.getlength(line) <= width for line in lines):
            break
    return lines if len(lines) <= MOST_LINES else [lines[0], "...", lines[-1]]


def labelled_grid(columns: Sequence[Column], prompts: Sequence[Prompt]) -> Image.Image:
    widest_image = max(prompt.size[0] for prompt in prompts)
    cell = max(SMALLEST_CELL, min(LARGEST_CELL, WIDEST // len(columns), widest_image))
    font_size = max(13, cell // 22)
    font = ImageFont.load_default(font_size)
    line_height = font_size + 4
    lefts = [GAP + number * (cell + GAP) for number in range(len(columns))]
    width = len(columns) * (cell + GAP) + GAP

    # Lay everything out first, since the sheet's height follows from it.
    headings = [_lines(column.label, font, cell) for column in columns]
    texts = [((left, GAP), lines) for left, lines in zip(lefts, headings, strict=True)]
    cells = []
    top = 2 * GAP + line_height * max(map(len, headings))
    for index, prompt in enumerate(prompts):
        height = cell * prompt.size[1] // prompt.size[0]
        for number in range(len(columns[0].images[index])):
            lines = _lines(f"{prompt.text} (seed {prompt.seed + number})", font, width - 2 * GAP)
            texts.append(((GAP, top), lines))
            top += line_height * len(lines)
            for left, column in zip(lefts, columns, strict=True):
                cells.append(((left, top), height, column.images[index][number]))
            top += height + GAP

    sheet = Image.new("RGB", (width, top), (225, 225, 225))
    pen = ImageDraw.Draw(sheet)
    for (left, upper), lines in texts:
        for number, line in enumerate(lines):
            pen.text((left, upper + number * line_height), line, "black", font)
    for corner, height, path in cells:
        with Image.open(path) as image:
            sheet.paste(ImageOps.contain(image, (cell, height)), corner)
    return sheet
