"""The statements of a batch file for Windows' cmd."""

import re

from .state import ScriptState, Truth, Value, as_text, is_known, negated

VARIABLE = re.compile(r"%%|%~dp0|%\*|%~?\w*?\d(?!\w*%)|%([^%\s]+)%|!(\w+)!")
WORD = r'(?:"[^"]*"?|[^\s"])+'
OPERAND = r'(?:"[^"]*"|[^\s"=])+'
COMMAND = re.compile(r'(?:"[^"]*"?|\^.|>&|[^&|"])+')  # Up to the next & or |.
CONDITION = re.compile(
    rf"if\s+(?P<any_case>/i\s+)?(?P<not>not\s+)?"
    rf"(?:defined\s+(?P<name>\S+)|(?:exist|errorlevel)\s+{WORD}"
    rf"|(?P<left>{OPERAND})\s*(?P<test>==|\b(?:equ|neq|lss|leq|gtr|geq)\b)\s*(?P<right>{OPERAND}))"
    rf"\s*(?P<then>.*)",
    re.IGNORECASE,
)


def _variable(match: re.Match[str], state: ScriptState) -> str:
    name = match[1] or match[2]
    if name:
        return as_text(state.value(name.upper())) if ":" not in name else state.computed(name.partition(":")[0])
    own = {"%%": "%", "%*": "", "%~dp0": f"{state.path.absolute().parent}/"}
    return own[match[0]] if match[0] in own else state.computed()


def _words(command: str) -> list[str]:
    words = []
    for word in re.findall(WORD, command):
        if re.match(r"\d?[<>]", word):  # A redirection.
            break
        words.append(re.sub(r'"([^"]*)"?|\^(.)', lambda match: match[1] or match[2] or "", word))
    return words


def _holds(condition: re.Match[str], state: ScriptState) -> Truth:
    result: Truth = None
    if name := (condition["name"] or "").upper():
        value = as_text(state.value(name)) if state.is_set(name) else ""
        result = value != "" if is_known(value) else None
    elif (test := (condition["test"] or "").lower()) in ("==", "equ", "neq"):
        left, right = condition["left"], condition["right"]
        are_equal = left.lower() == right.lower() if condition["any_case"] else left == right
        if is_known(left + right):
            result = are_equal != (test == "neq")
    return negated(result) if condition["not"] else result


def _set(text: str, state: ScriptState) -> None:
    is_computed = text.startswith("/")  # /a calculates, and /p asks.
    if is_computed:
        text = text[2:].lstrip()
    if text.startswith('"'):
        text = text[1:].rpartition('"')[0]
    name, _, value = text.partition("=")
    name = name.strip().rstrip("+-*/").upper()
    state.assign(name, state.computed(name) if is_computed and not value.isdecimal() else value)


class _Reader:
    def __init__(self, state: ScriptState) -> None:
        self.state = state
        self.jumps: dict[str, dict[str, Value]] = {}  # By label: the variables at the first `goto` to it.
        self.subroutines: set[str] = set()  # The labels that are called.
        self.is_in_subroutine = False

    def statement(self, text: str) -> None:
        text = text.strip().lstrip("@")
        keyword = re.split(r"[\s(]", text, maxsplit=1)[0].lower()
        if keyword == "rem" or text.startswith("::"):
            return
        if text.startswith(":"):
            self._label(keyword[1:])
        elif text.startswith(")"):
            self._else(self.state.leave(), text[1:].strip())
        elif keyword == "if":
            condition = CONDITION.fullmatch(text)
            self.state.enter(_holds(condition, self.state) if condition else None)
            self._body(condition["then"] if condition else text[-1])
        elif keyword == "for":
            self.state.enter(None, may_repeat=True)
            self._body(re.split(r"\)\s*do\b", text, maxsplit=1, flags=re.IGNORECASE)[-1].removeprefix(text))
        elif text.startswith("("):
            self.state.enter(True)
            self._body(text)
        else:
            for command in COMMAND.findall(text):
                self._command(command.strip())

    def _label(self, name: str) -> None:
        if self.is_in_subroutine:
            self.state.leave()
        if name in self.jumps:
            self.state.doubt_changes_since(self.jumps.pop(name))
        self.is_in_subroutine = name in self.subroutines
        if self.is_in_subroutine:
            self.state.enter(None, may_repeat=True)

    def _else(self, earlier: Truth, text: str) -> None:
        if text[:4].lower() != "else":
            return
        condition = CONDITION.fullmatch(text[4:].strip())
        self.state.enter_else(earlier, _holds(condition, self.state) if condition else True)
        self._body(condition["then"] if condition else text[4:])

    def _body(self, text: str) -> None:
        """Follow the rest of the line on which a block begins, and leave the block unless it stays open."""
        text = text.strip()
        closed = re.fullmatch(r"\((.*?)\)\s*(else\b.*)?", text, re.IGNORECASE)
        if text.startswith("(") and not closed:
            self.statement(text[1:])
            return
        self.statement(closed[1] if closed else text)
        earlier = self.state.leave()
        if closed and closed[2]:
            self._else(earlier, closed[2])

    def _command(self, text: str) -> None:
        words = _words(text)
        keyword = words[0].lower() if words else ""
        if keyword == "set":
            _set(text[3:].lstrip(), self.state)
        elif keyword == "goto":
            self.jumps.setdefault(words[-1].lstrip(":").lower(), self.state.snapshot())
        elif keyword == "call" and words[1:] and words[1].startswith(":"):
            self.subroutines.add(words[1][1:].lower())
        elif keyword == "call" and words[-1].lower().endswith((".bat", ".cmd")):
            self.state.include(words[-1])
        else:
            self.state.run(words)


def read_cmd(text: str, state: ScriptState) -> None:
    reader = _Reader(state)
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        state.line = number
        line = line.rstrip()
        parts.append(VARIABLE.sub(lambda match: _variable(match, state), line.removesuffix("^")))
        if not line.endswith("^"):
            state.line = number - len(parts) + 1
            reader.statement(" ".join(parts))
            parts = []
