"""The settings that people look for beside a published model. None of them is a caption, a file's name or a path."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..batches import TrainingData
from ..models.adapter_flags import options_from_init_lora
from ..options import TrainOptions
from ..options.length import usual_warmup


@dataclass(frozen=True)
class Setting:
    title: str  # For the card and the report.
    key: str  # For the header, as kohya names it: Civitai and the LoRA browsers read those names.
    value: str


class Settings:
    """The settings as read from the model and the optimizer that the script built, which may differ from its flags."""

    def __init__(
        self, options: TrainOptions, precision: str, data: TrainingData, model: nn.Module, optimizer: Optimizer
    ) -> None:
        self.opts = options
        self.precision = precision
        self.data = data
        self.optimizer_name = type(optimizer).__name__
        self.learning_rate = _peak_rate(optimizer.param_groups[0])
        self.text_encoder_lr = _text_encoder_rate(model, optimizer)
        self.rank, self.alpha = _rank_and_alpha(model)
        self.of_init_lora = options_from_init_lora(model, options)

        self._base_hash: str | None = None
        self._hashing = threading.Thread(target=self._hash_base_model, daemon=True)  # It is 7 GB to read.
        self._hashing.start()

    def _hash_base_model(self) -> None:
        if ranks.is_main():
            with suppress(OSError):  # The file may have been moved since it was loaded.
                self._base_hash = self.data.base.sha256()

    def wait_for_hash(self) -> None:
        self._hashing.join()

    def taken(self) -> dict[str, Any]:
        """The options that followed from the data, so that they can be stored as if they were given."""
        opts = self.opts
        values = {}
        if not (opts.max_train_steps or opts.num_train_epochs):
            values["max_train_steps"] = self.data.total_steps
        if opts.lr_scheduler != "constant" and opts.lr_warmup_steps is None and opts.lr_warmup_ratio is None:
            values["lr_warmup_steps"] = usual_warmup(self.data.total_steps)
        return values

    def at(self, step: int, *, waits_for_hash: bool = True) -> list[Setting]:
        if waits_for_hash:
            self.wait_for_hash()
        opts = self.opts
        data = self.data
        base = data.base
        rows = [
            ("Base model", "ss_sd_model_name", base.name),
            ("Its SHA-256" if base.file else "Its UNet's SHA-256", "ss_new_sd_model_hash", self._base_hash),
            ("Trigger", "modelspec.trigger_phrase", data.trigger),
            ("Rank", "ss_network_dim", self.rank),
            ("Alpha", "ss_network_alpha", self.alpha),
            ("Optimizer", "ss_optimizer", self.optimizer_name),
            ("Learning rate", "ss_learning_rate", self.learning_rate),
            ("Text encoders' rate", "ss_text_encoder_lr", self.text_encoder_lr),
            ("Scheduler", "ss_lr_scheduler", opts.lr_scheduler),
            ("Steps", "ss_steps", step),
            ("Planned steps", "ss_max_train_steps", data.total_steps),
            ("Whole epochs", "ss_epoch", step // data.steps_per_epoch),
            ("Images", "ss_num_train_images", len(data.examples) if data.has_images else None),
            ("Images in a step", "ss_total_batch_size", data.samples_per_step),
            ("Resolution", "ss_resolution", data.image_size),
            ("Min-SNR gamma", "ss_min_snr_gamma", opts.snr_gamma),
            ("Noise offset", "ss_noise_offset", opts.noise_offset or None),
            ("Precision", "ss_mixed_precision", self.precision),
            ("Seed", "ss_seed", opts.seed),
        ]
        return [Setting(title, key, str(value)) for title, key, value in rows if value is not None]


def _peak_rate(group: dict[str, Any]) -> float | None:
    rate = group.get("initial_lr", group.get("lr"))  # A scheduler has already lowered `lr` for the warm-up.
    return None if rate is None else float(rate)


def _text_encoder_rate(model: nn.Module, optimizer: Optimizer) -> float | None:
    weights = {p for name, p in model.named_parameters() if "text_encoder" in name and not name.endswith("new_rows")}
    for group in optimizer.param_groups:
        if weights.intersection(group["params"]):
            return _peak_rate(group)
    return None


def _rank_and_alpha(model: nn.Module) -> tuple[int | None, float | None]:
    """Read the rank and alpha of the adapter that was added last to the first part that has one."""
    for module in model.modules():
        if configs := vars(module).get("peft_config"):
            config = list(configs.values())[-1]
            rank = getattr(config, "r", None)
            alpha = getattr(config, "lora_alpha", getattr(config, "alpha", None))
            return rank, alpha
    return None, None
