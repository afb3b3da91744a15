"""What RUN_OR_FILE holds: which kind of weights, which of them are meant, and the run that made them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ...adapters.other_files import is_embedding, what_it_is
from ...adapters.stored import LORA_FILE, PEFT_FOLDER, PICKLES, StoredTensors, files_of, safetensors_in
from ...console import listed, say
from ...errors import TrainingError
from ...files import check_path
from ...formats.side_models import SideKind, side_kind, unsupported_control
from ...formats.single_file import open_tensors
from ...models.weight_files import read_config
from ...run.checkpoint_folders import checkpoints_in
from ...run.guide import EXTRA_FILE, MODEL_FILE
from ...run.output_folder import read_record, run_folder_of
from ...run.provenance import FILES, options_of
from ...run.record import SNAPSHOTS, Record, fingerprint
from ...run.results import is_checkpoint

Kind = Literal["adapter", "textual inversion", "ControlNetModel", "T2IAdapter", "whole model"]
SIDE_MODELS: tuple[SideKind, ...] = ("ControlNetModel", "T2IAdapter")


@dataclass(frozen=True)
class Weights:
    path: Path
    kind: Kind
    name: str
    step: int | None = None


@dataclass(frozen=True)
class Source:
    weights: list[Weights]  # All of one kind, the most trained last.
    run: Mapping[str, Any]  # The options that they were trained with, as far as their run or header tells.
    run_folder: Path | None
    location: Path  # The file or folder that was named.
    label: str

    @property
    def kind(self) -> Kind:
        return self.weights[0].kind

    @property
    def has_strength(self) -> bool:
        return self.kind not in ("whole model", "textual inversion")


class NoWeightsYet(TrainingError):
    """A run has not written the weights that were asked for."""


def _is_side_models_file(path: Path) -> bool:
    """Whether it is the weights of the folder that it lies in, under diffusers' name or that of --output_name."""
    usual = path.with_name(MODEL_FILE)
    return usual.is_file() and fingerprint(usual) == fingerprint(path) and _kind_of(path.parent) in SIDE_MODELS


def _kind_of_file(path: Path) -> Kind:
    if path.suffix.lower() in PICKLES:
        if title := what_it_is(StoredTensors(path).shapes):
            raise TrainingError(f"{path} is {title}. Only an adapter may be another kind of file than .safetensors")
        return "adapter"
    if path.suffix.lower() != ".safetensors":
        raise TrainingError(f"{path} is not a .safetensors file")
    keys = set(open_tensors(path).keys())
    if is_embedding(keys):
        return "textual inversion"
    if is_checkpoint(keys):
        return "whole model"
    if title := unsupported_control(keys):
        raise TrainingError(f"{path} is {title}, which is not supported")
    return side_kind(keys) or "adapter"


def _kind_of(path: Path) -> Kind | None:
    if path.is_file():
        return _kind_of_file(path)
    if (path / EXTRA_FILE).exists() or (path / PEFT_FOLDER).is_dir():
        raise TrainingError(f"{path} comes from a changed script; load it by the code in the run's README.md")
    if files_of(path):
        return "adapter"
    if (path / "model_index.json").exists():
        return "whole model"
    if any(path.glob(f"embeddings/{FILES}")):
        return "textual inversion"
    name = read_config(path / "config.json").get("_class_name") if (path / "config.json").exists() else None
    if "ControlNet" in str(name):  # Those of other classes are refused by name, once the base model is known.
        return "ControlNetModel"
    return "T2IAdapter" if name == "T2IAdapter" else None


def _stated_step(path: Path) -> int | None:
    """Read the step from a file's header, if it has one."""
    if not path.is_file() or path.suffix.lower() in PICKLES:
        return None
    header = open_tensors(path).metadata() or {}
    stated = header.get("ss_steps", "")
    return int(stated) if stated.isdecimal() else None


def _weights_at(path: Path, step: int | None = None) -> Weights:
    kind = _kind_of(path)
    if kind is None:
        has_state = any(path.glob("state-*.safetensors"))
        advice = "; docs/runs.md shows how to export one" if has_state else ""
        raise TrainingError(f"{path} holds no exported weights{advice}")
    if kind in SIDE_MODELS and path.is_file() and _is_side_models_file(path):
        path = path.parent
    if kind == "textual inversion" and path.is_file() and path.resolve().parent.name == "embeddings":
        path = path.resolve().parent.parent  # Its word is known only from its run.
    name = path.stem if path.is_file() else path.resolve().name
    return Weights(path, kind, name, step or _stated_step(path))


def _without_embeddings(found: list[Weights]) -> list[Weights]:
    """Leave out the embeddings that some trainers save beside each LoRA."""
    if not any(weights.kind == "adapter" for weights in found):
        return found
    if names := [weights.name for weights in found if weights.kind == "textual inversion"]:
        say(f"Left out, since they hold embeddings and no LoRA: {listed(names)}.")
    return [weights for weights in found if weights.kind != "textual inversion"]


def _adds_a_number(longer: str, name: str) -> bool:
    """Whether `longer` is `name` with a step or an epoch after it. toy_250 is not toy_25 with one."""
    return re.match(rf"{re.escape(name)}(?!(?<=\d)\d)\D*\d", longer) is not None


def _in_training_order(files: Sequence[Path]) -> list[Weights]:
    """Sort files by the step in their headers, else by the numbers in their names. The last file has no step there."""
    found = _without_embeddings([_weights_at(file) for file in files])
    names = [weights.name for weights in found]

    def by_name(weights: Weights) -> tuple[bool, list[int], str]:
        numbers = [int(digits) for digits in re.findall(r"\d+", weights.name)]
        is_final = not numbers or any(_adds_a_number(other, weights.name) for other in names)
        return is_final, numbers, weights.name

    found.sort(key=by_name)
    if all(weights.step for weights in found):
        found.sort(key=lambda weights: weights.step or 0)
    return found


def _best_steps(record: Record, will_score: bool) -> set[int]:
    steps = set(record.snapshots())
    choice = record.choice()
    if choice is None:
        if will_score:
            say(f"{record.folder} did not score its snapshots, so all of them are scored now.")
            return steps
        say(
            f"{record.folder} did not score its snapshots, so the last is used: step {max(steps)}. Add --score to "
            "compare all."
        )
        return {max(steps)}
    if not choice["recommended"]:
        say(f"The scores did not single out a snapshot, so best.json's is used: step {choice['step']}.")
    return {choice["step"]}


def _snapshots(record: Record, wanted: Sequence[str], will_score: bool) -> list[Weights]:
    paths = record.snapshots()
    if not paths and list(wanted) == ["best"]:
        say(f"{record.folder} has no snapshots to choose from; --snapshot_steps makes a run write them.")
        return [_newest(record)]
    if not paths:
        raise NoWeightsYet(f"{record.folder} has no snapshots; --snapshot_steps makes a run write them")
    if "all" in wanted:
        unrecorded = set((record.folder / SNAPSHOTS).glob(FILES)) - set(paths.values())
        if unrecorded:
            names = listed([path.name for path in sorted(unrecorded)])
            say(f"Left out, since the run did not write them under these names: {names}. Name a file to sample it.")
    steps: set[int] = set()
    for word in wanted:
        if word == "all":
            chosen = set(paths)
        elif word == "best":
            chosen = _best_steps(record, will_score)
        else:
            chosen = {int(word)} if word.isdecimal() else set()
        if not chosen or not chosen <= paths.keys():
            known = listed(list(map(str, paths)), 60)
            raise TrainingError(f"--snapshots {word}: for {record.folder}, choose all, best, or from {known}")
        steps |= chosen
    return [_weights_at(paths[step], step) for step in sorted(steps)]


def _newest(record: Record) -> Weights:
    """The final weights, unless the run has not finished, or has gone on since."""
    run = record.folder
    adapters = {step: path for step, path in checkpoints_in(run).items() if _holds_an_adapter(path)}
    paths = adapters | record.snapshots()
    final_steps = [entry.step for entry in record.files("result") if entry.path.endswith(".safetensors")]
    if final_steps and max(final_steps) >= max(paths, default=0):
        return _weights_at(run)
    if not paths:
        raise NoWeightsYet(f"{run} holds no weights yet, neither final ones nor a snapshot")
    step = max(paths)
    say(f"The run in {run} has no final weights of its last step, so its newest are used: {paths[step]}")
    return _weights_at(paths[step], step)


def _holds_an_adapter(checkpoint: Path) -> bool:
    return (checkpoint / LORA_FILE).exists() or (checkpoint / "embeddings").is_dir()


def _is_folder_of_weight_files(path: Path) -> bool:
    """Whether it is a plain folder of files to compare, and neither one export nor a checkpoint."""
    if not path.is_dir() or _kind_of(path):
        return False
    has_state = any(path.glob("state-*"))
    return not has_state and any(file.suffix.lower() == ".safetensors" for file in path.glob("[!.]*"))


def find_source(location: str, snapshots: Sequence[str], *, will_score: bool = False) -> Source:
    path = check_path("RUN_OR_FILE", location)
    if not path.exists():
        raise TrainingError(f"{location}: no such file or folder")
    run = run_folder_of(path)
    is_run = run is not None and run.samefile(path)
    if is_run and snapshots:
        found = _snapshots(read_record(path), snapshots, will_score)
    elif is_run:
        found = [_newest(read_record(path))]
    elif run and path.name == SNAPSHOTS and read_record(run).snapshots():
        found = _snapshots(read_record(run), snapshots or ["all"], will_score)
    elif _is_folder_of_weight_files(path):
        found = _in_training_order(safetensors_in(path))
    else:
        found = [_weights_at(path)]
    if set(snapshots) - {"all"} and not (is_run or path.name == SNAPSHOTS):
        raise TrainingError(f"--snapshots chooses from a run's folder, and {path} is none")
    for other in found:
        if other.kind != found[0].kind:
            raise TrainingError(f"{found[0].path} and {other.path} are different kinds of weights; move one elsewhere")

    options = options_of(found[-1].path)
    if found[-1].kind == "textual inversion" and not options.get("new_tokens"):
        raise TrainingError(f"{path} is a textual inversion whose word is unknown; name its run's folder instead")
    named = run if run and path.name == SNAPSHOTS else path.resolve()
    label = path.stem if path.is_file() else named.name
    return Source(found, options, run_folder_of(found[-1].path), path, label)
