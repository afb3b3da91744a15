"""Start-up and shut-down, and the step counter between them."""

import dataclasses
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import Accelerator

from .. import kernel, ranks
from ..checks.options import check_new_run, check_options, check_output_dir, check_paths
from ..console import counted, progress, say, shell_command
from ..errors import NotFinite, Stopped, TrainingError, require
from ..memory.budget import MemoryBudget
from ..models.judges import Judges
from ..options import TrainOptions
from ..precision import devices
from ..precision.attention_backends import use_backend
from ..precision.manager import AutocastManager
from ..precision.unused_gpu import check_gpu_is_used
from ..randomness import seed_at
from ..rescuer import rescuer
from .checkpoint_folders import checkpoints_in
from .checks import check_config_edits_are_used, check_script_can_resume, check_snapshots_are_written
from .metrics import AcceleratorTracker, Metrics, StepResult
from .output import OutputFolder
from .output_folder import read_record
from .record import CONFIG_FILE, REPORT_FILE, SNAPSHOTS, RunFiles
from .requests import FINISH_NOW, Requests
from .settings import Settings
from .signals import StopRequest


@dataclasses.dataclass(frozen=True)
class Saved:
    """What an export has written."""

    files: list[str]  # Relative to the output folder.
    usage: str  # Python that loads them.
    guide: list[str]  # Which file is for which program.
    shared_usage: str = ""  # `usage` without this machine's paths.


def _start_accelerator(opts: TrainOptions) -> Accelerator:
    """accelerate connects the processes and wraps the model. Precision is left to the AutocastManager."""
    check_gpu_is_used(opts.device)
    device = devices.resolve_device(opts.device)
    if ranks.engine_name() == "deepspeed":
        require("deepspeed", "This accelerate config")
    with ranks.without_stray_variables():
        accelerator = Accelerator(mixed_precision="no", cpu=device.type == "cpu")
    if accelerator.device.type != device.type:
        raise TrainingError(f"accelerate chose {accelerator.device}, not {device}; check `accelerate env`")
    return accelerator


def _precision_for(opts: TrainOptions, device: torch.device) -> AutocastManager:
    uses_deepspeed = ranks.engine_name() == "deepspeed"  # It turns autocast off.
    return AutocastManager(
        opts.mixed_precision,
        device,
        use_autocast=not (opts.no_autocast or uses_deepspeed),
        allow_mps_bf16=opts.allow_mps_bf16,
        trainable_dtype=torch.bfloat16 if opts.full_bf16 else torch.float32,
        frozen_dtype=opts.frozen_dtype,
    )


class Run:
    """Creating it settles device, precision, seed and where to resume from, or says why it cannot.

    It writes nothing until something is ready to be written, so a run that cannot start leaves its folder as it was.
    """

    def __init__(self, opts: TrainOptions) -> None:
        check_paths(opts)
        self.opts = opts
        self.output_dir = Path(opts.output_dir).expanduser()

        self.accelerator = _start_accelerator(opts)
        self.device: torch.device = self.accelerator.device
        kernel.release_failed_runs(partial(devices.release_memory, self.device))
        self.precision = _precision_for(opts, self.device)
        devices.configure_allocator(self.device)
        if ranks.count() > 1:
            say(f"{ranks.count()} processes, {ranks.engine_name()}")
        check_options(opts, self.precision)
        check_output_dir(opts, self.output_dir)
        use_backend(opts.attention_backend, self.device, self.precision.compute_dtype)

        self.memory = MemoryBudget(opts, self.precision)
        self.memory.prepare_for_loading()
        self.judges = Judges(opts) if opts.score and not opts.dry_run else None
        self.memory.hold_on_host(self.judges.bytes if self.judges else 0)

        self.output = OutputFolder(opts, self.output_dir)
        self.resumed = self.output.resumed
        if self.resumed is None:
            check_new_run(opts)
        else:
            check_script_can_resume(opts, self.resumed)
            check_config_edits_are_used(opts, read_record(self.output_dir), self.resumed)
        if not opts.dry_run:
            self.output.check_is_free()
        self.first_step = self.resumed.step if self.resumed else 0
        self.steps_done = self.first_step

        self.metrics = Metrics(opts, self.output_dir, self.device, self.first_step)
        self._tracker = AcceleratorTracker(self.metrics)
        self.accelerator.trackers.append(self._tracker)

        self.settings: Settings | None = None
        self.must_resume = self.resumed is not None
        self.exported_step: int | None = None
        self._has_snapshots = False
        self._closing_lines: list[str] = []
        self._save_before_stopping: Callable[[BaseException], str] = lambda _: "No checkpoint was saved."
        self._bar: Any = None
        self._stop = StopRequest()
        self.requests = Requests(self.output_dir)
        self._early_end: tuple[int, str] | None = None  # Its step and its reason.
        self._step_started = time.perf_counter()
        self._is_open = False
        self._is_finished = False
        torch.manual_seed(seed_at(opts.seed, "initial weights"))

    # What `prepare` and the parts of `Outputs` tell the run.

    def record_settings(self, settings: Settings) -> None:
        self.settings = settings

    def mark_resumed(self) -> None:
        self.must_resume = False

    def expect_snapshots(self) -> None:
        self._has_snapshots = True

    def save_before_stopping(self, save: Callable[[BaseException], str]) -> None:
        """Call `save` when anything ends the run early. It returns a sentence on what is on disk."""
        self._save_before_stopping = save

    def say_at_the_end(self, line: str) -> None:
        self._closing_lines.append(line)

    @property
    def files(self) -> RunFiles:
        """The record of what the run has written."""
        return self.output.files

    @property
    def resolved_options(self) -> TrainOptions:
        """With what the launcher, the data and the model have settled, so that another run can repeat this one."""
        name = self.precision.mixed_precision
        values = self.settings.taken() if self.settings else {}
        if self.settings and not self.resumed:  # A resumed run's options stay as its checkpoint has them.
            values |= self.settings.of_init_lora
        values["mixed_precision"] = "no" if name == "fp32" else name
        return dataclasses.replace(self.opts, **values)

    def open_output(self) -> None:
        """Claim the output folder and start the trackers, once. Whatever writes there calls it first, on every rank."""
        if self._is_finished:
            raise TrainingError("run.finish() must come last", on_every_rank=True)
        if self._is_open:
            return
        if self.must_resume:
            raise TrainingError(
                "--resume_from_checkpoint needs the loop inside `with Outputs(...)`, or checkpoints.resume() before it",
                on_every_rank=True,
            )
        with ranks.together():
            if ranks.is_main():
                self.output.claim(self.resolved_options, self.metrics)
        self._is_open = True

    def steps(self, total: int) -> Iterator[int]:
        """The optimizer steps still to do, counted from 1. A signal or `finish-now` makes this one the last."""
        check_snapshots_are_written(self.opts, self._has_snapshots)
        self.open_output()
        if self.steps_done >= total:
            say(f"All {total:,} steps are done already, so nothing is trained. A higher --max_train_steps goes on.")
        rescuer.follow(self._rescue)
        with self._stop.listening(), progress(None, "Training", total=total, initial=self.steps_done) as bar:
            self._bar = bar
            self.exported_step = None
            try:
                for step in range(self.steps_done + 1, total + 1):
                    self._tracker.step = step
                    self._step_started = time.perf_counter()
                    yield step
                    self.steps_done = step
                    bar.update()
                    if number := self._stop.signal_by(step):
                        bar.close()
                        self._stop_on_signal(number)
                    if self.ends_early(step) and step < total:
                        self._say_why_it_ended(total)
                        break
            finally:
                self._bar = None

    def end_after(self, step: int, reason: str) -> None:
        """Make the current step the last. The run then finishes as usual, with its weights and report."""
        self._early_end = step, reason

    def ends_early(self, step: int) -> bool:
        """Whether `finish-now` or `end_after` makes this step the last. Every rank must call it."""
        if FINISH_NOW in self.requests.by(step):
            self.end_after(step, f"{FINISH_NOW} asked for that")
        return self._early_end is not None and self._early_end[0] == step

    def _say_why_it_ended(self, total: int) -> None:
        assert self._early_end
        step, reason = self._early_end
        self.say_at_the_end(f"Training ended at step {step:,} of {total:,}, because {reason}.")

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
        cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        self.stop(f"stopped by {cause}", exit_code=128 + number, on_every_rank=True)

    def stop(self, problem: str, advice: str = "", **details: Any) -> NoReturn:
        """Save what can be saved, and raise an error that says what is on disk. `details` are the error's."""
        outcome = self._outcome(TrainingError(problem, **details), advice)
        raise Stopped(f"{problem}. {outcome}", **details)

    def _rescue(self, error: BaseException) -> str:
        return "" if isinstance(error, Stopped) else self._outcome(error)

    def _outcome(self, error: BaseException, advice: str = "") -> str:
        with self._stop.listening():  # When one process has failed, the launcher sends SIGTERM to the others.
            outcome = self._save_before_stopping(error)
            self.metrics.close()
        can_resume = outcome and self.exported_step is None and not isinstance(error, NotFinite)
        how = self._how_to_resume() if can_resume and checkpoints_in(self.output_dir) else ""
        return " ".join(filter(None, [outcome, advice, how]))

    def _how_to_resume(self) -> str:
        if ranks.count() > 1:
            return "Continue by adding --resume_from_checkpoint latest to your command."
        words = ["--config", str(self.output_dir / CONFIG_FILE), "--resume_from_checkpoint", "latest"]
        if kernel.is_running():
            return "\n  ".join(["Continue with:", *kernel.code_to_run(type(self.opts), words)])
        return f"Continue with:\n  {shell_command(['python', sys.argv[0], *words])}"

    def log(self, step: int, result: StepResult | None = None, **values: Any) -> None:
        """To metrics.jsonl, the trackers and the report. Calls for one step add to one row; None is left out."""
        if result is not None:
            values = self.metrics.values_of(step, result, result.finished_at - self._step_started) | values
            if self._bar is not None:
                self._bar.set_postfix(loss=f"{result.loss:.4f}", refresh=False)
        self.metrics.add(step, values)

    def finish(self, saved: Saved | None = None) -> None:
        """Say what was saved, upload it if asked, and free the folder."""
        self.open_output()
        self.metrics.close()
        say(f"Done: {self.output_dir} holds {', '.join(saved.files) if saved else 'no exported weights'}")
        if saved:
            for line in saved.guide:
                say(f"  {line}")
        if snapshots := self.files.snapshots():
            say(f"{self.output_dir / SNAPSHOTS} holds {counted(len(snapshots), 'snapshot')}.")
        for line in self._closing_lines:
            say(line)
        if self.files.owns(REPORT_FILE):
            say(f"To see how it went, open {(self.output_dir / REPORT_FILE).resolve()}")
        self.output.release(saved.files if saved else None)
        self._is_finished = True
        rescuer.forget()
        self.accelerator.end_training()
