"""Trying a real run's config on the pocket model, in seconds and without touching what the real run uses."""

from collections.abc import Mapping
from typing import Any

from ..console import say

POCKET, POCKET_RESOLUTION = "pocket", 64
AT_MOST = {
    "max_train_steps": 10,
    "train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "lr_warmup_steps": 2,
    "num_class_images": 2,
    "num_validation_images": 1,
    "validation_inference_steps": 8,
}
SIZES = ("resolution", "resolution_height", "bucket_step", "min_bucket_reso", "max_bucket_reso")
OTHER_WEIGHTS = (
    "pretrained_vae_model_name_or_path",
    "controlnet_model_name_or_path",
    "adapter_model_name_or_path",
    "init_lora",
)
ONLY_FOR_THE_REAL_MODEL = (
    *OTHER_WEIGHTS,
    *("revision", "variant", "model_config", "tokenizer_name", "vae_precision", "validation_size", *SIZES),
    *("num_train_epochs", "push_to_hub", "hub_model_id", "hub_private_repo", "hub_public_repo"),
    *("resume_from_checkpoint", "overwrite_output_dir", "overwrite_hub_repo"),
)


def is_trial(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> bool:
    model = "pretrained_model_name_or_path"
    is_for_pocket = stored.get(model) == POCKET or stored.get("resolution", 1024) <= 2 * POCKET_RESOLUTION
    return flags.get(model) == POCKET and not is_for_pocket


def shrunk(stored: Mapping[str, Any], flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """In place of the config's values. Flags still override them."""
    values = {name: value for name, value in stored.items() if name not in ONLY_FOR_THE_REAL_MODEL}
    for name, most in AT_MOST.items():
        if (values.get(name, defaults.get(name)) or 0) > most:
            values[name] = most
    values.setdefault("max_train_steps", AT_MOST["max_train_steps"])
    values["resolution"] = POCKET_RESOLUTION
    if "output_dir" in stored:
        values["output_dir"] = stored["output_dir"].rstrip("/\\") + "-pocket"
    changes = [f"{name} = {values[name]}" for name in values if values[name] != stored.get(name) and name not in flags]
    if subsets := stored.get("subsets"):
        values["subsets"] = tuple({key: own[key] for key in own if key not in SIZES} for own in subsets)
    say(f"A trial on the pocket model, so in place of the config's values: {', '.join(changes)}.")
    dropped = [name for name in stored if name not in values and name not in flags]
    if dropped := dropped + ["the subsets' sizes"] * any(own.keys() & SIZES for own in subsets or ()):
        say(f"Left out of the trial: {', '.join(dropped)}.")
    return values
