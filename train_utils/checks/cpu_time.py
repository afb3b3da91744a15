"""How long a real-size model will take on a CPU, said before anything large is downloaded."""

import time
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..console import as_duration, say, warn
from ..models.pretrained import BaseModel
from ..precision.manager import dtype_name
from ..speed.quantization import frozen_linear

REAL_SIZE = 1_000_000_000  # Weights in the UNet.
FORWARDS_IN_A_STEP = 2.15  # With a frozen UNet, backward costs about as much as forward.
SHARE_OF_RATE = 0.65  # What a whole step reaches of a plain product's rate.


def product_rate(dtype: torch.dtype) -> float:
    """Measure the FLOP/s through a frozen layer of SDXL's width, forward and backward."""
    x = torch.ones(256, 1280, dtype=dtype, requires_grad=True)
    weight = torch.ones(1280, 1280, dtype=dtype)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 20 and sum(times) < 0.5):
        started = time.perf_counter()
        y = frozen_linear(x, weight, None, None)
        y.backward(y.detach())
        times.append(time.perf_counter() - started)
    return 4 * len(x) * weight.numel() / min(times)


def forward_flops(unet: Any, side: int) -> int:
    """Count the FLOPs of a forward pass on one latent of this side. `unet` is on the meta device."""
    config = unet.config
    pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        added = {"text_embeds": torch.empty(1, pooled), "time_ids": torch.empty(1, 6)}
        latents = torch.empty(1, config.in_channels, side, side)
        text = torch.empty(1, 77, config.cross_attention_dim)
        unet(latents, torch.empty(1), text, added_cond_kwargs=added)
    return counter.get_total_flops()


def state_cpu_time(base: BaseModel, resolution: int, steps: int, images_per_step: int, inference_steps: int) -> None:
    if base.device.type != "cpu" or base.weight_count("unet") < REAL_SIZE:
        return
    dtype = base.precision.compute_dtype
    rate = product_rate(dtype)
    flops = forward_flops(base.skeleton("unet"), resolution // base.latent_stride)
    forward_seconds = flops / (SHARE_OF_RATE * rate)
    step_seconds = FORWARDS_IN_A_STEP * forward_seconds * images_per_step
    say(
        f"This model is training on the CPU. Expect roughly {as_duration(step_seconds)} a step and "
        f"{as_duration(steps * step_seconds)} for {steps} steps, or half as much again if all weights are trained, and "
        f"{as_duration(2 * inference_steps * forward_seconds)} for each validation or class image."
    )
    if dtype == torch.float32:
        return
    slowdown = product_rate(torch.float32) / rate
    if slowdown > 1.5:
        warn(
            f"{dtype_name(dtype)} products take {slowdown:.0f} times as long as fp32 ones on this CPU. Use "
            f"--mixed_precision no, with --frozen_dtype {dtype_name(dtype)} if memory is short"
        )
