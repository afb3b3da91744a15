"""`--dry_run`: what would be trained, without loading any weights."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont, ImageOps

from .. import ranks
from ..console import say
from ..files import write_png
from .decoding import on_background
from .encodings import open_picture
from .loader import Loader, Visit

if TYPE_CHECKING:
    from .training_data import TrainingData

TILE, LABEL, COLUMNS, MAX_TILES = 224, 76, 6, 48


def visit_thumbnail(loader: Loader, visit: Visit, side: int) -> Image.Image:
    """The crop as trained, with any companions beside it."""
    crop, keys = loader.crop_for(visit), ["image", *visit.example.companions]
    width, height = crop.bucket
    strip = Image.new("RGB", (width * len(keys), height))
    for index, key in enumerate(keys):
        image = on_background(open_picture(visit.example, key, apply_profile=key in loader.latent_keys(visit.example)))
        strip.paste(crop.apply(image, loader.opts.image_interpolation_mode), (index * width, 0))
    return ImageOps.contain(strip, (side, side))


def contact_sheet(loader: Loader, visits: list[Visit]) -> Image.Image:
    columns, pitch = min(COLUMNS, len(visits)), TILE + 8
    sheet = Image.new("RGB", (columns * pitch + 8, -(-len(visits) // columns) * (pitch + LABEL) + 8), (225, 225, 225))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for index, visit in enumerate(visits):
        left, top = 8 + index % columns * pitch, 8 + index // columns * (pitch + LABEL)
        thumbnail = visit_thumbnail(loader, visit, TILE)
        sheet.paste(thumbnail, (left, top + TILE - thumbnail.height))
        title = f"{visit.example.name[-24:]}  {visit.bucket[0]}x{visit.bucket[1]}"
        lines = textwrap.wrap(loader.caption_for(visit) or "(empty caption)", 37, max_lines=4, placeholder="...")
        pen.multiline_text((left, top + TILE + 3), "\n".join([title, *lines]), "black", font, spacing=2)
    return sheet


def cache_bytes(data: "TrainingData") -> int:
    base, loader, examples = data.base, data.loader, data.all_examples
    total = 0
    if loader.caches_latents:
        pixels = sum(w * h * len(loader.latent_keys(e)) for e in examples for w, h in [data.bucket_of(e)])
        numbers = pixels // base.latent_stride**2 * base.vae_config["latent_channels"] * 2  # A mean and a deviation.
        total += 4 * numbers * (1 + data.opts.random_flip)
    if loader.caches_text:
        captions = len({caption for example in examples for caption in loader.captions_of(example)})
        numbers = 77 * loader.chunks * base.configs["unet"]["cross_attention_dim"]
        total += captions * numbers * base.precision.compute_dtype.itemsize
    return total


def describe(summary: dict[str, object]) -> dict[str, str]:
    """The data's summary as text. Long lists of names are cut short."""
    return {
        name: f"{len(value)} {textwrap.shorten(', '.join(value), 300, placeholder=' ...')}".strip()
        if isinstance(value, list)
        else str(value)
        for name, value in summary.items()
    }


def show_dry_run(data: "TrainingData") -> None:
    for name, value in describe(data.summary).items():
        say(f"  {name}: {value}")
    say(f"  cache: {cache_bytes(data) / 1e6:.1f} MB in {data.cache.folder}")
    first_visits: dict[int, Visit] = {}
    for step in range(1, data.steps_per_epoch + 1):
        for visit in data.visits(step):
            first_visits.setdefault(id(visit.example), visit)
        if len(first_visits) >= MAX_TILES:
            break
    visits = sorted(list(first_visits.values())[:MAX_TILES], key=lambda v: (v.example.is_class, v.example.name))
    for visit in visits[:8]:
        say(f"  {visit.example.name}: {data.loader.caption_for(visit)}")
    path = Path(data.opts.output_dir) / "dry_run.png"
    if ranks.is_main():
        write_png(path, contact_sheet(data.loader, visits))
    say(f"The first {len(visits)} crops and their captions are in {path}. Nothing was trained.")
