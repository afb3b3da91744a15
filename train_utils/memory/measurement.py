"""A step's memory, measured with every block checkpointed, and what follows from that for fewer blocks.

A checkpointed block runs twice. The second run, in backward, saves the tensors that the block would otherwise have held
since the first. So one step shows both the least memory that will do, and what each block adds without checkpointing.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..private.torch_private import storage_users
from .meters import Meter


@dataclass
class Call:
    """One call of a block. The step is cut into numbered spans wherever a block starts to run."""

    block: str
    work: int  # The multiplications that running it again repeats.
    first_span: int
    recomputed_span: int = 0  # Stays 0 if backward never visits the block.
    saved: int = 0  # The bytes that its backward needs, less those that a checkpoint holds.
    cached: int = 0  # Those of them that autocast holds during forward anyway: its casts of trained weights.


class Measurement:
    def __init__(self, meter: Meter, names: Mapping[nn.Module, str]) -> None:
        self.meter = meter
        self.names = names
        self.calls: list[Call] = []
        self.peaks: list[int] = []  # Of each span.
        self.first_backward_span = 0
        self.gradients = 0  # The bytes that backward leaves behind.

    def _end_span(self) -> int:
        """Return the number of the next one."""
        self.peaks.append(self.meter.take_peak())
        return len(self.peaks)

    def start_backward(self) -> None:
        self.first_backward_span = self._end_span()

    def end_backward(self) -> None:
        self._end_span()
        self.gradients = self.meter.held

    def finish(self) -> None:
        """Once the gradients are gone. What is still held, such as an encoder that loaded, is no part of a step."""
        lasting = self.meter.held
        self.peaks = [peak - lasting for peak in self.peaks]
        self.gradients -= lasting

    def watch(self, block: nn.Module, forward: Callable[..., Tensor], hidden: Tensor) -> Callable[..., Tensor]:
        """Wrap the function that is about to be checkpointed, to note what each of its two runs leaves behind."""
        channels = hidden.shape[1] if hidden.ndim == 4 else hidden.shape[-1]
        work = hidden.numel() // channels * sum(weight.numel() for weight in block.parameters())
        call = Call(self.names[block], work, first_span=self._end_span())
        self.calls.append(call)
        has_run = False

        def measured(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal has_run
            if has_run:
                call.recomputed_span = self._end_span()
            held = self.meter.held
            users = storage_users(hidden)
            output = forward(hidden, *args, **kwargs)
            left_behind = self.meter.held - held - output.nbytes
            if has_run:
                saves_input = storage_users(hidden) > users  # A checkpoint holds it in any case.
                call.saved = max(0, left_behind if saves_input else left_behind - hidden.nbytes)
            else:
                call.cached = left_behind
            has_run = True
            return output

        return measured

    def peak(self, checkpointed: Collection[str]) -> int:
        """The step's peak if only these blocks are checkpointed."""
        peaks = list(self.peaks)
        for call in self.calls:
            if call.block in checkpointed:
                continue
            for span in range(call.first_span, call.recomputed_span):
                is_forward = span < self.first_backward_span
                peaks[span] += call.saved - call.cached if is_forward else call.saved
        return max(peaks)

    def cheapest_first(self) -> list[str]:
        """The blocks, by the work that checkpointing them costs for each byte that it saves."""
        work: Counter[str] = Counter()
        saved: Counter[str] = Counter()
        for call in self.calls:
            work[call.block] += call.work
            saved[call.block] += call.saved
        return sorted(self.names.values(), key=lambda name: (not saved[name], work[name] / max(1, saved[name])))
