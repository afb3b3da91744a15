"""What a run's report tells beside its sample images."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from .. import ranks
from ..batches import TrainingData
from ..checks.contact_sheet import data_url, page_template, sample_thumbnail
from ..checks.summary import describe
from ..console import warn
from ..errors import summary
from ..files import write_text
from ..loading.loader import Sample
from ..run import Run, Saved
from .charts import chart
from .comparison import Column
from .page import PRIVATE, SCORES, THUMBNAIL, Page

REFRESH_SECONDS = 60
CURVES = {
    "loss": "Training loss",
    "held_out_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
NOT_CURVES = ("step", "seconds", "memory_gib", "loss_scale", "skipped")  # Any other metric gets a chart.
OWN_LIKENESS = "training_likeness"


class Report:
    """Refreshes a run's report.html, and the private page about its dataset."""

    def __init__(self, page: Page, run: Run, data: TrainingData) -> None:
        self.page = page
        self.run = run
        self.metrics = run.metrics
        self.data = data
        self.examples = {example.name: example for example in (*data.held_out, *data.examples)}
        self.written_at = time.monotonic()
        self.thumbnail = cache(self._thumbnail)

    def is_stale(self) -> bool:
        return time.monotonic() - self.written_at > REFRESH_SECONDS

    def _thumbnail(self, name: str) -> str:
        example = self.examples[name]
        sample = Sample(example, self.data.bucket_of(example), (), augmented=False)
        return data_url(sample_thumbnail(self.data.loader, sample, THUMBNAIL), THUMBNAIL)

    def _series(self) -> dict[str, list[tuple[int, float]]]:
        series: dict[str, list[tuple[int, float]]] = {key: [] for key in CURVES}
        hidden = (*NOT_CURVES, *SCORES, OWN_LIKENESS) if self.page.scorer else NOT_CURVES
        for row in self.metrics.rows:
            for key, value in row.items():
                if isinstance(value, int | float) and key not in hidden and not key.startswith("loss_for_"):
                    series.setdefault(key, []).append((row["step"], value))
        return series

    def _hardest(self) -> list[dict[str, Any]]:
        """List the six images with the highest mean loss."""
        if not self.data.has_images:
            return []
        by_image = self.metrics.by_image
        means = [(total / count, count, name) for name, (total, count) in by_image.items() if name in self.examples]
        return [
            {
                "name": name,
                "loss": loss,
                "count": count,
                "url": self.thumbnail(name),
                "caption": self.examples[name].captions[0],
            }
            for loss, count, name in sorted(means, reverse=True)[:6]
        ]

    def _facts(self) -> dict[str, Any]:
        series = self._series()
        lowest = None
        if series["held_out_loss"]:
            step, loss = min(series["held_out_loss"], key=lambda point: point[1])
            lowest = {"step": step, "loss": loss}
        return {
            "total": self.data.total_steps,
            "lowest": lowest,
            "charts": [chart(CURVES.get(key, key), {"": points}) for key, points in series.items() if points],
            "counts": self._counts(),
        }

    def _counts(self) -> dict[str, int]:
        """The summary's numbers, without the names and values that it lists."""
        counts = {}
        for name, value in self.data.summary.items():
            if isinstance(value, list):
                counts[name] = len(value)
            elif isinstance(value, int):
                counts[name] = value
        return counts

    def _dataset_page(self, usage: str) -> str:
        nearest = {int(number) for scores in self.page.scores.values() for number in scores.nearest.flatten()}
        examples = self.page.scorer.examples if self.page.scorer else []
        return page_template(Path(__file__).with_name("dataset.html.jinja")).render(
            hardest=self._hardest(),
            dataset=describe(self.data.summary),
            references={number + 1: examples[number].name for number in sorted(nearest)},
            usage=usage,
        )

    def write(self, columns: Sequence[Column], step: int, plan: Mapping[str, object], saved: Saved | None) -> None:
        self.written_at = time.monotonic()
        if not ranks.is_main():
            return
        try:
            facts = self._facts() | {
                "step": step,
                "plan": plan,
                "settings": self.run.settings.at(step, waits_for_hash=False) if self.run.settings else [],
                "usage": saved.shared_usage if saved else "",
            }
            with self.run.files.writing("summary") as scratch:
                self.page.write(scratch, columns, facts)
                write_text(scratch / PRIVATE / "dataset.html", self._dataset_page(saved.usage if saved else ""))
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"report.html was not refreshed ({summary(error)})")
