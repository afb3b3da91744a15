"""The output folder: what a run may read there, replace or delete."""

import json
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import ranks
from ..console import say, warn
from ..errors import TrainingError
from ..files import PARTIAL, remove, rename, write_text
from ..formats.checkpoint import STATE_FILE, Checkpoint, DamagedCheckpoint
from ..options.groups import OutputOptions

BEST_FILE = "best_checkpoint.json"


def checkpoints_in(output_dir: Path) -> dict[int, Path]:
    """By step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in output_dir.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))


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


def _latest(output_dir: Path) -> Checkpoint | None:
    folders = ranks.gather(checkpoints_in(output_dir))[0]
    for folder in reversed(folders.values()):
        try:
            return _open_together(folder)
        except DamagedCheckpoint as error:
            warn(f"{error}; passing over it")
    if folders:
        raise TrainingError(
            f"no checkpoint in {output_dir} can be read; to start afresh, replace --resume_from_checkpoint with "
            "--overwrite_output_dir"
        )
    say(f"{output_dir} has no checkpoint yet, so this run starts from the beginning.")
    return None


def _of_other_runs(output_dir: Path, run_id: str | None) -> list[Path]:
    def is_foreign(folder: Path) -> bool:
        if run_id is None:
            return True
        try:
            return Checkpoint.open(folder, verify=False).state["run_id"] != run_id
        except DamagedCheckpoint:
            return not (folder / STATE_FILE).exists() and not any(folder.glob("state-*"))

    return [folder for folder in checkpoints_in(output_dir).values() if is_foreign(folder)]


def _to_overwrite(output_dir: Path, resumed: Checkpoint | None, *, is_allowed: bool) -> list[Path]:
    others = _of_other_runs(output_dir, resumed.state["run_id"] if resumed else None)
    if others and not is_allowed:
        raise TrainingError(
            f"{others[-1]} belongs to another run. Continue it with --resume_from_checkpoint latest, choose another "
            "--output_dir, or delete its checkpoints with --overwrite_output_dir"
        )
    return others


def find_resume_point(opts: OutputOptions, output_dir: Path, *, is_dry_run: bool) -> Checkpoint | None:
    resumed, wanted = None, opts.resume_from_checkpoint
    if wanted == "latest":
        resumed = _latest(output_dir)
    elif wanted:
        folder = next((path for path in (Path(wanted).expanduser(), output_dir / wanted) if path.is_dir()), None)
        if folder is None:
            raise TrainingError(f"--resume_from_checkpoint {wanted}: no such folder, here or in {output_dir}")
        if inside := checkpoints_in(folder):
            raise TrainingError(
                f"--resume_from_checkpoint {wanted} is a run's folder; name a checkpoint, such as "
                f"{inside[max(inside)]}, or pass `latest` for the newest in --output_dir"
            )
        resumed = _open_together(folder)
    _to_overwrite(output_dir, resumed, is_allowed=opts.overwrite_output_dir or is_dry_run)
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
    for image in (output_dir / "validation").glob("step-*-p*.png"):
        if resumed is None or int(image.name.split("-")[1]) > step:
            remove(image)
    mark_best(output_dir, resumed.state["best"] if resumed else None)


def mark_best(output_dir: Path, best: Mapping[str, Any] | None) -> None:
    if best and best["step"] in checkpoints_in(output_dir):
        record = {"checkpoint": f"checkpoint-{best['step']}", "held_out_loss": best["loss"]}
        write_text(output_dir / BEST_FILE, json.dumps(record) + "\n")
    else:
        remove(output_dir / BEST_FILE)


def prune(output_dir: Path, run_id: str, limit: int | None, best: Mapping[str, Any] | None) -> None:
    if not limit:
        return
    others = _of_other_runs(output_dir, run_id)
    own = [(step, folder) for step, folder in checkpoints_in(output_dir).items() if folder not in others]
    for step, folder in own[:-limit]:
        if not best or step != best["step"]:
            try:
                remove(folder, tries=3)
            except PermissionError:  # On Windows, whenever ComfyUI has its LoRA loaded.
                warn(f"{folder} is in use, so it stays until a later checkpoint is saved")
