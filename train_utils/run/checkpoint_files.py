"""Checkpoints on disk: their format, and which of them a run may read, replace or delete."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ranks
from ..console import say, warn
from ..errors import TrainingError
from ..files import PARTIAL, flush_to_disk, hash_file, hash_values, remove, rename, write_tensors, write_text
from ..formats.single_file import open_tensors
from ..options import TrainOptions

FORMAT_VERSION = 1
STATE_FILE = "state.json"
BEST_FILE = "best_checkpoint.json"
FILE_BYTES = 2 << 30  # Bounds the host memory that saving takes.


class Shard(NamedTuple):
    """This rank's part of a tensor. All ranks' parts, flattened and joined in rank order, begin with the tensor."""

    part: Tensor
    shape: tuple[int, ...]


class DamagedCheckpoint(TrainingError):
    pass


@dataclass
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, folder: Path, *, verify: bool = True) -> "Checkpoint":
        try:
            state = json.loads((folder / STATE_FILE).read_text(encoding="utf-8"))
            if state["format_version"] > FORMAT_VERSION:
                raise TrainingError(f"{folder} has format version {state['format_version']}; update these scripts")
            if state.pop("checksum") != _checksum(state):
                raise DamagedCheckpoint(f"{folder} is damaged: {STATE_FILE} has changed")
            for name in ranks.my_share(list(state["files"])) if verify else ():
                if hash_file(folder / name) != state["files"][name]:
                    raise DamagedCheckpoint(f"{folder} is damaged: {name} is cut short or has changed")
        except (FileNotFoundError, NotADirectoryError) as error:
            missing = Path(error.filename).name
            raise DamagedCheckpoint(f"{folder} lacks {missing}: it is damaged, or another program wrote it") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is damaged: {STATE_FILE} cannot be read") from error
        return cls(folder, state)

    @property
    def step(self) -> int:
        return self.state["step"]

    @cached_property
    def _holders(self) -> dict[str, list[Any]]:
        holders = defaultdict(list)
        for name in sorted(name for name in self.state["files"] if name.startswith("state-")):
            file = open_tensors(self.folder / name)
            for key in file.keys():  # noqa: SIM118 (not a dict)
                holders[key].append(file)
        return holders

    def close(self) -> None:
        """Windows cannot prune a checkpoint whose files are open."""
        vars(self).pop("_holders", None)

    def keys(self) -> list[str]:
        return list(self._holders)

    def tensor(self, key: str) -> Tensor:
        """Whole, however many ranks wrote it."""
        parts = [file.get_tensor(key) for file in self._holders[key]]
        if (shape := self.state["sharded"].get(key)) is None:
            return parts[0]
        return torch.cat([part.flatten() for part in parts])[: torch.Size(shape).numel()].view(shape)


def _checksum(state: Mapping[str, Any]) -> str:
    return hash_values(json.dumps(state, sort_keys=True))


def scratch_folder(output_dir: Path) -> Path:
    return output_dir / f"{PARTIAL}checkpoint"


def write_checkpoint(output_dir: Path, state: Mapping[str, Any], tensors: Mapping[str, Tensor | Shard]) -> Path:
    """Every rank calls it. Files already in the scratch folder become part of the checkpoint."""
    scratch, folder = scratch_folder(output_dir), output_dir / f"checkpoint-{state['step']}"
    groups: list[dict[str, Tensor]] = [{}]
    size, hashes = 0, {}
    for key, value in tensors.items():
        if isinstance(value, Shard) or ranks.is_main():
            if size > FILE_BYTES:
                size = 0
                groups.append({})
            groups[-1][key] = value.part if isinstance(value, Shard) else value
            size += groups[-1][key].nbytes
    with ranks.together():
        for number, group in enumerate(filter(None, groups)):
            path = scratch / f"state-{ranks.index():05d}-{number:03d}.safetensors"
            write_tensors(path, {key: tensor.detach().to("cpu", copy=True) for key, tensor in group.items()})
            hashes[path.name] = hash_file(path)
    files = {name: digest for part in ranks.gather(hashes) for name, digest in part.items()}
    with ranks.together():
        if ranks.is_main():
            if not all((scratch / name).exists() for name in files):
                raise TrainingError(
                    f"sharded checkpoints need an --output_dir that every node shares, not {output_dir}"
                )
            others = (path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file())
            files |= {name: hash_file(scratch / name) for name in others if name not in files}
            sharded = {key: list(value.shape) for key, value in tensors.items() if isinstance(value, Shard)}
            whole = json.loads(
                json.dumps({"format_version": FORMAT_VERSION, **state, "sharded": sharded, "files": files})
            )
            write_text(scratch / STATE_FILE, json.dumps({**whole, "checksum": _checksum(whole)}, indent=1))
            flush_to_disk(scratch)
            rename(scratch, folder)
    return folder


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


def find_resume_point(opts: TrainOptions, output_dir: Path) -> Checkpoint | None:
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
    _to_overwrite(output_dir, resumed, is_allowed=opts.overwrite_output_dir or opts.dry_run)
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
    for picture in (output_dir / "validation").glob("step-*-p*.png"):
        if resumed is None or int(picture.name.split("-")[1]) > step:
            remove(picture)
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
