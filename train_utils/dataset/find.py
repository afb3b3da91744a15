"""From the options to checked examples, in an order that does not depend on the layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from .. import ranks
from ..console import listed, warn
from ..errors import TrainingError
from ..files import lies_in
from ..options.data import DatasetOptions
from ..options.groups import CacheOptions
from ..options.subsets import Subset, SubsetOptions
from ..randomness import seed_at
from .cache import Cache
from .examples import Example, Found, PairedImage, Request
from .folders import read_folder
from .hub import has_tables, read_dataset
from .inspection import inspect
from .listing import Listing, existing_folder
from .masks import check_masks


@dataclass(frozen=True, kw_only=True)
class SourceOptions(DatasetOptions, SubsetOptions, CacheOptions):
    seed: int
    repeats: int
    validation_split: float
    output_dir: str
    class_data_dir: str | None = None

    @property
    def source(self) -> str:
        return self.dataset_name or self.train_data_dir or ""

    def open_cache(self) -> Cache:
        return Cache(self, [own.source for own in self.by_subset()])

    def repeats_of(self, examples: Sequence[Example]) -> list[int]:
        """How often each is in an epoch."""
        by_subset = [own.repeats for own in self.by_subset()]
        return [example.repeats * by_subset[example.subset] for example in examples]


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
    listing = Listing(folder, request.other_folders)
    if not opts.metadata_file and has_tables(listing):
        if not listing.images:
            return read_dataset(opts.train_data_dir, opts, opts, request, listing)
        warn(f"the Parquet or Arrow tables in {folder} are not read; --dataset_name would read those instead")
    return read_folder(listing, request)


def _choose(examples: list[Example], number: int, seed: int, purpose: str) -> list[Example]:
    return sorted(examples, key=lambda example: (seed_at(seed, purpose, example.stem), example.name))[:number]


def _check(found: Found, opts: SourceOptions, cache: Cache, where: str) -> None:
    found.examples.sort(key=lambda example: (example.stem, example.name, example.captions))
    inspect(found, cache, opts, where)


def _paired_for(subset: Subset, paired: Sequence[PairedImage]) -> tuple[PairedImage, ...]:
    """A subset may have its own folder of them. Without a folder of masks, it has none."""
    own = (replace(spec, folder=subset.get(spec.folder_flag.removeprefix("--"), spec.folder)) for spec in paired)
    return tuple(spec for spec in own if spec.folder or spec.folder_flag != "--mask_data_dir")


def _left_to_others(subset: Subset, opts: SourceOptions) -> tuple[str, ...]:
    """Folders that may lie in this subset's, but are not part of it."""
    others = [opts.class_data_dir, *(own.train_data_dir for own in opts.by_subset() if opts.subsets)]
    if not subset.own.recursive:
        others += map(str, existing_folder(subset["train_data_dir"], "the data folder").iterdir())
    return tuple(filter(None, others))


def _read_subset(index: int, run: SourceOptions, shared: Request, cache: Cache) -> Found:
    opts = (subset := run.all_subsets[index]).over(run)
    request = replace(
        shared,
        fallback_caption=opts.instance_prompt,
        paired=_paired_for(subset, shared.paired),
        excluded_folders=_left_to_others(subset, run),
        metadata_file=opts.metadata_file,
        caption_lines=opts.caption_lines,
        caption_extension=opts.caption_extension,
        is_repeated="repeats" in subset,
        wants_masks=opts.masked_loss and not opts.mask_data_dir,
        is_class=subset.own.regularization,
    )
    found = _read(opts, request, cache)
    if found.unread_columns and not all(example.has_own_caption for example in found.examples):
        columns = listed(list(dict.fromkeys(found.unread_columns)))
        warn(f"no captions are read from the table in {opts.source}; --caption_column chooses one of: {columns}")
    if run.subsets and not (found.examples or found.problems):
        raise TrainingError(f"{opts.source} holds no images")
    folder = Path(opts.source).expanduser().resolve().name if index else ""
    for example in found.examples if index else ():
        example.name, example.subset, example.is_class = f"{folder}/{example.name}", index, request.is_class
    return found


def regularization_repeats(repeats: Sequence[int], wanted: int) -> list[int]:
    """As kohya: each image in turn with its own repeats, then one more each, until there are `wanted` samples."""
    counts = [count for count, before in zip(repeats, accumulate(repeats, initial=0), strict=False) if before < wanted]
    each, rest = divmod(max(0, wanted - sum(counts)), len(counts) or 1)
    return [count + each + (index < rest) for index, count in enumerate(counts)]


def find_examples(
    opts: SourceOptions, paired: Sequence[PairedImage], cache: Cache, *, prefers_instance_prompt: bool
) -> Found:
    """Of every subset. Regularization images come last, and only those that an epoch has room for."""
    paired = [spec for spec in paired if not spec.make]
    request, by_subset = Request(opts.image_column, opts.caption_column, paired=tuple(paired)), opts.by_subset()
    if prefers_instance_prompt and opts.dataset_name and opts.instance_prompt is not None:
        request = replace(request, default_caption_columns=())
    found, regularization = Found(), Found()
    with ranks.together():
        for index in range(bool(opts.subsets and not opts.source), len(by_subset)):
            part = _read_subset(index, opts, request, cache)
            (regularization if opts.all_subsets[index].own.regularization else found).add(part)
    if regularization.examples and not (found.examples or found.problems):
        raise TrainingError("every subset has regularization = true, so there is nothing to learn", on_every_rank=True)
    if opts.max_train_samples:
        found.examples = _choose(found.examples, opts.max_train_samples, opts.seed, "subset")
    _check(found, opts, cache, "the subsets" if opts.subsets else opts.source)
    if available := regularization.examples or regularization.problems:
        wanted = sum(opts.repeats_of(found.examples))
        used = len(regularization_repeats(opts.repeats_of(regularization.examples), wanted))
        if used < len(regularization.examples):
            warn(f"only {used} of {len(available)} regularization images are used; repeat the others more to use all")
        del regularization.examples[used:]
        inspect(regularization, cache, opts, "the regularization images")
        found.add(regularization)
    for index, (subset, own) in enumerate(zip(opts.all_subsets, by_subset, strict=True)):
        mask_key = next((spec.key for spec in _paired_for(subset, paired) if "loss_mask" in spec.forms), None)
        examples = [example for example in found.examples if example.subset == index]
        if examples and (mask_key or (own.masked_loss and not subset.own.regularization)):
            check_masks(examples, mask_key, cache, opts.dataloader_num_workers)
        for spec in (spec for spec in paired if spec.is_mask and examples):
            check_masks(examples, spec.key, cache, opts.dataloader_num_workers)
    return found


def choose_held_out(examples: list[Example], opts: SourceOptions) -> list[Example]:
    count = max(1, round(opts.validation_split * len(examples))) if opts.validation_split else 0
    chosen = _choose(examples, count, opts.seed, "held out")
    subset_of = {example.hashes["image"]: example.subset for example in chosen}
    taken = set(map(id, chosen))  # One folder may be in several subsets, and an image must not be on both sides.
    chosen += [e for e in examples if subset_of.get(e.hashes["image"], e.subset) != e.subset and id(e) not in taken]
    if len(chosen) >= len(examples):
        raise TrainingError(f"--validation_split {opts.validation_split} leaves no image to train on")
    return chosen


def find_class_examples(opts: SourceOptions, folder: str, caption: str, limit: int, cache: Cache) -> Found:
    with ranks.together():
        request = Request(
            fallback_caption=caption,
            excluded_folders=(opts.source,),
            caption_lines=opts.caption_lines,
            caption_extension=opts.caption_extension,
            is_class=True,
        )
        found = read_folder(Listing(existing_folder(folder, "--class_data_dir"), request.other_folders), request)
    found.examples = sorted(found.examples, key=lambda example: example.name)[:limit]
    for example in found.examples:
        example.is_class = True
    _check(found, opts, cache, folder)
    return found
