"""What the six scripts and the inpainting example give the UNet. A changed script's own conditioning is not known."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ...batches import Batch
from ...batches.control_images import CONTROL_MAKERS
from ...console import say
from ...dataset.examples import PairedImage
from ...options import refuse_if
from .options import SampleOptions

# The UNet's input channels.
PLAIN = 4
EDITING = 8
INPAINTING = 9


class Denoiser(nn.Module):
    def __init__(self, unet: Any, side_model: Any, strength: float) -> None:
        super().__init__()
        self.unet = unet
        self.side_model = side_model
        self.strength = strength

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        residuals = {}
        if isinstance(self.side_model, diffusers.ControlNetModel):
            control = batch.pixels["control"]
            down, middle = self.side_model(
                noisy_latents,
                timesteps,
                text.states,
                control,
                self.strength,
                added_cond_kwargs=added,
                return_dict=False,
            )
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        elif self.side_model is not None:  # A T2I-Adapter.
            control = batch.pixels["control"]
            if self.side_model.config.in_channels == 1:
                control = control.mean(dim=1, keepdim=True)
            features = self.side_model(control)
            residuals = {"down_intrablock_additional_residuals": [self.strength * feature for feature in features]}
        elif self.unet.config.in_channels == EDITING:
            noisy_latents = torch.cat([noisy_latents, batch.vae_modes["source"]], dim=1)
        elif self.unet.config.in_channels == INPAINTING:
            mask = F.interpolate((batch.pixels["hole"][:, :1] >= 0.5).float(), noisy_latents.shape[2:])
            noisy_latents = torch.cat([noisy_latents, mask, batch.paired_latents["rest"]], dim=1)
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added, **residuals).sample


def _with_grey_hole(image: Image.Image, mask: Image.Image) -> Image.Image:
    hole = mask.getchannel(0).point(lambda value: 255 if value >= 128 else 0)
    image.paste((128, 128, 128), mask=hole)
    return image


def input_of(run: Mapping[str, Any], channels: int, *, has_side_model: bool) -> str:
    """Say what the user gives for each image."""
    if has_side_model:
        return "a photo to make its control from" if run.get("control_from") in CONTROL_MAKERS else "a control image"
    return {EDITING: "an image to edit", INPAINTING: "an image and a mask"}.get(channels, "only a prompt")


def with_images_of(other: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """A run's options, with another's validation images."""
    names = ("validation_image", "val_image_url_or_path", "validation_mask")
    return {**run, **{name: other.get(name) for name in names}}


def paired_images(
    flags: SampleOptions, run: Mapping[str, Any], channels: int, *, has_side_model: bool
) -> list[PairedImage]:
    """The images that `Denoiser` reads, from the flags or else from the run's validation."""
    refuse_if(
        channels not in (PLAIN, EDITING, INPAINTING), f"what the UNet's {channels} input channels hold is unknown"
    )
    refuse_if(flags.mask and channels != INPAINTING, "--mask is for an inpainting model, or a LoRA with one as --base")
    if channels == PLAIN and not has_side_model:
        refuse_if(flags.image, "--image is for a ControlNet, a T2I-Adapter, InstructPix2Pix or an inpainting model")
        return []
    files = flags.image or tuple(run.get("validation_image") or run.get("val_image_url_or_path") or ())

    def given(what: str, spec: PairedImage) -> PairedImage:
        refuse_if(not files, f"give the {what} with --image")
        return replace(spec, for_validation=files, validation_flag="--image")

    photo = PairedImage("image", forms=("latents",))
    if channels == EDITING:
        return [given("image to edit", PairedImage("source", forms=("vae_mode",)))]
    if channels == INPAINTING:
        photo = given("image to fill in", photo)
        masks = flags.mask
        if not masks and not flags.image:  # The run's masks fit only the run's images.
            masks = tuple(run.get("validation_mask") or ())
        refuse_if(not masks, "give a --mask, white where the image is to be filled in")
        hole = PairedImage("hole", is_mask=True, for_validation=masks, validation_flag="--mask")
        rest = PairedImage("rest", forms=("latents",), make=_with_grey_hole, made_from=("image", "hole"))
        return [photo, hole, rest]
    if make := CONTROL_MAKERS.get(run.get("control_from", "")):
        photo = given("photo to make the control from", photo)
        say(f"As in the run, --control_from {run['control_from']} makes the control from each photo.")
        return [photo, PairedImage("control", make=make)]
    return [given("control image", PairedImage("control"))]
