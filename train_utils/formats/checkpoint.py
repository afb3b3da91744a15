"""A checkpoint on disk."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ranks
from ..errors import TrainingError
from ..files import PARTIAL, flush_to_disk, hash_file, hash_values, rename, write_tensors, write_text
from .single_file import open_tensors

FORMAT_VERSION = 2
STATE_FILE = "state.json"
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
        return cls(folder, _from_version_1(state) if state["format_version"] == 1 else state)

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


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """It knew the optimizer by its flag, and had no scheduler state, buffers or state of the script's own."""
    classes = {"adamw": "AdamW", "adamw8bit": "AdamW8bit", "adafactor": "Adafactor", "prodigy": "Prodigy"}
    old = state["updater"]
    updater = {
        **{key: old[key] for key in ("scalars", "scaler", "bad_steps")},
        "optimizer": classes[state["options"]["optimizer"]],
        "groups": old["estimates"],
        "shared": {},
        "own": {},
        "lr_scheduler": None,
    }
    inputs = {name.replace("picture", "image"): value for name, value in state["inputs"].items()}
    renamed = {"checkpointed_blocks": state["recomputed_blocks"], "inputs": inputs}
    return {**state, **renamed, "updater": updater, "total_steps": None, "script": {"values": {}, "on_device": []}}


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
