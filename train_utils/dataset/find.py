"""From the options to checked examples, in an order that does not depend on the layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import ranks
from ..console import warn
from ..errors import TrainingError
from ..files import lies_in
from ..options.groups import CacheOptions, DatasetOptions
from ..randomness import seed_at
from .cache import Cache
from .examples import Example, Found, PairedImage, Request
from .folders import Listing, existing_folder, read_folder
from .hub import has_tables, read_dataset
from .inspection import inspect


@dataclass(frozen=True, kw_only=True)
class SourceOptions(DatasetOptions, CacheOptions):
    seed: int
    validation_split: float
    output_dir: str
    class_data_dir: str | None = None

    @property
    def source(self) -> str:
        return self.dataset_name or self.train_data_dir or ""


def _read(opts: SourceOptions, request: Request, cache: Cache) -> Found:
    for source in (opts.source, *(paired.folder for paired in request.paired)):
        for flag, target in (("--output_dir", opts.output_dir), ("--encoding_cache_dir", cache.folder)):
            if source and lies_in(target, source):
                raise TrainingError(f"{target} is inside the dataset {source}; set {flag} to a folder outside it")
    if opts.dataset_name:
        return read_dataset(opts.dataset_name, opts, opts, request)
    if not opts.train_data_dir:
        raise TrainingError("no training data: pass --train_data_dir or --dataset_name (or no model, for the demo)")
    folder = existing_folder(opts.train_data_dir, "the data folder")
    if has_tables(listing := Listing(folder, request.excluded_folders)):
        if not listing.images:
            return read_dataset(opts.train_data_dir, opts, opts, request)
        warn(f"the Parquet or Arrow tables in {folder} are not read; --dataset_name would read those instead")
    return read_folder(folder, request)


def _choose(examples: list[Example], number: int, seed: int, purpose: str) -> list[Example]:
    return sorted(examples, key=lambda example: (seed_at(seed, purpose, example.stem), example.name))[:number]


def _checked(found: Found, opts: SourceOptions, cache: Cache, where: str) -> list[Example]:
    found.examples.sort(key=lambda example: (example.stem, example.name, example.captions))
    return inspect(found, cache, opts, where)


def find_examples(
    opts: SourceOptions, paired: Sequence[PairedImage], cache: Cache, *, prefers_instance_prompt: bool
) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those held out."""
    excluded = (opts.class_data_dir,) if opts.class_data_dir else ()
    request = Request(opts.image_column, opts.caption_column, opts.instance_prompt, tuple(paired), excluded)
    if prefers_instance_prompt and opts.dataset_name and opts.instance_prompt is not None:
        request = replace(request, default_caption_column=None)
    with ranks.together():
        found = _read(opts, request, cache)
    if opts.max_train_samples:
        found.examples = _choose(found.examples, opts.max_train_samples, opts.seed, "subset")
    examples = _checked(found, opts, cache, opts.source)
    held_out_count = max(1, round(opts.validation_split * len(examples))) if opts.validation_split else 0
    if held_out_count >= len(examples):
        raise TrainingError(f"--validation_split {opts.validation_split} leaves no image to train on")
    held_out = _choose(examples, held_out_count, opts.seed, "held out")
    held_out_ids = set(map(id, held_out))
    return [example for example in examples if id(example) not in held_out_ids], held_out


def find_class_examples(opts: SourceOptions, folder: str, caption: str, limit: int, cache: Cache) -> list[Example]:
    with ranks.together():
        request = Request(fallback_caption=caption, excluded_folders=(opts.source,))
        found = read_folder(existing_folder(folder, "--class_data_dir"), request)
    found.examples = sorted(found.examples, key=lambda example: example.name)[:limit]
    for example in found.examples:
        example.is_class = True
    return _checked(found, opts, cache, folder)
