"""Train a T2I-Adapter (arXiv:2302.08453): a small network whose features steer the frozen UNet by a picture.

    accelerate launch train_sdxl_t2i_adapter.py --train_data_dir photos --conditioning_data_dir edges

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial

from diffusers import T2IAdapter, UNet2DConditionModel
from torch import Tensor, nn

from train_utils.console import clear_errors
from train_utils.data import Batch, Companion, TrainingData
from train_utils.diffusion import NoiseSchedule, squared_error
from train_utils.models.base import BaseModel
from train_utils.options import ControlOptions, option, parse_options, refuse_if
from train_utils.pocket.demos import demo
from train_utils.run import export
from train_utils.run.checkpoints import Checkpoints
from train_utils.run.session import Run
from train_utils.run.updater import Updater
from train_utils.run.validation import Validation


@dataclass(frozen=True, kw_only=True)
class Options(ControlOptions):
    """T2I-Adapter."""

    adapter_model_name_or_path: str | None = option(None, "Continue this adapter instead of starting a new one.")
    detection_resolution: int | None = option(None, "Control pictures are used as they are.", obsolete=True)

    output_dir: str = "t2iadapter-model"
    learning_rate: float = 5e-6
    num_train_epochs: int = 1
    checkpoints_total_limit: int | None = 3
    tracker_project_name: str = "sd_xl_train_t2iadapter"


class Denoiser(nn.Module):
    """What is trained, and what it is conditioned on."""

    def __init__(self, unet: UNet2DConditionModel, adapter: T2IAdapter) -> None:
        super().__init__()
        self.unet, self.adapter = unet, adapter

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text, control = batch.encoded_text(), batch.pictures["control"]
        if self.adapter.config.in_channels == 1:  # As in the published sketch and edge adapters.
            control = control.mean(dim=1, keepdim=True)
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        residuals = {"down_intrablock_additional_residuals": self.adapter(control)}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added, **residuals).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """One loss for each sample."""
    noise = batch.noise(opts.noise_offset)
    # Layout is settled while there is still much noise, so those timesteps are drawn more often.
    timesteps = schedule.timesteps(1 - batch.uniform("timestep") ** 3)
    prediction = model(schedule.add_noise(batch.latents, noise, timesteps), timesteps, batch)
    errors = squared_error(prediction, schedule.target(batch.latents, noise, timesteps), opts.huber_delta)
    return (errors * batch.mask).mean(dim=(1, 2, 3)) * schedule.loss_weights(timesteps, opts.snr_gamma)


def new_adapter(base: BaseModel) -> T2IAdapter:
    """One feature map for each of the UNet's three levels, and one for its middle block."""
    widths = base.configs["unet"]["block_out_channels"]
    refuse_if(len(widths) != 3, f"an SDXL adapter fits a UNet with three levels, and this one has {len(widths)}")
    return T2IAdapter(
        channels=[*widths, widths[-1]], downscale_factor=2 * base.latent_stride, adapter_type="full_adapter_xl"
    )


def main(opts: Options) -> None:
    run = Run(opts)
    base = BaseModel(opts, run.precision, input_latents=1)
    schedule = base.noise_schedule()
    start = base.find_side_model("adapter_model_name_or_path", T2IAdapter)
    control = Companion(
        "control",
        column=opts.conditioning_image_column,
        folder=opts.conditioning_data_dir,
        folder_flag="--conditioning_data_dir",
        for_validation=opts.validation_image,
    )
    data = TrainingData(base, [control], size_multiple=4 * base.latent_stride)  # The adapter halves the latents twice.
    data.encode()  # Fills the cache and releases the encoders.

    adapter = T2IAdapter.from_pretrained(start) if start else new_adapter(base)

    updater = Updater(run, data, Denoiser(base.load_unet(), adapter))
    checkpoints = Checkpoints(updater)  # Resumes, if asked to.
    validation = Validation(updater, partial(compute_loss, schedule=schedule, opts=opts))

    for step in run.steps(data.total_steps):
        for batch in updater.batches(step):  # They come again if memory runs out.
            with updater.accumulate(batch):
                with run.precision.autocast():
                    losses = compute_loss(updater.model, batch, schedule, opts)
                updater.backward(losses, batch)
        result = updater.step()  # Unscale, clip and update.
        run.log(step, result, validation.held_out_loss(step))
        checkpoints.save_if_due(step)
        validation.draw_if_due(step)

    export.save_side_model(updater, adapter)
    validation.finish()
    run.finish()


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("t2i_adapter")))


if __name__ == "__main__":
    cli()
