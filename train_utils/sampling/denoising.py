"""Text-to-image through a script's own `Denoiser`, so that no kind of conditioning needs a pipeline of its own."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..diffusion.samplers import set_steps, step, title_of
from ..loading.batch import Batch, Images
from ..models.pretrained import BaseModel
from ..models.text import Text
from ..precision.fallback import first_that_fits
from .prompts import Prompt

Denoiser = Callable[[Tensor, Tensor, Batch], Tensor]


def guidance_scales(prompt: Prompt, image_guidance: Mapping[str, float] | None) -> list[float]:
    """The text's scale, then each guided image's. Empty if there is no guidance.

    As in diffusers' pipelines, there is none at all at a text scale of 1 or below, or at an image scale below 1.
    """
    image_scales = list(image_guidance.values()) if image_guidance else []
    if prompt.guidance_scale <= 1 or any(scale < 1 for scale in image_scales):
        return []
    return [prompt.guidance_scale, *image_scales]


def _given_images(
    prompt: Prompt, rows: int, copies: int, guided_keys: Iterable[str], device: torch.device
) -> dict[str, dict[str, Tensor]]:
    """The prompt's images for each row, by key and form. From its own term of guidance on, an image is zero."""
    images = {}
    for key, forms in prompt.forms.items():
        images[key] = {form: tensor.repeat(rows, 1, 1, 1).to(device) for form, tensor in forms.items()}
    for term, key in enumerate(guided_keys, start=2):  # The prompt and the negative one come first.
        for tensor in images[key].values():
            tensor[term * copies :] = 0
    return images


def guidance_batch(
    base: BaseModel,
    prompt: Prompt,
    texts: Sequence[Text],
    image_guidance: Mapping[str, float] | None = None,
    copies: int = 1,
) -> Batch:
    """`copies` rows for each term of guidance: the prompt, the negative one, and that without each guided image.

    Without guidance, the prompt is the only term.
    """
    device = base.device
    width, height = prompt.size
    latent_size = (height // base.latent_stride, width // base.latent_stride)
    rows = copies * (1 + len(guidance_scales(prompt, image_guidance)))

    text, negative = texts
    if not prompt.negative and base.index.get("force_zeros_for_empty_prompt", True):
        negative = Text(*map(torch.zeros_like, negative))
    encoded = [text] * copies + [negative] * (rows - copies)
    captions = [prompt.text] * copies + [prompt.negative] * (rows - copies)
    chunks = math.ceil(text.states.shape[1] / 77)
    return Batch(
        latents=torch.zeros(rows, base.vae_config["latent_channels"], *latent_size, device=device),
        time_ids=torch.tensor([[height, width, 0, 0, height, width]] * rows, device=device),
        tokens=torch.stack([base.tokenizers(caption, chunks) for caption in captions]).to(device),
        text=Text(torch.cat([row.states for row in encoded]), torch.cat([row.pooled for row in encoded])),
        mask=torch.ones(rows, 1, *latent_size, device=device),
        is_class=torch.zeros(rows, dtype=torch.bool, device=device),
        **Images.fields_for(_given_images(prompt, rows, copies, image_guidance or (), device)),
        columns={column: [value] * rows for column, value in prompt.columns.items()},
        names=["validation"] * rows,
        places=[(prompt.seed, "validation")] * rows,
    )


def _predict(model: Denoiser, noisy: Tensor, times: Tensor, batch: Batch, size: int) -> Tensor:
    """The model's output on the host, computed `size` rows at a time."""
    parts = [slice(start, start + size) for start in range(0, len(batch), size)]
    return torch.cat([model(noisy[rows], times[rows], batch.part(rows)).float().cpu() for rows in parts])


def denoise(
    model: Denoiser,
    base: BaseModel,
    prompt: Prompt,
    batch: Batch,
    generators: list[torch.Generator],
    image_guidance: Mapping[str, float] | None = None,
) -> Tensor:
    """Sample one image's latents for each generator. The scheduler runs on the host in fp32."""
    device = base.device
    scales = guidance_scales(prompt, image_guidance)
    terms = 1 + len(scales)
    scheduler = base.schedule.scheduler(prompt.sampler)
    set_steps(scheduler, prompt.steps)
    noise = torch.stack([torch.randn(batch.latents.shape[1:], generator=generator) for generator in generators])
    latents = noise * scheduler.init_noise_sigma

    # The batch sizes to try if memory runs out.
    sizes = sorted({len(batch), math.ceil(len(batch) / 2), math.ceil(len(batch) / 4), 1}, reverse=True)
    for time in scheduler.timesteps:
        noisy = scheduler.scale_model_input(latents, time).repeat(terms, 1, 1, 1).to(device)
        times = time.float().repeat(len(batch)).to(device)
        predict = partial(_predict, model, noisy, times, batch)
        output, size = first_that_fits(predict, sizes, "sampling with a batch of {}", device)
        sizes = sizes[sizes.index(size) :]

        outputs = output.chunk(terms)  # From the most conditioned to the least.
        guided = outputs[-1] + sum(scale * (outputs[i] - outputs[i + 1]) for i, scale in enumerate(scales))
        latents = step(scheduler, guided, time, latents, generators)
    return latents


def sample_latents(
    model: Denoiser,
    base: BaseModel,
    prompt: Prompt,
    texts: Sequence[Text],
    number: int,
    image_guidance: Mapping[str, float],
) -> Tensor:
    """The prompt's image of that number, as diffusers' pipelines would give it. `texts` encode `prompt.texts`."""
    batch = guidance_batch(base, prompt, texts, image_guidance)
    generator = torch.Generator().manual_seed((prompt.seed + number) % 2**64)
    with base.precision.autocast():
        return denoise(model, base, prompt, batch, [generator], image_guidance)


def parameters(
    base: BaseModel, prompt: Prompt, number: int, image_guidance: Mapping[str, float], more: Mapping[str, object]
) -> str:
    """An image's record, in the form that A1111 writes and that it and most image browsers read."""
    # A1111 would ignore the prompt at a scale of 0, so the record has the scales that give this image there.
    text_scale, *image_scales = guidance_scales(prompt, image_guidance) or [1.0] * (1 + len(image_guidance))
    settings = {
        "Steps": prompt.steps,
        "Sampler": title_of(prompt.sampler, base.scheduler_config),
        "CFG scale": f"{text_scale:g}",
        **({"Image CFG scale": " ".join(f"{scale:g}" for scale in image_scales)} if image_scales else {}),
        **({"Shift": f"{base.schedule.flow_shift:g}"} if base.schedule.flow_shift else {}),
        "Seed": prompt.seed + number,
        "Size": "{}x{}".format(*prompt.size),
        "Model": Path(base.repository.name).name,
        **more,
    }
    texts = {name: str(value) for name, value in settings.items()}
    quoted = {name: json.dumps(t, ensure_ascii=False) if re.search('[,:"\n]', t) else t for name, t in texts.items()}
    negative = f"Negative prompt: {prompt.negative}\n" if prompt.negative else ""
    return f"{prompt.text}\n{negative}" + ", ".join(f"{name}: {text}" for name, text in quoted.items())
