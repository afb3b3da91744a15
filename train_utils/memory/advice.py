"""The flags that would help a run that does not fit, leaving out those that it has or would refuse."""

import torch

from ..options import TrainOptions
from ..options.adapter import AdapterFlags
from ..options.specs import optional_group
from ..precision import devices
from ..precision.manager import AutocastManager
from .optimizer_state import STATE_BYTES, state_kind


def for_weights(
    opts: TrainOptions, precision: AutocastManager, *, trains_much: bool, is_resuming: bool = False
) -> list[str]:
    """`trains_much` says that more goes to trained weights than to frozen ones. Resuming fixes the optimizer."""
    device = precision.device
    optimizer = state_kind(opts.optimizer)
    is_fp32 = precision.weight_dtype == torch.float32
    adapter = optional_group(AdapterFlags, opts)
    is_plain_lora = not trains_much and adapter.adapter_type == "lora" and not adapter.use_dora
    has_bf16 = device.type != "mps" and devices.has_bf16(device)
    steps_alone = trains_much and optimizer != "prodigy"
    leaves_fp16 = " --mixed_precision bf16" if precision.scaler.is_enabled() else ""
    can_fuse = steps_alone and (has_bf16 or not leaves_fp16)
    applies = {
        "--mixed_precision fp16": is_fp32 and device.type != "cpu",
        "--frozen_dtype fp16": not trains_much and is_fp32 and not opts.frozen_dtype,
        "--frozen_dtype fp8": is_plain_lora and opts.frozen_dtype != "fp8" and device.type != "mps",
        "--optimizer adamw8bit": not is_resuming and STATE_BYTES[optimizer] > 2 and device.type == "cuda",
        "--optimizer adafactor": not is_resuming and trains_much and optimizer != "adafactor",
        f"--fused_backward --max_grad_norm 0{leaves_fp16}": can_fuse and not opts.fused_backward,
        "--full_bf16 --mixed_precision bf16": steps_alone and has_bf16 and not opts.full_bf16,
        "--use_ema false": opts.use_ema,
        "a device with more memory": not opts.max_memory,
    }
    return [change for change in applies if applies[change]]


def for_activations(opts: TrainOptions) -> list[str]:
    applies = {
        "--attention_backend auto": opts.attention_backend == "math",
        "--vae_tiling": opts.random_crop and not opts.vae_tiling,
        "a lower --train_batch_size with more --gradient_accumulation_steps": opts.train_batch_size > 1,
        "a lower --resolution": True,
    }
    return [change for change in applies if applies[change]]
