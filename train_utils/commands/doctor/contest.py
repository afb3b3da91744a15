"""Timing the attention backends and the training runs, each in a process of its own.

So one that crashes or runs out of memory is only a row. This process never touches the device, since a CUDA context
would take memory that an 8 GB card lacks.
"""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...console import as_duration, say
from ...errors import TrainingError, is_out_of_memory, summary
from ...precision import devices
from ...precision.attention_backends import BACKENDS
from ...precision.manager import DTYPES
from .agreement import MODES
from .attention import BackendResult, better_backend, measure_backend
from .job import Job
from .report import Report
from .runs import CONTENDERS, OUT_OF_MEMORY, Flags, RunResult, fastest_run, time_run, write_pictures

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    # Spawned, because Windows cannot fork, and CUDA does not work after a fork.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _can_compile(device: torch.device) -> bool:
    try:
        devices.check_can_compile(device)
    except TrainingError as error:
        say(f"The compiled runs are left out: {str(error).removesuffix(', or drop the flag')}.")
        return False
    return True


class Contest:
    """Fills `report`, and calls `save` after each result."""

    def __init__(self, job: Job, device: torch.device, report: Report, save: Callable[[], None]) -> None:
        self.job = job
        self.device = device
        self.report = report
        self.save = save
        self.can_compile = _can_compile(device)

    def say_how_long(self) -> None:
        compiled = sum("--compile" in flags for flags in CONTENDERS)
        runs = len(CONTENDERS) - compiled
        compiled_runs = compiled if self.can_compile else 0
        seconds = self.job.expected_seconds(self.device, runs + compiled_runs, compiled_runs, len(BACKENDS) + 1)
        say(
            f"This will take very roughly {as_duration(seconds)}, besides any download. Close other programs that use "
            "the device. Ctrl-C keeps what has been measured.\n"
        )

    def _time_backend(self, name: str, dtype: torch.dtype) -> BackendResult:
        job = self.job
        try:
            return in_own_process(measure_backend, name, job.attention_shapes, job.batch_size, self.device, dtype)
        except Exception as error:  # Whatever a kernel raises, or its process's death.
            say(summary(error))
            return BackendResult(name, OUT_OF_MEMORY if is_out_of_memory(error) else "failed")

    def _time_run(self, flags: Flags, folder: Path) -> None:
        say(f"Training with {' '.join(flags) or 'the default flags'}")
        if "--compile" in flags and not self.can_compile:
            result = RunResult(flags, "unavailable: it needs Triton, or on a CPU a C++ compiler")
        else:
            common = [f"--device {self.device.type}", *self.report.needed_flags()]
            result = time_run(self.job, common, flags, folder, f"run-{len(self.report.runs)}")
        say(f"  {result.step} ms a step" if result.step else f"  {result.problem}")
        self.report.runs.append(result)
        self.save()

    def run(self, mode: str) -> None:
        """Time everything in this precision mode."""
        report = self.report
        precision, _, _ = MODES[mode]
        for name in BACKENDS:
            result = self._time_backend(name, DTYPES[precision])
            outcome = f"{result.both} ms forward and backward" if result.both else result.status
            say(f"Attention by {name}: {outcome}")
            report.backends.append(result)
            self.save()

        with tempfile.TemporaryDirectory(prefix="doctor-", ignore_cleanup_errors=True) as temporary:
            folder = Path(temporary)
            write_pictures(self.job, folder)
            for flags in CONTENDERS:
                self._time_run(flags, folder)
            # A faster kernel counts only if whole steps gain too.
            backend = better_backend(report.backends)
            fastest = fastest_run(report.runs)
            if backend and fastest:
                self._time_run((*fastest.flags, f"--attention_backend {backend}"), folder)
