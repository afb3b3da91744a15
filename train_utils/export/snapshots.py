"""Ready-to-use weights from during the run, to compare and to choose from."""

from dataclasses import replace

from .. import ranks
from ..console import advice_for, as_size, counted, warn
from ..errors import TrainingError, summary
from ..files import free_bytes
from ..options.due_steps import DueSteps, asks_for_snapshots
from ..run.record import SNAPSHOTS
from ..run.requests import SAMPLE_NOW, SNAPSHOT_NOW
from .common import Export
from .structure import weight_count

FINAL_BYTES = 8  # For each trained number: two formats in fp32, or a whole pipeline around a UNet.


class Snapshots:
    """Saves what `export` holds in `snapshots/`: as one file where that will do. Every rank makes every call."""

    def __init__(self, export: Export) -> None:
        self.export = export
        self.run = export.run
        self.updater = export.updater
        self.folder = self.run.output_dir / SNAPSHOTS
        self.size = export.snapshot_bytes()
        self.reserve = FINAL_BYTES * weight_count(p for p in self.updater.module.parameters() if p.requires_grad)
        self._check_disk(self.steps.count_after(self.run.first_step))
        self.run.expect_snapshots()

    @property
    def steps(self) -> DueSteps:
        """The steps that get a snapshot. They are not stored, since resuming may change the length of an epoch."""
        return self.export.data.snapshot_steps(is_small=self.export.is_small)

    def _free_bytes(self) -> int:
        return ranks.gather(free_bytes(self.folder))[0] - self.reserve

    def _check_disk(self, count: int) -> None:
        if not count:
            return
        free = self._free_bytes()
        if count * self.size > free:
            problem = (
                f"{counted(count, 'snapshot')} of {as_size(self.size)} will not fit in {self.run.output_dir}, which "
                f"has {as_size(max(0, free))} free beside the final weights. Make them rarer, pass --save_precision "
                "fp16, or choose another --output_dir"
            )
            if asks_for_snapshots(self.run.opts):
                raise TrainingError(problem, on_every_rank=True)
            warn(f"{problem}; those without room are left out")

    def _is_due(self, step: int) -> bool:
        asked = self.run.requests.by(step)
        steps = self.steps
        if SNAPSHOT_NOW in asked or (SAMPLE_NOW in asked and steps.at_validations):
            return True
        if self.run.ends_early(step):
            steps = replace(steps, last=step)
        return step in steps

    def save_if_due(self, step: int) -> None:
        """Save on schedule, at each validation if the weights are small or scored, at the end, and on request."""
        if not self._is_due(step):
            return
        self.updater.check_is_after(step, "snapshots.save_if_due")
        self.run.open_output()
        try:
            self._save(step)
        except (TrainingError, OSError) as error:  # Checkpoints answer for the run's safety.
            warn(f"the snapshot of step {step} is not written ({advice_for(error) or summary(error)})")

    def _save(self, step: int) -> None:
        if self.size > self._free_bytes():
            raise TrainingError("the disk's last room is kept for the final weights")
        self.updater.check_weights()
        name = f"{self.export.name.lstrip('.')}-{step:06d}"
        self.export.write_snapshot(self.run.files.writing("snapshot", step, inside=SNAPSHOTS), name)
