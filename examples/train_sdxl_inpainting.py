"""Inpainting (arXiv:2112.10752): a UNet that also sees a mask and the rest of the image, and fills in the mask.

    python examples/train_sdxl_inpainting.py --train_data_dir photos --mixed_precision bf16

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from PIL import Image, ImageDraw
from torch import Tensor, nn

from train_utils.batches import Batch, PairedImage, TrainingData
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.export import PipelineExport
from train_utils.models import BaseModel
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import TrainOptions, option, parse_options, refuse_if
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo, scenes, write_image
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Inpainting."""

    inpaint_mask_dir: str | None = option(None, "Masks by stem, white where to fill in; else random.", exact=False)
    inpaint_mask_column: str | None = option(None, "A column of such masks.", exact=False)
    text_dropout: float = option(0.1, "The chance of no prompt, which guidance needs.", at_least=0, at_most=1)
    validation_image: tuple[str, ...] = option((), "Images to fill in: one, or one for each prompt.", exact=False)
    validation_mask: tuple[str, ...] = option((), "Their masks; random if those of training are.", exact=False)
    output_single_file: bool = option(False, "Also write one .safetensors file, for ComfyUI.", exact=False)

    output_dir: str = "inpainting-model"
    learning_rate: float = 1e-5


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        mask = F.interpolate((batch.pixels["hole"][:, :1] >= 0.5).float(), noisy_latents.shape[2:])
        stacked = torch.cat([noisy_latents, mask, batch.paired_latents["rest"]], dim=1)  # In the pipeline's order.
        return self.unet(stacked, timesteps, text.states, added_cond_kwargs=added).sample


def random_mask(image: Image.Image) -> Image.Image:
    """Boxes and ellipses; a quarter of the time everything, so that the model can still make a whole image."""
    mask = Image.new("L", image.size, 255 if random.random() < 0.25 else 0)
    pen = ImageDraw.Draw(mask)
    for _ in range(random.randint(1, 3)):
        x, y = (random.uniform(0, side) for side in image.size)
        dx, dy = (random.uniform(0.1, 0.4) * side for side in image.size)
        random.choice([pen.rectangle, pen.ellipse])((x - dx, y - dy, x + dx, y + dy), fill=255)
    return mask


def rest_of(image: Image.Image, mask: Image.Image) -> Image.Image:
    """The pipeline zeroes the hole before encoding, and on the VAE's scale zero is grey."""
    image.paste((128, 128, 128), mask=mask.getchannel(0).point(lambda value: 255 if value >= 128 else 0))
    return image


def conditioning(opts: Options) -> list[PairedImage]:
    are_given = bool(opts.inpaint_mask_dir or opts.inpaint_mask_column)
    hole = PairedImage(
        "hole",
        column=opts.inpaint_mask_column or "",
        folder=opts.inpaint_mask_dir,
        make=None if are_given else random_mask,
        is_mask=True,
        for_validation=opts.validation_mask if are_given or opts.validation_mask else None,
        folder_flag="--inpaint_mask_dir",
        validation_flag="--validation_mask",
    )
    return [hole, PairedImage("rest", forms=("latents",), make=rest_of, made_from=("image", "hole"))]


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """The denoising loss of each sample in the batch."""
    keeps_text = batch.uniform("text dropout") >= opts.text_dropout
    batch = replace(batch, text=batch.encoded_text().kept(keeps_text))
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    input_noise = perturbed(noise, batch, opts)  # The same noise, unless --ip_noise_gamma adds more.
    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)

    prediction = model(noisy_latents, schedule.model_time(timesteps), batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    losses = (errors * batch.mask).mean(dim=(1, 2, 3))  # The mask is all ones, by default.
    return losses * snr_weights(schedule, timesteps, opts)  # 1 for every timestep, by default.


def widen_input(unet: UNet2DConditionModel) -> None:
    """Add channels for the mask and the rest. Their weights start at zero, so that at first the model is unchanged."""
    if unet.config.in_channels == 4:  # An inpainting checkpoint has them already.
        unet.conv_in.weight = nn.Parameter(F.pad(unet.conv_in.weight.detach(), (0, 0, 0, 0, 0, 5)))
        unet.conv_in.in_channels = 9
        unet.register_to_config(in_channels=9)


def build_model(base: BaseModel) -> Denoiser:
    unet = base.load_unet(trainable=True)
    widen_input(unet)
    return Denoiser(unet)


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run, input_latents=None)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    refuse_if(base.configs["unet"]["in_channels"] not in (4, 9), "the base must be SDXL or an inpainting checkpoint")

    data = TrainingData(opts, base, conditioning(opts), validation_images=opts.validation_image)
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, base), single_file=opts.output_single_file)
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(base).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    export = PipelineExport(
        run,
        updater,
        base,
        data,
        unet=model.unet,
        pipeline_class="StableDiffusionXLInpaintPipeline",
        single_file=opts.output_single_file,
    )
    notes = "An inpainting model. It fills in where a mask without transparency is white."
    inputs = {"image": Path("photo.png"), "mask_image": Path("mask.png"), "strength": 1.0}  # For the card's code.

    with Outputs(export, loss_fn, notes=notes, pipeline_arguments=inputs) as outputs:
        for step in run.steps(data.total_steps):
            for batch in updater.batches(step):  # The micro-batches of one optimizer step.
                with updater.accumulate(batch):  # Out of memory? The step repeats with more checkpointing.
                    with run.precision.autocast():
                        losses = loss_fn(updater.model, batch)
                    updater.backward(losses, batch)
            result = updater.step()  # Unscale, clip, optimizer.step(), zero_grad() and the EMA.
            lr_scheduler.step()  # Also when the update was skipped, as not finite.
            outputs.after_step(step, result)  # Log; validate and save when due.


def demo_data(folder: Path) -> dict[str, Any]:
    """The captions leave the ground open, so the model must read it from the rest of the image."""
    every = scenes(260, seed=1)
    captions = [f"a {scene.colour} {scene.shape}" for scene in every]
    unseen = range(256, 260)
    for i in range(256):
        write_image(folder / "images" / f"{i:03d}.png", every[i].paint(), captions[i])
        write_image(folder / "masks" / f"{i:03d}.png", every[i].mask(scale=1.5))
    # The new channels start at zero and need long steps. Predicting the velocity, reading them pays sooner.
    settings = {"learning_rate": 1e-3, "lr_pattern": ["conv_in=20"], "prediction_type": "v_prediction"}
    settings |= {"adam_beta2": 0.95, "lr_scheduler": "linear", "lr_warmup_steps": 20}
    settings |= {"train_batch_size": 8, "max_train_steps": 300}
    return {
        "train_data_dir": str(folder / "images"),
        "inpaint_mask_dir": str(folder / "masks"),
        "validation_prompt": [captions[i - 4] for i in unseen],
        "validation_image": [write_image(folder / f"unseen-{i}.png", every[i].paint()) for i in unseen],
        "validation_mask": [write_image(folder / f"mask-{i}.png", every[i].mask(scale=1.5)) for i in unseen],
        "num_validation_images": 1,
    } | settings


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("inpainting", demo_data, "to fill in a mask")))


if __name__ == "__main__":
    cli()
