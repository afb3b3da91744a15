"""metrics.jsonl and the trackers."""

import importlib.util
import json
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import TensorBoardTracker, WandBTracker

from .. import ranks
from ..console import say, warn
from ..errors import summary
from ..files import write_text
from ..options import TrainOptions
from ..options.parser import stored_values
from ..precision.devices import memory_in_use
from .checkpoint_files import Checkpoint


@dataclass(frozen=True)
class StepResult:
    loss: float
    lr: float
    grad_norm: float  # Unscaled, before clipping.
    loss_scale: float | None
    updated: bool
    sample_losses: list[tuple[str, float]]
    finished_at: float


class SlowdownWatch:
    """Warns once if steps become lastingly slower than they began."""

    WINDOW, FACTOR = 20, 2.0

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


class Metrics:
    def __init__(self, opts: TrainOptions, folder: Path, device: torch.device, resumed: Checkpoint | None) -> None:
        self.opts, self.folder, self.device = opts, folder, device
        self.path = folder / "metrics.jsonl"
        self.resumed_step = resumed.step if resumed else 0
        self.best: dict[str, Any] | None = resumed.state["best"] if resumed else None  # Lowest held-out loss and step.
        self.rows: list[dict[str, Any]] = []
        self.trackers: list[Any] = []
        self.by_picture: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])  # The sum of its losses, and visits.
        self.slowdown = SlowdownWatch()

    def open(self, resolved: TrainOptions) -> None:
        if self.resumed_step and self.path.exists():  # Later steps will be done again; a last line may be torn.
            lines = self.path.read_text(encoding="utf-8").split("\n")[:-1]
            self.rows = [
                row for line in lines if line.endswith("}") and (row := json.loads(line))["step"] <= self.resumed_step
            ]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))
        opts, name = self.opts, self.opts.tracker_project_name
        if opts.report_to in ("tensorboard", "all"):
            logs = self.folder / Path(opts.logging_dir).expanduser()
            first_step = self.resumed_step + 1 if self.resumed_step else 0
            self.trackers.append(TensorBoardTracker(name, logs, purge_step=first_step))
        if opts.report_to == "all" and not importlib.util.find_spec("wandb"):
            say("--report_to all: wandb is not installed, so only TensorBoard is used.")
        elif opts.report_to in ("wandb", "all"):
            self.trackers.append(WandBTracker(name, dir=self.folder, config=stored_values(resolved)))
        self.tell_trackers(lambda tracker: tracker.start())

    def tell_trackers(self, action: Callable[[Any], object]) -> None:
        for tracker in list(self.trackers):
            try:
                action(tracker)
            except Exception as error:  # Whatever a tracker raises, it must not cost the run.
                warn(f"{tracker.name} failed and is switched off; metrics.jsonl goes on ({summary(error)})")
                self.trackers.remove(tracker)

    def record(self, step: int, result: StepResult, seconds: float, held_out_loss: float | None) -> None:
        if held_out_loss is not None and held_out_loss < (self.best["loss"] if self.best else math.inf):
            self.best = {"step": step, "loss": held_out_loss}
        if not ranks.is_main():
            return
        self.slowdown.add(seconds)
        for name, loss in result.sample_losses:
            if math.isfinite(loss):
                self.by_picture[name][0] += loss
                self.by_picture[name][1] += 1
        values = {
            "loss": result.loss,
            "lr": result.lr,
            "grad_norm": result.grad_norm,
            "seconds": round(seconds, 4),
            "memory_gib": round(memory_in_use(self.device) / 2**30, 3),
            **({} if result.loss_scale is None else {"loss_scale": result.loss_scale}),
            **({} if held_out_loss is None else {"held_out_loss": held_out_loss}),
            **({f"loss_for_{name}": loss for name, loss in result.sample_losses} if self.opts.debug_loss else {}),
        }
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        row = {"step": step, **dict.fromkeys(values), **finite, **({} if result.updated else {"skipped": True})}
        self.rows.append(row)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self.tell_trackers(lambda tracker: tracker.log(finite, step=step))

    def close(self) -> None:
        self.tell_trackers(lambda tracker: tracker.finish())
