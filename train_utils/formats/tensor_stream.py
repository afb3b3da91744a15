"""Writing a .safetensors file a tensor at a time. The library itself needs all of them in memory at once."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from safetensors.torch import save
from torch import Tensor

from ..files import atomic

# A file is its header's length in this many bytes, the header in JSON, and the tensors' bytes without gaps.
LENGTH_BYTES = 8
ALIGNMENT = 8  # Readers that map the file need each tensor to start at a multiple of its element's size.
CHUNK = 1 << 26


class TensorStream:
    def __init__(self, file: BinaryIO) -> None:
        self.metadata = {"format": "pt"}
        self._file = file
        self._entries: dict[str, Any] = {}
        self._unaligned: dict[str, Tensor] = {}  # They would misalign what follows them, so they go last.

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            on_host = tensor.detach().cpu().contiguous()
            if on_host.nbytes % ALIGNMENT:
                self._unaligned[name] = on_host
            else:
                self._append(name, on_host)

    def _append(self, name: str, tensor: Tensor) -> None:
        """The library encodes the tensor as a file of its own, whose entry and bytes move into this one."""
        alone = memoryview(save({name: tensor}))
        data_start = LENGTH_BYTES + int.from_bytes(alone[:LENGTH_BYTES], "little")
        entry = json.loads(bytes(alone[LENGTH_BYTES:data_start]))[name]
        start = self._file.tell()
        self._file.write(alone[data_start:])
        self._entries[name] = entry | {"data_offsets": [start, self._file.tell()]}

    def finish(self) -> None:
        for name, tensor in sorted(self._unaligned.items(), key=lambda item: -item[1].element_size()):
            self._append(name, tensor)
        header = json.dumps({"__metadata__": self.metadata, **self._entries}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % ALIGNMENT)
        self._put_in_front(len(header).to_bytes(LENGTH_BYTES, "little") + header)

    def _put_in_front(self, head: bytes) -> None:
        """Move the bytes back within the file, the last first, so that it needs no room for a second copy."""
        file = self._file
        for end in range(file.tell(), 0, -CHUNK):
            start = max(end - CHUNK, 0)
            file.seek(start)
            chunk = file.read(end - start)
            file.seek(start + len(head))
            file.write(chunk)
        file.seek(0)
        file.write(head)


@contextmanager
def writing_tensors(path: Path) -> Iterator[TensorStream]:
    """The file appears once it is whole. Its metadata may be set until then."""
    with atomic(path) as scratch, scratch.open("wb+") as file:
        stream = TensorStream(file)
        yield stream
        stream.finish()
