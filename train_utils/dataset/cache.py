"""Tensors on disk under content keys. An entry is whole and finite, or it counts as absent."""

import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import ranks
from ..files import cache_root, flush_to_disk, hash_values, remove, stamp_of, write_tensors
from ..options.groups import CacheOptions
from .memo import Memo, memo_at

FORMAT_VERSION = 1  # Raise it whenever the same key would come to mean other tensors.
VERIFIED = "verified"  # The memo of the entries that are known to be whole. Its answers are their keys.


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Cache:
    """The cache folder. All datasets share its entries; each has its own memos, found by the names in `sources`."""

    def __init__(self, opts: CacheOptions, sources: Sequence[str] = ()) -> None:
        self.folder = cache_root(opts.encoding_cache_dir, opts.cache_dir) / f"v{FORMAT_VERSION}"
        self.memos = self.folder / "memos"
        self._dataset = hash_values([os.path.abspath(os.path.expanduser(source)) for source in sources])

    def _path(self, key: str) -> str:
        return f"{self.folder}{os.sep}{key[:2]}{os.sep}{key}.safetensors"  # Making a Path takes longer than its stat.

    def memo(self, topic: str) -> AbstractContextManager[Memo]:
        return memo_at(self.memos / f"{topic}-{self._dataset}.json")

    def stamp(self, key: str) -> object:
        """Return a value that changes with the entry's file, or None if there is no such file."""
        try:
            return key, stamp_of(self._path(key))
        except OSError:
            return None

    def read(self, key: str) -> dict[str, Tensor] | None:
        try:
            with safe_open(self._path(key), "pt", backend="pread") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                metadata = file.metadata() or {}
                return tensors if metadata.get("checksum") == _checksum(tensors) else None
        except (FileNotFoundError, SafetensorError):
            return None

    def write(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        # Not flushed to disk: an entry that a power cut spoils fails its checksum and is built again.
        write_tensors(Path(self._path(key)), tensors, {"checksum": _checksum(tensors)}, durable=False)

    def flush(self, key: str) -> None:
        flush_to_disk(Path(self._path(key)))

    def discard(self, key: str) -> None:
        with suppress(OSError):
            remove(Path(self._path(key)))

    def sharing_ranks(self) -> list[int]:
        """The ranks that see this same folder, be it on a shared disk or on each node's own."""
        if ranks.count() == 1:
            return [0]
        token = ranks.gather(uuid.uuid4().hex)[0]
        markers = [self.folder / f".rank-{token}-{rank}" for rank in range(ranks.count())]
        with ranks.together():
            self.folder.mkdir(parents=True, exist_ok=True)
            markers[ranks.index()].touch()
        with ranks.together():
            visible = [rank for rank, marker in enumerate(markers) if marker.exists()]
        markers[ranks.index()].unlink()
        views = ranks.gather(visible)
        all_agree = all(views[rank] == visible for rank in visible)
        return visible if all_agree else [ranks.index()]
