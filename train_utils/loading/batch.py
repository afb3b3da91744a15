"""What a script's loss gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import TrainingError
from ..models.text import Text, TextEncoders
from ..precision.devices import send
from ..randomness import generator_at
from .columns import as_numbers

Place = tuple[int | str, ...]
PER_SAMPLE = ("latents", "time_ids", "tokens", "mask", "is_class", "names", "places")
IMAGE_FIELDS = {"pixels": "pixels", "latents": "paired_latents", "vae_mode": "vae_modes"}  # By form.


def _uniform(generator: torch.Generator) -> Tensor:
    return torch.rand((), generator=generator)


class Images(dict[str, Tensor]):
    """One form of a batch's images, by key."""

    def __missing__(self, key: str) -> Tensor:
        how = "TrainingData(pixels=True)" if key == "image" else "a PairedImage with that key, in its `forms`"
        raise TrainingError(
            f"the batch does not hold {key!r} in this form; ask for it with {how}. In validation, a batch holds only "
            "the images of `for_validation` or of a ValidationInput"
        )

    @classmethod
    def fields_for(cls, forms: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
        """Regroup `forms[key][form]` as a batch's image fields, `fields[name][key]`."""
        fields = {}
        for form, name in IMAGE_FIELDS.items():
            fields[name] = cls({key: by_form[form] for key, by_form in forms.items() if form in by_form})
        return fields


def _no_other_prompts(_: Sequence[str]) -> dict[str, Any]:
    raise TrainingError("batch.prompted is for the loss; in validation, a batch holds only its own prompts")


@dataclass
class Batch:
    """Samples of one bucket, on the device. The fields are the same whether the encodings were cached or not."""

    latents: Tensor  # Sampled and scaled, in fp32.
    time_ids: Tensor  # Integers: original height and width, crop top and left, target height and width.
    tokens: Tensor  # [batch, 2 tokenizers, chunks, 77]
    text: Text | None  # None while the text encoders are being trained.
    mask: Tensor  # Weights for the loss at each latent pixel; all ones without masks or a subset's loss_weight.
    is_class: Tensor  # True for the class images of prior preservation.
    pixels: dict[str, Tensor]  # RGB from 0 to 1, by the key of a `PairedImage`, or "image".
    paired_latents: dict[str, Tensor]  # Sampled and scaled, as `latents`.
    vae_modes: dict[str, Tensor]  # Neither sampled nor scaled.
    columns: dict[str, list[Any]]  # The dataset's other columns.
    names: list[str]
    places: list[Place]  # Where in the stream each sample stands. Its randomness follows from this.
    share: float = 1.0  # What each sample's loss counts in its optimizer step; 0 if the batch only keeps ranks in step.
    is_last: bool = True  # The last batch of its optimizer step on this rank.
    check_column: Callable[[str], None] = lambda _: None  # Over the whole dataset.
    metrics: dict[str, Tensor] = field(default_factory=dict)  # What `log` was given.
    fields_for_prompts: Callable[[Sequence[str]], dict[str, Any]] = _no_other_prompts

    def __len__(self) -> int:
        return len(self.names)

    def part(self, rows: slice) -> "Batch":
        sliced = {name: getattr(self, name)[rows] for name in PER_SAMPLE}
        for name in IMAGE_FIELDS.values():
            sliced[name] = Images({key: images[rows] for key, images in getattr(self, name).items()})
        text = None if self.text is None else Text(*(part[rows] for part in self.text))
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, **sliced, text=text, columns=columns)

    def encoded_text(self, trained_encoders: TextEncoders | None = None) -> Text:
        """Return the text embeddings: cached, or from `trained_encoders` if the data was told that they are trained."""
        if self.text is not None:
            blocks_gradients = torch.is_grad_enabled() and not self.text.states.requires_grad
            if blocks_gradients and trained_encoders and any(p.requires_grad for p in trained_encoders.parameters()):
                raise TrainingError("the text encoders are trainable, so TrainingData needs trains_text=True")
            return self.text
        if trained_encoders is None:
            raise TrainingError("TrainingData has trains_text=True, so pass the text encoders to batch.encoded_text")
        return trained_encoders(self.tokens)

    def prompted(self, prompts: str | Sequence[str]) -> "Batch":
        """The same samples under one of the data's `other_prompts`, or under one each."""
        if isinstance(prompts, str):
            prompts = [prompts] * len(self)
        if len(prompts) != len(self):
            raise TrainingError(f"batch.prompted got {len(prompts)} prompts for {len(self)} samples")
        return replace(self, **self.fields_for_prompts(prompts))

    def random(self, purpose: str, make: Callable[[torch.Generator], Tensor]) -> Tensor:
        """What `make` returns on the host for each sample's generator, stacked on the device."""
        return send(torch.stack([make(generator_at(*place, purpose)) for place in self.places]), self.latents.device)

    def uniform(self, purpose: str) -> Tensor:
        """One number from [0, 1) for each sample. Another `purpose` gives independent numbers."""
        return self.random(purpose, _uniform)

    def uniform_on_host(self, purpose: str) -> list[float]:
        """The numbers of `uniform`, drawn again, so that nothing waits for the device."""
        return [_uniform(generator_at(*place, purpose)).item() for place in self.places]

    def normal(self, purpose: str, *shape: int) -> Tensor:
        return self.random(purpose, lambda generator: torch.randn(shape, generator=generator))

    def noise(self, offset: float = 0.0) -> Tensor:
        """Return Gaussian noise in the latents' shape.

        `offset` adds noise that is constant over each channel, which lets the model learn the overall brightness.
        """
        noise = self.normal("noise", *self.latents.shape[1:])
        if offset:
            channels = self.latents.shape[1]
            noise = noise + offset * self.normal("offset", channels, 1, 1)
        return noise

    def numbers(self, column: str) -> Tensor:
        """A column of numbers, or of equally long lists of them, in fp32. The first call checks every row of it."""
        self.check_column(column)
        values = [as_numbers(value) for value in self.columns[column]]
        if any(value is None for value in values):
            raise TrainingError(f"column {column!r} is not numeric for {', '.join(self.names)}: {self.columns[column]}")
        return send(torch.from_numpy(np.array(values, dtype=np.float32)), self.latents.device)

    def log(self, **values: Tensor | float) -> None:
        """Log extra metrics, each one value for every sample or their mean. The step's mean goes beside its loss."""
        for name, value in values.items():
            tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
            self.metrics[name] = self.per_sample(send(tensor.float(), self.latents.device), f"the metric {name!r}")

    def per_sample(self, values: Tensor, what: str) -> Tensor:
        if values.shape not in ((), (1,), (len(self),)):
            raise TrainingError(
                f"{what} must have one value for each of the batch's {len(self)} samples, or be their mean; its shape "
                f"is {list(values.shape)}"
            )
        return values.expand(len(self))
