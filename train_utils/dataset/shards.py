"""WebDataset shards: which to read, and whether `datasets` will read them whole."""

import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow
import torch

from ..console import listed, progress, say
from ..errors import TrainingError, summary
from ..files import hash_values, stamp_of
from .cache import Cache
from .listing import SHARD_SUFFIXES, Listing

TEXT_SUFFIXES = ("txt", "text", "transcript")
JSON_SUFFIXES = ("json", "jsn")
RULES = (
    "Every sample needs files with the same suffixes, one after the other (tar --sort=name), and its name ends at "
    "the first dot"
)


def shards_in(listing: Listing, subfolder: str = "") -> list[str]:
    """List the shards of a folder without loose images: only the train split's, if their paths give splits."""
    if listing.images:
        return []
    names = [name for name in listing.files if name.endswith(SHARD_SUFFIXES) and Path(name).is_relative_to(subfolder)]
    train = [name for name in names if re.search(r"(?<![a-z])train(?![a-z])", name, re.IGNORECASE)]
    if train and train != names:
        say(f"Reading the train split of {listing.root}, not {listed([name for name in names if name not in train])}.")
    return [listing.files[name] for name in train or names]


def _sample_and_suffix(member: tarfile.TarInfo) -> tuple[str, str] | None:
    """Split a file's name at its first dot. None for what is no part of a sample, such as a folder or hidden file."""
    folder, slash, name = member.name.rpartition("/")
    stem, _, suffix = name.partition(".")
    if member.isfile() and suffix and stem and not stem.startswith("__"):
        return folder + slash + stem, suffix
    return None


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, suffix: str, shard: str) -> Any:
    """A text or JSON file's content. Other files are not read."""
    kind = suffix.rpartition(".")[2].lower()
    if kind not in (*TEXT_SUFFIXES, *JSON_SUFFIXES):
        return None
    file = archive.extractfile(member)
    assert file is not None
    try:
        return json.loads(file.read()) if kind in JSON_SUFFIXES else file.read().decode()
    except UnicodeDecodeError as error:
        raise TrainingError(f"in {shard}, {member.name} is not UTF-8 text; save it again as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"in {shard}, {member.name} is not valid JSON ({error})") from error


def _files(shard: str) -> Iterator[tuple[str, str, Any]]:
    """Yield each file's sample name, suffix and content."""
    try:
        with tarfile.open(shard) as archive:
            for member in archive:
                if parts := _sample_and_suffix(member):
                    name, suffix = parts
                    yield name, suffix, _content(archive, member, suffix, shard)
            assert archive.fileobj
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, EOFError) as error:
        raise TrainingError(f"{shard} is cut short or not a tar file ({str(error).splitlines()[0]})") from error


def _samples(shard: str) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
    """Yield each sample's name, sorted suffixes, and files' contents by suffix."""
    for name, group in groupby(_files(shard), key=lambda file: file[0]):
        files = list(group)
        suffixes = sorted(suffix for _, suffix, _ in files)
        contents = {suffix: content for _, suffix, content in files}
        yield name, suffixes, contents


def _type_of(values: list[Any], field: str, shard: str) -> pyarrow.DataType:
    """The type that holds all of the values. Objects are taken field by field, so that an error can name one."""
    present = [value for value in values if value is not None]
    if present and all(isinstance(value, dict) for value in present):
        keys = dict.fromkeys(key for value in present for key in value)
        types = {key: _type_of([value.get(key) for value in present], f"{field}.{key}", shard) for key in keys}
        return pyarrow.struct(types)
    try:
        return pyarrow.array(values).type
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise TrainingError(f"in {shard}, the values of {field} have no one type ({summary(error)})") from error


def _check_shard(shard: str, first: str, expected: list[str]) -> pyarrow.Schema:
    columns = defaultdict(list)
    for name, suffixes, contents in _samples(shard):
        if suffixes != expected:
            found = f"{name} has {', '.join(suffixes)}, but the first sample, {first}, has {', '.join(expected)}"
            raise TrainingError(f"in {shard}, {found}. {RULES}")
        for suffix, content in contents.items():
            columns[suffix].append(content)
    return pyarrow.schema({suffix: _type_of(values, suffix, shard) for suffix, values in columns.items()})


def check_shards(shards: Sequence[str], cache: Cache) -> pyarrow.Schema:
    """Return the types that hold every sample's text and JSON, by suffix.

    `datasets` takes its columns and their types from the first five samples. It would drop any other file without a
    word, and cut a later 0.5 down to a whole number.
    """
    samples = (sample for shard in shards for sample in _samples(shard))
    first, expected, _ = next(samples, ("", [], None))
    samples.close()  # It holds a shard open.
    schema = pyarrow.schema([])
    for shard in progress(shards, "Checking shards", delay=1):
        key = hash_values("shard's schema", shard, stamp_of(shard), expected)
        entry = cache.read(key)
        if entry is None:
            serialized = bytearray(_check_shard(shard, first, expected).serialize())
            entry = {"schema": torch.frombuffer(serialized, dtype=torch.uint8)}
            cache.write(key, entry)
        shard_schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(entry["schema"].numpy().tobytes()))
        try:
            schema = pyarrow.unify_schemas([schema, shard_schema], promote_options="permissive")
        except pyarrow.ArrowException as error:
            raise TrainingError(f"a field of {shard} has another type in earlier shards ({summary(error)})") from error
    return schema
