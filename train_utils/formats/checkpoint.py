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
            if verify:
                for name in ranks.my_share(list(state["files"])):
                    if hash_file(folder / name) != state["files"][name]:
                        raise DamagedCheckpoint(f"{folder} is damaged: {name} is cut short or has changed")
        except (FileNotFoundError, NotADirectoryError) as error:
            missing = Path(error.filename).name
            raise DamagedCheckpoint(f"{folder} lacks {missing}: it is damaged, or another program wrote it") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder} is damaged: {STATE_FILE} cannot be read") from error
        if state["format_version"] == 1:
            state = _from_version_1(state)
        return cls(folder, state)

    @property
    def step(self) -> int:
        return self.state["step"]

    @cached_property
    def _files_by_key(self) -> dict[str, list[Any]]:
        """The open files that hold each tensor or its shards, in rank order."""
        files_by_key = defaultdict(list)
        for name in sorted(name for name in self.state["files"] if name.startswith("state-")):
            file = open_tensors(self.folder / name)
            for key in file.keys():  # noqa: SIM118 (not a dict)
                files_by_key[key].append(file)
        return files_by_key

    def close(self) -> None:
        """Let go of the open files, or Windows could not prune this checkpoint."""
        vars(self).pop("_files_by_key", None)

    def keys(self) -> list[str]:
        return list(self._files_by_key)

    def tensor(self, key: str) -> Tensor:
        """Read a whole tensor, however many ranks wrote parts of it."""
        parts = [file.get_tensor(key) for file in self._files_by_key[key]]
        shape = self.state["sharded"].get(key)
        if shape is None:
            return parts[0]
        joined = torch.cat([part.flatten() for part in parts])
        return joined[: torch.Size(shape).numel()].view(shape)  # The last shards may end in padding.


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a state of format version 1.

    That format names the optimizer by its flag, and has no scheduler state, buffers or state of the script's own.
    """
    classes = {"adamw": "AdamW", "adamw8bit": "AdamW8bit", "adafactor": "Adafactor", "prodigy": "Prodigy"}
    old = state["updater"]
    updater = {
        "scalars": old["scalars"],
        "scaler": old["scaler"],
        "bad_steps": old["bad_steps"],
        "optimizer": classes[state["options"]["optimizer"]],
        "groups": old["estimates"],
        "shared": {},
        "own": {},
        "lr_scheduler": None,
    }
    inputs = {name.replace("picture", "image"): value for name, value in state["inputs"].items()}
    return {
        **state,
        "inputs": inputs,
        "updater": updater,
        "total_steps": None,
        "script": {"values": {}, "on_device": []},
    }


def _checksum(state: Mapping[str, Any]) -> str:
    return hash_values(json.dumps(state, sort_keys=True))


def scratch_folder(output_dir: Path) -> Path:
    return output_dir / f"{PARTIAL}checkpoint"


def _split_into_files(tensors: Mapping[str, Tensor | Shard]) -> list[dict[str, Tensor]]:
    """Group what this rank writes into files of about `FILE_BYTES`. Only the first rank writes unsharded tensors."""
    groups: list[dict[str, Tensor]] = []
    size = 0
    for key, value in tensors.items():
        if not isinstance(value, Shard) and not ranks.is_main():
            continue
        if not groups or size > FILE_BYTES:
            groups.append({})
            size = 0
        tensor = value.part if isinstance(value, Shard) else value
        groups[-1][key] = tensor
        size += tensor.nbytes
    return groups


def _write_state_file(
    scratch: Path, state: Mapping[str, Any], tensors: Mapping[str, Tensor | Shard], tensor_files: Mapping[str, str]
) -> None:
    """Write state.json, with the hash of every file in `scratch`. Those of `tensor_files` are known already."""
    files = dict(tensor_files)
    for path in scratch.rglob("*"):
        name = path.relative_to(scratch).as_posix()
        if path.is_file() and name not in files:
            files[name] = hash_file(path)
    sharded = {key: list(value.shape) for key, value in tensors.items() if isinstance(value, Shard)}
    content = {"format_version": FORMAT_VERSION, **state, "sharded": sharded, "files": files}
    content = json.loads(json.dumps(content))  # The checksum must be that of what a reader gets back.
    write_text(scratch / STATE_FILE, json.dumps({**content, "checksum": _checksum(content)}, indent=1))


def write_checkpoint(output_dir: Path, state: Mapping[str, Any], tensors: Mapping[str, Tensor | Shard]) -> Path:
    """Write a checkpoint and return its folder. Every rank calls it.

    Files already in the scratch folder become part of the checkpoint.
    """
    scratch = scratch_folder(output_dir)
    folder = output_dir / f"checkpoint-{state['step']}"
    my_hashes = {}
    with ranks.together():
        for number, group in enumerate(_split_into_files(tensors)):
            path = scratch / f"state-{ranks.index():05d}-{number:03d}.safetensors"
            write_tensors(path, {key: tensor.detach().to("cpu", copy=True) for key, tensor in group.items()})
            my_hashes[path.name] = hash_file(path)
    hashes = {name: digest for rank_hashes in ranks.gather(my_hashes) for name, digest in rank_hashes.items()}
    with ranks.together():
        if ranks.is_main():
            if not all((scratch / name).exists() for name in hashes):
                raise TrainingError(
                    f"sharded checkpoints need an --output_dir that every node shares, not {output_dir}"
                )
            _write_state_file(scratch, state, tensors, hashes)
            flush_to_disk(scratch)
            rename(scratch, folder)
    return folder
