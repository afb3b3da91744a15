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
        """Word the choice for the user, calling the weights `file`."""
        if self.is_recommended:
            return f"Recommended: {file} ({self.column.label}). {self.reason}"
        return (
            f"{self.reason} Until you have compared the images yourself, take the last: {file} ({self.column.label})."
        )

    def __str__(self) -> str:
        return self.sentence(self.column.file)

    def write(self, folder: Path) -> None:
        column = self.column
        record: dict[str, object] = {
            "step": column.step,
            "file": column.file,
            "reason": self.reason,
            "recommended": self.is_recommended,
        }
        if column.strength is not None:
            record["strength"] = column.strength
        write_text(folder / CHOICE_FILE, json.dumps(record, indent=1) + "\n")


def novelty(scores: Scores, references: References) -> Tensor:
    """Score each image from 1 (new) to 0 (the same as a training image, or as another seed's image).

    novelty = (1 - closest) / (1 - usual), clamped to [0, 1]. `closest` is the image's highest cosine with any of those
    images. `usual` is the cosine between a typical training image and its nearest neighbour, clamped to [0.9, 0.99].
    """
    closest = scores.copying.maximum(scores.repetition)
    usual = min(0.99, max(LEAST_FOR_A_COPY, references.nearness or 0))
    return ((1 - closest) / (1 - usual)).clamp(0, 1)


def merit(scores: Scores, references: References) -> Tensor:
    """Score each image by likeness * novelty. Likeness is capped at that of the training images to each other."""
    likeness = scores.likeness.clamp(max=references.likeness or 1.0)
    return (likeness * novelty(scores, references)).flatten()


def beats(first: Tensor, second: Tensor) -> bool:
    """Whether `first` is higher by a one-sided t-test at 97.5%, which pairs the images of one prompt and seed."""
    gains = first - second
    degrees_of_freedom = len(first) - 1
    t_quantile = 1.96 + 2.4 / degrees_of_freedom + 3.8 / degrees_of_freedom**2  # Student's, to within 1%.
    return bool(gains.mean() > t_quantile * gains.std() / len(gains) ** 0.5)


def _describe(scores: Scores, references: References) -> str:
    repeats = int((novelty(scores, references) < 1).sum())
    return (
        f"likeness {scores.likeness.mean():.2f}, with {repeats} of {scores.likeness.numel()} images unusually near "
        "a training image or another seed's"
    )


def choose(scores: Mapping[Column, Scores], references: References) -> Choice | None:
    """Choose among the weights that were kept, or return None if there are none yet."""
    candidates = [column for column in scores if column.file and not column.is_base]
    if not candidates:
        return None
    merits = {column: merit(scores[column], references) for column in scores}
    last = candidates[-1]
    top = max(reversed(candidates), key=lambda column: merits[column].mean().item())  # The later one wins a tie.
    base = next((column for column in scores if column.is_base), None)
    of_last = _describe(scores[last], references)

    image_count = len(merits[last])
    if image_count < FEWEST_IMAGES:
        reason = (
            f"The scores cannot choose from {counted(image_count, 'image')} for each set of weights; it takes "
            f"{FEWEST_IMAGES}, so ask for more images or prompts."
        )
        return Choice(last, False, reason)
    if base and not beats(merits[top], merits[base]):
        before = scores[base].likeness.mean()
        after = scores[last].likeness.mean()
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
