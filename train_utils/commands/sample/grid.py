"""grid.png: a column for each set of weights, and a row for each prompt and seed."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from ...evaluation.comparison import Column
from ...image_grid import image_grid, label
from ...sampling.prompts import Prompt

SMALLEST_CELL = 160
LARGEST_CELL = 512
WIDEST = 8192
GAP = 6
MOST_LINES = 3


def _thumbnail(path: Path, size: tuple[int, int]) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.contain(image, size)


def labelled_grid(columns: Sequence[Column], prompts: Sequence[Prompt]) -> Image.Image:
    widest_image = max(prompt.size[0] for prompt in prompts)
    cell_width = max(SMALLEST_CELL, min(LARGEST_CELL, WIDEST // len(columns), widest_image))
    row_width = len(columns) * (cell_width + GAP) - GAP
    font_size = max(13, cell_width // 22)

    rows = [[label(column.label, cell_width, font_size, MOST_LINES) for column in columns]]
    for index, prompt in enumerate(prompts):
        size = (cell_width, cell_width * prompt.size[1] // prompt.size[0])
        for number in range(len(columns[0].images[index])):
            rows.append([label(f"{prompt.text} (seed {prompt.seed + number})", row_width, font_size, MOST_LINES)])
            rows.append([_thumbnail(column.images[index][number], size) for column in columns])
    return image_grid(rows, cell_width, GAP)
