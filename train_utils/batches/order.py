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

MAX_EPOCH = 20_000_000  # Samples.
MAX_STEP = 65_536  # Samples.


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _cut(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _missing_to_multiple(count: int, size: int) -> int:
    return -count % size


class Order:
    """An endless stream of steps of `per_step` example indices.

    An epoch has each example `repeats` times. Steps come from one bucket where they can. What is left over from the
    buckets shares mixed steps, and the last of those is topped up with examples drawn evenly from the whole epoch.
    With `pad_to`, each bucket is topped up from itself to a multiple of that, so that images in small buckets are seen
    more often. `pad_to` must divide `per_step`.
    """

    def __init__(
        self, buckets: Sequence[Hashable], repeats: Sequence[int], per_step: int, *seed: int | str, pad_to: int = 0
    ) -> None:
        self.buckets = buckets
        self.per_step = per_step
        self.seed = seed
        self.pad_to = pad_to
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
        samples = len(self.slots)
        if pad_to:
            samples += sum(_missing_to_multiple(len(group), pad_to) for group in self._by_bucket(self.slots))
        self.steps_per_epoch = math.ceil(samples / per_step)
        self._cached_epoch = -1
        self._cached_steps: list[list[int]] = []

    def _by_bucket(self, indices: Iterable[int]) -> list[list[int]]:
        return _grouped(indices, self.buckets.__getitem__)

    @property
    def mixes_buckets(self) -> bool:
        """Whether the buckets leave anything over for mixed steps."""
        sizes = [len(group) for group in self._by_bucket(self.slots)]
        return len(sizes) > 1 and not self.pad_to and any(size % self.per_step for size in sizes)

    def _epoch(self, number: int) -> list[list[int]]:
        """Return the example indices of each step of this epoch."""
        rng = random_at(*self.seed, "epoch", number)
        size = self.pad_to or self.per_step

        # Each bucket fills as many runs of `size` as it can. The rest goes into mixed runs.
        whole = []
        left_over = []
        shuffled = rng.sample(self.slots, len(self.slots))
        for group in self._by_bucket(shuffled):
            if self.pad_to:
                group += rng.choices(group, k=_missing_to_multiple(len(group), size))
            cut = len(group) - len(group) % size
            whole += group[:cut]
            left_over += group[cut:]
        while missing := _missing_to_multiple(len(left_over), size):
            left_over += rng.sample(self.slots, min(missing, len(self.slots)))

        runs = _cut(whole + left_over, size)
        stream = [index for run in rng.sample(runs, len(runs)) for index in run]
        # With `pad_to`, the last step may be short, and is filled from the start of the stream.
        filled = list(islice(cycle(stream), self.steps_per_epoch * self.per_step))
        return _cut(filled, self.per_step)

    def __getitem__(self, step: int) -> list[int]:
        """Return a step's example indices. Steps count from 1."""
        epoch, offset = divmod(step - 1, self.steps_per_epoch)
        if self._cached_epoch != epoch:
            self._cached_steps = self._epoch(epoch)
            self._cached_epoch = epoch
        return self._cached_steps[offset]


def cut_into_batches(samples: Sequence[T], kind_of: Callable[[T], Hashable], batch_size: int) -> list[list[T]]:
    return [batch for group in _grouped(samples, kind_of) for batch in _cut(group, batch_size)]
