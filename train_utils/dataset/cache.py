"""Tensors on disk under content keys. An entry is whole and finite, or it counts as absent."""

import uuid
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import ranks
from ..files import cache_root, write_tensors
from ..options.groups import CacheOptions

FORMAT_VERSION = 1  # Raise it whenever the same key would come to mean other tensors.


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Cache:
    def __init__(self, opts: CacheOptions) -> None:
        self.folder = cache_root(opts.encoding_cache_dir, opts.cache_dir) / f"v{FORMAT_VERSION}"

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def read(self, key: str) -> dict[str, Tensor] | None:
        try:
            with safe_open(self._path(key), "pt", backend="pread") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                return tensors if (file.metadata() or {}).get("checksum") == _checksum(tensors) else None
        except (FileNotFoundError, SafetensorError):
            return None

    def write(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        # Not flushed to disk: an entry that a power cut spoils fails its checksum and is built again.
        write_tensors(self._path(key), tensors, {"checksum": _checksum(tensors)}, durable=False)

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
        return visible if all(views[rank] == visible for rank in visible) else [ranks.index()]
