"""Likeness, prompt following, copying, variety and drift, from cosines between unit embeddings."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# Between photos of one subject the cosine reached 0.86; altered copies of a photo mostly lay above 0.9.
LEAST_FOR_A_COPY = 0.9
LEAST_GAP = 0.025  # In SigLIP's cosines. Another subject in the same place moved them by up to 0.02.
FULL_MARKS = 0.75  # Of the gap. A new subject moves the cosine a little, even where the prompt is followed.


class Embeddings(NamedTuple):
    """DINOv2's two views of some images. The last axis is the embedding's."""

    whole: Tensor
    subject: Tensor


def _between_others(embeddings: Tensor) -> Tensor:
    """Compute each embedding's cosines with the others: [..., n, width] to [..., n, n - 1]."""
    count = embeddings.shape[-2]
    cosines = embeddings @ embeddings.mT
    off_diagonal = ~torch.eye(count, dtype=torch.bool)
    return cosines[..., off_diagonal].unflatten(-1, (count, count - 1))


def _variety(embeddings: Tensor) -> float | None:
    """variety = 1 - the mean cosine between two different images. None with fewer than two."""
    if embeddings.shape[-2] < 2:
        return None
    return 1 - _between_others(embeddings).mean().item()


def drift(now: Tensor, before: Tensor) -> float:
    """drift = 1 - the mean cosine between the class prompt's images and the base model's of the same seeds."""
    return max(0.0, 1 - (now * before).sum(dim=-1).mean().item())


def prompt_following(fits: Tensor, untrained: Tensor, photos: Tensor) -> Tensor:
    """Place each image between 0 (it fits its prompt as the training images do) and 1 (as the untrained model's do).

    `fits` are SigLIP's cosines of each image with its prompt, [prompts, seeds], and the others have the mean for each
    prompt. A prompt gets NaN if the training images fit it about as well, since ignoring it would then not show.
    """
    gaps = (untrained - photos)[:, None]
    following = (fits - photos[:, None]) / (FULL_MARKS * gaps)
    return following.clamp(0, 1).where(gaps >= LEAST_GAP, torch.nan)


@dataclass(frozen=True)
class References:
    """The training images, and how alike they are among themselves. A single one has no such measure."""

    embeddings: Embeddings

    @cached_property
    def likeness(self) -> float | None:
        """The mean cosine between the subjects of two different training images."""
        variety = _variety(self.embeddings.subject)
        return None if variety is None else 1 - variety

    @cached_property
    def nearness(self) -> float | None:
        """The cosine between a whole training image and its nearest neighbour; the median over the images."""
        if self.likeness is None:
            return None
        return _between_others(self.embeddings.whole).amax(dim=-1).median().item()

    @property
    def close(self) -> float:
        """The cosine from which an image counts as a copy: max(0.9, (1 + nearness) / 2)."""
        return max(LEAST_FOR_A_COPY, (1 + (self.nearness or 0)) / 2)


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The scores of one set of weights. The tensors have a value for each image: [prompts, seeds]."""

    likeness: Tensor  # Its subject's mean cosine with the training images' subjects.
    following: Tensor  # See `prompt_following`.
    copying: Tensor  # Its cosine with the nearest training image.
    nearest: Tensor  # That training image's index.
    between_seeds: Tensor  # Its cosine with each seed's image of the same prompt, and 0 with itself.
    variety: dict[str, float | None]  # Over all images, between one prompt's seeds, and between one seed's prompts.
    drift: float | None = None

    @classmethod
    def of(
        cls, images: Embeddings, references: References, following: Tensor | None = None, drift: float | None = None
    ) -> "Scores":
        """Score `images`, whose embeddings have the shape [prompts, seeds, width]."""
        whole = images.whole
        copying, nearest = (whole @ references.embeddings.whole.T).max(dim=-1)
        return cls(
            likeness=(images.subject @ references.embeddings.subject.T).mean(dim=-1),
            following=torch.full_like(copying, torch.nan) if following is None else following,
            copying=copying,
            nearest=nearest,
            between_seeds=(whole @ whole.mT) * (1 - torch.eye(whole.shape[1])),
            variety={
                "variety": _variety(whole.flatten(0, 1)),
                "variety_of_seeds": _variety(whole),
                "variety_of_prompts": _variety(whole.transpose(0, 1)),
            },
            drift=drift,
        )

    @property
    def seeds(self) -> int:
        return self.likeness.shape[1]

    @property
    def repetition(self) -> Tensor:
        """Each image's cosine with the nearest image from another seed."""
        return self.between_seeds.amax(dim=-1)

    def first(self, seeds: int) -> "Scores":
        """The images' scores if only this many seeds had been sampled."""
        return replace(
            self,
            likeness=self.likeness[:, :seeds],
            following=self.following[:, :seeds],
            copying=self.copying[:, :seeds],
            nearest=self.nearest[:, :seeds],
            between_seeds=self.between_seeds[:, :seeds, :seeds],
        )

    def __str__(self) -> str:
        main_scores = {name: value for name, value in self.means().items() if not name.startswith("variety_of_")}
        return ", ".join(f"{name.replace('_', ' ')} {value:.2f}" for name, value in main_scores.items())

    def means(self) -> dict[str, float]:
        following = self.following.nanmean()
        values = {
            "likeness": self.likeness.mean().item(),
            "prompt_following": None if following.isnan() else following.item(),
            "copying": self.copying.mean().item(),
            **self.variety,
            "drift": self.drift,
        }
        return {name: round(value, 4) for name, value in values.items() if value is not None}
