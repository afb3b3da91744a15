"""`--dry_run`: a check of the dataset and the run's size, without loading any weights."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import ranks
from ..console import as_size, counted, say, warn
from ..dataset.examples import Example
from ..dataset.similarity import MAX_COMPARED, near_duplicates
from ..files import free_bytes, write_png, write_text
from ..loading.buckets import Size
from ..loading.captions import tags_of
from ..loading.loader import Loader, Sample
from ..options import TrainOptions
from ..options.due_steps import DueSteps
from . import contact_sheet
from .disk_space import OutputBytes, most_checkpoints
from .summary import describe

MAX_TILES = 48
MAX_TAGS = 15
MAX_NAMES_ON_THE_PAGE = 5000


def closer_look(examples: Sequence[Example], buckets: Sequence[Size], loader: Loader) -> dict[str, Any]:
    """Gather the facts about the subject's `examples` that take too long, or matter too little, for every start."""
    encodings = loader.encodings
    images_in_bucket = Counter(buckets)
    alone = []
    tags: Counter[str] = Counter()
    for example, (width, height) in zip(examples, buckets, strict=True):
        if images_in_bucket[width, height] == 1:
            alone.append(f"{example.label} ({width}x{height})")
        all_captions = ", ".join(loader.captions_of(example))
        for tag in dict.fromkeys(tags_of(all_captions)):  # A tag counts once for each image.
            tags[tag] += 1
    scope = f" among the first {MAX_COMPARED:,}" if len(examples) > MAX_COMPARED else ""
    return {
        f"near-duplicates{scope}": near_duplicates(examples, encodings.cache, encodings.opts.dataloader_num_workers),
        "alone in a bucket": alone,
        "commonest tags": ", ".join(f"{tag[:60]} ({count})" for tag, count in tags.most_common(MAX_TAGS)),
    }


def forecast_disk_space(opts: TrainOptions, sizes: OutputBytes, snapshots: DueSteps) -> str:
    """Describe what the run will write, and warn if it does not fit."""
    folder = Path(opts.output_dir).expanduser()
    total = sizes.final
    parts = f"weights of {as_size(sizes.final)}"
    for noun, count, size in (
        ("checkpoint", most_checkpoints(opts, snapshots.last), sizes.checkpoint),
        ("snapshot", snapshots.count_after(0), sizes.snapshot),
    ):
        if count:
            total += count * size
            parts += f" and {counted(count, noun)} of {as_size(size)}"
    free = free_bytes(folder)
    if total > free:
        warn(
            f"the run needs about {as_size(total)} in {folder}, which has {as_size(free)} free; choose another "
            "--output_dir, or set --checkpoints_total_limit"
        )
    return f"about {as_size(total)}, for {parts}; {folder} has {as_size(free)} free"


def show_dry_run(summary: Mapping[str, Any], epoch: Iterable[Sample], loader: Loader, output_dir: Path) -> None:
    for name, value in describe(summary).items():
        say(f"  {name}: {value}")
    first_samples: dict[int, Sample] = {}
    for sample in epoch:
        first_samples.setdefault(id(sample.example), sample)
        if len(first_samples) >= min(MAX_TILES, summary["images"] + summary["class images"]):
            break
    samples = sorted(first_samples.values(), key=lambda sample: (sample.example.is_class, sample.example.name))
    for sample in samples[:8]:
        say(f"  {sample.example.name}: {loader.caption_for(sample)}")
    path = output_dir / "dry_run.html"
    if ranks.is_main():
        tiles = [contact_sheet.tile_for(loader, sample) for sample in samples]
        write_text(path, contact_sheet.as_page(tiles, describe(summary, MAX_NAMES_ON_THE_PAGE)))
        write_png(path.with_suffix(".png"), contact_sheet.as_image(tiles))
    say(f"The whole lists, and the first {len(samples)} crops with their captions, are in {path}. Nothing was trained.")
