"""report.html: one self-contained page about the run."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from .. import ranks
from ..batches import TrainingData
from ..batches.contact_sheet import data_url, page_template, sample_thumbnail
from ..batches.loader import Sample
from ..batches.summary import describe
from ..console import warn
from ..errors import summary
from ..files import write_text
from ..run import Run
from .validation_images import image_path

REFRESH_SECONDS, THUMBNAIL, MAX_STEPS_SHOWN, MAX_POINTS = 60, 192, 8, 120
CURVES = {
    "loss": "Training loss",
    "held_out_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
NOT_CURVES = ("step", "seconds", "memory_gib", "loss_scale", "skipped", "loss_for_")  # A script's own metrics are.


def chart(title: str, points: Sequence[tuple[float, float]]) -> dict[str, Any]:
    """A line in a 300 x 120 box. Long series are averaged in runs of equal length."""
    size = math.ceil(len(points) / MAX_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    xs, ys = ([sum(point[axis] for point in run) / len(run) for run in runs] for axis in (0, 1))
    first, last, low, high = points[0][0], points[-1][0], min(ys), max(ys)
    is_flat = high - low <= 1e-9 * abs(high)
    line = [
        (300 * (x - first) / (last - first or 1), 60 if is_flat else 120 * (high - y) / (high - low))
        for x, y in zip(xs, ys, strict=True)
    ]
    labels = {"first": first, "last": last, "low": f"{low:.3g}", "high": f"{high:.3g}"}
    return {"title": title + (f", mean of {size} steps" if size > 1 else ""), "line": line, **labels}


def evenly(items: Sequence[int], count: int) -> list[int]:
    return sorted({items[round(i * (len(items) - 1) / (count - 1))] for i in range(count)}) if items else []


class Report:
    def __init__(self, run: Run, data: TrainingData, images_per_prompt: int) -> None:
        self.folder, self.metrics, self.data, self.images_per_prompt = (
            run.output_dir,
            run.metrics,
            data,
            images_per_prompt,
        )
        self.examples = {example.name: example for example in (*data.held_out, *data.examples)}
        self.written_at = time.monotonic()
        self.template = page_template(Path(__file__).with_name("report.html.jinja"))
        self.thumbnail = cache(self._thumbnail)
        self.validation_thumbnail = cache(lambda path: data_url(Image.open(path), THUMBNAIL))

    def is_stale(self) -> bool:
        return time.monotonic() - self.written_at > REFRESH_SECONDS

    def _thumbnail(self, name: str) -> str:
        example = self.examples[name]
        sample = Sample(example, self.data.bucket_of(example), (), augmented=False)
        return data_url(sample_thumbnail(self.data.loader, sample, THUMBNAIL), THUMBNAIL)

    def _grid(self) -> tuple[list[int], list[dict[str, Any]]]:
        folder = self.folder
        sampled = sorted({int(path.name.split("-")[1]) for path in (folder / "validation").glob("step-*-p*.png")})
        steps, rows = evenly(sampled, MAX_STEPS_SHOWN), []
        for index, prompt in enumerate(self.data.prompts):
            paths = [[image_path(folder, s, index, n) for s in steps] for n in range(self.images_per_prompt)]
            cells = [[self.validation_thumbnail(path) if path.exists() else None for path in row] for row in paths]
            given = data_url(prompt.given, THUMBNAIL) if prompt.given else None
            rows.append({"prompt": prompt.text, "given": given, "cells": cells})
        return steps, rows

    def _series(self) -> dict[str, list[tuple[int, float]]]:
        series: dict[str, list[tuple[int, float]]] = {key: [] for key in CURVES}
        for row in self.metrics.rows:
            for key, value in row.items():
                if isinstance(value, int | float) and key not in NOT_CURVES and not key.startswith(NOT_CURVES[-1]):
                    series.setdefault(key, []).append((row["step"], value))
        return series

    def _render(self, step: int, plan: Mapping[str, object], usage: str) -> str:
        metrics, series = self.metrics, self._series()
        best = min(series["held_out_loss"], key=lambda point: point[1], default=None)
        means = [
            (total / count, count, name) for name, (total, count) in metrics.by_image.items() if name in self.examples
        ]
        hardest = [
            {
                "name": name,
                "loss": loss,
                "count": count,
                "url": self.thumbnail(name),
                "caption": self.examples[name].captions[0],
            }
            for loss, count, name in sorted(means, reverse=True)[:6]
        ]
        steps, grid = self._grid()
        return self.template.render(
            title=self.folder.resolve().name,
            step=step,
            total=self.data.total_steps,
            best=best and {"step": best[0], "loss": best[1]},
            charts=[chart(CURVES.get(key, key), points) for key, points in series.items() if points],
            steps=steps,
            grid=grid,
            hardest=hardest,
            dataset=describe(self.data.summary),
            plan=plan,
            usage=usage,
        )

    def write(self, step: int, plan: Mapping[str, object], usage: str = "") -> None:
        self.written_at = time.monotonic()
        if ranks.is_main():
            try:
                write_text(self.folder / "report.html", self._render(step, plan, usage))
            except Exception as error:  # Whatever went wrong, it must not cost the weights.
                warn(f"report.html was not refreshed ({summary(error)})")
