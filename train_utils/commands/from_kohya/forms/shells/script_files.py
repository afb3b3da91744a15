"""The recipe of a script that has one training command."""

import codecs
import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from .....errors import TrainingError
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
UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def _decoded_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        # In GBK and Shift JIS, a character's second byte may look like ^, ` or a backslash.
        return re.sub(rb"[\x80-\xff]+[\x40-\x7e]?", UNREADABLE.encode(), line).decode()


def _read_in_any_encoding(path: Path) -> str:
    """Windows' shells read UTF-16 or the machine's code page. That is not known, but few values need it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise TrainingError(f"the recipe {path}: {error.strerror}") from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").encode()
    if b"\0" in content:
        raise TrainingError(f"{path} is not UTF-8 text; save it again as UTF-8")
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    return "".join(f"{_decoded_line(line)}\n" for line in lines)


def _with_own_line_ends(text: str, reader: Reader) -> str:
    """A command that was written for one shell is often shared under another's suffix."""
    own = LINE_ENDS[reader]
    return MARK_AHEAD_OF_MORE.sub(lambda mark: mark[0] if mark[1] == own else f"{own}\n", text)


def _readable(value: Any, path: Path) -> Any:
    if UNREADABLE not in str(value):
        return value
    return Unknown(path.name, f"its value is not UTF-8 text (save {path.name} again as UTF-8)")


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
    text = _read_in_any_encoding(path)
    state = ScriptState(path)
    reader = _reader_for(path, text)
    reader(_with_own_line_ends(text, reader), state)
    command = _only_command(state)

    recipe = read_command(command.words, report)
    recipe.values = {name: _readable(value, path) for name, value in recipe.values.items()} | state.stray_flags
    for name in recipe.values.keys() & {"config_file", "dataset_config"}:
        if not isinstance(recipe.values[name], Unknown):
            recipe.values[name] = _located(recipe.values[name], [command.folder, path.parent])
    report.note(
        f"Only the training command on line {command.line} of {path.name} is translated, and nothing in the file is "
        "run. Relative paths stay as they are written there."
    )
    return recipe
