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
    quantiles: list[float | None]  # Of those samples' timesteps.
    metrics: dict[str, float]

    @property
    def images(self) -> list[str]:
        return [name for name, _ in self.losses]


@dataclass
class Accumulation:
    buffers_before: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each buffer, and a copy of it.
    batch_count: int = 0
    names: list[str] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    quantiles: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, Tensor]] = field(default_factory=list)
    fused_norms: list[Tensor] = field(default_factory=list)  # Of the gradients that backward has already dropped.
    fused_updates: set[str] = field(default_factory=set)  # The weights that backward has already updated.
    pending_losses: Tensor | None = None  # The losses, while their backward pass runs.

    def add(self, batch: Batch, losses: Tensor, *, is_mean: bool) -> None:
        self.batch_count += 1
        if batch.share:
            self.names += batch.names
            self.losses.append(losses.detach().float())
            # The batch's mean belongs to no one timestep.
            self.quantiles += [None] * len(batch) if is_mean else batch.uniform_on_host("timestep")
            self.metrics += batch.metrics.items()

    def totals(self, norm: Tensor, loss_scale: Tensor) -> Totals:
        """Bring the step's numbers to the host, and combine those of all ranks."""
        # In one copy, which is the step's only wait for the device.
        metric_values = [values for _, values in self.metrics]
        numbers = iter(torch.cat([norm[None], loss_scale[None], *self.losses, *metric_values]).tolist())
        local_norm = next(numbers)
        scale = next(numbers)
        local_losses = list(zip(self.names, numbers, strict=False))
        local_metrics = [(name, list(islice(numbers, len(values)))) for name, values in self.metrics]

        norms = []
        losses = []
        quantiles = []
        metrics: dict[str, list[float]] = defaultdict(list)
        local = (local_norm, local_losses, self.quantiles, local_metrics)
        for rank_norm, rank_losses, rank_quantiles, rank_metrics in ranks.gather(local):
            norms.append(rank_norm)
            losses += rank_losses
            quantiles += rank_quantiles
            for name, values in rank_metrics:
                metrics[name] += values
        means = {name: sum(values) / len(values) for name, values in metrics.items()}
        return Totals(norms, scale, losses, quantiles, means)

    def undo(self) -> None:
        """Free the graph and put back buffers, such as BatchNorm's statistics, after running out of memory."""
        if self.pending_losses is not None:
            _free_graph(self.pending_losses)
        for buffer, before in self.buffers_before:
            buffer.data = before


def _free_graph(losses: Tensor) -> None:
    """Detach the losses in place. The script's variable would else keep their graph through the next forward pass."""
    with suppress(RuntimeError):
        torch.utils.swap_tensors(losses, losses.detach())
    # Autograd's CPU queue still holds the failed pass's tensors, until another backward pass runs.
    torch.zeros((), requires_grad=True).clone().backward()
