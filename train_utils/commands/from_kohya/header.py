"""The settings that kohya records in the header of a LoRA file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import TrainingError
from ...formats.header import OWN_MARK, Header
from ...options.kohya_flags import FLAGS
from .settings import Report

RENAMED = {
    "batch_size_per_device": "train_batch_size",
    "debiased_estimation": "debiased_estimation_loss",
    "sd_model_name": "pretrained_model_name_or_path",
    "vae_name": "vae",
}
NOT_RECORDED = (
    "the timestep range, the scheduler's cycles, floor and class, the bucket step, the captions' extension, masks, "
    "the loss flags for v-prediction, --full_bf16 or --network_weights; with a dataset config, --bucket_no_upscale or "
    "a subset's caption dropout; and without one, the captions' prefix, suffix and wildcards"
)


def _as_setting(value: Any) -> Any:
    """Python's `str` wrote lists and tuples."""
    if isinstance(value, str) and re.fullmatch(r"[\[(][-+\d.e, ]*[\])]", value):
        return re.findall(r"[-+\d.e]+", value)
    return None if value == "None" else value


def _first_dataset(recorded: Mapping[str, str]) -> dict[str, Any]:
    if "datasets" not in recorded:
        return {}
    dataset = json.loads(recorded["datasets"])[0]
    return {**dataset, **dataset["subsets"][0]}


def _folders(recorded: Mapping[str, str]) -> str:
    folders = [json.loads(recorded.get(key, "{}")) for key in ("dataset_dirs", "reg_dataset_dirs")]
    return ", ".join(
        f"{name} ({facts['img_count']} {kind} x {facts['n_repeats']})"
        for own, kind in zip(folders, ("images", "regularization images"), strict=True)
        for name, facts in own.items()
    )


def settings_in_header(path: Path, report: Report) -> dict[str, Any]:
    header = Header(path)
    recorded = {key.removeprefix("ss_"): value for key, value in header.metadata.items() if key.startswith("ss_")}
    if OWN_MARK.items() <= header.metadata.items():
        raise TrainingError(
            f"{path} was trained with these scripts, not kohya's; pass its run's config.toml to --config"
        )
    if "learning_rate" not in recorded:
        raise TrainingError(f"{path} does not record how kohya trained it: its header has no ss_learning_rate")
    if not (version := recorded.get("base_model_version", "Stable Diffusion 1 or 2")).startswith("sdxl"):
        raise TrainingError(f"{path} was trained on {version!r}, not on SDXL")
    try:
        facts = {**recorded, **_first_dataset(recorded)}
        network_args = [f"{key}={value}" for key, value in json.loads(recorded.get("network_args", "{}")).items()]
        folders = _folders(recorded)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TrainingError(
            f"{path}: the datasets or network arguments in its header are damaged ({error!r})"
        ) from error
    values = {RENAMED.get(key, key): _as_setting(value) for key, value in facts.items()}
    values = {key: value for key, value in values.items() if key in FLAGS and key != "training_comment"}
    optimizer, _, arguments = recorded.get("optimizer", "").removesuffix(")").partition("(")
    parts = {name.split("_")[1][:2] for name in header.shapes if name.startswith("lora_")}
    values |= {
        "optimizer_type": optimizer,
        "optimizer_args": re.split(r",(?=\w+=)", arguments) if arguments else None,
        "network_args": [pair for pair in network_args if not pair.endswith("=None")] or None,
        "lr_scheduler": recorded.get("lr_scheduler", "constant").partition(":")[0],
        "network_train_unet_only": "te" not in parts or None,
        "network_train_text_encoder_only": "un" not in parts or None,
        "v_parameterization": header.prediction_type == "v_prediction" or None,
        "caption_extension": ".txt",
    }
    report.notes.append(f"A header does not record {NOT_RECORDED}. Add any of kohya's flags after the file's name.")
    epochs, steps = (recorded.get(key, "?") for key in ("num_epochs", "max_train_steps"))
    report.notes.append(
        f"It was trained for {epochs} epochs, which were {steps} steps, on {folders or 'unnamed folders'}."
    )
    if rates := [f"--{name}" for name in ("unet_lr", "text_encoder_lr", "network_train_unet_only") if values.get(name)]:
        report.notes.append(f"The header sets {', '.join(rates)}, which a --learning_rate does not override.")
    batch = [
        recorded.get(key, "") for key in ("total_batch_size", "batch_size_per_device", "gradient_accumulation_steps")
    ]
    if all(map(str.isdecimal, batch)) and int(batch[0]) > int(batch[1]) * int(batch[2]):
        report.notes.append(
            f"Several GPUs made a step of {batch[0]} images; on one, raise gradient_accumulation_steps."
        )
    if "datasets" in recorded:
        report.notes.append("The settings about images and captions are those of its first subset.")
    return values
