"""Saving checkpoints when they are due, and resuming."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from .. import ranks
from ..batches import TrainingData
from ..console import DISK_ADVICE, advice_for, say, warn
from ..errors import TrainingError, summary
from ..files import remove
from ..formats.checkpoint import Checkpoint, scratch_folder, write_checkpoint
from ..optimization import Updater
from ..options.data import CaptionOptions, CropOptions
from ..options.groups import LossOptions, ModelOptions, NoiseOptions
from ..options.parser import stored_values
from ..options.resuming import with_former_values
from ..options.scripts import LIBRARY_OPTIONS
from ..options.specs import as_stored, specs_of
from ..run import Run
from ..run.checkpoint_folders import mark_best, prune
from ..run.checks import script_name
from ..run.resume_point import ways_on
from ..speed import products
from .rescue import Rescue
from .script_state import pack_state, restore_state

IMAGES_AND_CAPTIONS = ("the set of images", "the images' content", "the captions")
HELD_OUT_LOSS_GROUPS = (ModelOptions, CropOptions, CaptionOptions, NoiseOptions, LossOptions)
HELD_OUT_LOSS_OPTIONS = {
    *(name for group in HELD_OUT_LOSS_GROUPS for name in specs_of(group)),
    *("seed", "masked_loss", "mask_data_dir", "use_ema", "subsets"),
}
MOST_TIME_FOR_SAVING = 0.05  # A whole model's checkpoints take minutes, so the clock asks for them less often.


class Checkpoints:
    """A checkpoint holds all that `prepare` was given, the model's buffers, and the script's own `state`.

    `also_write` adds files to each checkpoint's folder, as an export's `write` does. Every rank makes every call.
    """

    def __init__(
        self,
        run: Run,
        updater: Updater,
        data: TrainingData,
        *,
        state: Mapping[str, Any] | None = None,
        also_write: Callable[[Path], object] | None = None,
    ) -> None:
        self.run = run
        self.updater = updater
        self.training = updater.state
        self.data = data
        self.opts = run.opts
        self.state = {} if state is None else state
        self.also_write = also_write
        self.total_steps = data.total_steps
        self.inputs = self._fingerprint()
        self.best: dict[str, Any] | None = run.resumed.state["best"] if run.resumed else None  # Lowest held-out loss.
        # Steps that were the best by a loss that no longer compares. Pruning leaves them too.
        self.spared: list[int] = run.resumed.state.get("spared", []) if run.resumed else []
        self._last_call: tuple[int, int | None] | None = None  # Its step, and the scheduler's steps by then.
        self._last_saved: int | None = None
        self._last_is_timed = False  # The next checkpoint replaces such a one.
        self._saved_at: float | None = None  # By the clock; at first, when the first step ended.
        self._seconds_to_save = 0.0
        self._contents(run.first_step)  # What cannot be saved is refused now, not hours later.
        run.save_before_stopping(Rescue(run, updater, self._write, also_write))

    def _fingerprint(self) -> dict[str, str]:
        inputs = self.data.fingerprint()
        is_constant = self.opts.lr_scheduler in ("constant", "constant_with_warmup")
        if not is_constant or self.opts.lr_warmup_ratio:
            inputs["the length of the learning-rate curve"] = str(self.total_steps)
        return inputs

    def resume(self) -> None:
        """Restore the checkpoint that `--resume_from_checkpoint` names, if any."""
        resumed = self.run.resumed
        if resumed is None or not self.run.must_resume:
            return
        if resumed.step > self.total_steps:
            raise TrainingError(f"the checkpoint is at step {resumed.step}, past --max_train_steps {self.total_steps}")
        if "objective" in resumed.state:  # No release could declare one, so their checkpoints do not say.
            self.data.base.objective.check_can_resume(resumed.state["objective"], ways_on([resumed.folder]))
        self._keep_split(resumed.state)
        changes = self._changes_since(resumed)
        is_same = not changes and resumed.state["total_steps"] == self.total_steps
        with closing(resumed):
            try:
                self.training.load(resumed, has_same_settings=is_same)
            except TrainingError as error:
                if changes:
                    error.args = (f"{error}. Changed since then: {'; '.join(changes)}",)
                raise
            restore_state(self.state, resumed, self.run.device)
        self.run.mark_resumed()
        say(f"Resuming from {resumed.folder}")
        if changes:
            warn(f"this run will differ from an unbroken one, because of changes in: {'; '.join(changes)}")

    def _changed_options(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the old values of the options that have changed. One that did not exist then counts as its default."""
        now = self.run.resolved_options
        specs = specs_of(type(now))
        before = {name: as_stored(spec.default) for name, spec in specs.items()}
        before |= with_former_values(state["options"], specs)
        return {name: before[name] for name, value in stored_values(now).items() if before[name] != value}

    def _keep_split(self, before: Mapping[str, Any]) -> None:
        """Keep every image on its side of the held-out split, so that the losses before and after compare."""
        changed = self._changed_options(before).keys()
        held_out = before.get("held_out")
        if held_out and "validation_split" not in changed:
            self.data.keep_held_out(held_out["images"])
            self.inputs = self._fingerprint()
        if held_out:
            is_same_data = held_out["hash"] == self.data.held_out_record()["hash"]
        else:  # The checkpoint has no record of the held-out images, so compare the whole dataset.
            is_same_data = all(before["inputs"].get(name) == self.inputs[name] for name in IMAGES_AND_CAPTIONS)
        is_same_loss = is_same_data and not any(self._affects_held_out_loss(option) for option in changed)
        if self.best and not is_same_loss:
            step = self.best["step"]
            warn(
                "the held-out images or their loss have changed, so earlier held-out losses do not compare; "
                f"checkpoint-{step}, the best by those, is never pruned"
            )
            self.best = None
            self.spared = [*self.spared, step]

    def _affects_held_out_loss(self, option: str) -> bool:
        """Whether an option may change the held-out loss. Any of a script's own may, if it changes the weights."""
        if option in LIBRARY_OPTIONS:
            return option in HELD_OUT_LOSS_OPTIONS
        return specs_of(type(self.run.opts))[option].rules.exact

    def _changes_since(self, resumed: Checkpoint) -> list[str]:
        specs = specs_of(type(self.run.opts))
        inputs = resumed.state["inputs"]
        changed = self._changed_options(resumed.state)
        options = [f"--{name} (was {old!r})" for name, old in changed.items() if specs[name].rules.exact]
        changed_inputs = [name for name, value in self.inputs.items() if name in inputs and inputs[name] != value]
        return options + changed_inputs

    def _contents(self, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
        values, tensors = self.training.save()
        state = {
            "run_id": self.run.output.run_id,
            "step": step,
            "total_steps": self.total_steps,
            "options": stored_values(self.run.resolved_options),
            "script_name": script_name(self.opts),
            "objective": self.data.base.objective.record(),
            "inputs": self.inputs,
            "backward_kernel": products.backward_kernel,
            "best": self.best,
            "spared": self.spared,
            "held_out": self.data.held_out_record() if self.data.held_out else None,
            "updater": values,
            "script": pack_state(self.state, tensors, is_strict=step == self.run.first_step),
        }
        return state, tensors

    def _write(self, step: int, also_write: Callable[[Path], object] | None, *, is_timed: bool = False) -> None:
        run = self.run
        scratch = scratch_folder(run.output_dir)
        self.updater.check_weights()
        try:
            if also_write:
                also_write(scratch)
            state, tensors = self._contents(step)
            if ranks.is_main():
                run.files.make_room(f"checkpoint-{step}")
            write_checkpoint(run.output_dir, {**state, "is_timed": is_timed}, tensors)
        finally:
            if ranks.is_main():
                remove(scratch)

    def save(self, step: int) -> None:
        self._save(step, is_timed=False)

    def _save(self, step: int, *, is_timed: bool) -> None:
        run = self.run
        run.open_output()
        replaces_timed = self._last_is_timed and not is_timed  # A timed checkpoint would be pruned at the next save.
        if step == self._last_saved and not replaces_timed:
            return
        started = time.monotonic()
        self._write(step, self.also_write, is_timed=is_timed)
        self._last_saved = step
        self._last_is_timed = is_timed
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - started
        with ranks.together():
            if ranks.is_main():
                mark_best(run.files, self.best)
                spared = [*self.spared, self.best["step"]] if self.best else self.spared
                prune(run.output_dir, run.output.run_id, self.opts.checkpoints_total_limit, spared)

    def _save_if_it_is_time(self, step: int) -> None:
        """Save by the clock, against a notebook's stop button or a lost machine, which give no time to save."""
        if self._saved_at is None:
            self._saved_at = time.monotonic()
        interval = max(60 * self.opts.checkpointing_minutes, self._seconds_to_save / MOST_TIME_FOR_SAVING)
        is_time = time.monotonic() - self._saved_at >= interval
        if not ranks.gather(is_time)[0]:  # The ranks' clocks differ.
            return
        try:
            self._save(step, is_timed=True)
        except (TrainingError, OSError) as error:
            if advice_for(error) != DISK_ADVICE:
                raise
            self._saved_at = time.monotonic()
            warn(
                f"the disk has no room for a checkpoint between the scheduled ones; training goes on ({summary(error)})"
            )

    def _check_order(self, step: int) -> None:
        self.updater.check_is_after(step, "checkpoints.save_if_due")
        last_step, scheduler_steps = self._last_call or (None, None)
        if last_step == step - 1 and scheduler_steps != self.updater.scheduler_steps_at_update:
            raise TrainingError(
                "call lr_scheduler.step() right after updater.step(), before anything is saved, or a checkpoint "
                "would hold the rate of the step before",
                on_every_rank=True,
            )
        self._last_call = step, self.training.scheduler_steps

    def save_if_due(self, step: int, held_out_loss: float | None = None) -> None:
        """Save on schedule, every few minutes, at the end, at a new lowest held-out loss, and on a signal."""
        self._check_order(step)
        lowest_loss = self.best["loss"] if self.best else math.inf
        is_best = held_out_loss is not None and held_out_loss < lowest_loss
        if is_best:
            self.best = {"step": step, "loss": held_out_loss}
        every = self.opts.checkpointing_steps
        is_last = self.run.ends_early(step) or step == self.total_steps
        is_stopping = self.run.is_stopping(step)
        is_due = bool(every) and (step % every == 0 or is_last or is_best)
        try:
            if is_stopping or is_due:
                self.save(step)
            elif every and self.opts.checkpointing_minutes:
                self._save_if_it_is_time(step)
        except (TrainingError, OSError) as error:
            can_do_without = is_last and not is_stopping and advice_for(error) == DISK_ADVICE
            if not can_do_without:
                raise
            warn("the disk has no room for the last checkpoint; trying to save the final weights, which are smaller")
