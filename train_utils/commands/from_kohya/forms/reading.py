"""From the translator's arguments to one recipe: a file, then `--config_file` over it, then the flags."""

import os
from collections.abc import Sequence
from pathlib import Path

from ....errors import TrainingError
from ....files import check_path
from ..recipe import FULL_SCRIPT, LORA_SCRIPT, Recipe, Table
from ..settings import Report, Unknown
from ..verdicts import ONLY_FOR_A_LORA, ONLY_FOR_A_WHOLE_MODEL
from . import recognition
from .command import read_command, read_flags, split_words, without_line_ends
from .kohya_files import NAME_A_COPY
from .overrides import override_rivals, override_subsets
from .shells import script_files


def _config_path(name: str) -> Path:
    if isinstance(name, Unknown):
        raise TrainingError(f"--config_file: {name.why}; give --config_file after the file's name", exit_code=2)
    has_suffix = name.lower().endswith(recognition.SUFFIXES)
    path = check_path("--config_file", name if has_suffix else f"{name}.toml")  # kohya adds the suffix too.
    if not os.path.exists(path):
        raise TrainingError(f"--config_file {path}: No such file or directory; {NAME_A_COPY.format('--config_file')}")
    return path


def _merged(lower: Recipe, upper: Recipe) -> Recipe:
    if lower.script and upper.script and lower.script != upper.script:
        raise TrainingError(
            f"one part of the recipe is for {lower.script}, and another for {upper.script}; give its file alone",
            exit_code=2,
        )
    return Recipe(
        lower.values | upper.values,
        upper.script or lower.script,
        upper.datasets or lower.datasets,
        upper.launcher or lower.launcher,
        lower.typed | upper.typed,
    )


def _script_for(values: Table, report: Report) -> str:
    """kohya's TOML does not name its script, but most have keys that only one of them reads."""
    own_keys = {LORA_SCRIPT: ONLY_FOR_A_LORA, FULL_SCRIPT: ONLY_FOR_A_WHOLE_MODEL}
    scripts = [script for script, names in own_keys.items() if values.keys() & names.split()]
    if "network_module" in values:  # Each script ignores the other's keys, but no LoRA trains without this one.
        scripts = [LORA_SCRIPT]
    if len(scripts) == 1:
        report.note(f"The file names neither its script nor the kind of model, so it is read as for {scripts[0]}.")
        return scripts[0]
    raise TrainingError(
        "the file does not show whether it trains a LoRA or the whole model; put "
        f"`{LORA_SCRIPT} --config_file` or `{FULL_SCRIPT} --config_file` in front of its name",
        exit_code=2,
    )


def _file_and_command(words: Sequence[str], report: Report) -> tuple[Recipe, Recipe, Table]:
    """Read the file that the words start with, if they do, and the command. Last come the flags after a file."""
    first = words[0].lower() if words else ""
    if not first.endswith((*recognition.SUFFIXES, *script_files.SUFFIXES)):
        return Recipe(), read_command(words, report), {}

    path = check_path("the recipe", words[0])
    if not path.is_file():
        raise TrainingError(f"{path}: there is no such file", exit_code=2)
    flags = read_flags(words[1:], report)
    command = Recipe(dict(flags), typed=set(flags))
    if first.endswith(script_files.SUFFIXES):
        stored = Recipe()
        command = _merged(script_files.read_script(path, report), command)
    else:
        stored = recognition.read_file(path, report)
    return stored, command, flags


def read_recipe(words: Sequence[str], report: Report) -> Recipe:
    is_one_text = len(words) == 1 and ".py" in words[0] and "--" in words[0]  # The whole command, in quotes.
    if is_one_text:
        words = split_words(words[0])
    recipe, command, flags = _file_and_command(without_line_ends(words), report)

    config_file = command.values.pop("config_file", None)
    if config_file and not report.skips("config_file"):
        recipe = _merged(recipe, recognition.read_file(_config_path(config_file), report))
    override_subsets(command.values, recipe, report)
    recipe = _merged(recipe, command)
    override_rivals(flags, recipe, report)
    recipe.script = recipe.script or _script_for(recipe.values, report)
    return recipe
