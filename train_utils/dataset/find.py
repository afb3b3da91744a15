"""From the options to checked examples, in an order that does not depend on the layout."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import ranks
from ..console import listed, warn
from ..errors import TrainingError
from ..files import lies_in
from ..options import ClassOptions, TrainOptions, refuse_if
from ..options.data import source_of
from ..options.specs import optional_group
from ..options.subsets import Subset
from ..randomness import seed_at
from .cache import Cache
from .examples import Example, Found, PairedImage, Request
from .folders import read_folder
from .hub import has_tables, read_dataset
from .inspection import inspect
from .listing import Listing, existing_folder
from .masks import MaskUse, check_masks, mask_source
from .pairs import PairedFolders


def open_cache(opts: TrainOptions) -> Cache:
    return Cache(opts, [source_of(subset) for subset in opts.by_subset()])


def repeats_of(examples: Sequence[Example], opts: TrainOptions) -> list[int]:
    """How often each example is in an epoch."""
    by_subset = [subset.repeats for subset in opts.by_subset()]
    return [example.repeats * by_subset[example.subset] for example in examples]


def _read(opts: TrainOptions, request: Request, cache: Cache) -> Found:
    for source in (source_of(opts), *(paired.folder for paired in request.paired)):
        for flag, target in (("--output_dir", opts.output_dir), ("--encoding_cache_dir", cache.folder)):
            if source and lies_in(target, source):
                raise TrainingError(f"{target} is inside the dataset {source}; set {flag} to a folder outside it")
    if opts.dataset_name:
        return read_dataset(opts.dataset_name, opts, opts, request)
    if not opts.train_data_dir:
        raise TrainingError("no training data: pass --train_data_dir or --dataset_name (or no model, for the demo)")
    folder = existing_folder(opts.train_data_dir, "the data folder")
    listing = Listing(folder, request.other_folders, request.subset_folders)
    if not opts.metadata_file and has_tables(listing):
        if not listing.images:
            return read_dataset(opts.train_data_dir, opts, opts, request, listing)
        warn(f"the Parquet or Arrow tables in {folder} are not read; --dataset_name would read those instead")
    return read_folder(listing, request)


def _choose(examples: list[Example], number: int, seed: int, purpose: str) -> list[Example]:
    """Choose `number` examples at random, by their stems, so that the choice does not depend on the layout."""

    def rank(example: Example) -> tuple[int, str]:
        return seed_at(seed, purpose, example.stem), example.stable_name

    return sorted(examples, key=rank)[:number]


def _check(found: Found, opts: TrainOptions, cache: Cache, where: str) -> None:
    found.examples.sort(key=lambda example: (example.stem, example.stable_name, example.captions))
    inspect(found, cache, opts, where)


def _paired_for(subset: Subset, paired: Sequence[PairedImage]) -> tuple[PairedImage, ...]:
    """Give the paired images the subset's folders, if it has any. Without a folder of masks, it has no masks."""
    flags = [spec.folder_flag for spec in paired]
    for key in subset.paired_folders:
        refuse_if(
            f"--{key}" not in flags, f"a subset has {key}, but this run reads no paired images from such a folder"
        )
    specs = []
    for spec in paired:
        folder = subset.get(spec.folder_flag.removeprefix("--"), spec.folder)
        if folder or spec.folder_flag != "--mask_data_dir":
            specs.append(replace(spec, folder=folder))
    return tuple(specs)


def _subset_folders(opts: TrainOptions) -> frozenset[str]:
    """List the subsets' folders, as given and resolved. One that lies in another's is not part of that."""
    if not opts.subsets:
        return frozenset()
    given = [subset.train_data_dir for subset in opts.by_subset() if subset.train_data_dir]
    return frozenset(given + [os.path.realpath(os.path.expanduser(folder)) for folder in given])


def _fallback_caption(subset: Subset, opts: TrainOptions) -> str | None:
    """Choose the caption for images without one. Regularization images do not inherit the subject's prompt."""
    if subset.own.regularization and "inherited_prompt" not in opts.tolerate:
        return subset.get("instance_prompt")
    return opts.instance_prompt


def _read_subset(subset: Subset, opts: TrainOptions, shared: Request, pairs: PairedFolders, cache: Cache) -> Found:
    """Read one subset, whose values `opts` has. The run's own data is the subset that is empty."""
    class_folder = optional_group(ClassOptions, opts).class_data_dir
    excluded = [class_folder] if class_folder else []
    if not subset.own.recursive:
        excluded += map(str, existing_folder(subset["train_data_dir"], "the data folder").iterdir())
    request = replace(
        shared,
        fallback_caption=_fallback_caption(subset, opts),
        paired=_paired_for(subset, shared.paired),
        excluded_folders=tuple(excluded),
        metadata_file=opts.metadata_file,
        caption_lines=opts.caption_lines,
        caption_extension=opts.caption_extension,
        folder_repeats=opts.folder_repeats,
        mask_like_files=opts.mask_like_files,
        is_repeated="repeats" in subset,
        has_repeats="repeats" in subset or opts.repeats != 1,
        wants_masks=opts.masked_loss and not opts.mask_data_dir,
        is_class=subset.own.regularization,
    )
    found = _read(opts, request, cache)
    inherited = []
    if subset:
        inherited = [spec.key for spec in request.paired if spec.folder_flag.removeprefix("--") not in subset]
    pairs.attach(found, request.paired, inherited)
    if found.unread_columns and not all(example.has_own_caption for example in found.examples):
        columns = listed(list(dict.fromkeys(found.unread_columns)))
        warn(f"no captions are read from the table in {source_of(opts)}; --caption_column chooses one of: {columns}")
    if opts.subsets and not (found.examples or found.problems):
        raise TrainingError(f"{source_of(opts)} holds no images")
    return found


def _distinct_endings(folders: set[Path], taken: set[str]) -> dict[Path, str]:
    """Name each folder by the fewest last parts of its path that name no other and begin with none of `taken`."""

    def endings_of(folder: Path) -> list[str]:
        return ["/".join(folder.parts[-length:]) for length in range(1, len(folder.parts) + 1)]

    counts = Counter(ending for folder in folders for ending in endings_of(folder))

    def is_distinct(ending: str) -> bool:
        return counts[ending] == 1 and ending.partition("/")[0] not in taken

    names = {}
    for folder in folders:
        endings = endings_of(folder)
        names[folder] = next(filter(is_distinct, endings), endings[-1])
    return names


def _mark_subsets(examples: dict[int, list[Example]], opts: TrainOptions) -> None:
    """Give each example its subset's index, and a name that starts with its subset's folder."""
    folders = [Path(subset["train_data_dir"]).expanduser().resolve() for subset in opts.subsets]
    main_subfolders = {example.name.partition("/")[0] for example in examples.get(0, []) if "/" in example.name}
    prefixes = _distinct_endings(set(folders), main_subfolders)
    for index, (subset, folder) in enumerate(zip(opts.subsets, folders, strict=True), 1):
        is_class = subset.own.regularization
        for example in examples[index]:
            example.short_name = f"{folder.name}/{example.name}"
            example.name = f"{prefixes[folder]}/{example.name}"
            example.subset = index
            example.is_class = is_class


def mask_uses(examples: Sequence[Example], opts: TrainOptions, paired: Sequence[PairedImage]) -> list[MaskUse]:
    """Every mask that is read from a file, and every example for which --masked_loss finds none."""
    by_subset = opts.by_subset()
    loss_key = next((spec.key for spec in paired if "loss_mask" in spec.forms), None)
    input_keys = [spec.key for spec in paired if spec.is_mask and not spec.make and spec.forms != ("loss_mask",)]
    uses = []
    for example in examples:
        wants_mask = by_subset[example.subset].masked_loss and not example.is_class
        if wants_mask or loss_key in example.paired:
            uses.append(MaskUse(example, mask_source(example, loss_key, uses_alpha=True), weights_the_loss=True))
        uses += [MaskUse(example, key, weights_the_loss=False) for key in input_keys if key in example.paired]
    return uses


def regularization_repeats(repeats: Sequence[int], wanted: int) -> list[int]:
    """Count how often each regularization image is used, to make `wanted` samples as kohya does.

    Each image in turn gets its repeats until there are enough. If all are too few, the rest is shared out evenly.
    """
    counts = []
    total = 0
    for count in repeats:
        if total >= wanted:
            break
        counts.append(count)
        total += count
    if not counts or total >= wanted:
        return counts
    extra, remainder = divmod(wanted - total, len(counts))
    counts = [count + extra for count in counts]
    for index in range(remainder):
        counts[index] += 1
    return counts


def _check_regularization(regularization: Found, wanted: int, opts: TrainOptions, cache: Cache) -> None:
    """Keep as many regularization images as `wanted` samples have room for, and inspect those."""
    available = len(regularization.examples)
    used = len(regularization_repeats(repeats_of(regularization.examples, opts), wanted))
    if used < available:
        warn(f"only {used} of {available} regularization images are used; repeat the others more to use all")
    del regularization.examples[used:]
    inspect(regularization, cache, opts, "the regularization images")


def find_examples(
    opts: TrainOptions, paired: Sequence[PairedImage], cache: Cache, *, prefers_instance_prompt: bool
) -> Found:
    """Find and check every subset's examples. Regularization images come last, as many as an epoch has room for."""
    paired = [spec for spec in paired if not spec.make]
    request = Request(
        opts.image_column,
        opts.caption_column,
        paired=tuple(paired),
        subset_folders=_subset_folders(opts),
    )
    if prefers_instance_prompt and opts.dataset_name and opts.instance_prompt is not None:
        request = replace(request, default_caption_columns=())
    found = Found()
    regularization = Found()
    pairs = PairedFolders(opts.tolerate)
    examples_by_subset = {}
    with ranks.together():
        for index, (subset, subset_opts) in enumerate(zip(opts.all_subsets, opts.by_subset(), strict=True)):
            if opts.subsets and not source_of(subset_opts):
                continue  # The run has no data of its own beside the subsets.
            part = _read_subset(subset, subset_opts, request, pairs, cache)
            examples_by_subset[index] = part.examples
            if subset.own.regularization:
                regularization.add(part)
            else:
                found.add(part)
        found.unused += pairs.name_the_rest()
    _mark_subsets(examples_by_subset, opts)
    if regularization.examples and not (found.examples or found.problems):
        raise TrainingError("every subset has regularization = true, so there is nothing to learn", on_every_rank=True)
    if opts.max_train_samples:
        found.examples = _choose(found.examples, opts.max_train_samples, opts.seed, "subset")
    _check(found, opts, cache, "the subsets" if opts.subsets else source_of(opts))
    if regularization.examples or regularization.problems:
        _check_regularization(regularization, sum(repeats_of(found.examples, opts)), opts, cache)
        found.add(regularization)
    if uses := mask_uses(found.examples, opts, paired):
        check_masks(uses, cache, opts.dataloader_num_workers, opts.tolerate)
    return found


def choose_held_out(examples: list[Example], opts: TrainOptions) -> list[Example]:
    count = max(1, round(opts.validation_split * len(examples))) if opts.validation_split else 0
    chosen = _choose(examples, count, opts.seed, "held out")
    # One folder may be in several subsets, and an image must not be on both sides.
    subset_of = {example.hashes["image"]: example.subset for example in chosen}
    chosen_ids = set(map(id, chosen))
    for example in examples:
        digest = example.hashes["image"]
        is_held_out_elsewhere = digest in subset_of and subset_of[digest] != example.subset
        if is_held_out_elsewhere and id(example) not in chosen_ids:
            chosen.append(example)
    if len(chosen) >= len(examples):
        raise TrainingError(f"--validation_split {opts.validation_split} leaves no image to train on")
    return chosen


def find_class_examples(opts: TrainOptions, folder: str, caption: str, limit: int, cache: Cache) -> Found:
    with ranks.together():
        request = Request(
            fallback_caption=caption,
            excluded_folders=(source_of(opts),),
            caption_lines=opts.caption_lines,
            caption_extension=opts.caption_extension,
            folder_repeats=opts.folder_repeats,
            mask_like_files=opts.mask_like_files,
            has_repeats=True,  # One for each instance image, whatever the folder's own name says.
            is_class=True,
        )
        listing = Listing(existing_folder(folder, "--class_data_dir"), request.other_folders)
        found = read_folder(listing, request)
    found.examples = sorted(found.examples, key=lambda example: example.name)[:limit]
    for example in found.examples:
        example.is_class = True
    _check(found, opts, cache, folder)
    return found
