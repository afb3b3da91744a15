"""Which weights to take: the most like the training images, short of copying them, if the scores can tell."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..console import counted
from ..files import write_text
from ..run.record import CHOICE_FILE
from .comparison import Column
from .scores import LEAST_FOR_A_COPY, References, Scores

FEWEST_IMAGES = 4


@dataclass(frozen=True)
class Choice:
    column: Column
    is_recommended: bool  # Otherwise it is the last, for want of evidence.
    reason: str

    def sentence(self, file: str | None) -> str:
        """With the weights called `file`."""
        if self.is_recommended:
            return f"Recommended: {file} ({self.column.label}). {self.reason}"
        return (
            f"{self.reason} Until you have compared the images yourself, take the last: {file} ({self.column.label})."
        )

    def __str__(self) -> str:
        return self.sentence(self.column.file)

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
        reason = (
            f"The scores cannot choose from {counted(count, 'image')} for each set of weights; it takes "
            f"{FEWEST_IMAGES}, so ask for more images or prompts."
        )
        return Choice(last, False, reason)
    if base and not beats(merits[top], merits[base]):
        before, after = scores[base].likeness.mean(), scores[last].likeness.mean()
        reason = (
            f"The images are not clearly more like yours than those of the {base.label}: likeness went from "
            f"{before:.2f} to {after:.2f}. If they do not show your subject, train for longer or at a higher rate."
        )
        return Choice(last, False, reason)
    if beats(merits[top], merits[last]):
        return Choice(top, True, f"It has {_describe(scores[top], references)}; the last has {of_last}.")
    if top == last and any(beats(merits[last], merits[column]) for column in candidates[:-1]):
        return Choice(last, True, f"The last scores highest: {of_last}.")
    return Choice(last, False, f"The scores are too close to name a best one; the last has {of_last}.")
