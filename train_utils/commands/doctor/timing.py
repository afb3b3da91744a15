"""Repeated timings, and when one is really faster than another."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from ...precision.devices import synchronize


class Timing(NamedTuple):
    seconds: float  # The median.
    spread: float  # The interquartile range.

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        lower, median, upper = statistics.quantiles(samples, method="inclusive")
        return cls(median, upper - lower)

    def beats(self, other: "Timing", drift: float = 0.0) -> bool:
        """Whether it is faster by more than either's spread, and than `drift`, by which two equal runs differed."""
        return other.seconds - self.seconds > max(self.spread, other.spread, drift)

    def __str__(self) -> str:
        return f"{1000 * self.seconds:,.1f} ± {1000 * self.spread:,.1f}"


def seconds_for(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """Time one of several calls in a row, so that a GPU does not wait for the host in between."""
    synchronize(device)
    started = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - started) / calls
