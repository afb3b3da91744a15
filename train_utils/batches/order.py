"""Which examples each optimizer step sees, and how a step is cut into batches.

The order is defined by optimizer step, so it is the same for every split into processes, batches and accumulation.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import cycle, islice
from typing import TypeVar

from ..errors import TrainingError
from ..randomness import random_at

T = TypeVar("T")

MAX_EPOCH, MAX_STEP = 20_000_000, 65_536  # Samples.


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _cut(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class Order:
    """An endless stream of steps of `per_step` example indices.

    An epoch has each example `repeats` times. Steps come from one bucket where they can. What is left over from the
    buckets shares mixed steps, and the last of those is topped up with examples drawn evenly from the whole epoch.
    With `pad_to`, each bucket is topped up from itself to a multiple of that, so that images in small buckets are seen
    more often. It divides `per_step`.
    """

    def __init__(
        self, buckets: Sequence[Hashable], repeats: Sequence[int], per_step: int, *seed: int | str, pad_to: int = 0
    ) -> None:
        self.buckets, self.per_step, self.seed, self.pad_to = buckets, per_step, seed, pad_to
        if sum(repeats) > MAX_EPOCH:
            raise TrainingError(
                f"with the repeats, an epoch has {sum(repeats):,} samples, and the limit is {MAX_EPOCH:,}; lower "
                "--repeats or --max_train_samples",
                on_every_rank=True,
            )
        if per_step > MAX_STEP:
            raise TrainingError(
                f"a step would have {per_step:,} images, and the limit is {MAX_STEP:,}; lower "
                "--gradient_accumulation_steps or --train_batch_size",
                on_every_rank=True,
            )
        self.slots = [index for index, count in enumerate(repeats) for _ in range(count)]
        groups = _grouped(self.slots, buckets.__getitem__) if pad_to else []
        self.steps_per_epoch = math.ceil((len(self.slots) + sum(-len(group) % pad_to for group in groups)) / per_step)
        self._current: tuple[int, list[list[int]]] = (-1, [])

    def _epoch(self, number: int) -> list[list[int]]:
        rng, size = random_at(*self.seed, "epoch", number), self.pad_to or self.per_step
        whole, left_over = [], []
        for group in _grouped(rng.sample(self.slots, len(self.slots)), self.buckets.__getitem__):
            if self.pad_to:
                group += rng.choices(group, k=-len(group) % size)
            cut = len(group) - len(group) % size
            whole += group[:cut]
            left_over += group[cut:]
        while missing := -len(left_over) % size:
            left_over += rng.sample(self.slots, min(missing, len(self.slots)))
        stream = whole + left_over
        runs = _cut(stream, size)
        stream = [index for run in rng.sample(runs, len(runs)) for index in run]
        return _cut(list(islice(cycle(stream), self.steps_per_epoch * self.per_step)), self.per_step)

    def __getitem__(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, offset = divmod(step - 1, self.steps_per_epoch)
        if self._current[0] != epoch:
            self._current = (epoch, self._epoch(epoch))
        return self._current[1][offset]


def cut_into_batches(samples: Sequence[T], kind_of: Callable[[T], Hashable], batch_size: int) -> list[list[T]]:
    return [batch for group in _grouped(samples, kind_of) for batch in _cut(group, batch_size)]
