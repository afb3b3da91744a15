"""The statements of a PowerShell script."""

import re

from ..command import split_words
from .state import ScriptState, Token, Truth, Value, as_list, as_text, in_parentheses, is_known, negated, tokens_in

CONTINUATION = r"`[ \t]*\n"
COMMENT = r"<\#.*?\#>|\#[^\n]*"
QUOTED = r"""@'\n.*?\n'@|@"\n.*?\n"@|'(?:[^']|'')*+'|"(?:`.|""|[^"])*+\""""
PARENTHESES = in_parentheses(rf"{QUOTED}|(?<=[\s(,])(?:{COMMENT})")
VARIABLE = r"\$\{[^}]*\}|\$(?:(?i:env|script|global):)?\w+"
WORD = rf"(?:{QUOTED}|{PARENTHESES}|{VARIABLE}|(?!{CONTINUATION})`.|[^\s;|{{}}`])++"
TOKEN = re.compile(rf"{CONTINUATION}|{COMMENT}|(?P<token>&&|[\n;|{{}}]|{WORD})", re.DOTALL)
TERM = re.compile(
    rf"{COMMENT}|(?P<token>{QUOTED}|@?{PARENTHESES}|{VARIABLE}|\d[\d.]*(?:[eE][-+]?\d+)?|[-\w]+|\n|\S)", re.DOTALL
)
IN_TEXT = re.compile(rf"`.|\${PARENTHESES}|{VARIABLE}", re.DOTALL)
PIECE = re.compile(rf"{QUOTED}|[^'\"]+", re.DOTALL)
TYPES = r"(?:\[(?:[^\[\]]|\[\])*\]\s*)*"  # Such as [string] or [void].
ASSIGNMENT = re.compile(rf"{TYPES}({VARIABLE})\s*([-+*/]?)=\s*(.*)", re.DOTALL)
ADDITION = re.compile(
    rf"{TYPES}(?:\$null\s*=\s*)?({VARIABLE})\.Add(?:Range)?({PARENTHESES})", re.DOTALL | re.IGNORECASE
)
EMPTY_LIST = re.compile(r"(\[|New-Object )[\w.]*List(\[\w+\])?(\]::new\(\)|\]@\(\))?", re.IGNORECASE)
BLOCK_HEAD = re.compile(
    r"(if|elseif|else|try|finally|catch|switch|foreach|for|while|do|function)\b\s*(.*)", re.I | re.S
)
ARM = re.compile(
    rf"(\s*(?:(?:else)?if\s*{PARENTHESES}|else)\s*\{{\s*)((?:{QUOTED}|{PARENTHESES}|[^{{}};|\n])++\s*\}})",
    re.IGNORECASE,
)
CHOICE = re.compile(
    rf"^[ \t]*({TYPES}(?:{VARIABLE})[ \t]*\+?=)[ \t]*(?=if\b)((?:{ARM.pattern})(?:(?=\s*else){ARM.pattern})*+)",
    re.IGNORECASE | re.MULTILINE,
)


class Number(str):
    """PowerShell takes 0 for false but "0" for true, and adds numbers where it joins texts."""


CONSTANTS: dict[str, Value] = {"true": Number("1"), "false": Number("0"), "null": ""}


def _name(variable: str) -> str:
    return variable.strip("$@{}").rpartition(":")[2].lower()


def _variable(variable: str, state: ScriptState) -> Value:
    name = _name(variable)
    if name == "psscriptroot":
        return str(state.path.absolute().parent)
    if name == "args" and not state.is_set(name):
        return []  # The script's own arguments, in whose place flags may follow its name.
    return CONSTANTS[name] if name in CONSTANTS else state.value(name)


def _interpolated(text: str, state: ScriptState) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[0].startswith("`"):
            return match[0][1:]
        if match[0].startswith("$("):
            return as_text(_expression(match[0][2:-1], state))
        return as_text(_variable(match[0], state))

    return IN_TEXT.sub(replacement, text)


def _term(text: str, state: ScriptState) -> Value:
    if text.startswith("'"):
        return text[1:-1].replace("''", "'")
    if text.startswith('"'):
        return _interpolated(text[1:-1].replace('""', '"'), state)
    if text.startswith("@("):
        return as_list(_expression(text[2:-1], state))
    if text.startswith("("):
        return _expression(text[1:-1], state)
    if re.fullmatch(VARIABLE, text):
        return _variable(text, state)
    return Number(text) if re.match(r"-?\d", text) else state.computed()


def _item(terms: list[str], state: ScriptState) -> Value:
    """Evaluate a term, a sum of texts or lists, or a `Join-Path`. Anything else would have to be run."""
    if len(terms) == 3 and terms[0].lower() == "join-path":
        return "/".join(as_text(_term(term, state)) for term in terms[1:])
    if len(terms) % 2 == 0 or any(sign != "+" for sign in terms[1::2]):
        return state.computed()
    total = _term(terms[0], state)
    for term in terms[2::2]:
        total = _sum(total, _term(term, state), state)
    return total


def _sum(left: Value, right: Value, state: ScriptState) -> Value:
    if isinstance(left, list):
        return left + as_list(right)
    return state.computed() if isinstance(left, Number) else left + as_text(right)


def _expression(text: str, state: ScriptState) -> Value:
    if EMPTY_LIST.fullmatch(text):
        return []
    items: list[list[str]] = [[]]
    for token in tokens_in(text, TERM):
        if token.text in (",", ";", "\n"):
            items.append([])
        else:
            items[-1].append(token.text)
    values = [_item(terms, state) for terms in items if terms]
    if len(values) == 1:
        return values[0]
    return [part for value in values for part in as_list(value)]


def _holds(terms: list[str], state: ScriptState) -> Truth:
    if len(terms) == 2 and terms[0].lower() in ("-not", "!"):
        return negated(_holds(terms[1:], state))
    if len(terms) == 1 and terms[0].startswith("("):
        return _holds([token.text for token in tokens_in(terms[0][1:-1], TERM)], state)
    values = [_term(term, state) for term in terms[::2]]
    if not all(is_known(as_text(value)) for value in values):
        return None
    if len(terms) == 1:
        return bool(values[0]) and not (isinstance(values[0], Number) and _comparable(values[0]) == 0)
    if len(terms) == 3 and terms[1].lower() in ("-eq", "-ne"):
        return (_comparable(values[0]) == _comparable(values[1])) == (terms[1].lower() == "-eq")
    return None


def _comparable(value: Value) -> float | str:
    try:
        return float(as_text(value))
    except ValueError:
        return as_text(value).lower()


def _arguments(word: str, state: ScriptState) -> list[str]:
    """What a program receives for one word of its command."""
    if re.fullmatch(rf"{VARIABLE}|@\w+", word):
        return [part for part in as_list(_variable(word, state)) if part]
    if re.fullmatch(rf"@?{PARENTHESES}", word, re.DOTALL):
        return as_list(_term(word, state))
    if re.match(rf"(?>{VARIABLE})[.\[]", word):  # A property or an element.
        return [state.computed()]
    pieces = PIECE.findall(word)
    return [
        "".join(as_text(_term(piece, state)) if piece[0] in "'\"" else _interpolated(piece, state) for piece in pieces)
    ]


def _assign(variable: str, operation: str, text: str, state: ScriptState) -> None:
    name = _name(variable)
    value = _expression(text, state)
    if operation == "+":
        value = _sum(state.value(name) if state.is_set(name) else [], value, state)
    elif operation:
        value = state.computed(name)
    state.assign(name, value)


def _parameters(text: str, state: ScriptState) -> None:
    """Take the defaults of a `param(...)` block. A switch that is not given is off."""
    declaration = rf"(?i:(\[switch\])\s*)?({VARIABLE})(?:\s*=\s*((?:{QUOTED}|{PARENTHESES}|[^,\n#])++))?"
    for match in re.finditer(rf"{COMMENT}|{declaration}", text, re.DOTALL):
        is_switch, variable, default = match.groups()
        if variable and (default or is_switch):
            _assign(variable, "", (default or "$false").strip(), state)


def _statement(tokens: list[Token], state: ScriptState) -> None:
    text = " ".join(token.text for token in tokens)
    if addition := ADDITION.fullmatch(text):
        _assign(addition[1], "+", addition[2], state)
    elif assignment := ASSIGNMENT.fullmatch(text):
        _assign(assignment[1], assignment[2], assignment[3], state)
    elif re.match(r"param\s*\(", text, re.IGNORECASE):
        _parameters(text[:-1], state)
    else:
        words = []
        for token in tokens:
            state.line = token.line
            if re.match(r"[\d*]?>", token.text):  # A redirection.
                break
            words += _arguments(token.text, state)
        state.line = tokens[0].line
        _command(words, state)


def _command(words: list[str], state: ScriptState) -> None:
    match words:
        case ["&", *rest]:
            state.run(rest)
        case [".", file]:
            state.include(file)
        case [name, text] if name.lower() in ("invoke-expression", "iex"):
            state.run(split_words(text))
        case _:
            state.run(words)


def _enter(head: re.Match[str] | None, earlier: Truth, state: ScriptState) -> None:
    keyword = head[1].lower() if head else ""
    if head and keyword == "if":
        state.enter(_holds([head[2]], state))
    elif head and keyword == "elseif":
        state.enter_else(earlier, _holds([head[2]], state))
    elif keyword == "else":
        state.enter_else(earlier)
    elif keyword in ("try", "finally"):
        state.enter(True)
    else:
        state.enter(None, may_repeat=keyword not in ("catch", "switch"))


def _assigned_in_each_arm(choice: re.Match[str]) -> str:
    """Spell `$x = if (c) { 1 } else { 2 }` as `if (c) { $x = 1 } else { $x = 2 }`, on the same lines."""
    target, arms = choice[1], choice[2]
    last_head = ARM.findall(arms)[-1][0]
    if not re.match(r"\s*else\s*\{", last_head, re.IGNORECASE):  # Then the variable may get nothing.
        return choice[0]
    return ARM.sub(lambda arm: f"{arm[1]}{target} {arm[2]}", arms)


def read_powershell(text: str, state: ScriptState) -> None:
    statement: list[Token] = []
    head = None  # Of the block that the next brace opens.
    earlier: Truth = None  # Whether an arm of the last `if` has run.
    for token in tokens_in(CHOICE.sub(_assigned_in_each_arm, text) + "\n", TOKEN):
        goes_on = token.text == "\n" and bool(statement) and statement[-1].text.endswith((",", "+"))
        if goes_on:
            continue
        if token.text not in ("\n", ";", "|", "&&", "{", "}"):
            statement.append(token)
            continue

        if statement:
            state.line = statement[0].line
            head = BLOCK_HEAD.fullmatch(" ".join(word.text for word in statement))
            if not head:
                _statement(statement, state)
        statement = []
        state.line = token.line
        if token.text == "{":
            _enter(head, earlier, state)
            head = None
        elif token.text == "}":
            earlier = state.leave()
