"""The hashes of a model's large files, each worked out once and noted until the file changes."""

import hashlib
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from ..files import hash_values, write_text

BLOCK = 1 << 25  # A thread waits for Python's lock twice for each block, so hashlib's own small ones would crawl.


class FileHashes:
    """One kind of hash, noted in `folder`. A thread that asks while another is reading waits for its answer."""

    def __init__(self, folder: Path, algorithm: Callable[[], Any]) -> None:
        self.folder = folder.absolute()  # A thread may outlast a change of the working directory.
        self.algorithm = algorithm
        self._lock = threading.Lock()

    @classmethod
    def for_cache_keys(cls, cache_root: Path) -> "FileHashes":
        return cls(cache_root / "file-hashes", xxhash.xxh3_128)

    @classmethod
    def sha256(cls, cache_root: Path) -> "FileHashes":
        return cls(cache_root / "file-hashes-sha256", hashlib.sha256)

    def _read(self, path: Path) -> str:
        digest = self.algorithm()
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                digest.update(block)
        return digest.hexdigest()

    def of(self, path: Path) -> str:
        status = path.stat()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        note = self.folder / f"{hash_values(str(path.resolve()))}.json"
        with self._lock:
            with suppress(OSError, ValueError, KeyError):
                known = json.loads(note.read_bytes())
                if known["stamp"] == stamp:
                    return known["hash"]
            digest = self._read(path)
            write_text(note, json.dumps({"stamp": stamp, "hash": digest}))
            return digest
