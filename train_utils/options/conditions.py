"""The conditions under which one of the shared options has no effect. A field names them with `ignored=`."""

from typing import Any

from .optimizer_classes import OPTIMIZERS_WITH_FLAGS, finds_one_rate
from .pairs import keyword_arguments
from .specs import When


def _moves_tags(opts: Any) -> bool:
    return any(subset.shuffle_caption or subset.caption_tag_dropout_rate for subset in opts.by_subset())


WITHOUT_PRODIGY = When("without --optimizer prodigy", lambda opts: opts.optimizer != "prodigy")
ON_ADAFACTOR = When("on Adafactor", lambda opts: opts.optimizer == "adafactor")
ON_OTHER_OPTIMIZERS = When(
    "on this optimizer, which takes --optimizer_args", lambda opts: opts.optimizer not in OPTIMIZERS_WITH_FLAGS
)
WITHOUT_ADAMW = When(
    "on another --optimizer than adamw", lambda opts: opts.use_8bit_adam and opts.optimizer != "adamw8bit"
)
WITH_ONE_RATE = When(
    "on Prodigy or D-Adaptation, which find one rate for all weights", lambda opts: finds_one_rate(opts.optimizer)
)
WITH_RELATIVE_STEP = When(
    "with relative_step=True, where Adafactor sets its own rate",
    lambda opts: keyword_arguments("optimizer_args", opts.optimizer_args).get("relative_step"),
)

WITHOUT_WARMUP = When(
    "on the constant schedule; use --lr_scheduler constant_with_warmup",
    lambda opts: opts.lr_scheduler == "constant" and (opts.lr_warmup_steps or opts.lr_warmup_ratio),
)
WITHOUT_DECAY = When("on a constant schedule", lambda opts: opts.lr_scheduler.startswith("constant"))
WITHOUT_RESTARTS = When(
    "without --lr_scheduler cosine_with_restarts", lambda opts: opts.lr_scheduler != "cosine_with_restarts"
)
WITHOUT_POLYNOMIAL = When("without --lr_scheduler polynomial", lambda opts: opts.lr_scheduler != "polynomial")

WITHOUT_HUBER = When("without --loss_type huber or smooth_l1", lambda opts: opts.loss_type in ("l1", "l2"))
ON_THE_SNR_SCHEDULE = When(
    "on that schedule", lambda opts: opts.loss_type not in ("l1", "l2") and opts.huber_schedule == "snr"
)
WITHOUT_L2 = When("without --loss_type l2; the others take --huber_c", lambda opts: opts.loss_type != "l2")

WITH_FIXED_TAGS = When("without --shuffle_caption or --caption_tag_dropout_rate", lambda opts: not _moves_tags(opts))
WITH_ONE_CHUNK = When(
    "on training with a --max_token_length of one chunk",
    lambda opts: opts.max_token_length and opts.max_token_length <= 75,
)
WITHOUT_BUCKETS = When("with --no_buckets", lambda opts: opts.no_buckets and not opts.subsets)
WITHOUT_UPSCALING = When(
    "with --bucket_no_upscale", lambda opts: opts.bucket_no_upscale and not (opts.no_buckets or opts.subsets)
)

WITHOUT_CHECKPOINTS = When("with --checkpointing_steps 0", lambda opts: not opts.checkpointing_steps)
WITHOUT_TENSORBOARD = When("without TensorBoard in --report_to", lambda opts: opts.report_to in ("none", "wandb"))
WITHOUT_TRACKERS = When("with --report_to none", lambda opts: opts.report_to == "none")
