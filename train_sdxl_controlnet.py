"""Train a ControlNet (arXiv:2302.05543): a copy of the UNet's first half that steers the frozen UNet by an image.

    accelerate launch train_sdxl_controlnet.py --train_data_dir photos --control_from canny

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from diffusers import ControlNetModel, UNet2DConditionModel
from torch import Tensor, nn

from train_utils.batches import CONTROL_MAKERS, Batch, PairedImage, TrainingData
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.export import ModelExport
from train_utils.models import BaseModel
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import ControlOptions, option, parse_options, refuse_if
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(ControlOptions):
    """ControlNet."""

    control_from: Literal["canny", "blur", "gray"] | None = option(
        None,
        "Make the control images from the training images; --validation_image then takes photos.",
        overrides=["conditioning_image_column"],
    )
    controlnet_model_name_or_path: str | None = option(None, "Continue this ControlNet (a folder, file or Hub name).")

    output_dir: str = "controlnet-model"
    learning_rate: float = 5e-6
    tracker_project_name: str = "sd_xl_train_controlnet"


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel, controlnet: ControlNetModel) -> None:
        super().__init__()
        self.unet = unet
        self.controlnet = controlnet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        down, middle = self.controlnet(
            noisy_latents, timesteps, text.states, batch.pixels["control"], added_cond_kwargs=added, return_dict=False
        )
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added, **residuals).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """The denoising loss of each sample in the batch."""
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    input_noise = perturbed(noise, batch, opts)  # The same noise, unless --ip_noise_gamma adds more.
    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)

    prediction = model(noisy_latents, schedule.model_time(timesteps), batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    losses = (errors * batch.mask).mean(dim=(1, 2, 3))  # The mask is all ones, by default.
    return losses * snr_weights(schedule, timesteps, opts)  # 1 for every timestep, by default.


def copy_of_unet(base: BaseModel) -> ControlNetModel:
    """A new ControlNet with the UNet's weights. Its outputs start at zero, so that at first it changes nothing."""
    unet = base.load_unet_encoder()
    halvings = base.latent_stride.bit_length() - 1  # The control image must come down to the latents' size.
    return ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(16, 32, 96, 256)[: halvings + 1])


def control_image(opts: Options) -> PairedImage:
    """Where each sample's control image comes from."""
    if opts.control_from:  # Any function from a cropped PIL image to another works here.
        refuse_if(opts.conditioning_data_dir, "choose one of --control_from and --conditioning_data_dir")
        return PairedImage("control", make=CONTROL_MAKERS[opts.control_from])
    return PairedImage(
        "control",
        column=opts.conditioning_image_column,
        folder=opts.conditioning_data_dir,
        folder_flag="--conditioning_data_dir",
        for_validation=opts.validation_image,
        if_missing="--control_from canny, blur or gray makes them from the photos",
    )


def build_model(base: BaseModel, start: Path | None) -> Denoiser:
    """A trainable ControlNet, new or from the folder or file `start`, beside the frozen UNet."""
    controlnet = base.load_model(ControlNetModel, start) if start else copy_of_unet(base)
    return Denoiser(base.load_unet(), controlnet)


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    start = base.find_model(opts.controlnet_model_name_or_path, ControlNetModel, "controlnet_model_name_or_path")

    photos = opts.validation_image if opts.control_from else None  # Validation makes its controls from these.
    data = TrainingData(opts, base, [control_image(opts)], transform=None, validation_images=photos)
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, base, start))
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(base, start).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    export = ModelExport(run, updater, base, data, model=model.controlnet)

    with Outputs(export, loss_fn) as outputs:  # Resumes now. At the end, or after an error, it saves.
        for step in run.steps(data.total_steps):
            for batch in updater.batches(step):  # The micro-batches of one optimizer step.
                with updater.accumulate(batch):  # Out of memory? The step repeats with more checkpointing.
                    with run.precision.autocast():
                        losses = loss_fn(updater.model, batch)
                    updater.backward(losses, batch)
            result = updater.step()  # Unscale, clip, optimizer.step(), zero_grad() and the EMA.
            lr_scheduler.step()  # Also when the update was skipped, as not finite.
            outputs.after_step(step, result)  # Log; validate and save when due.


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("controlnet")))


if __name__ == "__main__":
    cli()
