"""What to say about an unknown flag. Only one that means the same is suggested: a near name may be another thing."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

from .diffusers_flags import FLAGS

SAME_MEANING = {  # By the names in kohya's and other trainers.
    "pretrained_model_name_or_path": "model base_model checkpoint_path",
    "pretrained_vae_model_name_or_path": "vae",
    "train_data_dir": "data_dir dataset_dir image_dir instance_data_dir",
    "class_data_dir": "reg_data_dir",
    "metadata_file": "in_json",
    "repeats": "dataset_repeats num_repeats",
    "masked_loss": "alpha_mask",
    "random_flip": "flip_aug",
    "caption_extension": "caption_extention",
    "lr_min_ratio": "lr_scheduler_min_lr_ratio",
    "conv_rank": "conv_dim",
    "text_encoder_2_lr": "learning_rate_te2",
    "bucket_step": "bucket_reso_steps",
    "image_interpolation_mode": "resize_interpolation",
    "proportion_empty_prompts": "caption_dropout_rate",
    "dry_run": "debug_dataset",
    "dataloader_num_workers": "max_data_loader_n_workers num_workers",
    "snr_gamma": "min_snr_gamma",
    "train_batch_size": "batch_size",
    "num_train_epochs": "max_train_epochs epochs",
    "max_train_steps": "steps",
    "learning_rate": "lr unet_lr",
    "optimizer": "optimizer_type",
    "adam_weight_decay": "weight_decay",
    "lr_num_cycles": "lr_scheduler_num_cycles",
    "lr_power": "lr_scheduler_power",
    "rank": "network_dim lora_rank",
    "lora_alpha": "network_alpha",
    "init_lora": "network_weights",
    "fused_backward": "fused_backward_pass",
    "compile": "torch_compile",
    "checkpointing_steps": "save_every_n_steps save_steps",
    "validation_prompt": "sample_prompts",
    "validation_steps": "sample_every_n_steps validate_every_n_steps",
    "validation_epochs": "sample_every_n_epochs validate_every_n_epochs",
    "report_to": "log_with",
    "tracker_project_name": "log_tracker_name",
    "hub_model_id": "huggingface_repo_id",
    "hub_token": "huggingface_token",
}
ALREADY_SO = {
    "buckets are on by default": "enable_bucket",
    "the cache is always on": "cache_latents cache_latents_to_disk cache_text_encoder_outputs "
    "cache_text_encoder_outputs_to_disk",
    "torch's own attention is always used": "xformers sdpa mem_eff_attn",
    "every checkpoint can be resumed": "save_state save_state_on_train_end",
    "validation always runs before training too": "sample_at_first",
    "only the UNet is trained by default": "network_train_unet_only",
}


def _is_similar_word(word: str, other: str) -> bool:
    if word == other:
        return True
    has_only_letters = (word + other).isalpha()  # fp16 is no misspelling of bf16.
    return has_only_letters and SequenceMatcher(None, word, other).ratio() >= 0.75


def _is_misspelling(typed: str, name: str) -> bool:
    """Whether `typed` is `name` with other underscores, or is similar to it word by word."""
    if typed.replace("_", "") == name.replace("_", ""):
        return True
    typed_words = typed.split("_")
    words = name.split("_")
    return len(typed_words) == len(words) and all(map(_is_similar_word, typed_words, words))


def hint_for(typed: str, options: Collection[str]) -> str:
    """Advise on the unknown flag `typed`, given the script's `options`."""
    name = re.sub(r"[\W_]+", "_", typed.lower()).strip("_")
    for option, synonyms in SAME_MEANING.items():
        if name in synonyms.split() and option in options:
            return f"here it is --{option}"
    for reason, names in ALREADY_SO.items():
        if name in names.split():
            return f"drop it, since {reason}"
    if name in options:
        return f"did you mean --{name}?"
    if scripts := [script for script, flags in FLAGS.items() if name in flags]:
        return f"it belongs to {' and '.join(scripts)}"
    close = [option for option in options if _is_misspelling(name, option)]
    if not close and name != "dataset_config":  # kohya's flag of that name is not our --dataset_config_name.
        close = [option for option in options if option.startswith(name)]
    return f"did you mean --{close[0]}?" if len(close) == 1 else "see --help"
