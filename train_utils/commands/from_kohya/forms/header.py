"""The settings that kohya records in the header of a LoRA file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....errors import TrainingError
from ....formats.header import OWN_MARK, PREDICTION_KEYS, PREDICTION_TYPES, Header
from ....formats.shareable import size_before_resizing
from ....formats.single_file import open_tensors
from ..recipe import LORA_SCRIPT, Recipe, Table, take_flags
from ..settings import Report, Settings, Unknown

RENAMED = {
    "batch_size_per_device": "train_batch_size",
    "debiased_estimation": "debiased_estimation_loss",
    "sd_model_name": "pretrained_model_name_or_path",
    "vae_name": "vae",
    "vae_scale_factor": "vae_custom_scale",
    "vae_shift_factor": "vae_custom_shift",
}
NO_EFFECT = {
    "a record of the run": """
        session_id training_started_at training_finished_at training_comment sd_scripts_commit_hash base_model_version
        sd_model_hash new_sd_model_hash vae_hash new_vae_hash epoch steps num_epochs num_batches_per_epoch
        total_batch_size
        """,
    "it describes the images that it was trained on": """
        datasets subsets dataset_dirs reg_dataset_dirs tag_frequency bucket_info num_train_images num_reg_images
        num_validation_images is_dreambooth img_count image_dir metadata_file num_repeats class_tokens is_reg
        """,
}
ONLY_FOR_FLOW = """
    discrete_flow_shift timestep_sampling sigmoid_scale weighting_scheme logit_mean logit_std mode_scale guidance_scale
    """
NOT_RECORDED = (
    "the timestep range, the scheduler's cycles, floor and class, the bucket step, the captions' extension, masks, "
    "the loss flags for v-prediction, --full_bf16 or --network_weights; with a dataset config, --bucket_no_upscale or "
    "a subset's caption dropout; and without one, the captions' prefix, suffix and wildcards"
)


def _as_setting(value: Any) -> Any:
    """Python's `str` wrote lists and tuples, and "None" for what was not set."""
    if isinstance(value, str) and re.fullmatch(r"[\[(][-+\d.e, ]*[\])]", value):
        return re.findall(r"[-+\d.e]+", value)
    return None if value in ("None", "") else value


def _first_subset(recorded: Mapping[str, str]) -> Table:
    if "datasets" not in recorded:
        return {}
    dataset = json.loads(recorded["datasets"])[0]
    return {**dataset, **dataset["subsets"][0]}


def _folders(recorded: Mapping[str, str]) -> str:
    folders = []
    for key, kind in (("dataset_dirs", "images"), ("reg_dataset_dirs", "regularization images")):
        for name, facts in json.loads(recorded.get(key, "{}")).items():
            folders.append(f"{name} ({facts['img_count']} {kind} x {facts['n_repeats']})")
    return ", ".join(folders) or "unnamed folders"


def _network_args(recorded: Mapping[str, str]) -> list[str]:
    arguments = json.loads(recorded.get("network_args", "{}")) or {}
    return [f"{name}={value}" for name, value in arguments.items() if value not in (None, "None")]


def _optimizer(stored: Settings) -> Table:
    """It is recorded as `package.Class(name=value,...)`."""
    name, _, arguments = str(stored.take("optimizer") or "").removesuffix(")").partition("(")
    words = re.split(r",(?=\w+=)", arguments) if arguments else None
    schedule = str(stored.take("lr_scheduler") or "constant").partition(":")[0]  # Adafactor's has its rate there.
    return {"optimizer_type": name, "optimizer_args": words, "lr_scheduler": schedule}


def _objective(metadata: Mapping[str, str], stored: Settings) -> Table:
    stated = [metadata[key].lower() for key in PREDICTION_KEYS if _as_setting(metadata.get(key))]
    prediction = PREDICTION_TYPES.get(stated[0]) if stated else "epsilon"
    if prediction is None and not stored.report.skips("prediction_type"):
        stored.report.refuse(f"prediction_type: {stated[0]!r} is not known here", "prediction_type")
    if prediction == "flow" or stored.is_on("flow_model"):
        shifts = [stored.take("flow_uniform_static_ratio"), stored.take("discrete_flow_shift")]
        missing = Unknown("shift", "the header is for rectified flow, but does not record the shift")
        return {"flow_model": True, "flow_uniform_static_ratio": next(filter(None, shifts), missing)}
    stored.ignore(ONLY_FOR_FLOW.split(), "only for rectified flow")
    return {"v_parameterization": prediction == "v_prediction" or None}


def _before_resizing(recorded: Mapping[str, str], scale: float | None, report: Report) -> Table:
    """kohya's resizing replaces the rank and alpha. It keeps alpha / rank, and puts the old rank in the comment."""
    trained = size_before_resizing(recorded.get("training_comment", ""))
    if not trained and recorded.get("network_dim") != "Dynamic":
        return {}
    names = ("network_dim", "network_alpha")
    values: Table = {name: Unknown(name, "the LoRA was resized, and its header has lost this") for name in names}
    if not trained:
        return values

    rank, alpha = trained
    report.note(f"The LoRA was resized after training, so the config has the rank that was trained, {rank}.")
    values["network_dim"] = int(rank)
    size = [recorded.get(name, "") for name in names]
    if scale is None and all(re.fullmatch(r"[1-9]\d*(\.\d+)?|0\.\d*[1-9]\d*", text) for text in size):
        scale = float(size[1]) / float(size[0])
    if alpha:
        values["network_alpha"] = alpha
    elif scale:
        values["network_alpha"] = f"{scale * int(rank):.3g}"  # The file's alphas may be rounded to fp16.
    return values


def _add_notes(recorded: Mapping[str, str], values: Table, folders: str, report: Report) -> None:
    report.note(f"A header does not record {NOT_RECORDED}. Add any of kohya's flags after the file's name.")
    epochs = recorded.get("num_epochs", "?")
    steps = recorded.get("max_train_steps", "?")
    report.note(f"It was trained for {epochs} epochs, which were {steps} steps, on {folders}.")
    if rates := [f"--{name}" for name in ("unet_lr", "text_encoder_lr", "network_train_unet_only") if values.get(name)]:
        report.note(f"The header sets {', '.join(rates)}, which a --learning_rate does not override.")
    sizes = [
        recorded.get(key, "") for key in ("total_batch_size", "batch_size_per_device", "gradient_accumulation_steps")
    ]
    if all(size.isdecimal() for size in sizes):
        total, batch, accumulation = map(int, sizes)
        if total > batch * accumulation:
            report.note(f"Several GPUs made a step of {total} images; on one, raise gradient_accumulation_steps.")
    if "datasets" in recorded:
        report.note("The settings about images and captions are those of its first subset.")


def read_metadata(given: Mapping[str, Any], path: Path, report: Report, scale: float | None = None) -> Recipe:
    """Read a header's keys. `scale` is alpha / rank as the tensors have it."""
    # A viewer's copy may have the values unpacked.
    metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in given.items()}
    metadata = {key: "None" if value == "null" else value for key, value in metadata.items()}
    recorded = {key.removeprefix("ss_"): value for key, value in metadata.items() if key.startswith("ss_")}
    if OWN_MARK.items() <= metadata.items():
        raise TrainingError(
            f"{path} was trained with these scripts, not kohya's; pass its run's config.toml to --config"
        )
    if "learning_rate" not in recorded:
        raise TrainingError(f"{path} does not record how kohya trained it: its header has no ss_learning_rate")
    version = recorded.get("base_model_version", "Stable Diffusion 1 or 2")
    if not version.startswith("sdxl"):
        raise TrainingError(f"{path} was trained on {version!r}, not on SDXL")
    try:
        facts = recorded | _first_subset(recorded) | {"network_args": _network_args(recorded) or None}
        folders = _folders(recorded)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TrainingError(
            f"{path}: the datasets or network arguments in its header are damaged ({error!r})"
        ) from error

    facts = {key: value for key, value in facts.items() if not report.skips(f"ss_{key}")}
    stored = Settings(
        {RENAMED.get(key, key): _as_setting(value) for key, value in facts.items()}, report, "ss_{}".format
    )
    for reason, names in NO_EFFECT.items():
        stored.ignore(names.split(), reason)
    values = {"caption_extension": ".txt"} | _optimizer(stored) | _objective(metadata, stored)
    values |= take_flags(stored) | _before_resizing(recorded, scale, report)
    _add_notes(recorded, values, folders, report)
    return Recipe(values, LORA_SCRIPT)


def _scale_of_a_linear_layer(header: Header) -> float | None:
    for name, shape in header.shapes.items():
        alpha = name.replace(".lora_down.weight", ".alpha")
        if alpha != name and len(shape) == 2 and shape[0] and header.shapes.get(alpha) in ([], [1]):
            with open_tensors(header.path) as file:
                return file.get_tensor(alpha).item() / shape[0]
    return None


def read_header(path: Path, report: Report) -> Recipe:
    header = Header(path)
    recipe = read_metadata(header.metadata, path, report, _scale_of_a_linear_layer(header))
    # Only the tensors show these.
    if not any(name.startswith("lora_te") for name in header.shapes):
        recipe.values["network_train_unet_only"] = True
    if not any(name.startswith("lora_unet") for name in header.shapes):
        recipe.values["network_train_text_encoder_only"] = True
    if header.prediction_type == "v_prediction":
        recipe.values["v_parameterization"] = True
    return recipe
