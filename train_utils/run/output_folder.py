"""The output folder: what a run may read there, replace or delete."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import ranks
from ..console import say, warn
from ..errors import TrainingError
from ..files import PARTIAL, remove, rename, write_text
from ..formats.checkpoint import STATE_FILE, Checkpoint, DamagedCheckpoint
from ..options.groups import OutputOptions

BEST_FILE = "best_checkpoint.json"
SNAPSHOTS, CHOICE_FILE = "snapshots", "best.json"
SIDE_MODEL_FLAGS = {
    b'"ControlNetModel"': "--controlnet_model_name_or_path",
    b'"T2IAdapter"': "--adapter_model_name_or_path",
}


def checkpoints_in(output_dir: Path) -> dict[int, Path]:
    """By step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in output_dir.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))


def _numbered_snapshots(output_dir: Path) -> list[tuple[int, Path]]:
    paths = sorted((output_dir / SNAPSHOTS).glob("[!.]*"))
    matches = ((re.fullmatch(r".*-(\d{6,})(\.safetensors)?", path.name), path) for path in paths)
    return sorted((int(match[1]), path) for match, path in matches if match)


def snapshots_in(output_dir: Path) -> dict[int, Path]:
    """By step, oldest first. Each is a file or a folder."""
    return dict(_numbered_snapshots(output_dir))


def validation_steps_in(output_dir: Path) -> dict[Path, int]:
    """Each validation image's step. One that has been renamed is the user's."""
    paths = (output_dir / "validation").glob("step-*.png")
    return {path: int(match[1]) for path in paths if (match := re.fullmatch(r"step-(\d+)-p\d+-\d+", path.stem))}


def is_run_folder(folder: Path) -> bool:
    return (folder / "config.toml").is_file() and (folder / "metrics.jsonl").is_file()


def run_folder_of(path: Path) -> Path | None:
    """For that folder itself, its weights, and those of its checkpoints and snapshots."""
    folder = (path if path.is_dir() else path.parent).resolve()
    if folder.parent.name == SNAPSHOTS and not is_run_folder(folder):
        folder = folder.parent
    if (folder.name == SNAPSHOTS or folder.name.startswith("checkpoint-")) and not is_run_folder(folder):
        folder = folder.parent
    return folder if is_run_folder(folder) else None


def set_aside(paths: Sequence[Path], folder: Path, what: str) -> None:
    """Into a new folder inside `folder`. `what` begins the message."""
    if paths:
        # The letter keeps a tag that is all digits from reading as a snapshot's step.
        (aside := folder / f"superseded-x{uuid.uuid4().hex[:6]}").mkdir()
        for path in paths:
            rename(path, aside / path.name)
        say(f"{what} are kept in {aside}.")


def _open_together(folder: Path) -> Checkpoint:
    """Each rank verifies a share of the files."""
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


def _latest(opts: OutputOptions, output_dir: Path, ignored: Sequence[Path]) -> Checkpoint | None:
    folders = ranks.gather([folder for folder in checkpoints_in(output_dir).values() if folder not in ignored])[0]
    for folder in reversed(folders):
        try:
            return _open_together(folder)
        except DamagedCheckpoint as error:
            warn(f"{error}; passing over it")
    if folders:
        raise TrainingError(f"no checkpoint in {output_dir} can be resumed. {_ways_on(folders[::-1])}")
    if not (opts.overwrite_output_dir or ignored) and how_to_continue(output_dir):
        raise TrainingError(f"{output_dir} holds weights, but no checkpoint to resume. {_ways_on([output_dir])}")
    say(f"{output_dir} has no checkpoint yet, so this run starts from the beginning.")
    return None


def how_to_continue(path: Path) -> str | None:
    """The flag that starts a new run from the weights there: ours, diffusers' or kohya's."""
    if path.is_file():
        return f"--init_lora {path}" if path.suffix.lower() == ".safetensors" else None
    for file in (*sorted(path.glob("pytorch_lora_weights*.safetensors")), path / "model.safetensors"):
        if file.is_file() and (file.name != "model.safetensors" or (path / "optimizer.bin").exists()):
            return f"--init_lora {file}"
    if (path / "model_index.json").exists():
        return f"--pretrained_model_name_or_path {path}"
    for config in (*path.glob("config.json"), *path.glob("*/config.json")):
        text = config.read_bytes()
        if flag := next((flag for kind, flag in SIDE_MODEL_FLAGS.items() if kind in text), None):
            return f"{flag} {config.parent}"
    return None


def _ways_on(paths: Sequence[Path]) -> str:
    """The first keeps everything."""
    flag = next(filter(None, map(how_to_continue, paths)), None)
    keep = f"To go on from its weights, pass {flag} and" if flag else "To start afresh, pass"
    return (
        f"{keep} another --output_dir, without --resume_from_checkpoint. Or start afresh with --overwrite_output_dir "
        "in its place, which deletes the checkpoints and snapshots and replaces the weights in --output_dir"
    )


def _of_other_runs(output_dir: Path, run_id: str | None) -> list[Path]:
    def is_foreign(folder: Path) -> bool:
        if run_id is None:
            return True
        try:
            return Checkpoint.open(folder, verify=False).state["run_id"] != run_id
        except DamagedCheckpoint:
            return not (folder / STATE_FILE).exists() and not any(folder.glob("state-*"))

    return [folder for folder in checkpoints_in(output_dir).values() if is_foreign(folder)]


def _to_overwrite(
    output_dir: Path, resumed: Checkpoint | None, ignored: Sequence[Path] = (), *, is_allowed: bool
) -> list[Path]:
    others = _of_other_runs(output_dir, resumed.state["run_id"] if resumed else None)
    others = [folder for folder in others if folder not in ignored]
    if others and not is_allowed:
        if not (others[-1] / STATE_FILE).exists():
            raise TrainingError(f"{others[-1]} was written by another program. {_ways_on(others[::-1])}")
        raise TrainingError(
            f"{others[-1]} belongs to another run. Continue it with --resume_from_checkpoint latest, choose another "
            "--output_dir, or delete its checkpoints with --overwrite_output_dir"
        )
    return others


def _named_checkpoint(wanted: str, output_dir: Path) -> Checkpoint:
    path = next((path for path in (Path(wanted).expanduser(), output_dir / wanted) if path.exists()), None)
    if path is None:
        raise TrainingError(f"--resume_from_checkpoint {wanted}: no such folder, here or in {output_dir}")
    inside = list(checkpoints_in(path).values())[::-1]
    if ours := [folder for folder in inside if (folder / STATE_FILE).exists()]:
        raise TrainingError(
            f"--resume_from_checkpoint {wanted} is a run's folder; name a checkpoint, such as {ours[0]}, or pass "
            "`latest` for the newest in --output_dir"
        )
    if not (path / STATE_FILE).exists() and not any(path.glob("state-*")):
        flag = next(filter(None, map(how_to_continue, [*inside, path])), None)
        advice = f"; to go on from its weights, pass {flag} in its place, and another --output_dir" if flag else ""
        raise TrainingError(f"--resume_from_checkpoint {wanted} is not a checkpoint of these scripts{advice}")
    return _open_together(path)


def find_resume_point(
    opts: OutputOptions, output_dir: Path, ignored: Sequence[Path], *, is_dry_run: bool
) -> Checkpoint | None:
    """`ignored` is what will be moved out of the way."""
    resumed, wanted = None, opts.resume_from_checkpoint
    if wanted:
        resumed = _latest(opts, output_dir, ignored) if wanted == "latest" else _named_checkpoint(wanted, output_dir)
    _to_overwrite(output_dir, resumed, ignored, is_allowed=opts.overwrite_output_dir or is_dry_run)
    return resumed


def claim_output_dir(output_dir: Path, resumed: Checkpoint | None, *, overwrite: bool) -> None:
    """Clear away what would be mistaken for this run's. Another run may have saved there while this one loaded."""
    step = resumed.step if resumed else 0
    for path in [*_to_overwrite(output_dir, resumed, is_allowed=overwrite), *output_dir.glob(f"{PARTIAL}*")]:
        if resumed is None or path.resolve() != resumed.folder.resolve():
            remove(path)
    for later in (folder for number, folder in checkpoints_in(output_dir).items() if number > step):
        aside = rename(later, later.with_name(f"superseded-{later.name}-{uuid.uuid4().hex[:6]}"))
        say(f"{later.name} lies past the point of resuming; it is kept as {aside.name}.")
    for image, number in validation_steps_in(output_dir).items():
        if resumed is None or number > step:
            remove(image)
    foreign = [path for number, path in _numbered_snapshots(output_dir) if number > step]
    if overwrite and resumed is None:
        for path in foreign:
            remove(path)
    else:
        set_aside(foreign, output_dir / SNAPSHOTS, "The snapshots that this run will make anew")
    for path in [output_dir / CHOICE_FILE, *(output_dir / SNAPSHOTS).glob(f"{PARTIAL}*")]:
        remove(path)
    mark_best(output_dir, resumed.state["best"] if resumed else None)


def mark_best(output_dir: Path, best: Mapping[str, Any] | None) -> None:
    if best and best["step"] in checkpoints_in(output_dir):
        record = {"checkpoint": f"checkpoint-{best['step']}", "held_out_loss": best["loss"]}
        write_text(output_dir / BEST_FILE, json.dumps(record) + "\n")
    else:
        remove(output_dir / BEST_FILE)


def prune(output_dir: Path, run_id: str, limit: int | None, spared: Sequence[int]) -> None:
    if not limit:
        return
    others = _of_other_runs(output_dir, run_id)
    own = [(step, folder) for step, folder in checkpoints_in(output_dir).items() if folder not in others]
    for step, folder in own[:-limit]:
        if step not in spared:
            try:
                remove(folder, tries=3)
            except PermissionError:  # On Windows, whenever ComfyUI has its LoRA loaded.
                warn(f"{folder} is in use, so it stays until a later checkpoint is saved")
