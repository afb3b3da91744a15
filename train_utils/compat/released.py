"""Earlier releases' classes and functions, as calls of today's. Only here does the library pick parts by type."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import peft
import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from .. import batches, checkpoints, evaluation, export, models, optimization, run
from ..dataset.examples import Form
from ..diffusion import NoiseSchedule
from ..memory.budget import MemoryBudget
from ..models.adapter_weights import adapter_layers
from ..options import refuse_if
from ..options.groups import LossOptions, NoiseOptions
from ..options.specs import specs_of
from ..randomness import seed_at

TEXT_TARGETS, UNET_TARGETS = models.TEXT_TARGETS, models.UNET_TARGETS
RELEASED_LOSS_OPTIONS = {"snr_gamma", "noise_offset", "huber_delta", "min_timestep", "max_timestep"}


@dataclass
class Batch(batches.Batch):
    pictures: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: batches.Batch) -> "Batch":
        return batch if isinstance(batch, cls) else cls(**vars(batch), pictures={**batch.pixels, **batch.vae_modes})

    def part(self, rows: slice) -> Any:
        return replace(super().part(rows), pictures={key: value[rows] for key, value in self.pictures.items()})  # type: ignore[call-arg]


@dataclass(frozen=True)
class Companion:
    key: str
    column: str
    folder: str | None = None
    kind: str = "pixels"
    for_validation: tuple[str, ...] = ()
    folder_flag: str = "a folder of them"
    validation_flag: str = "--validation_image"

    def as_paired(self, is_validated: bool) -> batches.PairedImage:
        forms: dict[str, tuple[Form, ...]] = {"pixels": ("pixels",), "latents": ("vae_mode",), "mask": ("loss_mask",)}
        values = {name: value for name, value in vars(self).items() if name not in ("kind", "for_validation")}
        own = forms[self.kind] + (forms["mask"] if self.key == "mask" else ())
        return batches.PairedImage(**values, forms=own, for_validation=self.for_validation if is_validated else None)


class Run(run.Run):
    held_out_loss: float | None = None
    saved: run.Saved | None = None

    def __init__(self, opts: Any) -> None:
        """Such a script's `compute_loss` was written before most loss options, and would ignore them."""
        own = {name for kind in type(opts).__mro__ if "train_utils" not in kind.__module__ for name in vars(kind)}
        defaults = specs_of(NoiseOptions) | specs_of(LossOptions)
        newer = defaults.keys() - RELEASED_LOSS_OPTIONS - own
        flags = ", ".join(f"--{name}" for name in sorted(newer) if getattr(opts, name) != defaults[name].default)
        refuse_if(flags, f"this copy of an earlier script cannot read {flags}; start from a copy of today's")
        super().__init__(opts)

    def log(self, step: int, result: run.StepResult, held_out_loss: float | None = None) -> None:  # type: ignore[override]
        self.steps_done, self.held_out_loss = step, held_out_loss
        super().log(step, result, held_out_loss=held_out_loss)

    def finish(self) -> None:  # type: ignore[override]
        super().finish(self.saved)


class BaseModel(models.BaseModel):
    opts: Any

    def __init__(self, opts: Any, precision: Any, *, input_latents: int | None = None) -> None:
        super().__init__(opts, precision, MemoryBudget(opts, precision), input_latents=input_latents)
        self.opts = opts

    def noise_schedule(self, *, edm: bool = False) -> NoiseSchedule:  # type: ignore[override]
        return super().noise_schedule(self.opts.min_timestep, self.opts.max_timestep, edm=edm)

    def find_side_model(self, option: str, kind: type) -> Path | None:
        return self.find_model(getattr(self.opts, option), kind, option)


class Adapters:
    def __init__(self, opts: Any, base: BaseModel) -> None:
        self.opts, text = opts, {"train_text_encoder": opts.train_text_encoder, "new_tokens": opts.new_tokens}
        self.initial = models.InitialLora(opts.init_lora, base, **text)
        base.add_tokens(opts.new_tokens, opts.new_token_init)

    def _config(self, targets: Sequence[str]) -> Any:
        opts, shared = self.opts, {"r": self.opts.rank, "target_modules": list(targets)}
        alpha, dropout = opts.lora_alpha or opts.rank, opts.lora_dropout
        if opts.adapter_type == "lora":
            own = {"lora_dropout": dropout, "use_dora": opts.use_dora, "init_lora_weights": "gaussian"}
            return peft.LoraConfig(**shared, lora_alpha=alpha, **own)
        lokr = partial(peft.LoKrConfig, decompose_factor=opts.lokr_factor or -1)
        lycoris = peft.LoHaConfig if opts.adapter_type == "loha" else lokr
        return lycoris(**shared, alpha=alpha, rank_dropout=dropout)

    def add_to_unet(self, unet: nn.Module, targets: Sequence[str]) -> None:
        models.add_adapter(unet.requires_grad_(False), self._config(targets), self.initial, options=self.opts)

    def add_to_text_encoders(self, encoders: models.TextEncoders, targets: Sequence[str]) -> None:
        if config := self._config(targets) if self.opts.train_text_encoder else None:
            encoders.requires_grad_(False)
        models.add_text_adapters(encoders, config, self.initial, options=self.opts)


class TrainingData(batches.TrainingData):
    def __init__(self, base: BaseModel, companions: Sequence[Companion] = (), **arguments: Any) -> None:
        validated = next((companion for companion in companions if companion.kind != "mask"), None)
        super().__init__(base.opts, base, [each.as_paired(each is validated) for each in companions], **arguments)
        self.opts = base.opts

    def encode(self) -> None:
        super().encode()
        torch.manual_seed(seed_at(self.opts.seed, "initial weights"))

    def batches(self, step: int) -> Iterator[Batch]:
        return map(Batch.of, super().batches(step))

    def held_out_batches(self) -> Iterator[Batch]:
        return map(Batch.of, super().held_out_batches())


def add_class_pictures(
    data: TrainingData, folder: str, prompt: str, wanted: int, batch_size: int, precision_name: str | None
) -> None:
    given = {"class_data_dir": folder, "class_prompt": prompt, "num_class_images": wanted}
    given |= {"sample_batch_size": batch_size, "prior_generation_precision": precision_name}
    evaluation.add_class_images(SimpleNamespace(**vars(data.opts) | given), data.base, data)


def _find(module: nn.Module, kind: type) -> Any:
    """The first of that kind that is trained, or else the first."""
    found = [inner for inner in module.modules() if isinstance(inner, kind)]
    return max(found, key=lambda each: any(p.requires_grad for p in each.parameters()), default=None)


class Updater:
    def __init__(self, run: Run, data: TrainingData, module: nn.Module) -> None:
        self.run, self.data, self.opts = run, data, (opts := run.opts)
        self.parts = {"unet": _find(module, UNet2DConditionModel), "text_encoders": _find(module, models.TextEncoders)}
        groups = optimization.parameter_groups(module, opts, self.parts["text_encoders"])
        optimizer = optimization.make_optimizer(groups, opts, run.device)
        self.lr_scheduler = optimization.make_lr_scheduler(optimizer, opts, data.total_steps)
        ema = optimization.EMA(opts.ema_decay) if opts.use_ema else None
        self.current = optimization.prepare(run, data, module.train(), optimizer, self.lr_scheduler, ema)
        self.context = (run, self.current, data.base, data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)

    def step(self) -> run.StepResult:
        result = self.current.step()
        self.lr_scheduler.step()
        return result


class Checkpoints(checkpoints.Checkpoints):
    run: Run

    def __init__(self, updater: Updater) -> None:
        has_adapter = any(part and adapter_layers(part) for part in updater.parts.values())
        lora = export.LoraExport(*updater.context, **updater.parts) if has_adapter else None
        super().__init__(updater.run, updater.current, updater.data, also_write=lora.write if lora else None)
        self.snapshots = export.Snapshots(lora) if lora else None
        self.resume()
        self.run.open_output()

    def _check_order(self, step: int) -> None:
        """These scripts were free to skip a step."""

    def save_if_due(self, step: int) -> None:  # type: ignore[override]
        super().save_if_due(step, self.run.held_out_loss if self.run.steps_done == step else None)
        if self.snapshots and step == self.updater.steps_done:
            self.snapshots.save_if_due(step)


class Validation(evaluation.Validation):
    def __init__(
        self, updater: Updater, loss: Callable[..., Tensor], picture_guidance: Mapping[str, float] | None = None
    ) -> None:
        run, current, base, data = updater.context
        super().__init__(
            run,
            current,
            base,
            data,
            loss,
            text_encoders=updater.parts["text_encoders"],
            image_guidance=picture_guidance,
        )
        self.sample_baseline()

    def _check_order(self, step: int, caller: str) -> None:
        """As in `Checkpoints`."""

    def _denoise(self, noisy_latents: Tensor, timesteps: Tensor, batch: batches.Batch) -> Tensor:
        return super()._denoise(noisy_latents, timesteps, Batch.of(batch))

    def draw_if_due(self, step: int) -> None:
        self.sample_if_due(step)

    def finish(self) -> None:  # type: ignore[override]
        super().finish(getattr(self.run, "saved", None))


def save_lora(updater: Updater) -> None:
    updater.run.saved = export.LoraExport(*updater.context, **updater.parts).save()


def save_side_model(updater: Updater, model: nn.Module) -> None:
    updater.run.saved = export.ModelExport(*updater.context, model=model).save()


def save_pipeline(
    updater: Updater, pipeline_class: str = "StableDiffusionXLPipeline", single_file: bool = False
) -> None:
    layout: dict[str, Any] = {"pipeline_class": pipeline_class, "single_file": single_file, **updater.parts}
    updater.run.saved = export.PipelineExport(*updater.context, **layout).save()
