"""Text-to-image through a script's own `Denoiser`, so that no kind of conditioning needs a pipeline of its own."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..batches import Batch, TrainingData
from ..batches.batch import Images
from ..batches.validation_inputs import Prompt
from ..models.pretrained import BaseModel
from ..models.text import Text, TextEncoders
from ..precision.fallback import first_that_fits

Denoiser = Callable[[Tensor, Tensor, Batch], Tensor]


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    seed: int
    validation_inference_steps: int
    validation_guidance_scale: float


def guidance_batch(
    base: BaseModel, prompt: Prompt, text: Text, empty: Text, seed: int, guided: Sequence[str] = (), copies: int = 1
) -> Batch:
    """`copies` rows for each term of guidance: the prompt, no prompt, and then without each guided image too."""
    device, stride, (width, height) = base.device, base.latent_stride, prompt.size
    rows, chunks = copies * (2 + len(guided)), math.ceil(text.states.shape[1] / 77)
    if base.index.get("force_zeros_for_empty_prompt", True):
        empty = Text(*map(torch.zeros_like, empty))
    forms = {
        key: {form: t.repeat(rows, 1, 1, 1).to(device) for form, t in own.items()} for key, own in prompt.forms.items()
    }
    for term, key in enumerate(guided, 2):
        for tensor in forms[key].values():
            tensor[term * copies :] = 0
    captions = [prompt.text] * copies + [""] * (rows - copies)
    return Batch(
        latents=torch.zeros(rows, base.vae_config["latent_channels"], height // stride, width // stride, device=device),
        time_ids=torch.tensor([[height, width, 0, 0, height, width]] * rows, device=device),
        tokens=torch.stack([base.tokenizers(caption, chunks) for caption in captions]).to(device),
        text=Text(
            *(torch.cat([own] * copies + [other] * (rows - copies)) for own, other in zip(text, empty, strict=True))
        ),
        mask=torch.ones(rows, 1, height // stride, width // stride, device=device),
        is_class=torch.zeros(rows, dtype=torch.bool, device=device),
        **Images.fields_for(forms),
        columns={},
        names=["validation"] * rows,
        places=[(seed, "validation")] * rows,
    )


def _predict(model: Denoiser, noisy: Tensor, timesteps: Tensor, batch: Batch, size: int) -> Tensor:
    parts = [slice(start, start + size) for start in range(0, len(batch), size)]
    return torch.cat([model(noisy[rows], timesteps[rows], batch.part(rows)).float().cpu() for rows in parts])


def denoise(
    model: Denoiser,
    base: BaseModel,
    batch: Batch,
    generators: list[torch.Generator],
    steps: int,
    scales: Sequence[float],
) -> Tensor:
    """One image's latents for each generator, by the base model's scheduler, which runs on the host in fp32."""
    scheduler, device, terms = base.sampling_scheduler(), base.device, len(scales) + 1
    scheduler.set_timesteps(steps)
    noise = torch.stack([torch.randn(batch.latents.shape[1:], generator=generator) for generator in generators])
    latents = noise * scheduler.init_noise_sigma
    noise_source = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
    sizes = sorted({len(batch), math.ceil(len(batch) / 2), math.ceil(len(batch) / 4), 1}, reverse=True)
    for timestep in scheduler.timesteps:
        noisy = scheduler.scale_model_input(latents, timestep).repeat(terms, 1, 1, 1).to(device)
        predict = partial(_predict, model, noisy, timestep.float().repeat(len(batch)).to(device), batch)
        output, size = first_that_fits(predict, sizes, "sampling with a batch of {}", device)
        outputs, sizes = output.chunk(terms), sizes[sizes.index(size) :]
        guided = outputs[-1] + sum(scale * (outputs[i] - outputs[i + 1]) for i, scale in enumerate(scales))
        with torch.autocast("cpu", enabled=False):
            latents = scheduler.step(guided, timestep, latents, **noise_source).prev_sample
    return latents


class Sampler:
    """Has the part of a diffusers pipeline's interface that `log_validation` uses, and gives the same images."""

    scheduler = None  # Each image gets a new one.
    components: Mapping[str, Any] = {}  # The caller has put the model in evaluation mode.

    def __init__(
        self,
        opts: SamplingOptions,
        model: Denoiser,
        base: BaseModel,
        data: TrainingData,
        text_encoders: TextEncoders | None,
        image_guidance: Mapping[str, float],
        vae_tile: int | None,
    ) -> None:
        self.opts, self.model, self.base, self.data, self.encodings = opts, model, base, data, data.encodings
        self.text_encoders, self.image_guidance, self.shares_vae = text_encoders, image_guidance, data.loader.runs_vae
        self.vae_tile = vae_tile

    @cached_property
    def vae(self) -> Any:
        return self.encodings.vae if self.shares_vae else self.base.load_vae()

    def _encode(self, text: str, chunks: int) -> Text:
        tokens, device = self.base.tokenizers(text, chunks), self.base.device
        if self.data.trains_text and self.text_encoders:
            return self.text_encoders(tokens[None].to(device))
        entry = self.encodings.read(self.encodings.text_key(tokens), repr(text))
        return Text(*(entry[part][None].to(device) for part in Text._fields))

    def __call__(self, inputs: Prompt, generator: torch.Generator, **_: Any) -> SimpleNamespace:
        opts, chunks = self.opts, self.encodings.tokenizers.chunks(inputs.text)
        text, empty = (self._encode(each, chunks) for each in (inputs.text, ""))
        batch = guidance_batch(self.base, inputs, text, empty, opts.seed, list(self.image_guidance))
        columns = {**self.data.examples[0].columns, **inputs.columns}
        batch.columns = {column: [value] * len(batch) for column, value in columns.items()}
        batch.check_column = self.data.check_column
        scales = [opts.validation_guidance_scale, *self.image_guidance.values()]
        latents = denoise(self.model, self.base, batch, [generator], opts.validation_inference_steps, scales)
        return SimpleNamespace(images=latents)
