"""Finding the checkpoint that `--resume_from_checkpoint` means, or saying how else to go on."""

from collections.abc import Sequence
from pathlib import Path

from .. import ranks
from ..console import say, warn
from ..errors import TrainingError
from ..formats.checkpoint import STATE_FILE, Checkpoint, DamagedCheckpoint
from ..options.groups import OutputOptions
from .checkpoint_folders import checkpoints_in, is_in_our_format

SIDE_MODEL_FLAGS = {
    b'"ControlNetModel"': "--controlnet_model_name_or_path",
    b'"T2IAdapter"': "--adapter_model_name_or_path",
}


def _open_together(folder: Path) -> Checkpoint:
    """Open a checkpoint, with each rank verifying a share of the files. Any rank's error is raised on all."""
    try:
        result: Checkpoint | TrainingError = Checkpoint.open(folder)
    except TrainingError as error:
        result = error
    for outcome in ranks.gather(result):
        if isinstance(outcome, TrainingError):
            outcome.on_every_rank = True
            raise outcome
    assert isinstance(result, Checkpoint)
    return result


def _latest(opts: OutputOptions, output_dir: Path, has_trial: bool) -> Checkpoint | None:
    folders = [] if has_trial else list(checkpoints_in(output_dir).values())
    folders = ranks.gather(folders)[0]
    for folder in reversed(folders):
        try:
            return _open_together(folder)
        except DamagedCheckpoint as error:
            warn(f"{error}; passing over it")
    if folders:
        raise TrainingError(f"no checkpoint in {output_dir} can be resumed. {ways_on(folders[::-1])}")
    if not (opts.overwrite_output_dir or has_trial) and how_to_continue(output_dir):
        raise TrainingError(f"{output_dir} holds weights, but no checkpoint to resume. {ways_on([output_dir])}")
    say(f"{output_dir} has no checkpoint yet, so this run starts from the beginning.")
    return None


def how_to_continue(path: Path) -> str | None:
    """The flag that starts a new run from the weights there: ours, diffusers' or kohya's."""
    if path.is_file():
        return f"--init_lora {path}" if path.suffix.lower() == ".safetensors" else None
    lora_files = sorted(path.glob("pytorch_lora_weights*.safetensors"))
    if (path / "optimizer.bin").exists():  # In kohya's saved state, the model is the LoRA.
        lora_files.append(path / "model.safetensors")
    for file in lora_files:
        if file.is_file():
            return f"--init_lora {file}"
    if (path / "model_index.json").exists():
        return f"--pretrained_model_name_or_path {path}"
    for config in (*path.glob("config.json"), *path.glob("*/config.json")):
        text = config.read_bytes()
        for class_name, flag in SIDE_MODEL_FLAGS.items():
            if class_name in text:
                return f"{flag} {config.parent}"
    return None


def _first_way_to_continue(paths: Sequence[Path]) -> str | None:
    for path in paths:
        if flag := how_to_continue(path):
            return flag
    return None


def ways_on(paths: Sequence[Path]) -> str:
    """Advice on two ways past these checkpoints, starting with the one that deletes nothing."""
    flag = _first_way_to_continue(paths)
    keep = f"To go on from its weights, pass {flag} and" if flag else "To start afresh, pass"
    return (
        f"{keep} another --output_dir, without --resume_from_checkpoint. Or start afresh with --overwrite_output_dir "
        "in its place, which deletes what an earlier run wrote in --output_dir"
    )


def _named_checkpoint(wanted: str, output_dir: Path) -> Checkpoint:
    candidates = (Path(wanted).expanduser(), output_dir / wanted)
    path = next((candidate for candidate in candidates if candidate.exists()), None)
    if path is None:
        raise TrainingError(f"--resume_from_checkpoint {wanted}: no such folder, here or in {output_dir}")
    inside = list(checkpoints_in(path).values())[::-1]
    if ours := [folder for folder in inside if (folder / STATE_FILE).exists()]:
        raise TrainingError(
            f"--resume_from_checkpoint {wanted} is a run's folder; name a checkpoint, such as {ours[0]}, or pass "
            "`latest` for the newest in --output_dir"
        )
    if not is_in_our_format(path):
        flag = _first_way_to_continue([*inside, path])
        advice = f"; to go on from its weights, pass {flag} in its place, and another --output_dir" if flag else ""
        raise TrainingError(f"--resume_from_checkpoint {wanted} is not a checkpoint of these scripts{advice}")
    return _open_together(path)


def find_resume_point(opts: OutputOptions, output_dir: Path, *, has_trial: bool) -> Checkpoint | None:
    """Open the checkpoint to resume from, if any.

    With `has_trial`, the folder's checkpoints are those of a trial on the pocket model, and `latest` skips them.
    """
    wanted = opts.resume_from_checkpoint
    if not wanted:
        return None
    if wanted == "latest":
        return _latest(opts, output_dir, has_trial)
    return _named_checkpoint(wanted, output_dir)
