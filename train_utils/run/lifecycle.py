"""Start-up and shut-down, and the step counter between them."""

import dataclasses
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import Accelerator

from .. import ranks
from ..checks.options import check_new_run, check_options, check_output_dir, check_paths
from ..console import counted, progress, rescuer, say, shell_command
from ..errors import NotFinite, Stopped, TrainingError, require
from ..memory.budget import MemoryBudget
from ..models.image_embedder import ImageEmbedder
from ..options import TrainOptions
from ..options.parser import stored_values, to_toml
from ..precision import devices
from ..precision.manager import AutocastManager
from ..precision.unused_gpu import check_gpu_is_used
from ..randomness import seed_at
from .checkpoint_folders import checkpoints_in
from .checks import check_config_edits_are_used, check_snapshots_are_written
from .hub import Upload
from .lock import OutputLock
from .metrics import AcceleratorTracker, Metrics, StepResult
from .output_folder import Claim, choose_run_id, holds_a_trial, read_record
from .record import CHOICE_FILE, CONFIG_FILE, METRICS_FILE, REPORT_FILE, SNAPSHOTS, RunFiles
from .resume_point import find_resume_point
from .settings import Settings
from .signals import StopRequest


@dataclasses.dataclass(frozen=True)
class Saved:
    """What an export has written."""

    files: list[str]  # Relative to the output folder.
    usage: str  # Python that loads them.
    guide: list[str]  # Which file is for which program.
    shared_usage: str = ""  # `usage` without this machine's paths.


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
        with ranks.without_stray_variables():
            self.accelerator = Accelerator(mixed_precision="no", cpu=device.type == "cpu")
        self.device: torch.device = self.accelerator.device
        if self.device.type != device.type:
            raise TrainingError(f"accelerate chose {self.device}, not {device}; check `accelerate env`")
        self.precision = AutocastManager(
            opts.mixed_precision,
            self.device,
            use_autocast=not (opts.no_autocast or uses_deepspeed),  # DeepSpeed turns autocast off.
            allow_mps_bf16=opts.allow_mps_bf16,
            trainable_dtype=torch.bfloat16 if opts.full_bf16 else torch.float32,
            frozen_dtype=opts.frozen_dtype,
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
        has_trial = not opts.dry_run and holds_a_trial(self.output_dir, opts.pretrained_model_name_or_path)
        self.resumed = find_resume_point(opts, self.output_dir, has_trial=has_trial)
        if self.resumed is None:
            check_new_run(opts)
        else:
            check_config_edits_are_used(opts, read_record(self.output_dir), self.resumed)
        self.must_resume = self.resumed is not None  # Until `Checkpoints.resume` has restored it.
        self.first_step = self.steps_done = self.resumed.step if self.resumed else 0
        self.id: str = ranks.gather(choose_run_id(self.output_dir, self.resumed))[0]
        self._claim = Claim(
            folder=self.output_dir,
            run_id=self.id,
            resumed=self.resumed,
            overwrite=opts.overwrite_output_dir,
            replaces_trial=has_trial,
        )
        if not opts.dry_run:
            self._claim.check()
        self.files = RunFiles(self.output_dir, self.id)  # `open_output` fills it with what the run wrote before.
        self.settings: Settings | None = None  # `prepare` sets them.
        self.metrics = Metrics(opts, self.output_dir, self.device, self.first_step)
        self._tracker = AcceleratorTracker(self.metrics)
        self.accelerator.trackers.append(self._tracker)
        self.upload: Upload | None = None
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
                "--resume_from_checkpoint needs a call of checkpoints.resume() before the loop", on_every_rank=True
            )
        with ranks.together():
            if ranks.is_main():
                self._claim_output()
        self._is_open = True

    def _claim_output(self) -> None:
        if self.opts.push_to_hub:
            self.upload = Upload(self.opts, self.output_dir.resolve().name, self.id)
        self._lock.acquire()
        self.files = self._claim.take()
        if self.files.files("choice") and not self.opts.score:
            self.files.set_aside(
                [CHOICE_FILE], f"The steps to come are not scored, so {CHOICE_FILE} is out of date and"
            )
        options = self.resolved_options
        self.files.write_text(CONFIG_FILE, to_toml(options))

        self.files.make_room(METRICS_FILE)
        self.files.add_logs([self.metrics.path])
        earlier_events = self.metrics.event_files()
        self.metrics.open(stored_values(options))
        self.files.add_logs(self.metrics.event_files() - earlier_events)

    def steps(self, total: int) -> Iterator[int]:
        """The optimizer steps still to do, counted from 1. After a signal, the current one is the last."""
        check_snapshots_are_written(self.opts, self.has_snapshots)
        self.open_output()
        if self.steps_done >= total:
            say(f"All {total:,} steps are done already, so nothing is trained. A higher --max_train_steps goes on.")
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
            outcome = self.save_before_stopping(error)
            self.metrics.close()
        can_resume = outcome and self.exported_step is None and not isinstance(error, NotFinite)
        how = self._how_to_resume() if can_resume and checkpoints_in(self.output_dir) else ""
        return " ".join(filter(None, [outcome, advice, how]))

    def _how_to_resume(self) -> str:
        if ranks.count() > 1:
            return "Continue by adding --resume_from_checkpoint latest to your command."
        words = ["--config", str(self.output_dir / CONFIG_FILE), "--resume_from_checkpoint", "latest"]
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
        if snapshots := self.files.snapshots():
            say(f"{self.output_dir / SNAPSHOTS} holds {counted(len(snapshots), 'snapshot')}.")
        if self.verdict:
            say(self.verdict)
        if self.files.owns(REPORT_FILE):
            say(f"To see how it went, open {(self.output_dir / REPORT_FILE).resolve()}")
        with ranks.together():
            if self.upload and not saved:
                raise TrainingError("--push_to_hub has nothing to upload: pass the export's result to run.finish")
            if self.upload and saved:
                self.upload.send(self.files, saved.files)
        self._is_finished = True
        rescuer.forget()
        self._lock.release()
        self.accelerator.end_training()
