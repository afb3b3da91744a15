"""Checking every image before any weights load, and reporting all problems together."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError

from .. import ranks
from ..console import progress, warn
from ..errors import TrainingError
from ..files import hash_values
from ..options.data import DatasetOptions
from .cache import Cache
from .decoding import content_hash, decode, read_bytes
from .examples import Example, Found, ImageFile
from .memo import Memo
from .threads import map_ahead

MAX_ASPECT_MISMATCH = 1.1  # Preprocessors round a control map's sides to multiples of 64.
MAX_LISTED = 200

Facts = tuple[str, int, int, bool]  # Content hash, upright width and height, and whether it has transparency.
Result = tuple[tuple[int, int], dict[str, str], bool] | str  # Size, hashes and transparency; or a problem.


def shape_mismatch(name: str, size: tuple[int, int], image_name: str, image_size: tuple[int, int]) -> str | None:
    """Describe the problem, if a paired image cannot be laid over its image."""
    width, height = size
    image_width, image_height = image_size
    if abs(math.log(image_width * height / (image_height * width))) <= math.log(MAX_ASPECT_MISMATCH):
        return None
    return f"{name}: its shape {width}x{height} cannot line up with {image_width}x{image_height} of {image_name}"


def _measure(file: ImageFile, apply_profile: bool, cache: Cache, memo: Memo) -> Facts:
    """Decode a file, since only that shows that it is whole. The cache spares this for one that has only moved."""
    stamp = file.stamp()
    data = read_bytes(file)
    digest = content_hash(data)
    key = hash_values("size", digest, apply_profile)
    entry = cache.read(key)
    if entry is None:
        image = decode(data, file.label, apply_profile=apply_profile)
        entry = {"facts": torch.tensor([*image.size, image.mode == "RGBA"])}
        cache.write(key, entry)
    width, height, has_alpha = entry["facts"].tolist()
    facts = digest, width, height, bool(has_alpha)
    if stamp:
        memo.put((stamp, apply_profile), facts)
    return facts


def _check(example: Example, facts_of: Callable[[ImageFile, bool], Facts | None]) -> Result | None:
    """Check an example's images against each other. Returns None if the facts of one of its files are not known."""
    facts = facts_of(example.image, True)
    if facts is None:
        return None
    digest, width, height, has_alpha = facts
    hashes = {"image": digest}
    for key, file in example.paired.items():
        paired_facts = facts_of(file, False)
        if paired_facts is None:
            return None
        hashes[key], other_width, other_height, _ = paired_facts
        if problem := shape_mismatch(file.label, (other_width, other_height), example.name, (width, height)):
            return problem
    return (width, height), hashes, has_alpha


def _check_all(examples: Sequence[Example], cache: Cache, memo: Memo, workers: int) -> list[Any]:
    def remembered(file: ImageFile, apply_profile: bool) -> Facts | None:
        return memo.get((file.stamp(), apply_profile))

    def read_and_check(index: int) -> tuple[int, Result | None]:
        try:
            return index, _check(examples[index], partial(_measure, cache=cache, memo=memo))
        except TrainingError as error:
            if isinstance(error.__cause__, SafetensorError):
                raise  # The cache's disk is at fault, not the image.
            return index, str(error)

    results = [_check(example, remembered) for example in examples]
    new = [index for index, result in enumerate(results) if result is None]
    checks = map_ahead(read_and_check, new, workers)
    for index, result in progress(checks, "Checking images", total=len(new), unit="image", delay=1):
        results[index] = result
    return results


def inspect(found: Found, cache: Cache, opts: DatasetOptions, where: str) -> None:
    """Check every image, and leave the usable examples in `found`, with their sizes and hashes filled in."""
    with cache.memo("images") as memo, ranks.together():
        results = _check_all(ranks.my_share(found.examples), cache, memo, opts.dataloader_num_workers)
    usable = []
    problems = found.problems
    for example, result in zip(found.examples, ranks.gather_shares(results), strict=True):
        if isinstance(result, str):
            problems.append(result)
        else:
            example.size, example.hashes, example.has_alpha = result
            usable.append(example)

    listed = "".join(f"\n  {problem}" for problem in problems[:MAX_LISTED])
    if len(problems) > MAX_LISTED:
        listed += f"\n  and {len(problems) - MAX_LISTED:,} more"
    if problems and not (opts.skip_bad_images and usable):
        hint = " (--skip_bad_images leaves such images out)" if usable else ""
        if len(problems) == 1:
            raise TrainingError(f"{problems[0]}{hint}", on_every_rank=True)
        raise TrainingError(f"{len(problems)} problems in {where}{hint}:{listed}", on_every_rank=True)
    if problems:
        warn(f"skipping {len(problems)} of {len(problems) + len(usable)} images:{listed}")
    if not usable:
        raise TrainingError(f"{where} holds no images", on_every_rank=True)
    found.examples = usable
