"""Checking every image before any weights load, and reporting all problems together."""

import math

import torch
from safetensors import SafetensorError

from .. import ranks
from ..console import progress, warn
from ..errors import TrainingError
from ..files import hash_values
from ..options.groups import DatasetOptions
from .cache import Cache
from .decoding import content_hash, decode, read_bytes
from .examples import Example, Found, ImageFile
from .threads import map_ahead

MAX_ASPECT_MISMATCH = 1.1  # Preprocessors round a control map's sides to multiples of 64.
MAX_LISTED = 200


def _measure(file: ImageFile, cache: Cache, apply_profile: bool) -> tuple[str, tuple[int, int], bool]:
    """Content hash, upright size and whether it has transparency. Only a whole decode shows that a file is whole."""
    data = read_bytes(file)
    key = hash_values("size", digest := content_hash(data), apply_profile)
    if (entry := cache.read(key)) is None:
        image = decode(data, file.label, apply_profile=apply_profile)
        cache.write(key, entry := {"facts": torch.tensor([*image.size, image.mode == "RGBA"])})
    width, height, has_alpha = entry["facts"].tolist()
    return digest, (width, height), bool(has_alpha)


def inspect(found: Found, cache: Cache, opts: DatasetOptions, where: str) -> None:
    """Leaves the usable examples in `found`, with their sizes and hashes filled in."""

    def check(example: Example) -> tuple[tuple[int, int], dict[str, str], bool] | str:
        try:
            digest, size, has_alpha = _measure(example.image, cache, apply_profile=True)
            hashes = {"image": digest}
            for key, file in example.paired.items():
                hashes[key], other, _ = _measure(file, cache, apply_profile=False)
                if abs(math.log(size[0] * other[1] / (size[1] * other[0]))) > math.log(MAX_ASPECT_MISMATCH):
                    shapes = f"{other[0]}x{other[1]} cannot line up with {size[0]}x{size[1]}"
                    return f"{file.label}: its shape {shapes} of {example.name}"
        except TrainingError as error:
            if isinstance(error.__cause__, SafetensorError):
                raise  # The cache's disk is at fault, not the image.
            return str(error)
        return size, hashes, has_alpha

    with ranks.together():
        share = ranks.my_share(found.examples)
        checks = map_ahead(check, share, opts.dataloader_num_workers)
        results = list(progress(checks, "Checking images", total=len(share), unit="image", delay=1))
    usable, problems = [], found.problems
    for example, result in zip(found.examples, ranks.gather_shares(results), strict=True):
        if isinstance(result, str):
            problems.append(result)
        else:
            example.size, example.hashes, example.has_alpha = result
            usable.append(example)

    listed = "".join(f"\n  {problem}" for problem in problems[:MAX_LISTED])
    listed += f"\n  and {len(problems) - MAX_LISTED:,} more" * (len(problems) > MAX_LISTED)
    if problems and not (opts.skip_bad_images and usable):
        hint = " (--skip_bad_images leaves such images out)" if usable else ""
        message = (
            f"{problems[0]}{hint}" if len(problems) == 1 else f"{len(problems)} problems in {where}{hint}:{listed}"
        )
        raise TrainingError(message, on_every_rank=True)
    if problems:
        warn(f"skipping {len(problems)} of {len(problems) + len(usable)} images:{listed}")
    if not usable:
        raise TrainingError(f"{where} holds no images", on_every_rank=True)
    found.examples = usable
