"""grid.png: a column for each set of weights, and a row for each prompt and seed."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ...evaluation.comparison import Column
from ...sampling.prompts import Prompt

SMALLEST_CELL, LARGEST_CELL, WIDEST, GAP, MOST_LINES = 160, 512, 8192, 6, 3


def _lines(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> list[str]:
    """A text that is too long loses its middle, since names end in their step."""
    for length in range(width // 4, 0, -1):
        lines = textwrap.wrap(text, length)
        if all(font.getlength(line) <= width for line in lines):
            break
    return lines if len(lines) <= MOST_LINES else [lines[0], "...", lines[-1]]


def labelled_grid(columns: Sequence[Column], prompts: Sequence[Prompt]) -> Image.Image:
    cell = max(SMALLEST_CELL, min(LARGEST_CELL, WIDEST // len(columns), max(prompt.size[0] for prompt in prompts)))
    font, across = ImageFont.load_default(max(13, cell // 22)), cell + GAP
    width, line_height = len(columns) * across + GAP, max(13, cell // 22) + 4
    headings = [_lines(column.label, font, cell) for column in columns]
    texts = [((GAP + x * across, GAP), lines) for x, lines in enumerate(headings)]
    top, cells = 2 * GAP + line_height * max(map(len, headings)), []
    for index, prompt in enumerate(prompts):
        height = cell * prompt.size[1] // prompt.size[0]
        for number in range(len(columns[0].images[index])):
            lines = _lines(f"{prompt.text} (seed {prompt.seed + number})", font, width - 2 * GAP)
            texts.append(((GAP, top), lines))
            top += line_height * len(lines)
            cells += [((GAP + x * across, top), height, own.images[index][number]) for x, own in enumerate(columns)]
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
