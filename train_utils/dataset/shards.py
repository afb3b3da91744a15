"""WebDataset shards: which to read, and whether `datasets` will read them whole."""

import re
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import torch

from ..console import listed, progress, say
from ..errors import TrainingError
from ..files import hash_values, stamp_of
from .cache import Cache
from .listing import SHARD_SUFFIXES, Listing

RULES = (
    "Every sample needs files with the same suffixes, one after the other (tar --sort=name), and its name ends at "
    "the first dot"
)


def shards_in(listing: Listing, subfolder: str = "") -> list[str]:
    """Those of the train split, if their names or folders give splits."""
    files = () if listing.images else listing.files
    names = [name for name in files if name.endswith(SHARD_SUFFIXES) and Path(name).is_relative_to(subfolder)]
    train = [name for name in names if re.search(r"(?<![a-z])train(?![a-z])", name, re.IGNORECASE)]
    if train and train != names:
        say(f"Reading the train split of {listing.root}, not {listed([name for name in names if name not in train])}.")
    return [listing.files[name] for name in train or names]


def _samples(shard: str) -> Iterator[tuple[str, list[str]]]:
    """Each one's name and suffixes."""
    try:
        with tarfile.open(shard) as archive:
            paths = (member.name.rpartition("/") for member in archive if member.isfile())
            files = ((folder + slash, *name.partition(".")) for folder, slash, name in paths)
            parts = (
                (folder + stem, suffix) for folder, stem, _, suffix in files if suffix and stem[:2] not in ("", "__")
            )
            for name, own in groupby(parts, key=lambda part: part[0]):
                yield name, sorted(suffix for _, suffix in own)
            assert archive.fileobj
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, EOFError) as error:
        raise TrainingError(f"{shard} is cut short or not a tar file ({str(error).splitlines()[0]})") from error


def check_shards(shards: Sequence[str], cache: Cache) -> None:
    """`datasets` takes its columns from the first samples, and drops any other file without a word."""
    first, expected = next((sample for shard in shards for sample in _samples(shard)), ("", []))
    for shard in progress(shards, "Checking shards", delay=1):
        if cache.read(key := hash_values("shard", shard, stamp_of(shard), expected)):
            continue
        for name, suffixes in _samples(shard):
            if suffixes != expected:
                found = f"{name} has {', '.join(suffixes)}, but the first sample, {first}, has {', '.join(expected)}"
                raise TrainingError(f"in {shard}, {found}. {RULES}")
        cache.write(key, {"is_checked": torch.ones(1)})
