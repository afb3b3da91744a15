"""Reading how many bytes tensors take on a device, counted from when the meter was made."""

import weakref
from typing import Any, Self

import torch
from torch import Tensor

from ..private import torch_private


class CudaMeter:
    """Asks CUDA's allocator, which also knows the kernels' workspaces and what compiled code takes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    @property
    def held(self) -> int:
        return torch.cuda.memory_allocated(self.device) - self.start

    def take_peak(self) -> int:
        """The most that was held since the last call."""
        peak = torch.cuda.max_memory_allocated(self.device) - self.start
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak


class CountingMeter(torch_private.OperatorWatcher):
    """Counts the results of operators until they are freed, on devices whose allocator keeps no peak.

    It raises an error past `room` bytes, because Linux would kill the process without one.
    """

    def __init__(self, device: torch.device, room: int) -> None:
        super().__init__()
        self.device = device
        self.room = room
        self.held = 0
        self._peak = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def on_new_tensor(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if tensor.device.type != self.device.type or storage in self._counted:
            return
        self._counted.add(storage)
        weakref.finalize(storage, self._on_free, storage.nbytes())
        self.held += storage.nbytes()
        self._peak = max(self._peak, self.held)
        if self.held > self.room:
            raise torch.OutOfMemoryError("out of memory")

    def _on_free(self, size: int) -> None:
        self.held -= size

    def take_peak(self) -> int:
        peak = self._peak
        self._peak = self.held
        return peak


Meter = CudaMeter | CountingMeter


def meter_for(device: torch.device, room: int) -> Meter:
    return CudaMeter(device) if device.type == "cuda" else CountingMeter(device, room)
