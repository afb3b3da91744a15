"""Text-to-image through a script's own `Denoiser`, so that no kind of conditioning needs a pipeline of its own."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Batch, TrainingData
from ..data.prompts import Prompt
from ..models.base import BaseModel
from ..models.text import Text, TextEncoders
from ..precision.fallback import first_that_fits


def guidance_batch(
    base: BaseModel, prompt: Prompt, text: Text, empty: Text, guided_pictures: Sequence[str] = (), copies: int = 1
) -> Batch:
    """`copies` rows for each term of guidance: the prompt, no prompt, and then without each guided picture too."""
    device, stride, (width, height) = base.precision.device, base.latent_stride, prompt.size
    rows, chunks = copies * (2 + len(guided_pictures)), text.states.shape[1] // 77
    if base.index.get("force_zeros_for_empty_prompt", True):
        empty = Text(*map(torch.zeros_like, empty))
    pictures = {key: picture.repeat(rows, 1, 1, 1) for key, picture in prompt.pictures.items()}
    for term, key in enumerate(guided_pictures, 2):
        pictures[key][term * copies :] = 0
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
        pictures={key: picture.to(device) for key, picture in pictures.items()},
        columns={},
        names=["validation"] * rows,
        places=[(base.opts.seed, "validation")] * rows,
    )


def _predict(model: nn.Module, noisy: Tensor, timesteps: Tensor, batch: Batch, size: int) -> Tensor:
    parts = [slice(start, start + size) for start in range(0, len(batch), size)]
    return torch.cat([model(noisy[rows], timesteps[rows], batch.part(rows)).float().cpu() for rows in parts])


def denoise(
    model: nn.Module, base: BaseModel, batch: Batch, generators: list[torch.Generator], scales: Sequence[float]
) -> Tensor:
    """One picture's latents for each generator, by the base model's scheduler, which runs on the host in fp32."""
    scheduler, device, terms = base.sampling_scheduler(), base.precision.device, len(scales) + 1
    scheduler.set_timesteps(base.opts.validation_inference_steps)
    noise = torch.stack([torch.randn(batch.latents.shape[1:], generator=generator) for generator in generators])
    latents = noise * scheduler.init_noise_sigma
    noise_source = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
    sizes = sorted({len(batch), math.ceil(len(batch) / 2), math.ceil(len(batch) / 4), 1}, reverse=True)
    for timestep in scheduler.timesteps:
        noisy = scheduler.scale_model_input(latents, timestep).repeat(terms, 1, 1, 1).to(device)
        predict = partial(_predict, model, noisy, timestep.float().repeat(len(batch)).to(device), batch)
        output, size = first_that_fits(predict, sizes, "drawing with a batch of {}", device)
        outputs, sizes = output.chunk(terms), sizes[sizes.index(size) :]
        guided = outputs[-1] + sum(scale * (outputs[i] - outputs[i + 1]) for i, scale in enumerate(scales))
        with torch.autocast("cpu", enabled=False):
            latents = scheduler.step(guided, timestep, latents, **noise_source).prev_sample
    return latents


class Sampler:
    """Has the part of a diffusers pipeline's interface that `log_validation` uses, and gives the same pictures."""

    scheduler = None  # Each picture gets a new one.

    def __init__(
        self, module: nn.Module, data: TrainingData, picture_guidance: Mapping[str, float], vae_tile: int | None = None
    ) -> None:
        self.module, self.data, self.base, self.picture_guidance = module, data, data.base, picture_guidance
        self.components, self.vae_tile = {"denoiser": module}, vae_tile

    @cached_property
    def vae(self) -> Any:
        return self.base.load_vae() if self.data.loader.caches_latents else self.data.encodings.vae

    def _encode(self, text: str, chunks: int) -> Text:
        tokens, encodings, device = self.base.tokenizers(text, chunks), self.data.encodings, self.base.precision.device
        if self.data.loader.trains_text:
            encoders = next(module for module in self.module.modules() if isinstance(module, TextEncoders))
            return encoders(tokens[None].to(device))
        entry = encodings.read(encodings.text_key(tokens), repr(text))
        return Text(*(entry[part][None].to(device) for part in Text._fields))

    def __call__(self, inputs: Prompt, generator: torch.Generator, **_: Any) -> SimpleNamespace:
        text, empty = (self._encode(each, self.data.prompts.chunks(inputs.text)) for each in (inputs.text, ""))
        batch = guidance_batch(self.base, inputs, text, empty, list(self.picture_guidance))
        batch.columns = {column: [value] * len(batch) for column, value in self.data.examples[0].columns.items()}
        scales = [self.base.opts.validation_guidance_scale, *self.picture_guidance.values()]
        return SimpleNamespace(images=denoise(self.module, self.base, batch, [generator], scales))
