"""`--dry_run`: what would be trained, without loading any weights."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from .. import ranks
from ..console import say
from ..files import write_png, write_text
from . import contact_sheet
from .loader import Visit

if TYPE_CHECKING:
    from .training_data import TrainingData

MAX_TILES = 48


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
    facts = describe(data.summary) | {"cache": f"{cache_bytes(data) / 1e6:.1f} MB in {data.cache.folder}"}
    for name, value in facts.items():
        say(f"  {name}: {value}")
    first_visits: dict[int, Visit] = {}
    for step in range(1, data.steps_per_epoch + 1):
        for visit in data.visits(step):
            first_visits.setdefault(id(visit.example), visit)
        if len(first_visits) >= MAX_TILES:
            break
    visits = sorted(list(first_visits.values())[:MAX_TILES], key=lambda v: (v.example.is_class, v.example.name))
    for visit in visits[:8]:
        say(f"  {visit.example.name}: {data.loader.caption_for(visit)}")
    path = Path(data.opts.output_dir).expanduser() / "dry_run.html"
    if ranks.is_main():
        tiles = [contact_sheet.tile_for(data.loader, visit) for visit in visits]
        write_text(path, contact_sheet.as_page(tiles, facts))
        write_png(path.with_suffix(".png"), contact_sheet.as_picture(tiles))
    say(f"The first {len(visits)} crops and their captions are in {path}. Nothing was trained.")
