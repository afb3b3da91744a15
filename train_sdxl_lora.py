"""Train a LoRA for SDXL's UNet, and optionally for its text encoders.

    accelerate launch train_sdxl_lora.py --train_data_dir photos --instance_prompt "a sks dog" --mixed_precision fp16

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial

from diffusers import UNet2DConditionModel
from peft import LoHaConfig, LoKrConfig, LoraConfig, PeftConfig
from torch import Tensor, nn

from train_utils.batches import Batch, TrainingData
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.export import LoraExport
from train_utils.models import (
    TEXT_TARGETS,
    UNET_TARGETS,
    BaseModel,
    InitialLora,
    TextEncoders,
    add_adapter,
    add_text_adapters,
)
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import AdapterOptions, parse_options
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(AdapterOptions):
    """LoRA.

    A field added here, such as `strength: float = 1.0`, becomes a flag and a TOML key. Import `option` from
    train_utils.options to give it help and limits.
    """

    output_dir: str = "sd-model-finetuned-lora"


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel, text_encoders: TextEncoders | None) -> None:
        super().__init__()
        self.unet = unet
        self.text_encoders = text_encoders

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text(self.text_encoders)  # From the cache, unless the encoders are being trained.
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """The denoising loss of each sample in the batch."""
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    timesteps = schedule.timesteps(batch.uniform("timestep"))  # Random numbers come from the batch, to resume exactly.
    input_noise = perturbed(noise, batch, opts)  # The same noise, unless --ip_noise_gamma adds more.
    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)

    prediction = model(noisy_latents, schedule.model_time(timesteps), batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    losses = (errors * batch.mask).mean(dim=(1, 2, 3))  # The mask is all ones, by default.
    return losses * snr_weights(schedule, timesteps, opts)  # 1 for every timestep, by default.


def adapter_config(opts: Options, targets: tuple[str, ...]) -> PeftConfig:
    """The peft config for the layers whose names end in one of `targets`. Any peft config works here."""
    alpha = opts.lora_alpha or opts.rank
    if opts.adapter_type == "loha":
        return LoHaConfig(r=opts.rank, alpha=alpha, rank_dropout=opts.lora_dropout, target_modules=list(targets))
    if opts.adapter_type == "lokr":
        return LoKrConfig(
            r=opts.rank,
            alpha=alpha,
            rank_dropout=opts.lora_dropout,
            decompose_factor=opts.lokr_factor or -1,
            target_modules=list(targets),
        )
    return LoraConfig(
        r=opts.rank,
        lora_alpha=alpha,
        lora_dropout=opts.lora_dropout,
        use_dora=opts.use_dora,
        init_lora_weights="gaussian",
        target_modules=list(targets),
    )


def build_model(opts: Options, base: BaseModel, initial: InitialLora) -> Denoiser:
    """The frozen UNet with a trainable adapter, and the text encoders if they are trained too."""
    unet = base.load_unet()
    add_adapter(unet, adapter_config(opts, UNET_TARGETS[opts.lora_targets]), initial, options=opts)
    if not opts.trains_text:
        return Denoiser(unet, None)

    text_encoders = base.load_text_encoders()
    # With --new_tokens alone, they get new embeddings and no adapter: textual inversion.
    config = adapter_config(opts, TEXT_TARGETS[opts.lora_targets]) if opts.train_text_encoder else None
    add_text_adapters(text_encoders, config, initial, options=opts)
    return Denoiser(unet, text_encoders)


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    initial = InitialLora(opts.init_lora, base, train_text_encoder=opts.train_text_encoder, new_tokens=opts.new_tokens)
    base.add_tokens(opts.new_tokens, opts.new_token_init)

    data = TrainingData(opts, base, transform=None, trains_text=opts.trains_text)
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, opts, base, initial))
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(opts, base, initial).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts, model.text_encoders), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    export = LoraExport(run, updater, base, data, unet=model.unet, text_encoders=model.text_encoders)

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
        main(parse_options(Options, description=__doc__, defaults=demo("lora")))


if __name__ == "__main__":
    cli()
