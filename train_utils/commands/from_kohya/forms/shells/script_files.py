"""The recipe of a script that has one training command."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from .....errors import TrainingError
from .....files import read_text
from ...recipe import LORA_SCRIPT, Recipe
from ...settings import Report, Unknown
from ..command import read_command
from .cmd import read_cmd
from .powershell import read_powershell
from .sh import read_sh
from .state import Command, ScriptState

Reader = Callable[[str, ScriptState], None]

READERS: dict[str, Reader] = {".bat": read_cmd, ".cmd": read_cmd, ".ps1": read_powershell, ".sh": read_sh}
SUFFIXES = (*READERS, ".txt")
ADVICE = "give the command itself in place of the file"
LINE_ENDS: dict[Reader, str] = {read_cmd: "^", read_powershell: "`", read_sh: "\\"}
MARK_AHEAD_OF_MORE = re.compile(r"(?<=[ \t])([\\^`])[ \t]*\n(?=[ \t]*(?:--\w|\S+\.py\b))")


def _with_own_line_ends(text: str, reader: Reader) -> str:
    """A command that was written for one shell is often shared under another's suffix."""
    own = LINE_ENDS[reader]
    return MARK_AHEAD_OF_MORE.sub(lambda mark: mark[0] if mark[1] == own else f"{own}\n", text)


def _reader_for(path: Path, text: str) -> Reader:
    """A command that was saved as .txt shows its shell by how its lines go on."""
    if path.suffix.lower() in READERS:
        return READERS[path.suffix.lower()]
    if re.search(r"`[ \t]*\n", text):
        return read_powershell
    return read_sh if re.search(r"\\[ \t]*\n", text) else read_cmd


def _only_command(state: ScriptState) -> Command:
    if not state.commands:
        raise TrainingError(f"{state.path} has no command that starts one of kohya's scripts; {ADVICE}", exit_code=2)
    command, *others = state.commands
    if others:
        lines = ", ".join(str(each.line) for each in state.commands)
        raise TrainingError(
            f"{state.path} has several training commands, on lines {lines}; keep one in a copy of the file", exit_code=2
        )
    if command.may_repeat:
        raise TrainingError(
            f"{state.path}, line {command.line}: the training command is in a loop or function, which would have to "
            f"be run; {ADVICE}",
            exit_code=2,
        )
    if not any(word.lower().endswith(".py") for word in command.words):
        why = [word.why for word in command.words if isinstance(word, Unknown)][:1]
        raise TrainingError(
            f"{state.path}, line {command.line}: the script's name is not known, since {''.join(why)}; {ADVICE}",
            exit_code=2,
        )
    if any(PureWindowsPath(word).name == "train_network.py" for word in command.words):
        raise TrainingError(
            f"{state.path}, line {command.line}: 'train_network.py' is not translated, as it is for Stable Diffusion 1 "
            f"and 2; in a copy of the file, set its variable for SDXL if it has one, or else name {LORA_SCRIPT}",
            exit_code=2,
        )
    return command


def _located(name: str, folders: list[Path]) -> str:
    """Find a config that the script names, from the folder that it would run in or from its own."""
    for folder in folders:
        path = folder / name.replace("\\", "/")
        if os.path.isfile(path):
            return str(path)
    return name


def read_script(path: Path, report: Report) -> Recipe:
    text = read_text(path)
    state = ScriptState(path)
    reader = _reader_for(path, text)
    reader(_with_own_line_ends(text, reader), state)
    command = _only_command(state)

    recipe = read_command(command.words, report)
    recipe.values |= state.stray_flags
    for name in recipe.values.keys() & {"config_file", "dataset_config"}:
        if not isinstance(recipe.values[name], Unknown):
            recipe.values[name] = _located(recipe.values[name], [command.folder, path.parent])
    report.note(
        f"Only the training command on line {command.line} of {path.name} is translated, and nothing in the file is "
        "run. Relative paths stay as they are written there."
    )
    return recipe
