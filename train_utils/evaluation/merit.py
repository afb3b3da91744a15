"""One number for each image, and how two sets of weights are compared by it."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from .comparison import Column
from .scores import LEAST_FOR_A_COPY, References, Scores

LEAST_GAIN = 0.02  # A smaller one cannot be seen in the images, however steady it is.
PLAIN_GAIN = 0.15  # A larger one can, even if only some of the prompts show it.


def novelty(scores: Scores, references: References) -> Tensor:
    """Score each image from 1 (new) to 0 (the same as a training image, or as another seed's image).

    novelty = (1 - closest) / (1 - usual), clamped to [0, 1]. `closest` is the image's highest cosine with any of those
    images. `usual` is the cosine between a typical training image and its nearest neighbour, clamped to [0.9, 0.99].
    """
    closest = scores.copying.maximum(scores.repetition)
    usual = min(0.99, max(LEAST_FOR_A_COPY, references.nearness or 0))
    return ((1 - closest) / (1 - usual)).clamp(0, 1)


def merit(scores: Scores, references: References) -> Tensor:
    """Score each image by likeness * prompt following * novelty, so that failing in one is failing in all.

    Likeness is capped at that of the training images to each other.
    """
    likeness = scores.likeness.clamp(max=references.likeness or 1.0)
    return likeness * scores.following.nan_to_num(1.0) * novelty(scores, references)


def _standard_error(gains: Tensor) -> float:
    return gains.std().item() / gains.numel() ** 0.5


def is_clear(gains: Tensor) -> bool:
    """Whether gains on the same prompts and seeds are more than chance: large, or passing a t-test at 97.5%."""
    degrees_of_freedom = gains.numel() - 1
    if degrees_of_freedom < 1:
        return False
    t_quantile = 1.96 + 2.4 / degrees_of_freedom + 3.8 / degrees_of_freedom**2  # Student's, to within 1%.
    needed = min(PLAIN_GAIN, max(LEAST_GAIN, t_quantile * _standard_error(gains)))
    return gains.mean().item() > needed


class Ranking:
    """Compares scored columns, two at a time and on the seeds that both have."""

    def __init__(self, scores: Mapping[Column, Scores], references: References) -> None:
        self.scores = scores
        self.references = references
        self.base = next((column for column in scores if column.is_base), None)
        self.candidates = [column for column in scores if column.file and not column.is_base]

    def _paired(self, first: Column, second: Column) -> tuple[Scores, Scores]:
        seeds = min(self.scores[first].seeds, self.scores[second].seeds)
        return self.scores[first].first(seeds), self.scores[second].first(seeds)

    def gains(self, column: Column, over: Column) -> Tensor:
        own, other = self._paired(column, over)
        return merit(own, self.references) - merit(other, self.references)

    def beats(self, column: Column, other: Column) -> bool:
        return is_clear(self.gains(column, over=other))

    def follows_better(self, column: Column, other: Column) -> bool:
        """Only some prompts may show this, and the others would dilute it in the merit."""
        own, others = self._paired(column, other)
        gains = own.following - others.following
        return is_clear(gains[~gains.isnan()])

    def trails(self, column: Column, other: Column) -> bool:
        """Whether more images are unlikely to put `column` ahead: it is behind by over a standard error."""
        gains = self.gains(column, over=other)
        return gains.mean().item() < -_standard_error(gains)

    def has_learnt(self, column: Column) -> bool:
        """Whether its subject is clearly more like the photos' than the base model's is. Without that model, True."""
        if self.base is None:
            return True
        own, untrained = self._paired(column, self.base)
        return is_clear(own.likeness - untrained.likeness)

    def leader(self, among: Sequence[Column] | None = None) -> Column | None:
        """Go through the candidates in order, and keep the better of each two. The later one wins a tie."""
        leader = None
        for column in self.candidates if among is None else among:
            if leader is None or self.gains(column, over=leader).mean() >= 0:
                leader = column
        return leader
