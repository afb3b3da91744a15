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
from .merit import Ranking
from .scorer import Scorer
from .scores import References, Scores

PRIVATE = "private"
THUMBNAIL = 256  # Pixels on the longer side.
LARGE = 768
MOST_COPIES = 8
VARIETY = {"variety": "all", "variety_of_seeds": "between seeds", "variety_of_prompts": "between prompts"}
SCORES = ("likeness", "prompt_following", "copying", *VARIETY, "drift")


def _score_charts(scores: Mapping[Column, Scores], references: References, choice: Choice | None) -> list[Any]:
    """Chart each score against the step, or against the column's number if the columns are not rising steps."""
    columns = list(scores)
    steps = [column.step for column in columns if column.step is not None]
    is_by_step = len(steps) == len(columns) and steps == sorted(set(steps))
    xs = steps if is_by_step else range(len(columns))
    ends = None if is_by_step else ("first column", "last")
    x_of = dict(zip(columns, xs, strict=True))
    means_at = {x_of[column]: scores[column].means() for column in columns}
    mark = x_of[choice.column] if choice and choice.is_recommended else None
    alike = None if references.likeness is None else ("training images among themselves", references.likeness)
    # By title: each score's label, and the level to compare with.
    plots = {
        "Likeness of the subject": ({"likeness": ""}, alike),
        "Prompt following": ({"prompt_following": ""}, ("as well as before training", 1.0)),
        "Copying: the nearest training image": ({"copying": ""}, ("a copy from here on", references.close)),
        "Variety": (VARIETY, None),
    }
    charts = []
    for title, (labels, level) in plots.items():
        series = {}
        for key, label in labels.items():
            points = [(x, means[key]) for x, means in means_at.items() if key in means]
            if points:
                series[label] = points
        if series:
            charts.append(chart(title, series, level, mark, ends))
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


def _closest_copies(rows: Sequence[Mapping[str, Any]]) -> dict[int, dict[str, Any]]:
    """Find the cell that is the closest copy of each training image that was copied, closest first."""
    copies = []
    for row in rows:
        for cells in row["seeds"].values():
            copies += [cell for cell in cells if cell and cell["copies"] is not None]
    closest: dict[int, dict[str, Any]] = {}
    for cell in sorted(copies, key=lambda cell: -cell["cosine"]):
        closest.setdefault(cell["copies"], cell)
    return closest


class Page:
    """Writes report.html. It embeds its thumbnails, so it works alone; beside the image files, it can enlarge them."""

    def __init__(self, folder: Path, prompts: Sequence[Prompt], scorer: Scorer | None) -> None:
        self.folder = folder
        self.prompts = prompts
        self.scorer = scorer
        self.template = page_template(Path(__file__).with_name("report.html.jinja"))
        self.script = Path(__file__).with_name("report.js").read_text(encoding="utf-8")
        self._thumbnail = cache(self._make_thumbnail)
        self._training_image = cache(self._make_training_image)
        self.scores: dict[Column, Scores] = {}
        self.choice: Choice | None = None

    def judge(self, columns: Sequence[Column]) -> None:
        """Set `scores` and `choice`."""
        if self.scorer:
            self.scores = self.scorer.score(columns)
            self.choice = choose(self.ranking)

    @property
    def ranking(self) -> Ranking:
        """Compare the columns by the scores of the last `judge`. The page must have a scorer."""
        assert self.scorer
        return Ranking(self.scores, self.scorer.references)

    def _make_thumbnail(self, path: Path, written_at: int, side: int = THUMBNAIL) -> dict[str, Any]:
        """Embed a small copy of an image. `written_at` is only part of the cache's key."""
        with Image.open(path) as image:
            link = quote(path.relative_to(self.folder).as_posix())
            url = data_url(image, _without_enlarging(image, side))
            return {"url": url, "link": link, "size": image.size}

    def _make_training_image(self, number: int) -> bytes:
        assert self.scorer
        image = self.scorer.image_of(self.scorer.examples[number])
        return as_jpeg(image, _without_enlarging(image, LARGE))

    def _original(self, destination: Path, number: int) -> dict[str, str]:
        url = _link_to_private(destination, f"training-{number + 1}.jpg", self._training_image(number))
        return {"name": f"training image {number + 1}", "url": url}

    def _cell(self, column: Column, index: int, number: int) -> dict[str, Any] | None:
        """Describe image `number` of prompt `index` for the template, or return None if its file is missing."""
        path = column.images[index][number]
        if not path.exists():
            return None
        cell = {**self._thumbnail(path, path.stat().st_mtime_ns), "label": column.label, "note": "", "copies": None}
        scores = self.scores.get(column)
        if self.scorer and scores and index in self.scorer.scored and number < scores.seeds:
            place = self.scorer.scored.index(index), number
            cosine = scores.copying[place].item()
            nearest = int(scores.nearest[place])
            notes = [f"likeness {scores.likeness[place]:.2f}"]
            if not scores.following[place].isnan():
                notes.append(f"prompt following {scores.following[place]:.2f}")
            cell["note"] = ", ".join([*notes, f"nearest to training image {nearest + 1} at {cosine:.2f}"])
            if cosine >= self.scorer.references.close:
                cell |= {"copies": nearest, "cosine": cosine}
        return cell

    def _has_prompt_following(self, index: int) -> bool:
        if not (self.scorer and self.scores and index in self.scorer.scored):
            return False
        scores = next(iter(self.scores.values()))
        return not scores.following[self.scorer.scored.index(index), 0].isnan()

    def _rows(self, columns: Sequence[Column], destination: Path) -> list[dict[str, Any]]:
        if not columns:
            return []
        rows = []
        for index, prompt in enumerate(self.prompts):
            given = _link_to_given_image(destination, prompt, index)
            cells_by_seed = {}
            for number in range(len(columns[0].images[index])):
                cells_by_seed[prompt.seed + number] = [self._cell(column, index, number) for column in columns]
            as_read = self.scorer.as_read(index) if self.scorer else None
            row = {"prompt": prompt, "given": given, "seeds": cells_by_seed, "as_read": as_read}
            rows.append(row | {"is_telling": self._has_prompt_following(index)})
        return rows

    def _full_images(self) -> list[dict[str, Any]]:
        """Describe the chosen weights' images that are no drafts."""
        if not (self.choice and self.choice.column.full_images):
            return []
        images = []
        for prompt, paths in zip(self.prompts, self.choice.column.full_images, strict=True):
            for number, path in enumerate(paths):
                if path.exists():
                    thumbnail = self._thumbnail(path, path.stat().st_mtime_ns, LARGE)
                    images.append({**thumbnail, "prompt": prompt, "seed": prompt.seed + number})
        return images

    def write(
        self, destination: Path, columns: Sequence[Column], run: Mapping[str, Any] | None = None, **sections: object
    ) -> None:
        """Write the page into `destination`, which is the page's folder or will move there.

        `run` has the facts that only a training run has, such as its curves. `sections` go to the included templates.
        """
        rows = self._rows(columns, destination)
        means = {column: scores.means() for column, scores in self.scores.items()}
        score_charts = []
        if self.scorer and self.scores:
            score_charts = _score_charts(self.scores, self.scorer.references, self.choice)
        closest = list(_closest_copies(rows).items())[:MOST_COPIES]
        copies = [(cell, number, self._original(destination, number)) for number, cell in closest]
        text = self.template.render(
            title=self.folder.resolve().name,
            script=self.script,
            script_hash=base64.b64encode(hashlib.sha256(self.script.encode()).digest()).decode(),
            columns=[(column, means.get(column, {})) for column in columns],
            rows=rows,
            choice=self.choice,
            full_images=self._full_images(),
            score_charts=score_charts,
            copies=copies,
            run=run,
            **sections,
        )
        write_text(destination / REPORT_FILE, text)
