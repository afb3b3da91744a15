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
_TEXT, _STEPS = _FLAGS["validation_negative_prompt"], _FLAGS["validation_inference_steps"]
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
    prompt, *parts = re.split(r"(?:^|\s+)--([A-Za-z]{1,4})(?=\s|$)", line)
    keys = (SWITCHES.get(name.lower(), f"--{name}") for name in parts[::2])
    return {"prompt": prompt, **dict(zip(keys, map(str.strip, parts[1::2]), strict=True))}


def _from_file(path: Path) -> list[Any]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".txt":
        return [line.strip() for line in text.splitlines() if line.strip() and line.strip()[0] != "#"]
    try:
        content = tomllib.loads(text) if suffix == ".toml" else json.loads(text)
    except ValueError as error:
        raise TrainingError(f"{path} is not valid {suffix[1:].upper()}: {error}") from error
    if suffix == ".json":
        return content if isinstance(content, list) else [content]
    if not isinstance(shared := content.get("prompt"), dict) or not isinstance(rows := shared.pop("subset", 0), list):
        raise TrainingError(f"{path} needs a [[prompt.subset]] table for each prompt")
    return [shared | row if isinstance(row, dict) else row for row in rows]


def _checked(entry: Any, where: str) -> Settings:
    given = _from_line(entry) if isinstance(entry, str) else entry
    if not isinstance(given, Mapping) or "prompt" not in given:
        raise TrainingError(f"{where}: {entry!r} has no prompt")
    # Elsewhere -1 asks for a random seed, but then no two steps could be compared.
    given = {key: value for key, value in given.items() if (key, str(value)) != ("seed", "-1")}
    switches, settings = {key: name for name, key in SWITCHES.items()}, {}
    for key in (key for key in given if key in CHECKS):
        try:
            settings[key] = replace(CHECKS[key], name=switches.get(key, key)).convert(given[key])
        except TrainingError as error:
            raise TrainingError(f"{where}: in {given['prompt']!r}, {error}") from error
    if unread := [key for key in given if key not in CHECKS]:
        warn(f"{where}: {', '.join(unread)} in {given['prompt']!r} is not read, and is left out of the prompt")
    if name := settings.pop("sample_sampler", None):
        if not (sampler := known_sampler(name)):
            raise TrainingError(f"{where}: in {given['prompt']!r}, the samplers are {', '.join(SAMPLERS)}; not {name}")
        settings["sample_sampler"] = sampler
    return settings


def names_a_file(value: str) -> bool:
    """A path may have spaces, so only its ending tells a missing file from a prompt."""
    return value.lower().endswith(SUFFIXES) or os.path.isfile(os.path.expanduser(value))


def read_prompts(value: str, flag: str, tolerated: Collection[str] = ()) -> list[Settings]:
    """`value` is one prompt, or names a file."""
    if not names_a_file(value):
        return [_checked(value, flag)]
    if len(value.split()) > 1 and not os.path.isfile(os.path.expanduser(value)):
        problem = f"{flag} {value}: there is no such file of prompts, and the path itself would be drawn"
        refuse_unless_tolerated("path_as_prompt", tolerated, problem)
        return [_checked(value, flag)]
    path = Path(value).expanduser()
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        raise TrainingError(f"{flag} {value}: a prompt or an existing .txt, .toml or .json file of prompts is wanted")
    if not (entries := _from_file(path)):
        raise TrainingError(f"{flag} {value} holds no prompts")
    return [_checked(entry, value) for entry in entries]
