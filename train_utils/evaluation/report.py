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
from ..run.results import result_of_step
from .charts import chart
from .comfyui import Guide
from .comparison import Column
from .loss_fit import Losses
from .page import PRIVATE, SCORES, THUMBNAIL, Page

REFRESH_SECONDS = 60
ADJUSTED_LOSS = "adjusted loss"
CURVES = {
    ADJUSTED_LOSS: "Training loss, adjusted for timesteps",
    "loss": "Training loss",
    "held_out_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
OF_MEMORY = ("memory_gib", "peak_memory_gib", "planned_memory_gib", "checkpointed_blocks")
NOT_CURVES = ("step", "seconds", "loss_scale", "skipped", *OF_MEMORY)  # Any other metric gets a chart.
OWN_LIKENESS = "training_likeness"


class Report:
    """Refreshes a run's report.html, and the private page about its dataset."""

    def __init__(self, page: Page, run: Run, data: TrainingData, image_guidance: Mapping[str, float]) -> None:
        self.image_guidance = image_guidance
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

    def _series(self, losses: Losses) -> dict[str, list[tuple[int, float]]]:
        series: dict[str, list[tuple[int, float]]] = {key: [] for key in CURVES}
        hidden = (*NOT_CURVES, *SCORES, OWN_LIKENESS) if self.page.scorer else NOT_CURVES
        for row in self.metrics.rows:
            for key, value in row.items():
                if isinstance(value, int | float) and key not in hidden and not key.startswith("loss_for_"):
                    series.setdefault(key, []).append((row["step"], value))
        if losses.is_adjusted:
            series[ADJUSTED_LOSS] = losses.by_step()
            if len(series[ADJUSTED_LOSS]) >= len(series["loss"]):  # Not after resuming with another loss.
                del series["loss"]
        return series

    def _hardest(self, losses: Losses) -> list[dict[str, Any]]:
        """List the six images with the highest mean loss."""
        if not self.data.has_images:
            return []
        images = [image for image in losses.by_image() if image.name in self.examples]
        return [
            {
                "name": image.name,
                "loss": image.loss,
                "count": image.count,
                "url": self.thumbnail(image.name),
                "caption": self.examples[image.name].captions[0],
            }
            for image in images[:6]
        ]

    def _facts(self, losses: Losses) -> dict[str, Any]:
        series = self._series(losses)
        lowest = None
        if series["held_out_loss"]:
            step, loss = min(series["held_out_loss"], key=lambda point: point[1])
            lowest = {"step": step, "loss": loss}
        return {
            "total": self.data.total_steps,
            "lowest": lowest,
            "is_adjusted": losses.is_adjusted,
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

    def _guides(self, step: int, saved: Saved | None) -> list[Guide]:
        """Describe the chosen weights, or else the newest that were kept, if there are any."""
        choice = self.page.choice
        newest = step if saved else max(self.run.files.snapshots(), default=0)
        shown = (choice.column.step if choice else None) or newest
        result = result_of_step(self.run.files, shown)
        if result is None:
            return []
        guide = Guide(
            result=result,
            base=self.data.base,
            prompts=self.page.prompts,
            trigger=self.data.trigger,
            label=f"step {shown}",
            is_recommended=choice is not None and choice.is_recommended,
            image_guidance=next(iter(self.image_guidance.values()), None),
        )
        return [guide]

    def _dataset_page(self, losses: Losses, usage: str) -> str:
        nearest = {int(number) for scores in self.page.scores.values() for number in scores.nearest.flatten()}
        examples = self.page.scorer.examples if self.page.scorer else []
        return page_template(Path(__file__).with_name("dataset.html.jinja")).render(
            hardest=self._hardest(losses),
            is_adjusted=losses.is_adjusted,
            dataset=describe(self.data.summary),
            references={number + 1: examples[number].name for number in sorted(nearest)},
            usage=usage,
        )

    def write(
        self, columns: Sequence[Column], step: int, state: str, plan: Mapping[str, object], saved: Saved | None
    ) -> None:
        self.written_at = time.monotonic()
        if not ranks.is_main():
            return
        try:
            losses = Losses(self.metrics.samples)
            facts = self._facts(losses) | {
                "step": step,
                "state": state,
                "plan": plan,
                "settings": self.run.settings.at(step, waits_for_hash=False) if self.run.settings else [],
                "usage": saved.shared_usage if saved else "",
            }
            with self.run.files.writing("summary") as scratch:
                self.page.write(scratch, columns, facts, guides=self._guides(step, saved))
                write_text(scratch / PRIVATE / "dataset.html", self._dataset_page(losses, saved.usage if saved else ""))
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"report.html was not refreshed ({summary(error)})")
