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
from train_utils.checkpoints import Checkpoints
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.evaluation import Validation
from train_utils.export import LoraExport, Snapshots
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
from train_utils.pocket.demos import demo
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(AdapterOptions):
    """LoRA. A field added here becomes a flag and a TOML key."""

    output_dir: str = "sd-model-finetuned-lora"


class Denoiser(nn.Module):
    """What is trained, and what it is conditioned on."""

    def __init__(self, unet: UNet2DConditionModel, text_encoders: TextEncoders | None) -> None:
        super().__init__()
        self.unet, self.text_encoders = unet, text_encoders

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text(self.text_encoders)  # From the cache, unless the encoders are being trained.
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """One loss for each sample."""
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    noisy_latents = schedule.add_noise(batch.latents, perturbed(noise, batch, opts), timesteps)
    prediction = model(noisy_latents, timesteps, batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    return (errors * batch.mask).mean(dim=(1, 2, 3)) * snr_weights(schedule, timesteps, opts)


def adapter_config(opts: Options, targets: tuple[str, ...]) -> PeftConfig:
    """Any peft config works here. `targets` are the endings of module names; `add_adapter` applies the patterns."""
    alpha = opts.lora_alpha or opts.rank
    if opts.adapter_type != "lora":
        lokr = partial(LoKrConfig, decompose_factor=opts.lokr_factor or -1)
        lycoris = LoHaConfig if opts.adapter_type == "loha" else lokr
        return lycoris(r=opts.rank, alpha=alpha, rank_dropout=opts.lora_dropout, target_modules=list(targets))
    return LoraConfig(
        r=opts.rank,
        lora_alpha=alpha,
        lora_dropout=opts.lora_dropout,
        use_dora=opts.use_dora,
        init_lora_weights="gaussian",
        target_modules=list(targets),
    )


def main(opts: Options) -> None:
    run = Run(opts)
    base = BaseModel(opts, run.precision, run.memory, input_latents=1)
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    initial = InitialLora(opts.init_lora, base, train_text_encoder=opts.train_text_encoder, new_tokens=opts.new_tokens)
    base.add_tokens(opts.new_tokens, opts.new_token_init)
    data = TrainingData(opts, base, transform=None, trains_text=opts.trains_text)
    data.encode()  # Fills the cache and releases the encoders.

    unet = base.load_unet()
    add_adapter(unet, adapter_config(opts, UNET_TARGETS[opts.lora_targets]), initial, options=opts)
    text_encoders = base.load_text_encoders() if opts.trains_text else None
    if text_encoders:  # With --new_tokens alone, they get only embeddings: textual inversion.
        config = adapter_config(opts, TEXT_TARGETS[opts.lora_targets]) if opts.train_text_encoder else None
        add_text_adapters(text_encoders, config, initial, options=opts)
    model = Denoiser(unet, text_encoders).train()

    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts, text_encoders), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Plans memory; moves, fuses and wraps the model.

    loss = partial(compute_loss, schedule=schedule, opts=opts)
    export = LoraExport(run, updater, base, data, unet=unet, text_encoders=text_encoders)
    snapshots = Snapshots(export)
    checkpoints = Checkpoints(run, updater, data, also_write=export.write)
    validation = Validation(run, updater, base, data, loss, text_encoders=text_encoders)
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
        main(parse_options(Options, description=__doc__, defaults=demo("lora")))


if __name__ == "__main__":
    cli()
