"""The baselines: a bare diffusers + peft loop for each method, which encodes at each step or once (`--cached`)."""

import argparse
import gc
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, ControlNetModel, DDPMScheduler, T2IAdapter, UNet2DConditionModel
from peft import LoraConfig
from PIL import Image, ImageOps
from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer


class Encoders:
    def __init__(self, model: str, device: str, dtype: torch.dtype) -> None:
        self.device = device
        self.vae = AutoencoderKL.from_pretrained(model, subfolder="vae").to(device)
        self.tokenizer = CLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
        self.first = CLIPTextModel.from_pretrained(model, subfolder="text_encoder", dtype=dtype).to(device)
        self.second = CLIPTextModelWithProjection.from_pretrained(model, subfolder="text_encoder_2", dtype=dtype).to(
            device
        )

    @torch.no_grad()
    def __call__(self, image: Image.Image, caption: str, with_source: bool) -> dict[str, Any]:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous().to(self.device) / 255
        ids = self.tokenizer(caption, padding="max_length", return_tensors="pt").input_ids.to(self.device)
        first, second = self.first(ids, output_hidden_states=True), self.second(ids, output_hidden_states=True)
        return {
            "pixels": pixels,
            "latents": self.vae.encode(2 * pixels - 1).latent_dist.sample() * self.vae.config.scaling_factor,
            "source": self.vae.encode(2 * pixels - 1).latent_dist.mode() if with_source else None,
            "states": torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1),
            "pooled": second.text_embeds,
        }


def build(method: str, model: str, dtype: torch.dtype, rank: int) -> tuple[Any, Any]:
    """The UNet, and the module that is trained."""
    is_full = method in ("fine_tune", "instruct_pix2pix")
    unet = UNet2DConditionModel.from_pretrained(
        model, subfolder="unet", torch_dtype=torch.float32 if is_full else dtype
    )
    unet.requires_grad_(is_full)
    if method == "controlnet":
        return unet, ControlNetModel.from_unet(unet)
    if method == "t2i_adapter":
        widths = unet.config.block_out_channels
        return unet, T2IAdapter(channels=[*widths, widths[-1]], downscale_factor=16, adapter_type="full_adapter_xl")
    if method == "instruct_pix2pix":
        unet.conv_in = torch.nn.Conv2d(8, unet.conv_in.out_channels, 3, padding=1)
    if not is_full:
        unet.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        for parameter in (p for p in unet.parameters() if p.requires_grad):
            parameter.data = parameter.data.float()
    return unet, unet


def main(args: argparse.Namespace) -> None:
    device, side = args.device, args.resolution
    dtype = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[args.mixed_precision]
    images = [ImageOps.fit(Image.open(p).convert("RGB"), (side, side)) for p in sorted(args.data.glob("*.jpg"))]
    encode, with_source = Encoders(args.model, device, dtype), args.method == "instruct_pix2pix"
    if args.cached:
        batches: Any = cycle([encode(image, args.caption, with_source) for image in images])
        del encode
        gc.collect()
    else:
        batches = (encode(image, args.caption, with_source) for image in cycle(images))  # noqa: F821
    unet, trained = (model.to(device) for model in build(args.method, args.model, dtype, args.rank))
    parameters = [parameter for parameter in trained.parameters() if parameter.requires_grad]
    optimizer, schedule = (
        torch.optim.AdamW(parameters, 1e-5),
        DDPMScheduler.from_pretrained(args.model, subfolder="scheduler"),
    )
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    time_ids = torch.tensor([[side, side, 0, 0, side, side]], device=device)

    for batch in batches:  # The probe ends the process.
        noise, timesteps = torch.randn_like(batch["latents"]), torch.randint(1000, (1,), device=device)
        noisy = schedule.add_noise(batch["latents"], noise, timesteps)
        inputs = {"added_cond_kwargs": {"text_embeds": batch["pooled"], "time_ids": time_ids}}
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            if args.method == "controlnet":
                down, middle = trained(noisy, timesteps, batch["states"], batch["pixels"], **inputs, return_dict=False)
                inputs |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            elif args.method == "t2i_adapter":
                inputs["down_intrablock_additional_residuals"] = trained(batch["pixels"])
            elif with_source:
                noisy = torch.cat([noisy, batch["source"]], dim=1)
            loss = F.mse_loss(unet(noisy, timesteps, batch["states"], **inputs).sample.float(), noise)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("method", "model", "caption", "device", "mixed_precision"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("resolution", "rank"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cached", action="store_true")
    main(parser.parse_args())
