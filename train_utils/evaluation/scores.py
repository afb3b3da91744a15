"""Likeness, copying, variety and drift, as cosines between unit embeddings of images."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

# Between photos of one subject the cosine reached 0.86; altered copies of a photo mostly lay above 0.9.
LEAST_FOR_A_COPY = 0.9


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


@dataclass(frozen=True)
class References:
    """The training images, and how alike they are among themselves. A single one has no such measure."""

    embeddings: Tensor

    @cached_property
    def likeness(self) -> float | None:
        """The mean cosine between two different training images."""
        variety = _variety(self.embeddings)
        return None if variety is None else 1 - variety

    @cached_property
    def nearness(self) -> float | None:
        """The cosine between a training image and its nearest neighbour; the median over the images."""
        if self.likeness is None:
            return None
        return _between_others(self.embeddings).amax(dim=-1).median().item()

    @property
    def close(self) -> float:
        """The cosine from which an image counts as a copy: max(0.9, (1 + nearness) / 2)."""
        return max(LEAST_FOR_A_COPY, (1 + (self.nearness or 0)) / 2)


@dataclass(frozen=True)
class Scores:
    """The scores of one set of weights. The tensors have a value for each image: [prompts, seeds]."""

    likeness: Tensor  # The mean cosine with the training images.
    copying: Tensor  # The cosine with the nearest training image.
    nearest: Tensor  # That training image's index.
    repetition: Tensor  # The cosine with the nearest image from another seed.
    variety: dict[str, float | None]  # Over all images, between one prompt's seeds, and between one seed's prompts.
    drift: float | None  # 1 - the mean cosine between the class prompt's images and the base model's of the same seeds.

    @classmethod
    def of(cls, images: Tensor, references: References, classes: tuple[Tensor, Tensor] | None = None) -> "Scores":
        """Score the embeddings `images`, of shape [prompts, seeds, width].

        `classes` are the embeddings of the class prompt's images, from these weights and from the base model.
        """
        cosines = images @ references.embeddings.T
        copying, nearest = cosines.max(dim=-1)
        repetition = F.pad(_between_others(images), (0, 1)).amax(dim=-1)  # With one seed, it is that padding's 0.
        variety = {
            "variety": _variety(images.flatten(0, 1)),
            "variety_of_seeds": _variety(images),
            "variety_of_prompts": _variety(images.transpose(0, 1)),
        }
        drift = None
        if classes:
            now, before = classes
            drift = max(0.0, 1 - (now * before).sum(dim=-1).mean().item())
        return cls(cosines.mean(dim=-1), copying, nearest, repetition, variety, drift)

    def __str__(self) -> str:
        main_scores = {name: value for name, value in self.means().items() if not name.startswith("variety_of_")}
        return ", ".join(f"{name} {value:.2f}" for name, value in main_scores.items())

    def means(self) -> dict[str, float]:
        values = {
            "likeness": self.likeness.mean().item(),
            "copying": self.copying.mean().item(),
            **self.variety,
            "drift": self.drift,
        }
        return {name: round(value, 4) for name, value in values.items() if value is not None}
