"""An option that is given has an effect, or a warning says why not."""

from collections.abc import Callable, Iterable
from typing import Any

from ..console import say, warn
from .groups import OPTIMIZERS_WITH_FLAGS, LayerOptions
from .optimizer_classes import finds_one_rate
from .pairs import keyword_arguments
from .parser import given_names
from .specs import specs_of


def _anywhere(opts: Any, name: str) -> bool:
    return bool(getattr(opts, name)) or any(subset.get(name) for subset in opts.subsets)


# Options, when they do nothing, and how to say so. A plain "only with that switch" is `option(needs=...)`.
WITHOUT_EFFECT: list[tuple[str, Callable[[Any], object], str]] = [
    (
        "prodigy_beta3 prodigy_decouple prodigy_use_bias_correction prodigy_safeguard_warmup",
        lambda opts: opts.optimizer != "prodigy",
        "without --optimizer prodigy",
    ),
    ("adam_beta1 adam_beta2 adam_epsilon", lambda opts: opts.optimizer == "adafactor", "on Adafactor"),
    (
        "adam_beta1 adam_beta2 adam_epsilon adam_weight_decay",
        lambda opts: opts.optimizer not in OPTIMIZERS_WITH_FLAGS,
        "on this optimizer, which takes --optimizer_args",
    ),
    (
        "text_encoder_lr text_encoder_2_lr new_token_lr loraplus_lr_ratio lr_pattern",
        lambda opts: finds_one_rate(opts.optimizer),
        "on Prodigy or D-Adaptation, which find one rate for all weights",
    ),
    (
        "learning_rate text_encoder_lr text_encoder_2_lr new_token_lr loraplus_lr_ratio lr_pattern lr_scheduler",
        lambda opts: keyword_arguments("optimizer_args", opts.optimizer_args).get("relative_step"),
        "with relative_step=True, where Adafactor sets its own rate",
    ),
    (
        "use_8bit_adam",
        lambda opts: opts.use_8bit_adam and opts.optimizer != "adamw8bit",
        "on another --optimizer than adamw",
    ),
    (
        "lr_warmup_steps",
        lambda opts: opts.lr_scheduler == "constant" and opts.lr_warmup_steps,
        "on the constant schedule; use --lr_scheduler constant_with_warmup",
    ),
    ("lr_warmup_ratio", lambda opts: opts.lr_scheduler == "constant", "on the constant schedule"),
    ("lr_warmup_steps", lambda opts: opts.lr_warmup_ratio is not None, "beside --lr_warmup_ratio"),
    ("lr_min_ratio lr_period", lambda opts: opts.lr_scheduler.startswith("constant"), "on a constant schedule"),
    (
        "huber_c huber_schedule huber_scale",
        lambda opts: opts.loss_type in ("l1", "l2"),
        "without --loss_type huber or smooth_l1",
    ),
    (
        "huber_scale",
        lambda opts: opts.loss_type not in ("l1", "l2") and opts.huber_schedule == "snr",
        "on that schedule",
    ),
    ("huber_delta", lambda opts: opts.loss_type != "l2", "without --loss_type l2; the others take --huber_c"),
    (
        "keep_tokens",
        lambda opts: not (_anywhere(opts, "shuffle_caption") or _anywhere(opts, "caption_tag_dropout_rate")),
        "without --shuffle_caption or --caption_tag_dropout_rate",
    ),
    (
        "merge_token_chunks",
        lambda opts: opts.max_token_length and opts.max_token_length <= 75,
        "on training with a --max_token_length of one chunk",
    ),
    (
        "lr_num_cycles",
        lambda opts: opts.lr_scheduler != "cosine_with_restarts",
        "without --lr_scheduler cosine_with_restarts",
    ),
    ("lr_power", lambda opts: opts.lr_scheduler != "polynomial", "without --lr_scheduler polynomial"),
    ("num_train_epochs", lambda opts: opts.max_train_steps, "beside --max_train_steps"),
    (
        "bucket_step min_bucket_reso max_bucket_reso bucket_no_upscale",
        lambda opts: opts.no_buckets and not opts.subsets,
        "with --no_buckets",
    ),
    (
        "min_bucket_reso max_bucket_reso",
        lambda opts: opts.bucket_no_upscale and not (opts.no_buckets or opts.subsets),
        "with --bucket_no_upscale",
    ),
    ("lokr_factor", lambda opts: getattr(opts, "adapter_type", "lokr") != "lokr", "without --adapter_type lokr"),
    ("loraplus_lr_ratio", lambda opts: getattr(opts, "adapter_type", "lora") != "lora", "on LoHa or LoKr"),
    ("lora_targets", lambda opts: getattr(opts, "target_pattern", ()), "beside --target_pattern"),
    (
        "conv_rank conv_alpha",
        lambda opts: getattr(opts, "lora_targets", "convolutions") != "convolutions" and not opts.target_pattern,
        "without --lora_targets convolutions",
    ),
    ("checkpoints_total_limit", lambda opts: not opts.checkpointing_steps, "with --checkpointing_steps 0"),
    ("logging_dir", lambda opts: opts.report_to in ("none", "wandb"), "without TensorBoard in --report_to"),
    ("tracker_project_name", lambda opts: opts.report_to == "none", "with --report_to none"),
    (
        "class_data_dir num_class_images sample_batch_size prior_generation_precision",
        lambda opts: not getattr(opts, "with_prior_preservation", True),
        "without --with_prior_preservation, so no class images are trained on",
    ),
    (
        "class_prompt prior_loss_weight",
        lambda opts: not (getattr(opts, "with_prior_preservation", True) or getattr(opts, "preserve_class", False)),
        "without --with_prior_preservation or --preserve_class",
    ),
    (
        "rank lora_alpha lora_dropout adapter_type lora_targets loraplus_lr_ratio scale_weight_norms "
        + " ".join(specs_of(LayerOptions)),
        lambda opts: getattr(opts, "train_full_unet", False),
        "with --train_full_unet, which has no adapter",
    ),
    (
        "timestep_bias_portion",
        lambda opts: getattr(opts, "timestep_bias_strategy", None) in ("none", "range"),
        "without --timestep_bias_strategy earlier or later",
    ),
    (
        "timestep_bias_begin timestep_bias_end",
        lambda opts: getattr(opts, "timestep_bias_strategy", "range") != "range",
        "without --timestep_bias_strategy range",
    ),
    (
        "timestep_bias_strategy",
        lambda opts: opts.timestep_bias_strategy != "none" and getattr(opts, "timestep_bias_multiplier", 0) == 1,
        "while --timestep_bias_multiplier is 1",
    ),
    ("conditioning_image_column", lambda opts: opts.conditioning_data_dir, "beside --conditioning_data_dir"),
    ("conditioning_image_column", lambda opts: getattr(opts, "control_from", None), "beside --control_from"),
    (
        "original_image_column",
        lambda opts: getattr(opts, "original_image_data_dir", None),
        "beside --original_image_data_dir",
    ),
]


def warn_of_no_effect(opts: object, names: Iterable[str], reason: str) -> None:
    """For those of `names` that the user has given."""
    given = given_names(opts)
    if flags := [f"--{name}" for name in names if name in given]:
        warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}")


def check_effects(opts: Any) -> None:
    """What follows from the options alone. The parts that know the model, the device or the data say the rest."""
    given = given_names(opts)
    for name, spec in specs_of(type(opts)).items():
        if name in given and spec.rules.obsolete:
            say(f"--{name} has no effect. {spec.rules.help}")
        elif spec.rules.needs and getattr(opts, spec.rules.needs) in (None, False, (), "none", ""):
            warn_of_no_effect(opts, [name], f"without --{spec.rules.needs}")
    for names, is_idle, reason in WITHOUT_EFFECT:
        if given.intersection(names.split()) and is_idle(opts):
            warn_of_no_effect(opts, names.split(), reason)
