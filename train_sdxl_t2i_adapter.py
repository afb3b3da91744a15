"""Train a T2I-Adapter (arXiv:2302.08453): a small network whose features steer the frozen UNet by an image.

    accelerate launch train_sdxl_t2i_adapter.py --train_data_dir photos --control_from canny

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from diffusers import T2IAdapter, UNet2DConditionModel
from torch import Tensor, nn

from train_utils.batches import CONTROL_MAKERS, Batch, PairedImage, TrainingData
from train_utils.checkpoints import Checkpoints
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.evaluation import Validation
from train_utils.export import ModelExport, Snapshots
from train_utils.models import BaseModel
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import ControlOptions, option, parse_options, refuse_if
from train_utils.pocket.demos import demo
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(ControlOptions):
    """T2I-Adapter."""

    control_from: Literal["canny", "blur", "gray"] | None = option(
        None,
        "Make the control images from the training images; --validation_image then takes photos.",
        overrides=["conditioning_image_column"],
    )
    adapter_model_name_or_path: str | None = option(None, "Continue this adapter instead of starting a new one.")
    detection_resolution: int | None = option(None, "Control images are used as they are.", obsolete=True)

    output_dir: str = "t2iadapter-model"
    learning_rate: float = 5e-6
    checkpoints_total_limit: int | None = 3
    tracker_project_name: str = "sd_xl_train_t2iadapter"


class Denoiser(nn.Module):
    """What is trained, and what it is conditioned on."""

    def __init__(self, unet: UNet2DConditionModel, adapter: T2IAdapter) -> None:
        super().__init__()
        self.unet, self.adapter = unet, adapter

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text, control = batch.encoded_text(), batch.pixels["control"]
        if self.adapter.config.in_channels == 1:  # As in the published sketch and edge adapters.
            control = control.mean(dim=1, keepdim=True)
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        residuals = {"down_intrablock_additional_residuals": self.adapter(control)}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added, **residuals).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """One loss for each sample."""
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    # Layout is settled while there is still much noise, so those timesteps are sampled more often.
    timesteps = schedule.timesteps(1 - batch.uniform("timestep") ** 3)
    noisy_latents = schedule.add_noise(batch.latents, perturbed(noise, batch, opts), timesteps)
    prediction = model(noisy_latents, timesteps, batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    return (errors * batch.mask).mean(dim=(1, 2, 3)) * snr_weights(schedule, timesteps, opts)


def new_adapter(base: BaseModel) -> T2IAdapter:
    """One feature map for each of the UNet's three levels, and one for its middle block."""
    widths = base.configs["unet"]["block_out_channels"]
    refuse_if(len(widths) != 3, f"an SDXL adapter fits a UNet with three levels, and this one has {len(widths)}")
    return T2IAdapter(
        channels=[*widths, widths[-1]], downscale_factor=2 * base.latent_stride, adapter_type="full_adapter_xl"
    )


def control_image(opts: Options) -> PairedImage:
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


def main(opts: Options) -> None:
    run = Run(opts)
    base = BaseModel(opts, run.precision, run.memory, input_latents=1)
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    start = base.find_model(opts.adapter_model_name_or_path, T2IAdapter, "adapter_model_name_or_path")
    control, photos = control_image(opts), opts.validation_image if opts.control_from else None
    # The adapter halves the latents twice.
    data = TrainingData(
        opts, base, [control], transform=None, validation_images=photos, size_multiple=4 * base.latent_stride
    )
    data.encode()  # Fills the cache and releases the encoders.

    adapter = T2IAdapter.from_pretrained(start) if start else new_adapter(base)
    model = Denoiser(base.load_unet(), adapter).train()

    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Plans memory; moves, fuses and wraps the model.

    loss = partial(compute_loss, schedule=schedule, opts=opts)
    export = ModelExport(run, updater, base, data, model=adapter)
    snapshots = Snapshots(export)
    checkpoints = Checkpoints(run, updater, data)
    validation = Validation(run, updater, base, data, loss)
    checkpoints.resume()  # If --resume_from_checkpoint asks for it.
    validation.sample_baseline()

    for step in run.steps(data.total_steps):
        for batch in updater.batches(step):  # They come again if memory runs out.
            with updater.accumulate(batch):
                with run.precision.autocast():
                    losses = compute_loss(updater.model, batch, schedule, opts)
                updater.backward(losses, batch)
        result = updater.step()  # Unscale, clip, optimizer.step() and the EMA.
        lr_scheduler.step()
        held_out_loss = validation.held_out_loss(step)
        run.log(step, result, held_out_loss=held_out_loss)
        checkpoints.save_if_due(step, held_out_loss)
        snapshots.save_if_due(step)
        validation.sample_if_due(step)

    saved = export.save()
    validation.finish(saved)
    run.finish(saved)


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("t2i_adapter")))


if __name__ == "__main__":
    cli()
