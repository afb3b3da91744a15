"""metrics.jsonl and the trackers."""

import importlib.util
import json
import math
import statistics
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker
from PIL import Image

from .. import ranks
from ..console import say, warn
from ..errors import summary
from ..files import atomic
from ..options.groups import LoggingOptions
from ..precision.devices import memory_in_use, peak_memory
from .record import LOSSES_FILE
from .sample_losses import SampleLosses


@dataclass(frozen=True)
class StepResult:
    loss: float
    lr: float
    grad_norm: float  # Unscaled, before clipping.
    loss_scale: float | None
    updated: bool
    sample_losses: list[tuple[str, float]]
    timestep_quantiles: list[float | None]  # For each of those, what `batch.uniform("timestep")` gives.
    finished_at: float
    metrics: dict[str, float]  # The means of what `batch.log` was given.


class SlowdownWatch:
    """Warns once if steps become lastingly slower than they began."""

    WINDOW = 20  # Steps.
    FACTOR = 2.0

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=self.WINDOW)
        self.best = math.inf
        self.has_warned = False

    def add(self, seconds: float) -> None:
        self.recent.append(seconds)
        if len(self.recent) < self.WINDOW or self.has_warned:
            return
        self.best = min(self.best, statistics.median(self.recent))
        if min(self.recent) > self.FACTOR * self.best:
            self.has_warned = True
            warn(
                f"steps have slowed from {self.best:.2f} s to {statistics.median(self.recent):.2f} s, which usually "
                "means swapping; close other programs, or resume with a lower --max_memory"
            )


def _plain(value: Any) -> Any:
    is_scalar = isinstance(value, torch.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1
    return value.item() if is_scalar else value


def _parsed(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line)
    except json.JSONDecodeError:
        return None


class Metrics:
    """Keeps one row for each step, whoever adds to it and whenever. Only the first process does."""

    def __init__(self, opts: LoggingOptions, folder: Path, device: torch.device, first_step: int) -> None:
        self.opts = opts
        self.folder = folder
        self.device = device
        self.first_step = first_step
        self.path = folder / "metrics.jsonl"
        self.rows: list[dict[str, Any]] = []
        self.trackers: list[Any] = []
        self.samples = SampleLosses(folder / LOSSES_FILE)
        self.slowdown = SlowdownWatch()
        self.step_seconds: list[float] = []  # Since this start.
        self._ends = [0]  # Where each row begins in the file, and where the last one ends.
        self._unwritten: int | None = None  # The first row that is missing from the file.
        self._early: list[tuple[int, Mapping[str, Any]]] | None = []  # Logged before the folder was opened.

    def open(self, config: Mapping[str, Any]) -> None:
        """Start the file and the trackers. A resumed run keeps the rows up to its checkpoint."""
        if self.first_step and self.path.exists():
            lines = self.path.read_text(encoding="utf-8").splitlines()
            rows = [_parsed(line) for line in lines]  # A full disk may have left a line partly written.
            self.rows = [row for row in rows if row and row["step"] <= self.first_step]
        with atomic(self.path) as scratch:
            self._write_from(0, scratch)
        self._start_trackers(config)

        early = self._early or []
        self._early = None
        for step, values in early:
            self.add(step, values)

    def _start_trackers(self, config: Mapping[str, Any]) -> None:
        opts = self.opts
        name = opts.tracker_project_name
        if opts.report_to in ("tensorboard", "all"):
            logs = self.folder / Path(opts.logging_dir).expanduser()
            purge_step = self.first_step + 1 if self.first_step else 0  # Older events from this step on are hidden.
            self.trackers.append(TensorBoardTracker(name, logs, purge_step=purge_step))
        if opts.report_to == "all" and not importlib.util.find_spec("wandb"):
            say("--report_to all: wandb is not installed, so only TensorBoard is used.")
        elif opts.report_to in ("wandb", "all"):
            self.trackers.append(WandBTracker(name, dir=self.folder, config=config))
        self.tell_trackers(lambda tracker: tracker.start())

    def event_files(self) -> set[Path]:
        """Return TensorBoard's event files, if they lie in the output folder."""
        logs = Path(self.opts.logging_dir, self.opts.tracker_project_name).expanduser()
        if logs.is_absolute() or ".." in logs.parts:
            return set()
        return set((self.folder / logs).glob("events.out.tfevents.*"))

    def _write_from(self, index: int, path: Path) -> None:
        """Rewrite the file from the row at `index` on."""
        if not path.exists():  # Also if it was moved away during the run.
            path.touch()
            index = 0
        del self._ends[index + 1 :]
        with path.open("r+b") as file:
            file.seek(self._ends[index])
            for row in self.rows[index:]:
                file.write(json.dumps(row).encode() + b"\n")
                self._ends.append(file.tell())
            file.truncate()

    def _store(self, index: int) -> None:
        """Write the rows from `index` on. Logging never ends a run: rows that fail now are written with the next."""
        if self._unwritten is not None:
            index = min(index, self._unwritten)
        try:
            self._write_from(index, self.path)
            self._unwritten = None
        except OSError as error:
            if self._unwritten is None:
                warn(f"{self.path} cannot be written ({error.strerror}); training goes on, but saving may fail too")
            self._unwritten = min(index, len(self._ends) - 1)

    def tell_trackers(self, action: Callable[[Any], object]) -> None:
        for tracker in list(self.trackers):
            try:
                action(tracker)
            except Exception as error:  # Whatever a tracker raises, it must not cost the run.
                warn(f"{tracker.name} failed and is switched off; metrics.jsonl goes on ({summary(error)})")
                self.trackers.remove(tracker)

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values to a step's row. The file takes numbers and text; trackers also get, say, a `wandb.Image`."""
        values = {name: _plain(value) for name, value in values.items() if value is not None and name != "step"}
        if not values or not ranks.is_main():
            return
        if self._early is not None:
            self._early.append((step, values))
            return
        not_finite = {name for name, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
        index = bisect_left(self.rows, step, key=lambda row: row["step"])
        if index == len(self.rows) or self.rows[index]["step"] != step:
            self.rows.insert(index, {"step": step})
        for name, value in values.items():
            if isinstance(value, int | float | str):
                self.rows[index][name] = None if name in not_finite else value
            elif isinstance(value, torch.Tensor | np.ndarray):
                self.rows[index][name] = value.tolist()
        self._store(index)
        shown = {name: value for name, value in values.items() if name not in not_finite and name != "skipped"}
        self.tell_trackers(lambda tracker: tracker.log(shown, step=step))

    def values_of(self, step: int, result: StepResult, seconds: float) -> dict[str, Any]:
        """Return the values to log for a step, and note its time and each sample's loss."""
        self.slowdown.add(seconds)
        self.step_seconds.append(seconds)
        if ranks.is_main():
            drawn = zip(result.sample_losses, result.timestep_quantiles, strict=True)
            self.samples.add(step, [(name, quantile, loss) for (name, loss), quantile in drawn])
        values = {
            "loss": result.loss,
            "lr": result.lr,
            "grad_norm": result.grad_norm,
            "seconds": round(seconds, 4),
            "memory_gib": round(memory_in_use(self.device) / 2**30, 3),
            "peak_memory_gib": round(peak_memory(self.device) / 2**30, 3),
            "loss_scale": result.loss_scale,
            "skipped": None if result.updated else True,
            **result.metrics,
        }
        if self.opts.debug_loss:
            values |= {f"loss_for_{name}": loss for name, loss in result.sample_losses}
        return values

    def close(self) -> None:
        self.tell_trackers(lambda tracker: tracker.finish())
        self.trackers.clear()


class AcceleratorTracker(GeneralTracker):
    """Makes `accelerator.log` reach metrics.jsonl and the run's trackers. By default it logs to the current step."""

    name = "metrics"
    requires_logging_directory = False
    tracker = None

    def __init__(self, metrics: Metrics) -> None:
        super().__init__()
        self.metrics = metrics
        self.step = metrics.first_step

    def log(self, values: Mapping[str, Any], step: int | None = None, **_: Any) -> None:
        self.metrics.add(self.step if step is None else step, values)

    def log_images(self, values: Mapping[str, Sequence[Image.Image]], step: int | None = None, **_: Any) -> None:
        for name, images in values.items():
            self.metrics.tell_trackers(partial(send_images, name=name, images=images, step=step or self.step))


def send_images(tracker: Any, name: str, images: Sequence[Image.Image], step: int, caption: str | None = None) -> None:
    if tracker.name == "tensorboard":
        title = name if caption is None else f"{name}: {caption}"
        tracker.log_images({title: np.array(images)}, step=step, dataformats="NHWC")
    elif tracker.name == "wandb":  # Its keys become file names, so the prompt goes into a caption.
        import wandb

        tracker.log({name: [wandb.Image(image, caption=caption) for image in images]}, step=step)
    else:
        tracker.log_images({name: images}, step=step)
