"""Which weights to take: the most like the training images, short of copying them, if the scores can tell."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..files import write_text
from ..run.output_folder import CHOICE_FILE
from .comparison import Column
from .scores import LEAST_FOR_A_COPY, References, Scores

FEWEST_IMAGES = 4


@dataclass(frozen=True)
class Choice:
    column: Column
    is_recommended: bool  # Otherwise it is the last, for want of evidence.
    reason: str

    def __str__(self) -> str:
        verdict = "Recommended" if self.is_recommended else "No recommendation over the last"
        return f"{verdict}: {self.column.file} ({self.column.label}). {self.reason}"

    def write(self, folder: Path) -> None:
        column = self.column
        record = {"step": column.step, "file": column.file, "reason": self.reason, "recommended": self.is_recommended}
        strength = {} if column.strength is None else {"strength": column.strength}
        write_text(folder / CHOICE_FILE, json.dumps({**record, **strength}, indent=1) + "\n")


def novelty(scores: Scores, references: References) -> Tensor:
    """1 for a new image. It falls to 0 as one is nearer to a training image, or to another seed's, than is usual."""
    usual = min(0.99, max(LEAST_FOR_A_COPY, references.nearness or 0))
    return ((1 - scores.copying.maximum(scores.repetition)) / (1 - usual)).clamp(0, 1)


def merit(scores: Scores, references: References) -> Tensor:
    """For each image. Likeness counts only up to the training images' own."""
    return (scores.likeness.clamp(max=references.likeness or 1.0) * novelty(scores, references)).flatten()


def beats(first: Tensor, second: Tensor) -> bool:
    """By a one-sided t-test at 97.5%, which pairs the images of one prompt and seed."""
    gains, freedom = first - second, len(first) - 1
    quantile = 1.96 + 2.4 / freedom + 3.8 / freedom**2  # Student's, to within 1%.
    return bool(gains.mean() > quantile * gains.std() / len(gains) ** 0.5)


def _describe(scores: Scores, references: References) -> str:
    repeats = int((novelty(scores, references) < 1).sum())
    return (
        f"likeness {scores.likeness.mean():.2f}, with {repeats} of {scores.likeness.numel()} images unusually near "
        "a training image or another seed's"
    )


def choose(scores: Mapping[Column, Scores], references: References) -> Choice | None:
    """None while there are no kept weights."""
    if not (candidates := [column for column in scores if column.file and not column.is_base]):
        return None
    merits = {column: merit(own, references) for column, own in scores.items()}
    last, top = candidates[-1], max(reversed(candidates), key=lambda column: merits[column].mean().item())
    base, of_last = next((column for column in scores if column.is_base), None), _describe(scores[last], references)
    if (count := len(merits[last])) < FEWEST_IMAGES:
        return Choice(last, False, f"It takes {FEWEST_IMAGES} images to tell a score from noise, and each has {count}.")
    if base and not beats(merits[top], merits[base]):
        likeness = f"{scores[base].likeness.mean():.2f} to {scores[last].likeness.mean():.2f}"
        return Choice(
            last, False, f"None scores above the {base.label} beyond the noise: likeness went from {likeness}."
        )
    if beats(merits[top], merits[last]):
        return Choice(top, True, f"It has {_describe(scores[top], references)}; the last has {of_last}.")
    if top == last and any(beats(merits[last], merits[column]) for column in candidates[:-1]):
        return Choice(last, True, f"The last scores highest: {of_last}.")
    return Choice(last, False, f"The scores set none above the last beyond their noise; it has {of_last}.")
