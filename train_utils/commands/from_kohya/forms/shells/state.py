"""What is known at each point of a script: its variables, the blocks that it is in, and its training commands."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ...settings import Unknown
from ..command import FLAG

Value = str | list[str]
Truth = bool | None  # None if only running the script would tell.

# Stands in a text for a part that is not known, and numbers the reason. `read_text` refuses files that have a NUL.
HOLE = re.compile("\0(\\d+)\0")
TRAINING_SCRIPT = re.compile(r"(\w+_)?train(_network|_db|_control\w+|_textual_inversion\w*)?\.py|fine_tune\.py")
PYTHON_OR_LAUNCHER = re.compile(r"(python[\d.]*|py|accelerate(-launch)?|torchrun|uv)(\.exe)?", re.IGNORECASE)
PRINTS = re.compile(r"echo\b.*|printf|log\w*|write-\w+|title|pgrep|pkill", re.IGNORECASE)
CHANGES_FOLDER = ("cd", "pushd", "chdir", "set-location", "push-location")
SETS_UP_PYTHON = re.compile(r"activate|conda|bashrc|profile", re.IGNORECASE)


class Token(NamedTuple):
    text: str
    line: int


class Command(NamedTuple):
    words: list[str]
    line: int
    folder: Path  # Where it would run.
    may_repeat: bool


@dataclass
class Block:
    runs: Truth
    is_taken: Truth  # Whether this arm of an `if` runs, or an earlier one.
    may_repeat: bool  # A loop or a function.
    variables_before: dict[str, Value]


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def both(first: Truth, second: Truth) -> Truth:
    if first is False or second is False:
        return False
    return True if first and second else None


def either(first: Truth, second: Truth) -> Truth:
    return negated(both(negated(first), negated(second)))


def as_list(value: Value) -> list[str]:
    return value if isinstance(value, list) else [value]


def as_text(value: Value) -> str:
    return " ".join(as_list(value))


def is_known(text: str) -> bool:
    return HOLE.search(text) is None


def tokens_in(text: str, pattern: re.Pattern[str], first_line: int = 1) -> list[Token]:
    """Return what the pattern's group `token` matches. Its other alternatives are for what is passed over."""
    tokens = []
    line = first_line
    position = 0
    for match in pattern.finditer(text):
        line += text.count("\n", position, match.start())
        position = match.start()
        if match["token"]:
            tokens.append(Token(match["token"], line))
    return tokens


def in_parentheses(inside: str, depth: int = 4) -> str:
    """A pattern for balanced parentheses, between which `inside` matches what may hide one, such as a quotation."""
    pattern = r"(?!)"
    for _ in range(depth):
        pattern = rf"\((?:{inside}|{pattern}|[^()])*+\)"
    return pattern


class ScriptState:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 1
        self.commands: list[Command] = []
        self.stray_flags: dict[str, Unknown] = {}  # On lines that were meant to go on from a command.
        self._variables: dict[str, Value] = {}
        self._blocks: list[Block] = []
        self._unknowns: list[Unknown] = []
        self._folder = path.parent

    # Variables.

    def unknown(self, name: str, why: str) -> str:
        self._unknowns.append(Unknown(name, why))
        return f"\0{len(self._unknowns) - 1}\0"

    def computed(self, name: str | None = None) -> str:
        """Stand for a value that a command or an expression gives."""
        what = f"the value of {name}" if name else "a value"
        return self.unknown(name or f"line_{self.line}", f"line {self.line} would have to be run to give {what}")

    def is_set(self, name: str) -> bool:
        return name in self._variables

    def value(self, name: str) -> Value:
        if name.lower() in ("home", "userprofile") and name not in self._variables:
            return "~"
        if name not in self._variables:
            return self.unknown(name, f"the variable {name} on line {self.line} is not set in {self.path.name}")
        return self._variables[name]

    def assign(self, name: str, value: Value) -> None:
        if not self._is_skipped:
            self._variables[name] = value

    def snapshot(self) -> dict[str, Value]:
        return dict(self._variables)

    def doubt_changes_since(self, before: dict[str, Value]) -> None:
        """The lines since that snapshot may not have run, so what they have changed is not known."""
        for name, value in self._variables.items():
            old = before.get(name)
            if value == old:
                continue
            hole = self.unknown(name, f"the variable {name} depends on a condition or loop up to line {self.line}")
            has_grown = isinstance(old, list) and value[: len(old)] == old
            self._variables[name] = [*as_list(old or []), hole] if has_grown else hole

    def include(self, file: str) -> None:
        """Another script runs in this one's place, and may set any variable."""
        if not SETS_UP_PYTHON.search(file):
            for name in self._variables:
                self.assign(name, self.unknown(name, f"the file that line {self.line} runs may change {name}"))

    # Blocks.

    @property
    def _is_skipped(self) -> bool:
        return any(block.runs is False for block in self._blocks)

    def enter(self, runs: Truth, *, may_repeat: bool = False) -> None:
        self._blocks.append(Block(runs, runs, may_repeat, self.snapshot()))

    def enter_else(self, earlier: Truth, condition: Truth = True) -> None:
        """Enter the next arm of an `if`. `earlier` is what leaving the last arm returned."""
        self.enter(both(negated(earlier), condition))
        self._blocks[-1].is_taken = either(earlier, condition)

    def leave(self) -> Truth:
        """Leave a block, and return whether it or an earlier arm of its `if` has run."""
        if not self._blocks:
            return None
        block = self._blocks.pop()
        if block.runs is None:
            self.doubt_changes_since(block.variables_before)
        return block.is_taken

    # Commands.

    def _resolved(self, word: str) -> list[str]:
        """Turn a word with a hole into an `Unknown`. A flag's name stays known if only its value is not."""
        hole = HOLE.search(word)
        if hole is None:
            return [word]
        cause = self._unknowns[int(hole[1])]
        flag = FLAG.fullmatch(word)
        if flag:
            return [f"--{flag[1]}", Unknown(cause.name, cause.why)]
        return [Unknown(cause.name, cause.why, HOLE.sub("?", word))]

    def run(self, words: list[str]) -> None:
        """Take note of a statement that is neither an assignment nor part of a block's frame."""
        if self._is_skipped or not words or PRINTS.fullmatch(words[0]):
            return
        if words[0].lower() in CHANGES_FOLDER and is_known(words[-1]):
            self._folder /= os.path.expanduser(words[-1].replace("\\", "/"))
        elif FLAG.fullmatch(words[0]) and self.commands:
            why = f"line {self.line} does not belong to the command, since the line above it does not go on"
            for flag in filter(None, map(FLAG.fullmatch, words)):
                self.stray_flags[flag[1]] = Unknown(flag[1], why)
        elif _is_training(words):
            resolved = [part for word in words for part in self._resolved(word)]
            may_repeat = any(block.may_repeat for block in self._blocks)
            self.commands.append(Command(resolved, self.line, self._folder, may_repeat))


def _is_training(words: list[str]) -> bool:
    names = [PureWindowsPath(word).name for word in words]
    for index, name in enumerate(names):
        if TRAINING_SCRIPT.fullmatch(name):
            ahead = names[:index]
            return not ahead or not is_known(ahead[0]) or any(map(PYTHON_OR_LAUNCHER.fullmatch, ahead))
    has_launcher = any(word.endswith("launch") for word in words[1:3])
    script_is_not_known = not all(map(is_known, words)) and not any(name.endswith(".py") for name in names)
    return has_launcher and script_is_not_known
