"""Reading one component's weights from a diffusers folder, and recognising large files again."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..errors import TrainingError
from ..files import hash_values, write_text
from ..formats import quantized
from ..formats.single_file import open_tensors

OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


class LazyWeights(Mapping[str, Tensor]):
    """A `state_dict` that holds nothing: `make` gives a tensor each time that it is asked for."""

    def __init__(self, keys: Iterable[str], make: Callable[[str], Tensor]) -> None:
        self._keys = dict.fromkeys(keys)
        self._make = make

    def __getitem__(self, key: str) -> Tensor:
        return self._make(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def folder_reader(files: Sequence[Path]) -> Callable[[str], Tensor]:
    """Return a function that reads a tensor from these files by its key, also under the key's older names."""
    getters: dict[str, Callable[[str], Tensor]] = {}
    for path in files:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            getters |= dict.fromkeys(tensors, tensors.__getitem__)
        else:
            file = open_tensors(path)
            getters |= dict.fromkeys(file.keys(), file.get_tensor)
    quantized.check_scheme(files[0], getters)

    def read(key: str) -> Tensor:
        old_keys = (key.replace(new, old) for new, old in OLD_VAE_NAMES.items())
        for name in (key, f"text_model.{key}", key.removeprefix("text_model."), *old_keys):
            if name in getters:
                return quantized.read_weight(files[0], name, getters, lambda stored: getters[stored](stored))
        raise TrainingError(f"{files[0]} has no tensor {key}")

    return read


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_hash(path: Path, folder: Path, hash_with: Callable[[Path], str]) -> str:
    """A file's content hash, noted in `folder` so that it is read again only after it has changed."""
    status = path.stat()
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    note = folder / f"{hash_values(str(path.resolve()))}.json"
    with suppress(OSError, ValueError, KeyError):
        known = json.loads(note.read_bytes())
        if known["stamp"] == stamp:
            return known["hash"]
    digest = hash_with(path)
    write_text(note, json.dumps({"stamp": stamp, "hash": digest}))
    return digest
