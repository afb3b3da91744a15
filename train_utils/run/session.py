"""Start-up and shut-down, and the step counter between them."""

import dataclasses
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from .. import ranks
from ..console import progress, say, warn
from ..errors import TrainingError, require
from ..files import check_name, lies_in, write_text
from ..models.optimizers import PACKAGES
from ..options import TrainOptions
from ..options.parser import specs_of, to_toml
from ..precision import devices
from ..precision.manager import AutocastManager
from ..precision.unused_gpu import check_gpu_is_used
from . import hub
from .checkpoint_files import Checkpoint, claim_output_dir, find_resume_point
from .lock import OutputLock
from .metrics import Metrics, StepResult


def _started_by_accelerate() -> bool:
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ  # Its launcher always sets this.


class Run:
    """Creating it settles device, precision and where to resume from, or says why it cannot. It loads no weights."""

    def __init__(self, opts: TrainOptions) -> None:
        self.opts, self.output_dir = opts, Path(opts.output_dir).expanduser()
        check_gpu_is_used(opts.device)
        device = devices.resolve_device(opts.device)
        if uses_deepspeed := ranks.engine_name() == "deepspeed":
            require("deepspeed", "This accelerate config")
        # accelerate connects the processes and wraps the model. Precision stays with the manager, on every device.
        self.accelerator = Accelerator(mixed_precision="no", cpu=device.type == "cpu")
        if self.accelerator.device.type != device.type:
            raise TrainingError(f"accelerate chose {self.accelerator.device}, not {device}; check `accelerate env`")
        self.precision = AutocastManager(
            opts.mixed_precision,
            self.accelerator.device,
            use_autocast=not (opts.no_autocast or uses_deepspeed),  # DeepSpeed turns autocast off.
            allow_mps_bf16=opts.allow_mps_bf16,
        )
        devices.configure_allocator(self.precision.device)
        if ranks.count() > 1:
            say(f"{ranks.count()} processes, {ranks.engine_name()}")
        self._check_options()
        self._check_output_dir()
        self._lock = OutputLock(self.output_dir)
        with ranks.together():
            if ranks.is_main() and self._lock.path.exists() and not opts.dry_run:
                self._lock.acquire()  # Before the slow stages, and before trusting a checkpoint to stay.
        self.resumed: Checkpoint | None = find_resume_point(opts, self.output_dir)
        self.steps_done: int = self.resumed.step if self.resumed else 0
        self.id: str = self.resumed.state["run_id"] if self.resumed else ranks.gather(uuid.uuid4().hex)[0]
        self.metrics = Metrics(opts, self.output_dir, self.precision.device, self.resumed)
        self.exported: list[str] = []  # The final weights, relative to the output folder.
        self.usage = ""  # Python that loads them.
        self.guide: list[str] = []  # Which file is for which program.
        self.stop_signal: int | None = None
        with ranks.together():
            self.hub_repository = hub.create_repository(opts) if opts.push_to_hub and not opts.dry_run else None

    def _check_options(self) -> None:
        opts, precision, specs = self.opts, self.precision, specs_of(type(self.opts))
        for name, spec in specs.items():
            is_set, needs = getattr(opts, name) != spec.default, spec.rules.needs
            if is_set and spec.rules.obsolete:
                say(f"--{name} has no effect. {spec.rules.help}")
            elif is_set and needs and getattr(opts, needs) in (False, (), "none"):
                say(f"--{name} has no effect without --{needs}.")
        if opts.lr_scheduler == "constant" and opts.lr_warmup_steps not in (0, specs["lr_warmup_steps"].default):
            warn("--lr_warmup_steps has no effect on the constant schedule; use --lr_scheduler constant_with_warmup")
        if opts.optimizer == "prodigy" and opts.learning_rate < 0.1:
            warn("Prodigy finds the step size itself and wants --learning_rate near 1")
        if opts.allow_tf32 and not devices.allow_tf32(precision.device):
            say(f"--allow_tf32 has no effect on {precision.device}.")
        if opts.cuda_graphs and not devices.has_cuda_graphs(precision.device):
            raise TrainingError(f"--cuda_graphs needs an NVIDIA GPU, and the device is {precision.device}")
        if opts.compile:
            devices.check_can_compile(precision.device)
        if opts.optimizer == "adamw8bit" and not devices.has_8bit_optimizer(precision.device):
            raise TrainingError(
                f"8-bit Adam does not run on {precision.device.type}; use --optimizer adafactor or adamw"
            )
        if opts.optimizer in PACKAGES:
            require(PACKAGES[opts.optimizer], f"--optimizer {opts.optimizer}")
        if opts.report_to == "wandb":
            require("wandb", "--report_to wandb")
        if opts.full_bf16 and precision.mixed_precision != "bf16":
            raise TrainingError("--full_bf16 needs --mixed_precision bf16")
        if opts.fused_backward and (precision.scaler.is_enabled() or ranks.count() > 1):
            raise TrainingError("--fused_backward works in one process and without fp16's loss scaling; use bf16 or no")
        needs_whole_weights = opts.optimizer != "adamw" or opts.full_bf16 or opts.frozen_dtype or opts.fused_backward
        if ranks.engine_name() != "ddp" and needs_whole_weights:
            raise TrainingError(
                f"{ranks.engine_name()} needs --optimizer adamw, and no --full_bf16, --fused_backward or --frozen_dtype"
            )
        if opts.checkpointing_steps and ranks.count() == 1 and _started_by_accelerate():
            say("Note: on Ctrl-C, `accelerate launch` allows only 5 s for saving. Starting with `python` has no limit.")

    def _check_output_dir(self) -> None:
        opts, folder = self.opts, self.output_dir
        for name in ("output_dir", "logging_dir", "tracker_project_name", "encoding_cache_dir", "class_data_dir"):
            check_name(f"--{name}", getattr(opts, name, None) or "")
        if folder.exists() and not folder.is_dir():
            raise TrainingError(f"--output_dir {folder} is a file")
        for name, value in vars(opts).items():
            path = Path(value).expanduser() if value and name.endswith(("_name_or_path", "init_lora")) else None
            if path and path.exists() and lies_in(path, folder):
                raise TrainingError(f"--{name} {value} lies in --output_dir and could be overwritten; choose another")
        own_files = [name for name in ("README.md", "config.toml") if (folder / name).exists()]
        if own_files and not ((folder / "metrics.jsonl").exists() or opts.overwrite_output_dir or opts.dry_run):
            raise TrainingError(
                f"{folder / own_files[0]} would be replaced; choose another --output_dir or pass --overwrite_output_dir"
            )

    @property
    def resolved_options(self) -> TrainOptions:
        name = self.precision.mixed_precision
        return dataclasses.replace(self.opts, mixed_precision="no" if name == "fp32" else name)  # type: ignore[arg-type]

    def open_output(self) -> None:
        """Only once everything has loaded, so that a run which cannot start changes nothing there."""
        with ranks.together():
            if ranks.is_main():
                self._lock.acquire()
                claim_output_dir(self.output_dir, self.resumed, overwrite=self.opts.overwrite_output_dir)
                self.metrics.open(self.resolved_options)
                write_text(self.output_dir / "config.toml", to_toml(self.resolved_options))

    def steps(self, total: int) -> Iterator[int]:
        """The optimizer steps still to do, counted from 1. Meanwhile, a signal only asks for a stop."""
        with self._catching_signals(), progress(None, "Training", total=total, initial=self.steps_done) as self._bar:
            for step in range(self.steps_done + 1, total + 1):
                self._step_started = time.perf_counter()
                yield step

    def log(self, step: int, result: StepResult, held_out_loss: float | None = None) -> None:
        self.steps_done = step
        self.metrics.record(step, result, result.finished_at - self._step_started, held_out_loss)
        self._bar.set_postfix(loss=f"{result.loss:.4f}", refresh=False)
        self._bar.update()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def ask_for_stop(number: int, _frame: Any) -> None:
            # A launcher repeats the signal that a terminal has already sent to every process.
            if self.stop_signal == number == signal.SIGINT and ranks.count() == 1:
                raise KeyboardInterrupt
            self.stop_signal = number
            if ranks.is_main():
                os.write(2, b"\nFinishing this step and saving a checkpoint.\n")

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, ask_for_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def finish(self) -> None:
        self.metrics.close()
        say(f"Done: {', '.join(self.exported)} and report.html are in {self.output_dir}")
        for line in self.guide:
            say(f"  {line}")
        with ranks.together():
            if self.hub_repository:
                hub.upload(self.opts, self.hub_repository, self.output_dir, self.exported)
        self._lock.release()
        self.accelerator.end_training()
