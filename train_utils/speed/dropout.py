"""kohya's three dropouts, which all act between LoRA's two matrices."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def kept(chance_of_dropping: float, like: Tensor, *shape: int) -> Tensor:
    """Draw a mask of ones and zeros, in the dtype and on the device of `like`."""
    return (torch.rand(shape, device=like.device) >= chance_of_dropping).to(like.dtype)


@dataclass(frozen=True)
class InnerDropout:
    """A forward hook for the down matrix. Fused blocks know it, and draw the same kinds of mask themselves."""

    network: float = 0.0  # The chance of dropping a single number.
    rank: float = 0.0  # The chance of dropping a whole rank of one sample.
    module: float = 0.0  # The chance of dropping the layer's whole adapter.

    def __call__(self, down: nn.Module, _: Any, inner: Tensor) -> Tensor:
        """Apply the three dropouts to the down matrix's output."""
        if not down.training:
            return inner
        if self.network:
            inner = F.dropout(inner, self.network)
        if self.rank:
            rank_axis = 1 if isinstance(down, nn.Conv2d) else -1
            shape = [1] * inner.ndim
            shape[0] = len(inner)
            shape[rank_axis] = inner.shape[rank_axis]
            inner = inner * (kept(self.rank, inner, *shape) / (1 - self.rank))
        if self.module:
            # Multiplied by 0, not skipped, so that every process has the same gradients to exchange.
            inner = inner * kept(self.module, inner)
        return inner

    def masks(self, like: Tensor, count: int, batch: int, parts: int, rank: int) -> Tensor | None:
        """Draw the rank and module dropout of `count` projections as one mask: [count, batch, 1, parts * rank]."""
        if not (self.rank or self.module):
            return None
        ranks = kept(self.rank, like, count, batch, 1, parts, rank) / (1 - self.rank)
        return (ranks * kept(self.module, like, count, 1, 1, parts, 1)).flatten(3)
