"""report.html: one self-contained page about the run."""

import math
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from .. import ranks
from ..console import warn
from ..data.contact_sheet import data_url, page_template, visit_thumbnail
from ..data.dry_run import describe
from ..data.loader import Visit
from ..errors import summary
from ..files import write_text
from .updater import Updater
from .validation_images import picture_path

REFRESH_SECONDS, THUMBNAIL, MAX_STEPS_SHOWN, MAX_POINTS = 60, 192, 8, 120
CURVES = {
    "loss": "Training loss",
    "held_out_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}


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
    def __init__(self, updater: Updater) -> None:
        self.updater, self.run, self.data = updater, updater.run, updater.data
        self.examples = {example.name: example for example in self.data.examples}
        self.written_at = time.monotonic()
        self.template = page_template(Path(__file__).with_name("report.html.jinja"))
        self.thumbnail = cache(self._thumbnail)
        self.validation_thumbnail = cache(lambda path: data_url(Image.open(path), THUMBNAIL))

    def is_stale(self) -> bool:
        return time.monotonic() - self.written_at > REFRESH_SECONDS

    def _thumbnail(self, name: str) -> str:
        example = self.examples[name]
        visit = Visit(example, self.data.bucket_of(example), (), augmented=False)
        return data_url(visit_thumbnail(self.data.loader, visit, THUMBNAIL), THUMBNAIL)

    def _grid(self) -> tuple[list[int], list[dict[str, Any]]]:
        folder = self.run.output_dir
        drawn = sorted({int(path.name.split("-")[1]) for path in (folder / "validation").glob("step-*-p*.png")})
        steps, rows = evenly(drawn, MAX_STEPS_SHOWN), []
        for index, prompt in enumerate(self.data.prompts.items):
            paths = [
                [picture_path(folder, s, index, n) for s in steps] for n in range(self.run.opts.num_validation_images)
            ]
            cells = [[self.validation_thumbnail(path) if path.exists() else None for path in row] for row in paths]
            given = data_url(prompt.given, THUMBNAIL) if prompt.given else None
            rows.append({"prompt": prompt.text, "given": given, "cells": cells})
        return steps, rows

    def _render(self) -> str:
        run, metrics = self.run, self.run.metrics
        series = {
            title: [(r["step"], r[key]) for r in metrics.rows if r.get(key) is not None]
            for key, title in CURVES.items()
        }
        means = [
            (total / visits, visits, name)
            for name, (total, visits) in metrics.by_picture.items()
            if name in self.examples
        ]
        hardest = [
            {
                "name": name,
                "loss": loss,
                "visits": visits,
                "url": self.thumbnail(name),
                "caption": self.examples[name].captions[0],
            }
            for loss, visits, name in sorted(means, reverse=True)[:6]
        ]
        steps, grid = self._grid()
        return self.template.render(
            title=run.output_dir.resolve().name,
            step=run.steps_done,
            total=self.data.total_steps,
            best=metrics.best,
            charts=[chart(title, points) for title, points in series.items() if points],
            steps=steps,
            grid=grid,
            hardest=hardest,
            dataset=describe(self.data.summary),
            plan={"precision": run.precision, "memory": self.updater.plan, "blocks": self.updater.speedups},
            usage=run.usage,
        )

    def write(self) -> None:
        self.written_at = time.monotonic()
        if ranks.is_main():
            try:
                write_text(self.run.output_dir / "report.html", self._render())
            except Exception as error:  # Whatever went wrong, it must not cost the weights.
                warn(f"report.html was not refreshed ({summary(error)})")
