"""Crops as they are trained, with their captions: as a page, and as one image."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image, ImageOps

from ..dataset.examples import MASK_LABEL
from ..image_grid import LIGHT_GREY, image_grid, label
from ..loading.loader import Loader, Sample

TILE = 224  # An image's side in pixels.
COLUMNS = 6
GAP = 8
FONT_SIZE = 12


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


def tile_for(loader: Loader, sample: Sample, side: int = TILE) -> Tile:
    width, height = sample.bucket
    caption = loader.caption_for(sample) or "(empty caption)"
    return Tile(sample_thumbnail(loader, sample, side), sample.example.name, f"{width}x{height}", caption)


def as_jpeg(image: Image.Image, side: int) -> bytes:
    """Encode the image, scaled so that its longer side is `side`."""
    buffer = io.BytesIO()
    ImageOps.contain(image.convert("RGB"), (side, side)).save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def data_url(image: Image.Image, side: int) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(image, side)).decode()


@cache
def page_template(path: Path) -> jinja2.Template:
    """Load a Jinja template that escapes whatever is filled in. It may include those beside it."""
    loader = jinja2.FileSystemLoader(path.parent)
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(path.name)


def as_page(tiles: Sequence[Tile], facts: dict[str, str], size: tuple[int, int] = (TILE, TILE)) -> str:
    """Render the page. `size` is the width and height of the room for each tile."""
    template = page_template(Path(__file__).with_name("contact_sheet.html.jinja"))
    with_urls = [(data_url(tile.image, max(size)), tile) for tile in tiles]
    return template.render(tiles=with_urls, facts=facts, width=size[0], height=size[1])


def _at_the_bottom(image: Image.Image) -> Image.Image:
    """A square tile whose image touches the label below it."""
    tile = Image.new("RGB", (TILE, TILE), LIGHT_GREY)
    tile.paste(image, (0, TILE - image.height))
    return tile


def as_image(tiles: Sequence[Tile]) -> Image.Image:
    rows = []
    for start in range(0, len(tiles), COLUMNS):
        in_row = tiles[start : start + COLUMNS]
        rows.append([_at_the_bottom(tile.image) for tile in in_row])
        rows.append([label(f"{tile.name}  {tile.bucket}", TILE, FONT_SIZE, most_lines=3) for tile in in_row])
        rows.append([label(tile.caption, TILE, FONT_SIZE, most_lines=4) for tile in in_row])
    return image_grid(rows, TILE, GAP)
