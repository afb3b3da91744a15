"""What RUN_OR_FILE holds: which kind of weights, which of them are meant, and the run that made them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..console import listed, say
from ..errors import TrainingError
from ..export.guide import EXTRA_FILE
from ..files import check_path, read_text
from ..formats.single_file import open_tensors
from ..models.peft_adapters import KOHYA_FILE, LORA_FILE, PEFT_FOLDER
from ..models.pretrained import read_config
from ..options.parser import read_toml
from ..run.output_folder import CHOICE_FILE, SNAPSHOTS, checkpoints_in, run_folder_of, snapshots_in

Kind = Literal["adapter", "ControlNetModel", "T2IAdapter", "whole model"]
SIDE_MODELS: tuple[Kind, ...] = ("ControlNetModel", "T2IAdapter")
FILES = "[!.]*.safetensors"


@dataclass(frozen=True)
class Weights:
    path: Path
    kind: Kind
    name: str
    step: int | None = None


@dataclass(frozen=True)
class Source:
    weights: list[Weights]  # All of one kind, the most trained last.
    run: Mapping[str, Any]  # Its config.toml; empty for someone else's files.
    run_folder: Path | None = None


def _kind_of(path: Path) -> Kind | None:
    if path.is_file():
        if path.suffix.lower() != ".safetensors":
            raise TrainingError(f"{path} is not a .safetensors file")
        if path.name == "diffusion_pytorch_model.safetensors" and (kind := _kind_of(path.parent)) in SIDE_MODELS:
            return kind
        keys = open_tensors(path).keys()
        return "whole model" if any(key.startswith("model.diffusion_model.") for key in keys) else "adapter"
    if (path / EXTRA_FILE).exists() or (path / PEFT_FOLDER).is_dir():
        raise TrainingError(f"{path} comes from a changed script; load it by the code in the run's README.md")
    if (path / LORA_FILE).exists() or (path / KOHYA_FILE).exists():
        return "adapter"
    if (path / "model_index.json").exists():
        return "whole model"
    name = read_config(path / "config.json").get("_class_name") if (path / "config.json").exists() else None
    return next((kind for kind in SIDE_MODELS if kind == name), None)


def _stated_step(path: Path) -> int | None:
    stated = (open_tensors(path).metadata() or {}).get("ss_steps", "") if path.is_file() else ""
    return int(stated) if stated.isdecimal() else None


def _at(path: Path, step: int | None = None) -> Weights:
    if (kind := _kind_of(path)) is None:
        advice = "; docs/runs.md shows how to export one" * any(path.glob("state-*.safetensors"))
        raise TrainingError(f"{path} holds no exported weights{advice}")
    path = path.parent if kind in SIDE_MODELS and path.is_file() else path
    return Weights(path, kind, path.stem if path.is_file() else path.resolve().name, step or _stated_step(path))


def _in_training_order(files: Sequence[Path]) -> list[Weights]:
    """By the step in their headers, else by the numbers in their names. kohya's last file has no number."""

    def numbers(each: Weights) -> tuple[bool, list[int], str]:
        is_final = any(file.stem.startswith(f"{each.name}-") for file in files)
        return is_final, list(map(int, re.findall(r"\d+", each.name))), each.name

    found = sorted(map(_at, files), key=numbers)
    return sorted(found, key=lambda each: each.step or 0) if all(each.step for each in found) else found


def _best_step(run: Path) -> int:
    if not (path := run / CHOICE_FILE).exists():
        raise TrainingError(f"{run} has no {CHOICE_FILE}, since it was not scored; try --snapshots all --score")
    try:
        step = int((choice := json.loads(read_text(path)))["step"])
    except (ValueError, KeyError, TypeError) as error:
        raise TrainingError(f"{path} is damaged; name a step in its place") from error
    if not choice.get("recommended"):
        say(f"The scores did not single out a snapshot, so the last is used: step {step}.")
    return step


def _snapshots(run: Path, wanted: Sequence[str]) -> list[Weights]:
    if not (paths := snapshots_in(run)):
        raise TrainingError(f"{run} has no snapshots; --snapshot_steps makes a run write them")
    steps: set[int] = set()
    for word in wanted:
        step = _best_step(run) if word == "best" else int(word) if word.isdecimal() else None
        if word != "all" and step not in paths:
            raise TrainingError(f"--snapshots {word}: choose all, best, or from {listed(list(map(str, paths)), 60)}")
        steps |= paths.keys() if step is None else {step}
    return [_at(paths[step], step) for step in sorted(steps)]


def _newest(run: Path) -> Weights:
    """Of a run that has not finished."""
    adapters = {step: path for step, path in checkpoints_in(run).items() if (path / LORA_FILE).exists()}
    if not (paths := adapters | snapshots_in(run)):
        raise TrainingError(f"{run} holds no weights yet, neither final ones nor a snapshot")
    say(f"{run} has no final weights, so its newest are used: {paths[max(paths)]}")
    return _at(paths[max(paths)], max(paths))


def find_source(location: str, snapshots: Sequence[str]) -> Source:
    if not (path := check_path("RUN_OR_FILE", location)).exists():
        raise TrainingError(f"{location}: no such file or folder")
    run = run_folder_of(path)
    is_run = run is not None and run.samefile(path)
    if is_run and snapshots:
        found = _snapshots(path, snapshots)
    elif is_run and not _kind_of(path):
        found = [_newest(path)]
    elif run and path.name == SNAPSHOTS:
        found = _snapshots(run, snapshots or ["all"])
    elif path.is_dir() and not _kind_of(path) and not any(path.glob("state-*")) and any(path.glob(FILES)):
        found = _in_training_order(sorted(path.glob(FILES)))
    else:
        found = [_at(path)]
    if set(snapshots) - {"all"} and not (is_run or path.name == SNAPSHOTS):
        raise TrainingError(f"--snapshots chooses from a run's folder, and {path} is none")
    if other := next((each for each in found if each.kind != found[0].kind), None):
        raise TrainingError(f"{found[0].path} and {other.path} are different kinds of weights; move one elsewhere")
    return Source(found, read_toml(run / "config.toml", "the run's config") if run else {}, run)
