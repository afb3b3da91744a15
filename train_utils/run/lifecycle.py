"""Start-up and shut-down, and the step counter between them."""

import dataclasses
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import Accelerator

from .. import ranks
from ..console import counted, progress, rescuer, say, shell_command
from ..errors import NotFinite, Stopped, TrainingError, require
from ..files import lies_in, write_text
from ..memory.budget import MemoryBudget
from ..models.image_embedder import ImageEmbedder
from ..options import TrainOptions
from ..options.groups import LoggingOptions, OutputOptions
from ..options.parser import select, stored_values, to_toml
from ..precision import devices
from ..precision.manager import AutocastManager
from ..precision.unused_gpu import check_gpu_is_used
from ..randomness import seed_at
from . import hub
from .checks import check_options, check_output_dir, check_paths, check_snapshots_are_written
from .lock import OutputLock
from .metrics import AcceleratorTracker, Metrics, StepResult
from .output_folder import SNAPSHOTS, checkpoints_in, claim_output_dir, find_resume_point, snapshots_in
from .signals import StopRequest
from .trial_files import files_of_a_trial, move_aside


@dataclasses.dataclass(frozen=True)
class Saved:
    """What an export has written."""

    files: list[str]  # Relative to the output folder.
    usage: str  # Python that loads them.
    guide: list[str]  # Which file is for which program.


class Run:
    """Creating it settles device, precision, seed and where to resume from, or says why it cannot.

    It writes nothing until something is ready to be written, so a run that cannot start leaves its folder as it was.
    """

    def __init__(self, opts: TrainOptions) -> None:
        check_paths(opts)
        self.opts, self.output_dir = opts, Path(opts.output_dir).expanduser()
        check_gpu_is_used(opts.device)
        device = devices.resolve_device(opts.device)
        if uses_deepspeed := ranks.engine_name() == "deepspeed":
            require("deepspeed", "This accelerate config")
        # accelerate connects the processes and wraps the model. Precision stays with the manager, on every device.
        self.accelerator = Accelerator(mixed_precision="no", cpu=device.type == "cpu")
        self.device: torch.device = self.accelerator.device
        if self.device.type != device.type:
            raise TrainingError(f"accelerate chose {self.device}, not {device}; check `accelerate env`")
        self.precision = AutocastManager(
            opts.mixed_precision,
            self.device,
            use_autocast=not (opts.no_autocast or uses_deepspeed),  # DeepSpeed turns autocast off.
            allow_mps_bf16=opts.allow_mps_bf16,
        )
        devices.configure_allocator(self.device)
        if ranks.count() > 1:
            say(f"{ranks.count()} processes, {ranks.engine_name()}")
        check_options(opts, self.precision)
        check_output_dir(opts, self.output_dir)
        self.memory = MemoryBudget(opts, self.precision)
        self.memory.prepare_for_loading()
        self.embedder = ImageEmbedder(opts) if opts.score and not opts.dry_run else None
        self.memory.hold_on_host(self.embedder.bytes if self.embedder else 0)

        self._lock = OutputLock(self.output_dir)
        with ranks.together():
            if ranks.is_main() and self._lock.exists() and not opts.dry_run:
                self._lock.acquire()  # Before the slow stages, and before trusting a checkpoint to stay.
        self._trial = files_of_a_trial(self.output_dir, opts.pretrained_model_name_or_path, is_dry_run=opts.dry_run)
        self.resumed = find_resume_point(
            select(OutputOptions, opts), self.output_dir, self._trial, is_dry_run=opts.dry_run
        )
        self.must_resume = self.resumed is not None  # Until `Checkpoints.resume` has restored it.
        self.first_step = self.steps_done = self.resumed.step if self.resumed else 0
        self.id: str = self.resumed.state["run_id"] if self.resumed else ranks.gather(uuid.uuid4().hex)[0]
        self.metrics = Metrics(select(LoggingOptions, opts), self.output_dir, self.device, self.first_step)
        self._tracker = AcceleratorTracker(self.metrics)
        self.accelerator.trackers.append(self._tracker)
        self.hub_repository: str | None = None
        self.exported_step: int | None = None
        self.has_snapshots = False  # The script writes them.
        self.verdict = ""  # Which of them to take, for the last lines.
        # `Checkpoints` replaces it. It returns what is on disk.
        self.save_before_stopping: Callable[[BaseException], str] = lambda _: "No checkpoint was saved."
        self._bar: Any = None
        self._stop, self._step_started = StopRequest(), time.perf_counter()
        self._is_open = self._is_finished = False
        torch.manual_seed(seed_at(opts.seed, "initial weights"))

    @property
    def resolved_options(self) -> TrainOptions:
        name = self.precision.mixed_precision
        return dataclasses.replace(self.opts, mixed_precision="no" if name == "fp32" else name)  # type: ignore[arg-type]

    def open_output(self) -> None:
        """Claim the output folder and start the trackers, once. Whatever writes there calls it first, on every rank."""
        if self._is_finished:
            raise TrainingError("run.finish() must come last", on_every_rank=True)
        if self._is_open:
            return
        if self.must_resume:
            raise TrainingError(
                "--resume_from_checkpoint needs a call of checkpoints.resume() before the loop", on_every_rank=True
            )
        with ranks.together():
            if self.opts.push_to_hub:
                self.hub_repository = hub.create_repository(select(hub.UploadOptions, self.opts), self.output_dir)
            if ranks.is_main():
                self._lock.acquire()
                move_aside([path for path in self._trial if not (self.resumed and lies_in(self.resumed.folder, path))])
                claim_output_dir(self.output_dir, self.resumed, overwrite=self.opts.overwrite_output_dir)
                self.metrics.open(stored_values(self.resolved_options))
                write_text(self.output_dir / "config.toml", to_toml(self.resolved_options))
        self._is_open = True

    def steps(self, total: int) -> Iterator[int]:
        """The optimizer steps still to do, counted from 1. After a signal, the current one is the last."""
        check_snapshots_are_written(self.opts, self.has_snapshots)
        self.open_output()
        rescuer.follow(self._rescue)
        with self._stop.listening(), progress(None, "Training", total=total, initial=self.steps_done) as bar:
            self._bar, self.exported_step = bar, None
            try:
                for step in range(self.steps_done + 1, total + 1):
                    self._tracker.step, self._step_started = step, time.perf_counter()
                    yield step
                    self.steps_done = step
                    bar.update()
                    if number := self._stop.signal_by(step):
                        bar.close()
                        self._stop_on_signal(number)
            finally:
                self._bar = None

    def is_stopping(self, step: int) -> bool:
        """Whether a signal ends the run after this step. Every rank must call it."""
        return self._stop.signal_by(step) is not None

    @contextmanager
    def exporting(self, step: int) -> Iterator[None]:
        """Around writing the final weights, which a signal must not cut short."""
        with self._stop.listening():
            yield
            if self._bar is None:  # Inside the loop, more steps will follow, and the loop answers signals itself.
                self.exported_step = step
                if number := self._stop.received():
                    self._stop_on_signal(number)

    def _stop_on_signal(self, number: int) -> NoReturn:
        self.stop(f"stopped by {signal.Signals(number).name}", exit_code=128 + number, on_every_rank=True)

    def stop(self, problem: str, advice: str = "", **details: Any) -> NoReturn:
        """Save what can be saved, and raise an error that says what is on disk. `details` are the error's."""
        outcome = self._outcome(TrainingError(problem, **details), advice)
        raise Stopped(f"{problem}. {outcome}", **details)

    def _rescue(self, error: BaseException) -> str:
        return "" if isinstance(error, Stopped) else self._outcome(error)

    def _outcome(self, error: BaseException, advice: str = "") -> str:
        with self._stop.listening():  # When one process has failed, the launcher sends SIGTERM to the others.
            outcome = self.save_before_stopping(error)
            self.metrics.close()
        can_resume = outcome and self.exported_step is None and not isinstance(error, NotFinite)
        how = self._how_to_resume() if can_resume and checkpoints_in(self.output_dir) else ""
        return " ".join(filter(None, [outcome, advice, how]))

    def _how_to_resume(self) -> str:
        if ranks.count() > 1:
            return "Continue by adding --resume_from_checkpoint latest to your command."
        words = ["--config", str(self.output_dir / "config.toml"), "--resume_from_checkpoint", "latest"]
        return f"Continue with:\n  {shell_command(['python', sys.argv[0], *words])}"

    def log(self, step: int, result: StepResult | None = None, **values: Any) -> None:
        """To metrics.jsonl, the trackers and the report. Calls for one step add to one row; None is left out."""
        if result is not None:
            values = self.metrics.values_of(result, result.finished_at - self._step_started) | values
            if self._bar is not None:
                self._bar.set_postfix(loss=f"{result.loss:.4f}", refresh=False)
        self.metrics.add(step, values)

    def finish(self, saved: Saved | None = None) -> None:
        """Say what was saved, upload it if asked, and free the folder."""
        self.open_output()
        self.metrics.close()
        say(f"Done: {self.output_dir} holds {', '.join(saved.files) if saved else 'no exported weights'}")
        for line in saved.guide if saved else ():
            say(f"  {line}")
        if snapshots := snapshots_in(self.output_dir):
            say(f"{self.output_dir / SNAPSHOTS} holds {counted(len(snapshots), 'snapshot')}.")
        if self.verdict:
            say(self.verdict)
        if (report := self.output_dir / "report.html").exists():
            say(f"To see how it went, open {report.resolve()}")
        with ranks.together():
            if self.hub_repository and not saved:
                raise TrainingError("--push_to_hub has nothing to upload: pass the export's result to run.finish")
            if self.hub_repository and saved:
                hub.upload(select(hub.UploadOptions, self.opts), self.hub_repository, self.output_dir, saved.files)
        self._is_finished = True
        rescuer.forget()
        self._lock.release()
        self.accelerator.end_training()
