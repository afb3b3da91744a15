"""What a run's report tells beside its sample images."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from .. import ranks
from ..batches import TrainingData
from ..batches.contact_sheet import data_url, sample_thumbnail
from ..batches.loader import Sample
from ..batches.summary import describe
from ..console import warn
from ..errors import summary
from ..run.metrics import Metrics
from .charts import chart
from .comparison import Column
from .page import SCORES, THUMBNAIL, Page

REFRESH_SECONDS = 60
CURVES = {
    "loss": "Training loss",
    "held_out_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
NOT_CURVES = ("step", "seconds", "memory_gib", "loss_scale", "skipped")  # A script's own metrics are.
OWN_LIKENESS = "training_likeness"


class Report:
    def __init__(self, page: Page, metrics: Metrics, data: TrainingData) -> None:
        self.page, self.metrics, self.data = page, metrics, data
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
        by_image = self.metrics.by_image
        means = [(total / count, count, name) for name, (total, count) in by_image.items() if name in self.examples]
        means *= self.data.has_images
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
        lowest = min(series["held_out_loss"], key=lambda point: point[1], default=None)
        return {
            "total": self.data.total_steps,
            "lowest": lowest and {"step": lowest[0], "loss": lowest[1]},
            "charts": [chart(CURVES.get(key, key), {"": points}) for key, points in series.items() if points],
            "hardest": self._hardest(),
            "dataset": describe(self.data.summary),
        }

    def write(self, columns: Sequence[Column], step: int, plan: Mapping[str, object], usage: str = "") -> None:
        self.written_at = time.monotonic()
        if ranks.is_main():
            try:
                self.page.write(columns, self._facts() | {"step": step, "plan": plan, "usage": usage})
            except Exception as error:  # Whatever went wrong, it must not cost the weights.
                warn(f"report.html was not refreshed ({summary(error)})")
