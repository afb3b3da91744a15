"""When a checkpoint is saved and what goes into it; resuming; stopping on a signal."""

import signal
import sys
from contextlib import closing
from typing import Any

from .. import ranks
from ..console import DISK_ADVICE, advice_for, say, shell_command, warn
from ..errors import TrainingError, summary
from ..files import remove
from ..options.parser import specs_of, stored_values
from . import export
from .checkpoint_files import Checkpoint, checkpoints_in, mark_best, prune, scratch_folder, write_checkpoint
from .updater import Updater


class Checkpoints:
    """Creating it restores the checkpoint that the run resumes from, if any, and opens the output folder."""

    def __init__(self, updater: Updater) -> None:
        self.updater, self.run, self.opts = updater, updater.run, updater.run.opts
        self.inputs = updater.data.fingerprint()
        if self.opts.lr_scheduler not in ("constant", "constant_with_warmup"):
            self.inputs["the length of the learning-rate curve"] = str(updater.data.total_steps)
        if resumed := self.run.resumed:
            if resumed.step > (total := updater.data.total_steps):
                raise TrainingError(f"the checkpoint is at step {resumed.step}, past --max_train_steps {total}")
            with closing(resumed):
                updater.load_state(resumed)
            say(f"Resuming from {resumed.folder}")
            if changes := self._changes_since(resumed):
                warn(f"this run will differ from an unbroken one, because of changes in: {'; '.join(changes)}")
        self.run.open_output()
        updater.save_before_stopping = self._save_before_stopping

    def _changes_since(self, resumed: Checkpoint) -> list[str]:
        specs, before = specs_of(type(self.opts)), resumed.state["options"]
        options = [
            f"--{name} (was {before[name]!r})"
            for name, value in stored_values(self.run.resolved_options).items()
            if specs[name].rules.exact and before.get(name, value) != value
        ]
        return options + [
            name for name, value in self.inputs.items() if resumed.state["inputs"].get(name, value) != value
        ]

    def save(self, step: int) -> None:
        """Every rank calls it."""
        run, updater = self.run, self.updater
        updater.check_weights()
        scratch = scratch_folder(run.output_dir)
        values, tensors = updater.state()
        state: dict[str, Any] = {
            "run_id": run.id,
            "step": step,
            "options": stored_values(run.resolved_options),
            "inputs": self.inputs,
            "recomputed_blocks": updater.plan.recomputed,
            "best": run.metrics.best,
            "updater": values,
        }
        try:
            if export.has_adapter(updater.module):
                export.write_adapter(updater, scratch)
            write_checkpoint(run.output_dir, state, tensors)
        finally:
            if ranks.is_main():
                remove(scratch)
        with ranks.together():
            if ranks.is_main():
                mark_best(run.output_dir, run.metrics.best)
                prune(run.output_dir, run.id, self.opts.checkpoints_total_limit, run.metrics.best)

    def _resume_command(self) -> str:
        config = str(self.run.output_dir / "config.toml")
        return shell_command(["python", sys.argv[0], "--config", config, "--resume_from_checkpoint", "latest"])

    def _save_before_stopping(self) -> str:
        """For a single process that cannot go on. Returns what is on disk."""
        if not (step := self.updater.steps_done):
            return "No step had finished, so there was nothing to save."
        try:
            if step not in checkpoints_in(self.run.output_dir):
                self.save(step)
        except Exception as error:  # The first failure is the one to report.
            return f"Saving a checkpoint failed too ({summary(error)})."
        self.run.metrics.close()
        return f"checkpoint-{step} is saved; add a flag to `{self._resume_command()}` to continue."

    def save_if_due(self, step: int) -> None:
        """Save on schedule, at the end, at a new best held-out loss, and before stopping on a signal."""
        every, best = self.opts.checkpointing_steps, self.run.metrics.best
        stop = next(filter(None, ranks.gather(self.run.stop_signal)), None)
        is_due = every and (
            step % every == 0 or step == self.updater.data.total_steps or (best and best["step"] == step)
        )
        try:
            if is_due or stop:
                self.save(step)
        except (TrainingError, OSError) as error:
            if stop or step != self.updater.data.total_steps or advice_for(error) != DISK_ADVICE:
                raise
            warn("the disk has no room for the last checkpoint; trying to save the final weights, which are smaller")
        if stop:
            self.run.metrics.close()
            how = "by adding --resume_from_checkpoint latest to your command"
            how = f"with:\n  {self._resume_command()}" if ranks.count() == 1 else how
            message = f"stopped by {signal.Signals(stop).name} after saving checkpoint-{step}. Continue {how}"
            raise TrainingError(message, exit_code=128 + stop, on_every_rank=True)
