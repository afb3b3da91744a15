"""What one optimizer step has gathered from its batches, and how the ranks add that up."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ranks
from ..batches import Batch


class Totals(NamedTuple):
    norms: list[float]  # By rank.
    loss_scale: float
    losses: list[tuple[str, float]]  # Of every rank's samples, by name.
    metrics: dict[str, float]
    passes: int


@dataclass
class Accumulation:
    buffers_before: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each buffer, and a copy of it.
    batch_count: int = 0
    names: list[str] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    metrics: list[tuple[str, Tensor]] = field(default_factory=list)
    fused_norms: list[Tensor] = field(default_factory=list)  # Of the gradients that backward has already dropped.
    fused_updates: set[str] = field(default_factory=set)  # The weights that backward has already updated.
    in_backward: Tensor | None = None

    def add(self, batch: Batch, losses: Tensor) -> None:
        self.batch_count += 1
        if batch.share:
            self.names += batch.names
            self.losses.append(losses.detach().float())
            self.metrics += batch.metrics.items()

    def totals(self, norm: Tensor, loss_scale: Tensor, passes: int) -> Totals:
        """This is the step's one wait for the device."""
        numbers = iter(torch.cat([norm[None], loss_scale[None], *self.losses, *(v for _, v in self.metrics)]).tolist())
        own_norm, scale = next(numbers), next(numbers)
        losses = list(zip(self.names, numbers, strict=False))
        own_metrics = [(name, list(islice(numbers, len(values)))) for name, values in self.metrics]
        norms, all_losses, all_metrics, all_passes = zip(
            *ranks.gather((own_norm, losses, own_metrics, passes)), strict=True
        )
        metrics: dict[str, list[float]] = defaultdict(list)
        for name, values in (pair for pairs in all_metrics for pair in pairs):
            metrics[name] += values
        means = {name: sum(values) / len(values) for name, values in metrics.items()}
        return Totals(list(norms), scale, [pair for pairs in all_losses for pair in pairs], means, max(all_passes))

    def undo(self) -> None:
        """After running out of memory: free the graph, and put back buffers such as BatchNorm's statistics."""
        if self.in_backward is not None:  # The script's variable would keep the graph through the next forward pass.
            with suppress(RuntimeError):
                torch.utils.swap_tensors(self.in_backward, self.in_backward.detach())
            torch.zeros((), requires_grad=True).clone().backward()  # Clears what autograd's CPU queue still holds.
        for buffer, before in self.buffers_before:
            buffer.data = before
