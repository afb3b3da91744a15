"""The steps at which a run validates and writes snapshots."""

import math
from dataclasses import dataclass

from ..options.groups import SnapshotOptions

DEFAULT_VALIDATION_INTERVAL = 500


@dataclass(frozen=True, kw_only=True)
class ValidationPlan:
    validation_steps: int | None
    validation_epochs: int | None

    def validation_interval(self, steps_per_epoch: int) -> int:
        return self.validation_steps or (self.validation_epochs or 0) * steps_per_epoch or DEFAULT_VALIDATION_INTERVAL


@dataclass(frozen=True)
class DueSteps:
    """The multiples of any interval, and with any interval also the last step."""

    intervals: tuple[int, ...]
    last: int

    def __contains__(self, step: int) -> bool:
        return any(step % interval == 0 or step == self.last for interval in self.intervals)

    def count_after(self, step: int) -> int:
        def multiples(interval: int) -> int:
            return (self.last - 1) // interval - step // interval

        if not self.intervals or step >= self.last:
            return 0
        shared = multiples(math.lcm(*self.intervals)) if len(self.intervals) == 2 else 0
        return 1 + sum(map(multiples, self.intervals)) - shared


@dataclass(frozen=True, kw_only=True)
class SnapshotPlan(SnapshotOptions, ValidationPlan):
    score: bool

    @property
    def is_asked_for(self) -> bool:
        return bool(self.snapshot_steps or self.snapshot_epochs or self.score)

    def steps(self, total: int, steps_per_epoch: int, *, is_small: bool, validates: bool) -> DueSteps:
        """Small weights are kept for every image in the report, and any weights for every score."""
        own = self.snapshot_steps or (self.snapshot_epochs or 0) * steps_per_epoch
        follows_validation = validates and (is_small or self.score) and self.snapshot_steps != 0
        intervals = own, self.validation_interval(steps_per_epoch) * follows_validation
        return DueSteps(tuple(filter(None, intervals)), total)
