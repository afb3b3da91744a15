"""Crops as they are trained, with their captions: as a page, and as one image."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..dataset.examples import MASK_LABEL
from ..loading.loader import Loader, Sample

TILE = 224  # An image's side in pixels.
LABEL = 76  # The height of the text below it.
COLUMNS = 6
GAP = 8
FONT = ImageFont.load_default(12)  # It has no accents and no other scripts, so the page is the one to read.


class Tile(NamedTuple):
    image: Image.Image
    name: str
    bucket: str
    caption: str


def sample_thumbnail(loader: Loader, sample: Sample, side: int) -> Image.Image:
    """The crop as trained, with any paired images and the loss's mask beside it."""
    width, height = sample.bucket
    images = loader.images_of(sample)
    mask = loader.loss_mask(sample.example, loader.crop_for(sample))
    if mask is not None:
        images[loader.mask_key or MASK_LABEL] = mask
    strip = Image.new("RGB", (width * len(images), height))
    for index, image in enumerate(images.values()):
        strip.paste(image, (index * width, 0))
    return ImageOps.contain(strip, (side, side))


def tile_for(loader: Loader, sample: Sample) -> Tile:
    width, height = sample.bucket
    caption = loader.caption_for(sample) or "(empty caption)"
    return Tile(sample_thumbnail(loader, sample, TILE), sample.example.name, f"{width}x{height}", caption)


def as_jpeg(image: Image.Image, side: int) -> bytes:
    """Encode the image, scaled so that its longer side is `side`."""
    buffer = io.BytesIO()
    ImageOps.contain(image.convert("RGB"), (side, side)).save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def data_url(image: Image.Image, side: int) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(image, side)).decode()


@cache
def page_template(path: Path) -> jinja2.Template:
    """Load a Jinja template that escapes whatever is filled in."""
    source = path.read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)


def as_page(tiles: Sequence[Tile], facts: dict[str, str]) -> str:
    template = page_template(Path(__file__).with_name("contact_sheet.html.jinja"))
    return template.render(tiles=[(data_url(tile.image, TILE), tile) for tile in tiles], facts=facts)


def _fits(line: str) -> bool:
    return FONT.getlength(line) <= TILE


def _label(tile: Tile) -> list[str]:
    """Fit the name and the caption to a tile's width: the longest end of the name, and the widest wrapping."""
    titles = (f"{tile.name[-length:]}  {tile.bucket}" for length in range(32, 0, -1))
    title = next(title for title in titles if _fits(title))
    wrappings = (textwrap.wrap(tile.caption, width, max_lines=4, placeholder="...") for width in range(44, 3, -1))
    caption_lines = next(lines for lines in wrappings if all(map(_fits, lines)))
    return [title, *caption_lines]


def as_image(tiles: Sequence[Tile]) -> Image.Image:
    columns = min(COLUMNS, len(tiles))
    rows = math.ceil(len(tiles) / columns)
    cell_width = TILE + GAP
    cell_height = TILE + LABEL + GAP
    sheet = Image.new("RGB", (columns * cell_width + GAP, rows * cell_height + GAP), (225, 225, 225))
    pen = ImageDraw.Draw(sheet)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        left = GAP + column * cell_width
        top = GAP + row * cell_height
        sheet.paste(tile.image, (left, top + TILE - tile.image.height))
        pen.multiline_text((left, top + TILE + 3), "\n".join(_label(tile)), "black", FONT, spacing=2)
    return sheet
