"""Likeness, copying, variety and drift, as cosines between unit embeddings of images."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

# Between photos of one subject the cosine reached 0.86; altered copies of a photo mostly lay above 0.9.
LEAST_FOR_A_COPY = 0.9


def _between_others(embeddings: Tensor) -> Tensor:
    """[..., n, width] to [..., n, n - 1]: each one's cosines with the others."""
    count = embeddings.shape[-2]
    cosines = embeddings @ embeddings.mT
    return cosines[..., ~torch.eye(count, dtype=torch.bool)].unflatten(-1, (count, count - 1))


def _variety(embeddings: Tensor) -> float | None:
    return 1 - _between_others(embeddings).mean().item() if embeddings.shape[-2] > 1 else None


@dataclass(frozen=True)
class References:
    """The training images, and how alike they are among themselves. A single one has no such measure."""

    embeddings: Tensor

    @cached_property
    def likeness(self) -> float | None:
        variety = _variety(self.embeddings)
        return None if variety is None else 1 - variety

    @cached_property
    def nearness(self) -> float | None:
        """How near each typically is to its nearest other."""
        return None if self.likeness is None else _between_others(self.embeddings).amax(dim=-1).median().item()

    @property
    def close(self) -> float:
        """From this cosine on, an image counts as a copy: halfway from that nearness to being the same."""
        return max(LEAST_FOR_A_COPY, (1 + (self.nearness or 0)) / 2)


@dataclass(frozen=True)
class Scores:
    """Of one set of weights. The tensors have a value for each image, by prompt and seed."""

    likeness: Tensor  # The mean cosine with the training images.
    copying: Tensor  # The cosine with the nearest of them,
    nearest: Tensor  # and its number.
    repetition: Tensor  # The cosine with the nearest image from another seed.
    variety: dict[str, float | None]
    drift: float | None

    @classmethod
    def of(cls, images: Tensor, references: References, classes: tuple[Tensor, Tensor] | None = None) -> "Scores":
        """`images` is [prompts, seeds, width]. `classes` are the class prompt's, from these and the base's weights."""
        cosines = images @ references.embeddings.T
        groups = {"variety": images.flatten(0, 1), "variety_of_seeds": images}
        groups["variety_of_prompts"] = images.transpose(0, 1)
        variety = {name: _variety(group) for name, group in groups.items()}
        drift = max(0.0, 1 - (classes[0] * classes[1]).sum(dim=-1).mean().item()) if classes else None
        repetition = F.pad(_between_others(images), (0, 1)).amax(dim=-1)  # With one seed, it is that padding's 0.
        copying, nearest = cosines.max(dim=-1)
        return cls(cosines.mean(dim=-1), copying, nearest, repetition, variety, drift)

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.2f}" for name, value in self.means().items() if "_" not in name)

    def means(self) -> dict[str, float]:
        values = {"likeness": self.likeness.mean().item(), "copying": self.copying.mean().item()}
        all_values = {**values, **self.variety, "drift": self.drift}
        return {name: round(value, 4) for name, value in all_values.items() if value is not None}
