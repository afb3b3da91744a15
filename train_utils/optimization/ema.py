"""An exponential moving average of the trained weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..private import torch_private


class EMA:
    """A moving average of the weights, which validation and the export use. Override `decay_at` for another warm-up.

    It works on whatever part of each weight this process holds, so sharded training shards the average too.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.averages: dict[str, Tensor] = {}

    def decay_at(self, step: int) -> float:
        """Return the decay for this step. It starts low, or the starting weights would linger in the average."""
        if step <= 1:
            return 0.0
        return min(self.decay, step / (9 + step))

    def start(self, weights: Mapping[str, Tensor]) -> None:
        self.averages = {name: weight.detach().float().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, weights: Mapping[str, Tensor], step: int) -> None:
        averages = list(self.averages.values())
        current = list(weights.values())
        share = 1 - self.decay_at(step)  # average += share * (weight - average)
        if all(weight.dtype == torch.float32 for weight in current):
            torch_private.lerp_(averages, current, share)
        else:
            for average, weight in zip(averages, current, strict=True):
                average.lerp_(weight.float(), share)
