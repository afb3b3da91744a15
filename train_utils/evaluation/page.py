"""report.html: one offline page, on which to compare weights and choose.

People pass it on, so it holds only generated images. It links to the user's photos and captions, in `private/`.
"""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from ..checks.contact_sheet import as_jpeg, data_url, page_template
from ..files import write_text
from ..run.record import REPORT_FILE
from ..sampling.prompts import Prompt
from .charts import chart
from .choice import Choice, choose
from .comparison import Column
from .scorer import Scorer
from .scores import References, Scores

PRIVATE = "private"
THUMBNAIL, LARGE, MOST_COPIES = 256, 768, 8
VARIETY = {"variety": "all", "variety_of_seeds": "between seeds", "variety_of_prompts": "between prompts"}
SCORES = ("likeness", "copying", *VARIETY, "drift")


def _score_charts(scores: Mapping[Column, Scores], references: References, choice: Choice | None) -> list[Any]:
    columns, steps = list(scores), [column.step for column in scores if column.step is not None]
    is_by_step = len(steps) == len(columns) and steps == sorted(set(steps))
    places = dict(zip(columns, steps if is_by_step else range(len(columns)), strict=True))
    means = {places[column]: own.means() for column, own in scores.items()}
    mark = places[choice.column] if choice and choice.is_recommended else None
    alike = None if references.likeness is None else ("training images among themselves", references.likeness)
    plots = {
        "Likeness to the training images": ({"likeness": ""}, alike),
        "Copying: the nearest training image": ({"copying": ""}, ("a copy from here on", references.close)),
        "Variety": (VARIETY, None),
        "Drift of the class prompt": ({"drift": ""}, None),
    }
    charts = []
    for title, (names, level) in plots.items():
        series = {label: [(x, own[key]) for x, own in means.items() if key in own] for key, label in names.items()}
        if series := {label: points for label, points in series.items() if points}:
            charts.append(chart(title, series, level, mark, None if is_by_step else ("first column", "last")))
    return charts


def _without_enlarging(image: Image.Image, side: int) -> int:
    return min(side, max(image.size))


def _link_to_private(destination: Path, name: str, content: bytes) -> str:
    (destination / PRIVATE).mkdir(parents=True, exist_ok=True)
    (destination / PRIVATE / name).write_bytes(content)
    return f"{PRIVATE}/{name}"


def _link_to_given_image(destination: Path, prompt: Prompt, index: int) -> str | None:
    if prompt.given is None:
        return None
    thumbnail = as_jpeg(prompt.given, _without_enlarging(prompt.given, THUMBNAIL))
    return _link_to_private(destination, f"given-p{index}.jpg", thumbnail)


class Page:
    """Thumbnails are in the page, so it works alone. Beside the images, it enlarges them from their files."""

    def __init__(self, folder: Path, prompts: Sequence[Prompt], scorer: Scorer | None) -> None:
        self.folder, self.prompts, self.scorer = folder, prompts, scorer
        self.template = page_template(Path(__file__).with_name("report.html.jinja"))
        self.script = Path(__file__).with_name("report.js").read_text(encoding="utf-8")
        self._thumbnail, self._training_image = cache(self._make_thumbnail), cache(self._make_training_image)
        self.scores: dict[Column, Scores] = {}
        self.choice: Choice | None = None

    def judge(self, columns: Sequence[Column]) -> None:
        """Set `scores` and `choice`."""
        if self.scorer:
            self.scores = self.scorer.score(columns)
            self.choice = choose(self.scores, self.scorer.references)

    def _make_thumbnail(self, path: Path, written_at: int) -> dict[str, Any]:
        with Image.open(path) as image:
            link = quote(path.relative_to(self.folder).as_posix())
            url = data_url(image, _without_enlarging(image, THUMBNAIL))
            return {"url": url, "link": link, "size": image.size}

    def _make_training_image(self, number: int) -> bytes:
        assert self.scorer
        image = self.scorer.image_of(self.scorer.examples[number])
        return as_jpeg(image, _without_enlarging(image, LARGE))

    def _original(self, destination: Path, number: int) -> dict[str, str]:
        url = _link_to_private(destination, f"training-{number + 1}.jpg", self._training_image(number))
        return {"name": f"training image {number + 1}", "url": url}

    def _cell(self, column: Column, index: int, number: int) -> dict[str, Any] | None:
        if not (path := column.images[index][number]).exists():
            return None
        cell = {**self._thumbnail(path, path.stat().st_mtime_ns), "label": column.label, "note": "", "copies": None}
        if self.scorer and (scores := self.scores.get(column)) and not self.prompts[index].is_class:
            likeness, cosine = scores.likeness[index, number].item(), scores.copying[index, number].item()
            nearest = int(scores.nearest[index, number])
            cell["note"] = f"likeness {likeness:.2f}, nearest to training image {nearest + 1} at {cosine:.2f}"
            if cosine >= self.scorer.references.close:
                cell |= {"copies": nearest, "cosine": cosine}
        return cell

    def _rows(self, columns: Sequence[Column], destination: Path) -> list[dict[str, Any]]:
        return [
            {
                "prompt": prompt,
                "given": _link_to_given_image(destination, prompt, index),
                "seeds": {
                    prompt.seed + number: [self._cell(column, index, number) for column in columns]
                    for number in range(len(columns[0].images[index]))
                },
            }
            for index, prompt in enumerate(self.prompts if columns else ())
        ]

    def write(self, destination: Path, columns: Sequence[Column], run: Mapping[str, Any] | None = None) -> None:
        """Into `destination`, which is the page's folder or will move there. `run` is what only a run has to tell."""
        rows = self._rows(columns, destination)
        closest: dict[int, dict[str, Any]] = {}  # By training image.
        copies = [c for row in rows for cells in row["seeds"].values() for c in cells if c and c["copies"] is not None]
        for cell in sorted(copies, key=lambda cell: -cell["cosine"]):
            closest.setdefault(cell["copies"], cell)
        text = self.template.render(
            title=self.folder.resolve().name,
            script=self.script,
            script_hash=base64.b64encode(hashlib.sha256(self.script.encode()).digest()).decode(),
            columns=[(column, self.scores[column].means() if column in self.scores else {}) for column in columns],
            rows=rows,
            choice=self.choice,
            score_charts=self.scorer
            and self.scores
            and _score_charts(self.scores, self.scorer.references, self.choice),
            copies=[
                (cell, number, self._original(destination, number))
                for number, cell in list(closest.items())[:MOST_COPIES]
            ],
            run=run,
        )
        write_text(destination / REPORT_FILE, text)
