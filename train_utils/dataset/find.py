"""From the options to checked examples, in an order that does not depend on the layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import ranks
from ..console import listed, warn
from ..errors import TrainingError
from ..files import lies_in
from ..options.groups import CacheOptions, DatasetOptions
from ..randomness import seed_at
from .cache import Cache
from .examples import Example, Found, PairedImage, Request
from .folders import read_folder
from .hub import has_tables, read_dataset
from .inspection import inspect
from .listing import Listing, existing_folder
from .masks import check_masks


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
    if not opts.metadata_file and has_tables(listing := Listing(folder, request.excluded_folders)):
        if not listing.images:
            return read_dataset(opts.train_data_dir, opts, opts, request)
        warn(f"the Parquet or Arrow tables in {folder} are not read; --dataset_name would read those instead")
    return read_folder(folder, request)


def _choose(examples: list[Example], number: int, seed: int, purpose: str) -> list[Example]:
    return sorted(examples, key=lambda example: (seed_at(seed, purpose, example.stem), example.name))[:number]


def _check(found: Found, opts: SourceOptions, cache: Cache, where: str) -> None:
    found.examples.sort(key=lambda example: (example.stem, example.name, example.captions))
    inspect(found, cache, opts, where)


def find_examples(
    opts: SourceOptions, paired: Sequence[PairedImage], cache: Cache, *, prefers_instance_prompt: bool
) -> Found:
    request = Request(
        opts.image_column,
        opts.caption_column,
        opts.instance_prompt,
        tuple(paired),
        excluded_folders=(opts.class_data_dir,) if opts.class_data_dir else (),
        metadata_file=opts.metadata_file,
        caption_lines=opts.caption_lines,
        wants_masks=opts.masked_loss and not opts.mask_data_dir,
    )
    if prefers_instance_prompt and opts.dataset_name and opts.instance_prompt is not None:
        request = replace(request, default_caption_columns=())
    with ranks.together():
        found = _read(opts, request, cache)
    if found.unread_columns and not all(example.has_own_caption for example in found.examples):
        columns = listed(list(dict.fromkeys(found.unread_columns)))
        warn(f"no captions are read from the table in {opts.source}; --caption_column chooses one of: {columns}")
    if opts.max_train_samples:
        found.examples = _choose(found.examples, opts.max_train_samples, opts.seed, "subset")
    _check(found, opts, cache, opts.source)
    mask_key = next((spec.key for spec in paired if "loss_mask" in spec.forms), None)
    if mask_key or opts.masked_loss:
        check_masks(found.examples, mask_key, cache, opts.dataloader_num_workers)
    return found


def choose_held_out(examples: list[Example], opts: SourceOptions) -> list[Example]:
    count = max(1, round(opts.validation_split * len(examples))) if opts.validation_split else 0
    if count >= len(examples):
        raise TrainingError(f"--validation_split {opts.validation_split} leaves no image to train on")
    return _choose(examples, count, opts.seed, "held out")


def find_class_examples(opts: SourceOptions, folder: str, caption: str, limit: int, cache: Cache) -> Found:
    with ranks.together():
        request = Request(
            fallback_caption=caption, excluded_folders=(opts.source,), caption_lines=opts.caption_lines, is_class=True
        )
        found = read_folder(existing_folder(folder, "--class_data_dir"), request)
    found.examples = sorted(found.examples, key=lambda example: example.name)[:limit]
    for example in found.examples:
        example.is_class = True
    _check(found, opts, cache, folder)
    return found
