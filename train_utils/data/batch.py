"""What a script's loss gets."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import TrainingError
from ..models.text import Text, TextEncoders
from ..precision.devices import send
from ..randomness import generator_at

Place = tuple[int | str, ...]
PER_SAMPLE = ("latents", "time_ids", "tokens", "mask", "is_class", "names", "places")


@dataclass
class Batch:
    """The same fields whether the encodings were cached or not. Tensors are on the device, samples first."""

    latents: Tensor  # Sampled and scaled, in fp32.
    time_ids: Tensor  # Integers: original height and width, crop top and left, target height and width.
    tokens: Tensor  # [batch, 2 tokenizers, chunks, 77]
    text: Text | None  # None while the text encoders are being trained.
    mask: Tensor  # Weights for the loss at each latent pixel; all ones without --masked_loss.
    is_class: Tensor  # True for the class pictures of prior preservation.
    pictures: dict[str, Tensor]  # The companions, by key.
    columns: dict[str, list[Any]]  # The dataset's other columns.
    names: list[str]
    places: list[Place]  # Where in the stream each sample stands. Its randomness follows from this.
    share: float = 1.0  # What each sample's loss counts in its optimizer step; 0 if the batch only keeps ranks in step.
    is_last: bool = True  # The last batch of its optimizer step on this rank.

    def __len__(self) -> int:
        return len(self.names)

    def part(self, rows: slice) -> "Batch":
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in PER_SAMPLE},
            text=None if self.text is None else Text(*(part[rows] for part in self.text)),
            pictures={key: picture[rows] for key, picture in self.pictures.items()},
            columns={name: values[rows] for name, values in self.columns.items()},
        )

    def encoded_text(self, trained_encoders: TextEncoders | None = None) -> Text:
        if self.text is not None:
            return self.text
        assert trained_encoders is not None, "TrainingData was told that the model encodes the text itself"
        return trained_encoders(self.tokens)

    def uniform(self, purpose: str) -> Tensor:
        """One number from [0, 1) for each sample. Another `purpose` gives independent numbers."""
        draws = [torch.rand((), generator=generator_at(*place, purpose)) for place in self.places]
        return send(torch.stack(draws), self.latents.device)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        draws = [torch.randn(shape, generator=generator_at(*place, purpose)) for place in self.places]
        return send(torch.stack(draws), self.latents.device)

    def noise(self, offset: float = 0.0) -> Tensor:
        """Shaped as the latents. `offset` adds noise that is constant over each channel, which frees the brightness."""
        noise = self.normal("noise", *self.latents.shape[1:])
        return noise + offset * self.normal("offset", self.latents.shape[1], 1, 1) if offset else noise

    def numbers(self, column: str) -> Tensor:
        """A column of numbers, or of equally long lists of them, as an fp32 tensor."""
        if column not in self.columns:
            raise TrainingError(
                f"the dataset has no column {column!r}; its extra columns are: {', '.join(self.columns)}"
            )
        try:
            values = [float(value) if isinstance(value, str) else value for value in self.columns[column]]
            return send(torch.tensor(values, dtype=torch.float32), self.latents.device)
        except (TypeError, ValueError) as error:
            raise TrainingError(f"column {column!r} is not numeric for {', '.join(self.names)}: {error}") from error
