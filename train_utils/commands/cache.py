"""Show the size of the cache of latents and text embeddings, and prune it.

python -m train_utils.cache
python -m train_utils.cache --prune 30
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..console import as_size, counted, say
from ..dataset.cache import VERIFIED, Cache
from ..dataset.memo import DAY, read_answers, today
from ..errors import TrainingError
from ..files import remove
from ..options import option, parse_options
from ..options.groups import CacheOptions

AGES = (7, 30, 90)
KEY = "[0-9a-f]" * 32


@dataclass(frozen=True, kw_only=True)
class PruneOptions(CacheOptions):
    """Pruning."""

    prune: int | None = option(
        None, "Delete what has not been used for this many days; 0 deletes every entry.", at_least=0
    )


def files_in(cache: Cache) -> Iterator[tuple[Path, int, int]]:
    """Yield each cache file, its size and the days since it was written or used. Others' files there are left out."""
    last_used: dict[str, int] = {}
    for memo in cache.memos.glob(f"{VERIFIED}-*-{KEY}.json"):
        for day, key in read_answers(memo).values():
            last_used[key] = max(day, last_used.get(key, day))
    for paths in (cache.folder.glob(f"??/{KEY}.safetensors"), cache.memos.glob(f"*-{KEY}.json")):
        for path in paths:
            status = os.stat(path)
            day_written = int(status.st_mtime // DAY)
            last_day = max(day_written, last_used.get(path.stem, 0))
            yield path, status.st_size, max(0, today() - last_day)


def main(argv: Sequence[str] | None = None) -> None:
    opts = parse_options(PruneOptions, argv, description=__doc__)
    cache = Cache(opts)
    kept: Counter[int] = Counter()  # Bytes, by age in days.
    deleted = []  # The files' sizes.
    if not cache.folder.is_dir():
        raise TrainingError(f"there is no cache in {cache.folder.parent}; --encoding_cache_dir names another folder")
    for path, size, age in files_in(cache):
        if opts.prune is not None and age >= opts.prune:
            remove(path)
            deleted.append(size)
        else:
            kept[age] += size
    if opts.prune is not None:
        say(f"Deleted {counted(len(deleted), 'file')}, {as_size(sum(deleted))}.")
    say(f"{cache.folder} holds {as_size(kept.total())}.")
    for days in AGES:
        if unused := sum(size for age, size in kept.items() if age >= days):
            say(f"--prune {days} would free {as_size(unused)}.")
