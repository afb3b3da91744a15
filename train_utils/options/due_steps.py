"""The steps at which a run validates and writes snapshots."""

import math
from dataclasses import dataclass

from .scripts import TrainOptions

DEFAULT_VALIDATION_INTERVAL = 500


@dataclass(frozen=True)
class DueSteps:
    """The multiples of any interval, and with any interval also the last step."""

    intervals: tuple[int, ...]
    last: int
    at_validations: bool = False  # Then a validation that is asked for out of turn counts too.

    def __contains__(self, step: int) -> bool:
        return any(step % interval == 0 or step == self.last for interval in self.intervals)

    def count_after(self, step: int) -> int:
        def multiples(interval: int) -> int:
            return (self.last - 1) // interval - step // interval

        if not self.intervals or step >= self.last:
            return 0
        shared = multiples(math.lcm(*self.intervals)) if len(self.intervals) == 2 else 0
        return 1 + sum(map(multiples, self.intervals)) - shared


def validation_interval(opts: TrainOptions, steps_per_epoch: int) -> int:
    if opts.validation_epochs:
        return opts.validation_epochs * steps_per_epoch
    return opts.validation_steps or DEFAULT_VALIDATION_INTERVAL


def snapshot_steps(
    opts: TrainOptions, total: int, steps_per_epoch: int, *, is_small: bool, validates: bool
) -> DueSteps:
    """The steps that get a snapshot. Small weights are kept for every image in the report, and any for every score."""
    intervals = []
    if opts.snapshot_steps:
        intervals.append(opts.snapshot_steps)
    elif opts.snapshot_epochs:
        intervals.append(opts.snapshot_epochs * steps_per_epoch)
    at_validations = validates and (is_small or opts.score) and opts.snapshot_steps != 0
    if at_validations:
        intervals.append(validation_interval(opts, steps_per_epoch))
    return DueSteps(tuple(intervals), total, at_validations)


def asks_for_snapshots(opts: TrainOptions) -> bool:
    return bool(opts.snapshot_steps or opts.snapshot_epochs or opts.score)
