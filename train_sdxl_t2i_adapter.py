"""Train a T2I-Adapter (arXiv:2302.08453): a small network whose features steer the frozen UNet by an image.

    accelerate launch train_sdxl_t2i_adapter.py --train_data_dir photos --control_from canny

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from diffusers import T2IAdapter, UNet2DConditionModel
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
    """T2I-Adapter."""

    control_from: Literal["canny", "blur", "gray"] | None = option(
        None,
        "Make the control images from the training images; --validation_image then takes photos.",
        overrides=["conditioning_image_column"],
    )
    adapter_model_name_or_path: str | None = option(None, "Continue this adapter (a folder, file or Hub name).")
    detection_resolution: int | None = option(None, "Control images are used as they are.", obsolete=True)

    output_dir: str = "t2iadapter-model"
    learning_rate: float = 5e-6
    checkpoints_total_limit: int | None = 3
    tracker_project_name: str = "sd_xl_train_t2iadapter"


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel, adapter: T2IAdapter) -> None:
        super().__init__()
        self.unet = unet
        self.adapter = adapter

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        control = batch.pixels["control"]
        if self.adapter.config.in_channels == 1:  # As in the published sketch and edge adapters.
            control = control.mean(dim=1, keepdim=True)
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        residuals = {"down_intrablock_additional_residuals": self.adapter(control)}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added, **residuals).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """The denoising loss of each sample in the batch."""
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    # Layout is settled while there is still much noise, so those timesteps are sampled more often.
    timesteps = schedule.timesteps(1 - batch.uniform("timestep") ** 3)
    input_noise = perturbed(noise, batch, opts)  # The same noise, unless --ip_noise_gamma adds more.
    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)

    prediction = model(noisy_latents, schedule.model_time(timesteps), batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    losses = (errors * batch.mask).mean(dim=(1, 2, 3))  # The mask is all ones, by default.
    return losses * snr_weights(schedule, timesteps, opts)  # 1 for every timestep, by default.


def new_adapter(base: BaseModel) -> T2IAdapter:
    """A new adapter, with one feature map for each of the UNet's three levels, and one for its middle block."""
    widths = base.configs["unet"]["block_out_channels"]
    refuse_if(len(widths) != 3, f"an SDXL adapter fits a UNet with three levels, and this one has {len(widths)}")
    return T2IAdapter(
        channels=[*widths, widths[-1]], downscale_factor=2 * base.latent_stride, adapter_type="full_adapter_xl"
    )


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
    """A trainable adapter, new or from the folder or file `start`, beside the frozen UNet."""
    adapter = base.load_model(T2IAdapter, start) if start else new_adapter(base)
    return Denoiser(base.load_unet(), adapter)


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    start = base.find_model(opts.adapter_model_name_or_path, T2IAdapter, "adapter_model_name_or_path")

    photos = opts.validation_image if opts.control_from else None  # Validation makes its controls from these.
    multiple = 4 * base.latent_stride  # The adapter halves the latents twice.
    data = TrainingData(
        opts, base, [control_image(opts)], transform=None, validation_images=photos, size_multiple=multiple
    )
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
    export = ModelExport(run, updater, base, data, model=model.adapter)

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
        main(parse_options(Options, description=__doc__, defaults=demo("t2i_adapter")))


if __name__ == "__main__":
    cli()
