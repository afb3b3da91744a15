"""The noise that the model learns to remove. Each sample's is its own, so the batch it is in does not matter."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..options.groups import NoiseOptions


class Samples(Protocol):
    """What is needed of a `Batch`."""

    latents: Tensor

    def uniform(self, purpose: str) -> Tensor: ...
    def normal(self, purpose: str, *shape: int) -> Tensor: ...
    def random(self, purpose: str, make: Callable[[torch.Generator], Tensor]) -> Tensor: ...


def pyramid(shape: torch.Size, levels: int, discount: float, generator: torch.Generator) -> Tensor:
    """The sum of ever coarser and fainter noise, each enlarged to `shape`, which is one sample's."""
    channels, *size = shape
    total = torch.zeros(shape)
    for level in range(levels):
        ratio = 2 + 2 * torch.rand((), generator=generator).item()
        coarse = [max(1, int(side / ratio**level)) for side in size]
        noise = torch.randn(1, channels, *coarse, generator=generator)
        total += F.interpolate(noise, size, mode="bilinear")[0] * discount**level
        if 1 in coarse:
            break
    return total


def _strength(maximum: float, is_random: bool, batch: Samples, purpose: str) -> Tensor | float:
    """Return `maximum`, or for each sample a uniform number between 0 and that."""
    if is_random:
        return maximum * batch.uniform(purpose).view(-1, 1, 1, 1)
    return maximum


def sample_noise(batch: Samples, opts: NoiseOptions) -> Tensor:
    """Draw Gaussian noise in the latents' shape, with the offset and multires noise that the flags ask for.

    An offset for each channel lets the model learn an image's brightness, and multires noise its large shapes too.
    """
    shape = batch.latents.shape[1:]
    noise = batch.normal("noise", *shape)
    if opts.noise_offset:
        offset = _strength(opts.noise_offset, opts.noise_offset_random_strength, batch, "offset strength")
        if opts.adaptive_noise_scale:
            brightness = batch.latents.mean(dim=(2, 3), keepdim=True).abs()
            offset = (offset + opts.adaptive_noise_scale * brightness).clamp(min=0)
        noise = noise + offset * batch.normal("offset", shape[0], 1, 1)
    if levels := opts.multires_noise_iterations:
        noise = noise + batch.random("multires", partial(pyramid, shape, levels, opts.multires_noise_discount))
        noise = noise / noise.std(dim=(1, 2, 3), keepdim=True)
    return noise


def perturbed(noise: Tensor, batch: Samples, opts: NoiseOptions) -> Tensor:
    """Input perturbation (arXiv:2301.11706): the input gets more noise than the target, as it does in sampling."""
    if not opts.ip_noise_gamma:
        return noise
    strength = _strength(opts.ip_noise_gamma, opts.ip_noise_gamma_random_strength, batch, "perturbation strength")
    return noise + strength * batch.normal("perturbation", *noise.shape[1:])
