"""Encoding a caption: causal attention without gradients, which takes other kernels than a training step does."""

import copy
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor

from ...precision.manager import AutocastManager
from .finding import Finding, judged, relative_error

TOKENS = 77
VOCABULARY = 256


@cache
def _encoder() -> Any:
    """A short CLIP with SDXL's head width. Kernels are chosen by that width, and the pocket model's is smaller."""
    config = transformers.CLIPTextConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=256,
        num_attention_heads=4,
        num_hidden_layers=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return transformers.CLIPTextModel(config).requires_grad_(False).eval()


@torch.no_grad()
def _encode(encoder: Any, device: torch.device) -> Tensor:
    """Return the states of two captions, one row for each token."""
    ids = torch.randint(VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    return encoder(ids.to(device)).last_hidden_state.flatten(0, 1).cpu()


def check_text_encoder(mode: str, precision: AutocastManager) -> Finding:
    expected = _encode(_encoder(), torch.device("cpu"))
    encoder = precision.prepare(copy.deepcopy(_encoder()))
    with precision.autocast():
        actual = _encode(encoder, precision.device)
    # By the worst token: a mask that lets each see a few later ones changes mainly the first.
    return judged(f"{mode} text encoder", max(map(relative_error, actual, expected)), precision.compute_dtype)
