"""Saving what has been learnt when something ends a run early, and saying truly what is on disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from .. import ranks
from ..adapters.stored import KOHYA_FILE
from ..console import shell_command
from ..errors import Aborted, Diverged, summary
from ..optimization import Updater
from ..run import Run
from ..run.checkpoint_folders import checkpoints_in


@dataclass(frozen=True)
class Rescue:
    """Writes a checkpoint after a failure. It never prunes, so that whatever was on disk before stays there."""

    run: Run
    updater: Updater
    write_checkpoint: Callable[[int, Callable[[Path], object] | None], None]
    also_write: Callable[[Path], object] | None

    def __call__(self, error: BaseException) -> str:
        step = self.updater.steps_done
        folder = self.run.output_dir
        if not self.updater.has_started:
            return ""
        if self.run.exported_step == step:
            return f"The final weights are saved in {folder}."
        if step == self.run.first_step:
            return "No step had finished, so there was nothing to save."
        is_shared = ranks.count() == 1 or getattr(error, "on_every_rank", False)
        if isinstance(error, Aborted | Diverged):
            remark = ""
        elif self.updater.is_sharded and not is_shared:
            remark = "One process cannot save a sharded model alone."
        else:
            with nullcontext() if is_shared else _alone(folder):
                remark = self._save(step)
        newest = max(checkpoints_in(folder), default=None)
        if newest == step:
            return " ".join(filter(None, [f"checkpoint-{step} is saved.", remark, _how_to_use(folder, step)]))
        last = f"The newest checkpoint is checkpoint-{newest}." if newest else f"{folder} holds no checkpoint."
        return f"Step {step} is not in a checkpoint. {remark} {last}".replace("  ", " ")

    def _save(self, step: int) -> str:
        """What the user must know besides the newest checkpoint's name."""
        if ranks.gather(step in checkpoints_in(self.run.output_dir))[0]:
            return ""
        failure = ""
        is_partly_updated = False
        for also_write in dict.fromkeys([self.also_write, None]):  # That may be what failed, or what does not fit.
            try:
                is_partly_updated |= self.updater.abandon_step()
                self.write_checkpoint(step, also_write)
                return "Some weights may have the next step's update too." if is_partly_updated else ""
            except Diverged:
                return "Its weights are not finite."
            except Exception as error:  # The first failure is the one to report.
                failure = f"Saving one failed ({summary(error)})."
        if self.also_write and ranks.count() == 1:
            with suppress(Exception):
                name = f"weights-{step}"
                with self.run.files.writing("snapshot", step) as scratch:
                    self.also_write(scratch / name)
                return f"{failure} Its weights alone, which are smaller, are in {self.run.output_dir / name}."
        return failure


def _how_to_use(folder: Path, step: int) -> str:
    file = folder / f"checkpoint-{step}" / KOHYA_FILE
    if not file.exists():
        return ""
    sample = shell_command(["python", "-m", "train_utils.sample", str(folder), "--prompt", "YOUR PROMPT"])
    return f"It holds the LoRA so far, ready for ComfyUI: {file}. To see its images: `{sample}`."


@contextmanager
def _alone(folder: Path) -> Iterator[None]:
    """The other processes may be waiting for this one's gradients, or be failing too: then the first of them saves."""
    lock = FileLock(folder / ".rescue.lock", fallback_to_soft=False)
    with suppress(OSError):  # Some network file systems have no locks.
        lock.acquire()
    try:
        with ranks.alone():
            yield
    finally:
        lock.release()
