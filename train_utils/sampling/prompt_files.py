"""Prompts as people write them for kohya: a line with switches, or a .txt, .toml or .json file of them."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import warn
from ..dataset.flaws import refuse_unless_tolerated
from ..diffusion.samplers import SAMPLERS, known_sampler
from ..errors import TrainingError
from ..files import read_text
from ..options.data import CropOptions
from ..options.groups import StepOptions, ValidationOptions
from ..options.specs import specs_of

Settings = dict[str, Any]  # By the keys of kohya's .toml and .json files.

SUFFIXES = (".txt", ".toml", ".json")
SWITCHES = {
    "n": "negative_prompt",
    "w": "width",
    "h": "height",
    "d": "seed",
    "s": "sample_steps",
    "l": "scale",
    "ss": "sample_sampler",
}
_FLAGS = specs_of(ValidationOptions)
_TEXT = _FLAGS["validation_negative_prompt"]
_STEPS = _FLAGS["validation_inference_steps"]
_SIDE = specs_of(CropOptions)["resolution"]
CHECKS = {
    "prompt": _TEXT,
    "negative_prompt": _TEXT,
    "width": _SIDE,
    "height": _SIDE,
    "seed": specs_of(StepOptions)["seed"],
    "sample_steps": _STEPS,
    "scale": _FLAGS["validation_guidance_scale"],
    "sample_sampler": _TEXT,
}


def _from_line(line: str) -> Settings:
    """Split a line such as `a dog --w 832 --n blurry` into its prompt and its switches."""
    prompt, *parts = re.split(r"(?:^|\s+)--([A-Za-z]{1,4})(?=\s|$)", line)
    settings = {"prompt": prompt}
    for switch, value in zip(parts[::2], parts[1::2], strict=True):
        key = SWITCHES.get(switch.lower(), f"--{switch}")
        settings[key] = value.strip()
    return settings


def _from_file(path: Path) -> list[Any]:
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix == ".txt":
        lines = [line.strip() for line in text.splitlines()]
        return [line for line in lines if line and not line.startswith("#")]
    try:
        content = tomllib.loads(text) if suffix == ".toml" else json.loads(text)
    except ValueError as error:
        raise TrainingError(f"{path} is not valid {suffix[1:].upper()}: {error}") from error
    if suffix == ".json":
        return content if isinstance(content, list) else [content]
    shared: Any = content.get("prompt")
    rows = shared.pop("subset", None) if isinstance(shared, dict) else None
    if not isinstance(rows, list):
        raise TrainingError(f"{path} needs a [[prompt.subset]] table for each prompt")
    return [shared | row if isinstance(row, dict) else row for row in rows]


def _checked(entry: Any, where: str) -> Settings:
    given = _from_line(entry) if isinstance(entry, str) else entry
    if not isinstance(given, Mapping) or "prompt" not in given:
        raise TrainingError(f"{where}: {entry!r} has no prompt")
    # Elsewhere -1 asks for a random seed, but then no two steps could be compared.
    given = {key: value for key, value in given.items() if (key, str(value)) != ("seed", "-1")}
    switches = {key: name for name, key in SWITCHES.items()}
    settings = {}
    for key, value in given.items():
        if key not in CHECKS:
            continue
        spec = replace(CHECKS[key], name=switches.get(key, key))  # So that an error names the switch.
        try:
            settings[key] = spec.convert(value)
        except TrainingError as error:
            raise TrainingError(f"{where}: in {given['prompt']!r}, {error}") from error
    if unread := [key for key in given if key not in CHECKS]:
        warn(f"{where}: {', '.join(unread)} in {given['prompt']!r} is not read, and is left out of the prompt")
    if name := settings.pop("sample_sampler", None):
        sampler = known_sampler(name)
        if not sampler:
            raise TrainingError(f"{where}: in {given['prompt']!r}, the samplers are {', '.join(SAMPLERS)}; not {name}")
        settings["sample_sampler"] = sampler
    return settings


def names_a_file(value: str) -> bool:
    """Whether a value names a file. A path may have spaces, so only its ending tells a missing file from a prompt."""
    return value.lower().endswith(SUFFIXES) or os.path.isfile(os.path.expanduser(value))


def read_prompts(value: str, flag: str, tolerated: Collection[str] = ()) -> list[Settings]:
    """Read `value` as one prompt, or as the name of a file of them."""
    if not names_a_file(value):
        return [_checked(value, flag)]
    if len(value.split()) > 1 and not os.path.isfile(os.path.expanduser(value)):
        problem = f"{flag} {value}: there is no such file of prompts, and the path itself would be drawn"
        refuse_unless_tolerated("path_as_prompt", tolerated, problem)
        return [_checked(value, flag)]
    path = Path(value).expanduser()
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        raise TrainingError(f"{flag} {value}: a prompt or an existing .txt, .toml or .json file of prompts is wanted")
    entries = _from_file(path)
    if not entries:
        raise TrainingError(f"{flag} {value} holds no prompts")
    return [_checked(entry, value) for entry in entries]
