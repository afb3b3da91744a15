"""Train the pocket model from nothing: `python -m train_utils.pocket.make OUTPUT_DIR`."""

import argparse
from collections.abc import Callable
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionXLPipeline
from diffusers.optimization import get_cosine_schedule_with_warmup
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from . import architecture
from .architecture import POCKET
from .shapes import BACKGROUNDS, COLOURS, SHAPES, SIZE, Colour, Scene

WORDS = [*COLOURS, *BACKGROUNDS, *SHAPES, "a", "on", "photo", "of", "toy", "background", "sks", "make", "it", "painted"]


def as_pixels(images: list[Image.Image]) -> Tensor:
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 127.5 - 1


def any_colour(rng: Random, chance: float) -> Colour | None:
    """Draw a random colour with probability `chance`, or else return None."""
    if rng.random() < chance:
        return rng.randrange(256), rng.randrange(256), rng.randrange(256)
    return None


def fit(model: torch.nn.Module, next_loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    lr_scheduler = get_cosine_schedule_with_warmup(optimizer, min(100, steps // 10), steps)
    progress = tqdm(range(steps), desc=type(model).__name__, mininterval=10)
    for _ in progress:
        loss = next_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        lr_scheduler.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    model.requires_grad_(False)


def train_vae(vae: AutoencoderKL, rng: Random, steps: int) -> None:
    """Train the VAE on every colour and on two-tone shapes, so that it can carry any subject."""

    def draw_image() -> Image.Image:
        scene = Scene.draw_from(rng)
        return scene.paint(fill=any_colour(rng, 0.6), ground=any_colour(rng, 0.4), core=any_colour(rng, 0.35))

    def next_loss() -> Tensor:
        pixels = as_pixels([draw_image() for _ in range(8)])
        with torch.autocast("cpu", torch.bfloat16):
            mean, log_variance = vae.encode(pixels).latent_dist.parameters.float().chunk(2, dim=1)
            error = vae.decode(mean + 0.05 * torch.randn_like(mean)).sample.float() - pixels
        # Leading three channels towards the thumbnail keeps the latent space smooth enough for a tiny UNet.
        thumbnail_loss = F.mse_loss(mean[:, :3], F.avg_pool2d(pixels, 8))
        regularizer = 0.002 * mean[:, 3].square().mean() + 0.001 * (log_variance + 8).square().mean()
        return error.square().mean() + 0.3 * error.abs().mean() + 0.1 * thumbnail_loss + regularizer

    fit(vae.to(memory_format=torch.channels_last), next_loss, steps, rate=2e-3)
    vae.to(memory_format=torch.contiguous_format)


def draw_example(rng: Random) -> tuple[Image.Image, str]:
    """Draw an image and its caption, which sometimes leaves things out, so that short prompts work too.

    "Painted" shapes have any two colours. A UNet that knew only the named ones could not be taught a new subject
    through its attention layers, because its convolutions would pull every image back to those.
    """
    scene = Scene.draw_from(rng)
    is_painted = rng.random() < 0.45
    if is_painted:
        colour = "painted "
    elif rng.random() < 0.85:
        colour = f"{scene.colour} "
    else:
        colour = ""
    shape = scene.shape if rng.random() < 0.85 else "toy"
    place = rng.choice([f" on {scene.background}"] * 3 + [f" on a {scene.background} background", ""])
    fill = any_colour(rng, 1 if is_painted else 0)
    ground = any_colour(rng, 1 if is_painted and not place else 0)  # A caption that names the ground must stay true.
    core = any_colour(rng, 0.7 if is_painted else 0)
    opening = rng.choice(["a", "a", "a photo of a"])
    return scene.paint(fill, ground, core), f"{opening} {colour}{shape}{place}"


def train_unet(pipeline: StableDiffusionXLPipeline, rng: Random, steps: int) -> None:
    examples = [draw_example(rng) for _ in range(min(16_000, 32 * steps))]
    drawn = [image for image, _ in examples]
    captions = [caption for _, caption in examples]
    with torch.no_grad():
        images = (as_pixels(drawn[i : i + 32]) for i in range(0, len(drawn), 32))
        latents = torch.cat([pipeline.vae.encode(pixels).latent_dist.mean for pixels in images])
        states, _, pooled, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False)
    pipeline.vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    latents *= pipeline.vae.config.scaling_factor
    schedule = DDPMScheduler.from_config(pipeline.scheduler.config)

    def next_loss() -> Tensor:
        rows = torch.randint(len(drawn), (32,))
        captioned = (torch.rand(32, 1) > 0.1).float()  # Guidance contrasts a prompt with zeros.
        original_size = torch.randint(SIZE, 1024, (32, 2))
        crop = torch.randint(16, (32, 2))
        plain = torch.rand(32, 1) < 0.7  # These get the size and crop that sampling asks for.
        target_size = torch.full((32, 2), SIZE)
        time_ids = torch.cat([original_size.masked_fill(plain, SIZE), crop.masked_fill(plain, 0), target_size], dim=1)
        noise = torch.randn_like(latents[rows])
        timesteps = torch.randint(1000, (32,))
        text = states[rows] * captioned[..., None]
        added = {"text_embeds": pooled[rows] * captioned, "time_ids": time_ids}
        noisy = schedule.add_noise(latents[rows], noise, timesteps)
        prediction = pipeline.unet(noisy, timesteps, text, added_cond_kwargs=added).sample
        # Colour and layout are decided at high noise, which the plain loss all but ignores.
        weights = schedule.alphas_cumprod[timesteps].reciprocal().clamp(max=20).sqrt()
        return ((prediction - noise).square().mean(dim=(1, 2, 3)) * weights).mean()

    fit(pipeline.unet, next_loss, steps, rate=2e-3)


def make(output_dir: str, vae_steps: int, unet_steps: int) -> None:
    torch.manual_seed(0)
    rng = Random(0)
    tokenizer = architecture.build_tokenizer(WORDS)
    encoders = [architecture.build_text_encoder(POCKET, tokenizer, index).requires_grad_(False) for index in (0, 1)]
    for encoder in encoders:  # They stay random. Strong token embeddings let a word stand out from its position.
        encoder.get_input_embeddings().weight.normal_()
    pipeline = StableDiffusionXLPipeline(
        vae=architecture.build_vae(POCKET),
        text_encoder=encoders[0],
        text_encoder_2=encoders[1],
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        unet=architecture.build_unet(POCKET),
        scheduler=architecture.build_scheduler(),
    )
    train_vae(pipeline.vae, rng, vae_steps)
    train_unet(pipeline, rng, unet_steps)
    for model in (pipeline.unet, pipeline.vae):
        model.half()  # Half the size on disk; diffusers loads them as fp32.
    pipeline.save_pretrained(output_dir)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir")
    parser.add_argument("--vae_steps", type=int, default=5000)
    parser.add_argument("--unet_steps", type=int, default=8000)
    make(**vars(parser.parse_args()))
