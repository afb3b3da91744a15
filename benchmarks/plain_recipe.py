"""Trace a plain diffusers + peft loop that takes train_sdxl_lora.py's flags. `benchmarks.costs` starts it."""

import json
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F

from train_sdxl_lora import Options, adapter_config
from train_utils.models import TEXT_TARGETS, UNET_TARGETS
from train_utils.models.text import chunks_for
from train_utils.optimization import make_optimizer
from train_utils.options import parse_options
from train_utils.pocket.architecture import sdxl_skeletons

from .tally import Tally
from .trace import Trace


def _models(opts: Options) -> list[Any]:
    models = list(sdxl_skeletons().values())[: 3 if opts.train_text_encoder else 1]
    for index, model in enumerate(models):
        model.requires_grad_(False).to(torch.bfloat16)
        with torch.device("meta"):
            model.add_adapter(adapter_config(opts, (TEXT_TARGETS if index else UNET_TARGETS)[opts.lora_targets]))
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.data = parameter.data.float()
        model.to_empty(device="cuda").train()
    if opts.gradient_checkpointing:
        models[0].enable_gradient_checkpointing()
    return models


def _loss(opts: Options, unet: Any, *encoders: Any) -> torch.Tensor:
    batch, chunks, side = opts.train_batch_size, chunks_for(opts.max_token_length or 75), opts.resolution // 8
    noise, ones = torch.randn(batch, 4, side, side, device="cuda"), torch.ones(batch, 6, device="cuda")
    states, pooled = (torch.empty(batch, *shape, device="cuda").bfloat16() for shape in ((chunks * 77, 2048), (1280,)))
    with torch.autocast("cuda", torch.bfloat16):
        if encoders:
            ids = torch.zeros(batch * chunks, 77, dtype=torch.long, device="cuda")
            first, second = (encoder(ids, output_hidden_states=True) for encoder in encoders)
            states = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1).view_as(states)
            pooled = second.text_embeds[::chunks]
        added = {"text_embeds": pooled, "time_ids": ones}
        return F.mse_loss(unet(noise, ones[:, 0], states, added_cond_kwargs=added).sample.float(), noise)


def main(result: str, *flags: str) -> None:
    opts, trace = parse_options(Options, flags), Trace()
    with trace, patch.object(torch.cuda, "synchronize", trace.wait):
        models = _models(opts)
        parameters = [p for model in models for p in model.parameters() if p.requires_grad]
        optimizer = make_optimizer(parameters, opts, torch.device("cuda"))
        for tally in (None, Tally()):
            trace.tally = tally
            (loss := _loss(opts, *models)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
    Path(result).write_text(json.dumps({"step": trace.take_peak(), "costs": vars(trace.tally)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
