"""The checkpoints in an output folder. Each one's `state.json` says which run wrote it, and which files."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..console import warn
from ..files import remove
from ..formats.checkpoint import STATE_FILE, Checkpoint, DamagedCheckpoint
from .record import BEST_FILE, RunFiles

JUNK_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # File managers leave them.


def state_of(folder: Path) -> dict[str, Any] | None:
    """The checkpoint's state, or None if it is damaged or another program's."""
    try:
        return Checkpoint.open(folder, verify=False).state
    except DamagedCheckpoint:
        return None


def is_in_our_format(folder: Path) -> bool:
    return (folder / STATE_FILE).exists() or any(folder.glob("state-*"))


def checkpoints_in(output_dir: Path) -> dict[int, Path]:
    """Find the checkpoints by step, oldest first, with damaged ones and other programs'. Renamed ones are left out."""
    found = {}
    for folder in output_dir.glob("checkpoint-*"):
        if match := re.fullmatch(r"checkpoint-(\d+)", folder.name):
            step = int(match[1])
            state = state_of(folder)
            if state is None or state["step"] == step:
                found[step] = folder
    return dict(sorted(found.items()))


def can_be_deleted(folder: Path) -> bool:
    """Whether it holds only what a run wrote there."""
    state = state_of(folder)
    if state is None:
        return False
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in JUNK_FILES]
    names = {path.relative_to(folder).as_posix() for path in files}
    return names <= {STATE_FILE, *state["files"]}


def mark_best(files: RunFiles, best: Mapping[str, Any] | None) -> None:
    if best and best["step"] in checkpoints_in(files.folder):
        mark = {"checkpoint": f"checkpoint-{best['step']}", "held_out_loss": best["loss"]}
        files.write_text(BEST_FILE, json.dumps(mark) + "\n")
    else:
        files.delete(BEST_FILE)


def prune(output_dir: Path, run_id: str, limit: int | None, spared: Sequence[int]) -> None:
    """Keep the newest `limit` of the run's checkpoints. One that the clock asked for lasts only until the next."""
    folders = checkpoints_in(output_dir)
    is_timed = {}  # For the steps of this run's checkpoints.
    for step, folder in folders.items():
        state = state_of(folder)
        if state and state["run_id"] == run_id:
            is_timed[step] = state.get("is_timed")
    steps = list(is_timed)
    surplus = [step for step in steps[:-1] if is_timed[step]]
    if limit:
        scheduled = [step for step in steps if not is_timed[step]]
        surplus += scheduled[:-limit]
    for step in surplus:
        if step not in spared and can_be_deleted(folders[step]):
            try:
                remove(folders[step], tries=3)
            except PermissionError:  # On Windows, whenever ComfyUI has its LoRA loaded.
                warn(f"{folders[step]} is in use, so it stays until a later checkpoint is saved")
