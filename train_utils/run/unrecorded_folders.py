"""The migration for output folders without `run_files.jsonl`: their entries are worked out from the files' content."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import TrainingError
from ..files import read_text
from ..formats.single_file import open_tensors
from ..options.resuming import is_written_by_a_run
from .checkpoint_folders import checkpoints_in, state_of
from .record import (
    BEST_FILE,
    CARD_FILE,
    CHOICE_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    REPORT_FILE,
    SNAPSHOTS,
    UNKNOWN,
    Entry,
    Kind,
    fingerprint,
)

SUMMARIES = (REPORT_FILE, BEST_FILE, "validation/prompts.json", "validation/before_after.png")
ADAPTER_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights_kohya.safetensors", "embeddings", "peft")
MODEL_FILES = ("config.json", "diffusion_pytorch_model.safetensors")
PIPELINE_FILES = (
    *("model_index.json", "model.safetensors", "unet", "vae", "scheduler"),
    *("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
)
Found = tuple[Path, Kind, int]


def config_in(folder: Path) -> dict[str, Any]:
    """Read the folder's config.toml if a run wrote it, else return an empty dict."""
    with suppress(OSError, ValueError, TrainingError):
        config = tomllib.loads(read_text(folder / CONFIG_FILE))
        if is_written_by_a_run(config):
            return config
    return {}


def _last_logged_step(folder: Path) -> int:
    with suppress(OSError):
        steps = re.findall(rb'^{"step": (\d+)', (folder / METRICS_FILE).read_bytes(), re.MULTILINE)
        return max(map(int, steps), default=0)
    return 0


def _is_snapshot(path: Path, name: str, step: int) -> bool:
    """Whether a snapshot's headers agree with its name and step. Those of a copy or a renamed file do not."""
    files = [path] if path.is_file() else sorted(path.rglob("*.safetensors"))
    try:
        headers = [open_tensors(file).metadata() or {} for file in files]
    except (OSError, TrainingError):
        return False
    return bool(headers) and all(
        header.get("modelspec.title", name) == name and header.get("ss_steps", str(step)) == str(step)
        for header in headers
    )


def _files_of_steps(folder: Path, last_step: int) -> Iterator[Found]:
    for path in (folder / SNAPSHOTS).glob("[!.]*"):
        if match := re.fullmatch(r"(.+)-(\d{6,})(\.safetensors)?", path.name):
            name = match[1]
            step = int(match[2])
            if step <= last_step and _is_snapshot(path, name, step):
                yield path, "snapshot", step
    for path in folder.glob("validation/step-*.png"):
        match = re.fullmatch(r"step-(\d{6,})-p\d+-\d+", path.stem)
        if match and int(match[1]) <= last_step:
            yield path, "image", int(match[1])
    with suppress(OSError, ValueError, KeyError, TypeError):
        choice = json.loads((folder / CHOICE_FILE).read_bytes())
        if "recommended" in choice and choice["step"] <= last_step:
            yield folder / CHOICE_FILE, "choice", last_step


def _names_of_weights(folder: Path) -> tuple[str, ...]:
    """The names that the folder's kind of result may have."""
    if any((folder / name).exists() for name in ADAPTER_FILES):
        return ADAPTER_FILES
    if (folder / "config.json").exists():
        return MODEL_FILES
    if (folder / "model_index.json").exists():
        return PIPELINE_FILES
    return ()


def _results(folder: Path, last_step: int) -> Iterator[Found]:
    card = (folder / CARD_FILE).read_bytes() if (folder / CARD_FILE).is_file() else b""
    stated = re.search(rb"trained for (\d+) steps", card)
    step = int(stated[1]) if stated else last_step
    if step > last_step:  # They are left from a run that this one was to overwrite.
        return
    if stated:
        yield folder / CARD_FILE, "card", step
    if names := _names_of_weights(folder):
        for name in (*names, "extra_weights.safetensors"):
            yield folder / name, "result", step


def infer_entries(folder: Path) -> list[Entry]:
    """Work out a folder's entries. There are none unless a run has left its config and metrics, or a checkpoint."""
    config = config_in(folder)
    states = list(filter(None, map(state_of, checkpoints_in(folder).values())))
    has_config_and_metrics = config and (folder / METRICS_FILE).is_file()
    if not (states or has_config_and_metrics):
        return []
    run = states[-1]["run_id"] if states else UNKNOWN
    last_step = max([_last_logged_step(folder), *(state["step"] for state in states)])

    logs = [folder / METRICS_FILE, *folder.glob("logs/*/events.out.tfevents.*")]
    found: list[Found] = [(path, "log", 0) for path in logs]
    if config:
        found += [(folder / name, "summary", 0) for name in (*SUMMARIES, CONFIG_FILE)]
    found += _files_of_steps(folder, last_step)
    found += _results(folder, last_step)

    entries = []
    for path, kind, step in found:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            # Nothing tells whether the user has edited the card, or put other weights under the usual names.
            mark = UNKNOWN if kind in ("card", "result") else fingerprint(file)
            entries.append(Entry(file.relative_to(folder).as_posix(), run, kind, step, mark))
    return entries
