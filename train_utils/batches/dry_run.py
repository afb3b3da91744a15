"""`--dry_run`: what would be trained, without loading any weights."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import ranks
from ..console import say
from ..dataset.examples import Example
from ..files import write_png, write_text
from ..models import BaseModel
from . import contact_sheet
from .buckets import Size
from .loader import Loader, Sample

MAX_TILES = 48


def cache_bytes(base: BaseModel, loader: Loader, examples: Sequence[Example], buckets: Sequence[Size]) -> int:
    pixels = sum(w * h * len(loader.cached_keys_of(e)) for e, (w, h) in zip(examples, buckets, strict=True))
    numbers = pixels // base.latent_stride**2 * base.vae_config["latent_channels"] * 2  # A mean and a deviation.
    total = 4 * numbers * (1 + loader.opts.random_flip)
    if loader.caches_text:
        captions = len({caption for example in examples for caption in loader.captions_of(example)})
        numbers = 77 * loader.chunks * base.configs["unet"]["cross_attention_dim"]
        total += captions * numbers * base.precision.compute_dtype.itemsize
    return total


def show_dry_run(facts: dict[str, str], epoch: Iterable[Sample], loader: Loader, output_dir: Path) -> None:
    for name, value in facts.items():
        say(f"  {name}: {value}")
    first_samples: dict[int, Sample] = {}
    for sample in epoch:
        first_samples.setdefault(id(sample.example), sample)
        if len(first_samples) == MAX_TILES:
            break
    samples = sorted(first_samples.values(), key=lambda each: (each.example.is_class, each.example.name))
    for sample in samples[:8]:
        say(f"  {sample.example.name}: {loader.caption_for(sample)}")
    path = output_dir / "dry_run.html"
    if ranks.is_main():
        tiles = [contact_sheet.tile_for(loader, sample) for sample in samples]
        write_text(path, contact_sheet.as_page(tiles, facts))
        write_png(path.with_suffix(".png"), contact_sheet.as_image(tiles))
    say(f"The first {len(samples)} crops and their captions are in {path}. Nothing was trained.")
