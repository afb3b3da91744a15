"""Which examples each optimizer step sees, and how a step is cut into batches.

The order is defined by optimizer step, so it is the same for every split into processes, batches and accumulation.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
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


class Order:
    """An endless stream of steps of `per_step` example indices.

    An epoch has each example `repeats` times. Steps come from one bucket where they can. What is left over from the
    buckets shares mixed steps, and the last of those is topped up with examples drawn evenly from the whole epoch.
    Without `mix`, each bucket is topped up from itself instead, so that images in small buckets are seen more often.
    """

    def __init__(
        self, buckets: Sequence[Hashable], repeats: Sequence[int], per_step: int, *seed: int | str, mix: bool = True
    ) -> None:
        self.buckets, self.per_step, self.seed, self.mix = buckets, per_step, seed, mix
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
        groups = [self.slots] if mix else _grouped(self.slots, buckets.__getitem__)
        self.steps_per_epoch = sum(math.ceil(len(group) / per_step) for group in groups)
        self._current: tuple[int, list[list[int]]] = (-1, [])

    def _epoch(self, number: int) -> list[list[int]]:
        rng, size = random_at(*self.seed, "epoch", number), self.per_step
        whole, left_over = [], []
        for group in _grouped(rng.sample(self.slots, len(self.slots)), self.buckets.__getitem__):
            if not self.mix:
                group += rng.choices(group, k=-len(group) % size)
            cut = len(group) - len(group) % size
            whole += group[:cut]
            left_over += group[cut:]
        while missing := -len(left_over) % size:
            left_over += rng.sample(self.slots, min(missing, len(self.slots)))
        stream = whole + left_over
        steps = [stream[start : start + size] for start in range(0, len(stream), size)]
        return rng.sample(steps, len(steps))

    def __getitem__(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, offset = divmod(step - 1, self.steps_per_epoch)
        if self._current[0] != epoch:
            self._current = (epoch, self._epoch(epoch))
        return self._current[1][offset]


def cut_into_batches(samples: Sequence[T], bucket_of: Callable[[T], Hashable], batch_size: int) -> list[list[T]]:
    groups = _grouped(samples, bucket_of)
    return [group[start : start + batch_size] for group in groups for start in range(0, len(group), batch_size)]
