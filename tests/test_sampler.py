"""Guidance and timesteps in our own sampling loop."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from train_utils.diffusion.samplers import SAMPLERS, set_steps
from train_utils.options import TrainOptions
from train_utils.sampling.denoising import parameters, sample_latents
from train_utils.sampling.prompts import Prompt

from .support import base_model, latents_of, pipeline, relative

pytestmark = pytest.mark.quick

PROMPT = Prompt(text="a red circle", size=(64, 64), seed=0, steps=2, guidance_scale=5)


def pocket(**options):
    return base_model(TrainOptions(pretrained_model_name_or_path="pocket", **options))


@torch.no_grad()
def sampled(base, model, prompt, image_guidance=None):
    encoders = base.load_text_encoders()
    texts = [encoders(base.tokenizers(*pair)[None]) for pair in prompt.texts(base.tokenizers)]
    return sample_latents(model, base, prompt, texts, 0, image_guidance or {})


def denoiser(unet, batch_sizes, noisy_latents, timesteps, batch):
    batch_sizes.append(len(batch))
    text = batch.encoded_text()
    added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
    return unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added).sample


@pytest.mark.parametrize(("scale", "rows"), [(0, 1), (0.5, 1), (1, 1), (1.5, 2)])
def test_guidance_begins_above_1_as_in_diffusers(scale, rows):
    base, batch_sizes = pocket(), []
    prompt = replace(PROMPT, guidance_scale=scale)
    latents = sampled(base, partial(denoiser, base.load_unet(), batch_sizes), prompt)
    assert relative(latents, latents_of(pipeline(), guidance_scale=scale, height=64, width=64)) < 1e-4
    assert batch_sizes == [rows, rows]
    assert f"CFG scale: {max(scale, 1):g}," in parameters(base, prompt, 0, {}, {})


@pytest.mark.parametrize(
    ("text_scale", "image_scale", "expected"), [(0, 1.5, [1]), (1, 1.5, [1]), (5, 0.5, [1]), (5, 1, [1, 1, 0])]
)
def test_without_guidance_an_edit_keeps_its_image(text_scale, image_scale, expected):
    seen = []

    def model(noisy_latents, _timesteps, batch):
        seen.append(batch.vae_modes["original"].mean(dim=(1, 2, 3)).tolist())
        return noisy_latents

    prompt = replace(PROMPT, guidance_scale=text_scale, forms={"original": {"vae_mode": torch.ones(1, 4, 8, 8)}})
    sampled(pocket(), model, prompt, {"original": image_scale})
    assert seen == [expected, expected]


@pytest.mark.parametrize(
    ("sampler", "steps"),
    [(name, steps) for name in (None, *SAMPLERS) for steps in (14, 21, 50 if name == "lcm" else 61)],  # LCM's most.
)
def test_every_sampler_reaches_the_clean_image_with_zero_terminal_snr(sampler, steps):
    base = pocket(prediction_type="v_prediction", zero_terminal_snr=True)
    scheduler, seen = base.schedule.scheduler(sampler), []
    set_steps(scheduler, steps)
    log_sigmas = ((1 - scheduler.alphas_cumprod.double()) / scheduler.alphas_cumprod).log().clamp(max=20) / 2

    def perfect_model(noisy_latents, timesteps, _batch):
        """For data that is 0.5 everywhere. It knows the noise level only from the timestep."""
        seen.append(timestep := timesteps[0].item())
        below = min(int(timestep), 998)
        sigma = log_sigmas[below].lerp(log_sigmas[below + 1], timestep - below).exp().item()
        alpha = (1 + sigma**2) ** -0.5
        return (alpha * noisy_latents - 0.5) / (alpha * sigma)

    latents = sampled(base, perfect_model, replace(PROMPT, sampler=sampler, steps=steps))
    assert len(seen) == steps and seen == sorted(set(seen), reverse=True)
    assert seen[0] == pytest.approx(999) and seen[-1] >= 0
    noise_left = log_sigmas[0].exp() if sampler == "ddim" else 0  # DDIM may end at timestep 0, not after it.
    assert (latents - 0.5).square().mean().sqrt() < 1.2 * noise_left + 0.001
