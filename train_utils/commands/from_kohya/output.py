"""What kohya saves and shows during a run, as our snapshots and validation."""

from importlib.util import find_spec
from pathlib import PureWindowsPath

from ...diffusion.samplers import known_sampler
from ...errors import TrainingError
from ...files import check_path, read_text
from ...sampling.prompt_files import read_prompts
from .settings import Config, Settings


def _interval(flags: Settings, ours: str, theirs: str) -> Config:
    """Read kohya's `THEIRS_every_n_epochs` or else `_steps`, as our `OURS_epochs` or `_steps`."""
    for unit in ("epochs", "steps"):
        count = flags.number(f"{theirs}_every_n_{unit}", int) or 0
        if count > 0:
            flags.ignore([f"{theirs}_every_n_steps"], "the interval in epochs counts here")
            return {f"{ours}_{unit}": count}
    return {}


def _prompts(flags: Settings) -> list[str]:
    """The prompts themselves, or the name of their file."""
    given = flags.raw("sample_prompts")
    if not given:
        return []
    if not isinstance(given, list):
        path = check_path("sample_prompts", str(given))
        if not (path.is_file() and read_text(path).strip()):
            flags.report.note(f"{given} is not a file with prompts, so no sample images are made.")
            return []
    prompts = [str(prompt) for prompt in given] if isinstance(given, list) else [str(given)]
    try:
        for prompt in prompts:
            read_prompts(prompt, "sample_prompts")
    except TrainingError as error:
        flags.refuse("sample_prompts", str(error).removeprefix("sample_prompts").lstrip(": "))
    return prompts


def validation_options(flags: Settings, *, holds_out_images: bool) -> Config:
    interval = _interval(flags, "validation", "sample")
    is_asked_for = flags.switch("sample_at_first") or interval
    prompts = _prompts(flags) if is_asked_for else []
    flags.ignore(["sample_prompts", "sample_sampler"], "no sample images are made")
    held_out_intervals = ["validate_every_n_epochs", "validate_every_n_steps"]
    if not prompts and holds_out_images:
        return _interval(flags, "validation", "validate")
    if not prompts:
        flags.ignore(held_out_intervals, "without validation_split")
        return {}

    flags.ignore(held_out_intervals, "the held-out loss is measured with the sample images here")
    name = flags.text("sample_sampler") or "ddim"
    sampler = known_sampler(name)
    if not sampler:
        flags.report.note(f"There is no {name} here, so sample images use the model's own sampler.")
    return {
        "validation_prompt": prompts,
        "num_validation_images": 1,
        "validation_sampler": sampler,
        "validation_inference_steps": 30,
        "validation_guidance_scale": 7.5,
        **interval,
    }


def _snapshots(flags: Settings) -> Config:
    files = flags.number("save_n_epoch_ratio", int) or 0
    epochs = flags.number("max_train_epochs", int)
    if files > 0 and epochs:
        flags.ignore(["save_every_n_epochs"], "save_n_epoch_ratio overrides it")
        return {"snapshot_epochs": epochs // files or 1}
    if files > 0:
        flags.report.note("--save_n_epoch_ratio needs the number of epochs; set snapshot_epochs in the config.")
    return _interval(flags, "snapshot", "save")


def _folder(flags: Settings) -> str | None:
    """kohya's runs share a folder and differ in their names. Here each has a folder of that name."""
    folder = flags.text("output_dir")
    name = PureWindowsPath(flags.text("output_name") or "").name
    if not folder:
        return name or None
    return folder.rstrip("/\\") + "/" + (name or "last")


def _upload(flags: Settings) -> Config:
    repository = flags.text("huggingface_repo_id")
    if not repository:
        flags.ignore(["huggingface_repo_visibility", "huggingface_path_in_repo"], "without huggingface_repo_id")
        return {}
    advice = "a run fills a whole repository here, so give each its own --huggingface_repo_id NAME"
    flags.refuse_if_on({"huggingface_path_in_repo": advice})
    is_public = flags.text("huggingface_repo_visibility") == "public"
    return {"push_to_hub": True, "hub_model_id": repository, "hub_public_repo": is_public}


def output_options(flags: Settings) -> Config:
    precision = flags.text("save_precision")
    tracker = flags.text("log_with")
    if tracker == "wandb" and not find_spec("wandb"):
        flags.report.note("log_with wandb needs the wandb package: pip install wandb")
    return {
        "output_dir": _folder(flags),
        "checkpointing_steps": flags.number("save_every_n_steps", int) or None,
        **_snapshots(flags),
        "save_precision": "fp32" if precision == "float" else precision,
        "no_metadata": flags.switch("no_metadata") or None,
        "report_to": tracker,
        "tracker_project_name": flags.text("log_tracker_name"),
        **_upload(flags),
    }
