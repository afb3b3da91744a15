"""What kohya saves and shows during a run, as our snapshots and validation."""

from pathlib import Path, PureWindowsPath
from typing import Any

from ...diffusion.samplers import known_sampler
from ...files import read_text
from .settings import Settings

Config = dict[str, Any]


def _first_of(flags: Settings, *pairs: tuple[str, str]) -> Config:
    return next(({ours: value} for ours, theirs in pairs if (value := flags.number(theirs, int) or 0) > 0), {})


def sample_options(flags: Settings) -> Config:
    when = _first_of(
        flags, ("validation_epochs", "sample_every_n_epochs"), ("validation_steps", "sample_every_n_steps")
    )
    prompts = flags.text("sample_prompts") if when or flags.switch("sample_at_first") else None
    if prompts and not (Path(prompts).is_file() and read_text(Path(prompts)).strip()):
        flags.report.notes.append(f"{prompts} is not a file with prompts, so no sample images are made.")
        prompts = None
    if not prompts:
        return _first_of(
            flags, ("validation_epochs", "validate_every_n_epochs"), ("validation_steps", "validate_every_n_steps")
        )
    if not (sampler := known_sampler(name := flags.text("sample_sampler") or "ddim")):
        flags.report.notes.append(f"There is no {name} here, so sample images use the model's own sampler.")
    settings = {"validation_sampler": sampler, "validation_inference_steps": 30, "validation_guidance_scale": 7.5}
    return {"validation_prompt": [prompts], "num_validation_images": 1, **settings, **when}


def _snapshots(flags: Settings) -> Config:
    if (files := flags.number("save_n_epoch_ratio", int) or 0) > 0:
        if epochs := flags.number("max_train_epochs", int):
            return {"snapshot_epochs": epochs // files or 1}
        flags.report.notes.append("--save_n_epoch_ratio needs the number of epochs; set snapshot_epochs in the config.")
    return _first_of(flags, ("snapshot_epochs", "save_every_n_epochs"), ("snapshot_steps", "save_every_n_steps"))


def output_options(flags: Settings) -> Config:
    """kohya's runs share a folder and differ in their names. Here each has a folder of that name."""
    folder, name = flags.text("output_dir"), flags.text("output_name")
    name = PureWindowsPath(name).name if name else "last" if folder else None
    repository, precision = flags.text("huggingface_repo_id"), flags.text("save_precision")
    is_public = repository and flags.text("huggingface_repo_visibility") == "public"
    return {
        "output_dir": "/".join(filter(None, [(folder or "").rstrip("/\\") or folder, name])) or None,
        "checkpointing_steps": flags.number("save_every_n_steps", int) or None,
        **_snapshots(flags),
        "save_precision": "fp32" if precision == "float" else precision,
        "no_metadata": flags.switch("no_metadata") or None,
        "report_to": flags.text("log_with"),
        "tracker_project_name": flags.text("log_tracker_name"),
        **({"push_to_hub": True, "hub_model_id": repository, "hub_public_repo": is_public} if repository else {}),
    }
