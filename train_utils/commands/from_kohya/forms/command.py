"""A command as it is typed for kohya."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PureWindowsPath

from ....errors import TrainingError
from ....options.kohya_flags import LISTS, SWITCHES
from ..recipe import FORK_SWITCHES, FULL_SCRIPT, KNOWN_FLAGS, LORA_SCRIPT, Recipe, Table
from ..settings import Report, Settings, Unknown

FLAG = re.compile(r"--(\w[\w-]*)(?:=(.*))?", re.DOTALL)
# How sh, cmd and PowerShell go on in the next line. After a colon, a backslash is a drive's root.
LINE_END = re.compile(r"(\^|`|(?<!:)\\)\s*$")
FREE_TEXT = ("--caption_prefix", "--caption_suffix", "--keep_tokens_separator", "--secondary_separator")
DOCUMENTED = {"text_encoder_lr1", "text_encoder_lr2"}  # kohya's SDXL guide has them, though its script does not.


def split_words(text: str) -> list[str]:
    """Split a command that is one text, for any of the shells. Backslashes are Windows' paths."""
    one_line = re.sub(r"[\\^`][ \t]*\r?\n", " ", text)
    lexer = shlex.shlex(one_line, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise TrainingError(f"the command cannot be split into words: {error}", exit_code=2) from error


def without_line_ends(words: Sequence[str]) -> list[str]:
    """Remove the marks that end lines in another shell than the one in use, whether or not they stand apart."""
    has_many_marks = sum(bool(LINE_END.search(word)) for word in words) > 1
    cleaned = []
    for previous, word in zip(["", *words], words, strict=False):
        is_free_text = previous in FREE_TEXT or word.startswith(FREE_TEXT)  # It may end in ^_^.
        if not LINE_END.search(word) or (is_free_text and not has_many_marks):
            cleaned.append(word)
        elif rest := LINE_END.sub("", word).strip():
            cleaned.append(rest)
    return cleaned


def grouped(words: Sequence[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Return the words ahead of the first flag, and each flag's name with its values."""
    strays: list[str] = []
    flags = []
    values = strays
    for word in words:
        if match := FLAG.fullmatch(word):
            name, value = match.groups()
            values = [] if value is None else [value]
            flags.append((name, values))
        else:
            values.append(word)
    return strays, flags


def _full_name(typed: str) -> str | None:
    """As argparse does, take a beginning that only one flag has."""
    if typed in KNOWN_FLAGS | DOCUMENTED:
        return typed
    meanings = [name for name in KNOWN_FLAGS if name.startswith(typed)]
    return meanings[0] if len(meanings) == 1 else None


def _without_unknown(words: list[str], report: Report) -> list[str]:
    """Refuse the words that may stand for any flags at all, and return the others."""
    for word in words:
        if isinstance(word, Unknown) and not report.skips(word.name):
            report.refuse(f"{word.why}, and the training command uses it", word.name)
    return [word for word in words if not isinstance(word, Unknown)]


def read_flags(words: Sequence[str], report: Report) -> Table:
    strays, flags = grouped(words)
    if strays := _without_unknown(strays, report):
        report.refuse(f"no flag takes {' '.join(strays)!r}")

    values: Table = {}
    not_known = {}
    for typed, given in flags:
        name = _full_name(typed)
        if name is None:
            not_known[typed] = True
        elif name in LISTS:
            values[name] = next((word for word in given if isinstance(word, Unknown)), given)
        elif name in SWITCHES | FORK_SWITCHES:
            values[name] = True
            if _without_unknown(given, report) and not report.skips(name):
                report.refuse(f"--{name}: takes no value", name)
        elif given and not _without_unknown(given[1:], report):
            values[name] = given[0]
        elif not report.skips(name):
            report.refuse(f"--{name}: takes one value; put quotes around one that has spaces", name)
    Settings(not_known, report, "--{}".format)  # Nothing reads this group, so the report will name each.
    return values


def read_command(words: Sequence[str], report: Report) -> Recipe:
    start = next((index for index, word in enumerate(words) if word.lower().endswith(".py")), None)
    if start is None:
        raise TrainingError(
            f"name kohya's script ahead of its flags, as in `{LORA_SCRIPT} --network_dim 8`, or start with a recipe's "
            "file: .toml, .json, .bat, .ps1, .sh or a LoRA's .safetensors",
            exit_code=2,
        )
    script = PureWindowsPath(words[start]).name
    if script not in (LORA_SCRIPT, FULL_SCRIPT):
        raise TrainingError(f"{script!r} is not translated; {LORA_SCRIPT} and {FULL_SCRIPT} are", exit_code=2)
    values = read_flags(words[start + 1 :], report)
    return Recipe(values, script, launcher=list(words[:start]), typed=set(values))
