"""The statements of a script for sh or bash."""

import operator
import re

from ..command import split_words
from .state import (
    ScriptState,
    Token,
    Truth,
    as_list,
    as_text,
    both,
    either,
    in_parentheses,
    is_known,
    negated,
    tokens_in,
)

CONTINUATION = r"\\[ \t]*\n"  # With the spaces that copying from a web page leaves.
SINGLE_QUOTED = r"'[^']*'"
PARENTHESES = in_parentheses(r"""'[^']*'|"(?:\\.|[^"])*+"|(?<=\s)#[^\n]*""")
SUBSTITUTION = rf"\${PARENTHESES}|`[^`]*`"
PARAMETER = r"\$\{(?:[^{}]|\{[^{}]*\})*+\}|\$[A-Za-z_]\w*|\$[\d@*#?$!]"
DOUBLE_QUOTED = rf'"(?:\\.|{SUBSTITUTION}|{PARAMETER}|[^"])*+"'
WORD = rf"(?:{SINGLE_QUOTED}|{DOUBLE_QUOTED}|{SUBSTITUTION}|{PARAMETER}|(?!{CONTINUATION})\\.|[^\s;&|()<>\\])++"
REDIRECTION = rf"[\d&]?[<>]+&?[ \t]*(?:{PARENTHESES}|{WORD})"
OPERATOR = r"&&|\|\||\([ \t]*\)|[\n;&|()]"
TOKEN = re.compile(
    rf"{CONTINUATION}|#[^\n]*|{REDIRECTION}|(?P<token>\w+\+?={PARENTHESES}|{OPERATOR}|{WORD})", re.DOTALL
)
PIECE = re.compile(rf"{SINGLE_QUOTED}|{DOUBLE_QUOTED}|{SUBSTITUTION}|{PARAMETER}|\\\W|.", re.DOTALL)
IN_QUOTES = re.compile(rf'\\[\\$"`\n]|{SUBSTITUTION}|{PARAMETER}', re.DOTALL)
HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*['"]?(\w+)['"]?([^\n]*)(\n.*?)^[ \t]*\1[ \t]*$""", re.DOTALL | re.MULTILINE)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)

ENDS_OF_STATEMENTS = ("\n", ";", "&", "(", ")", "()", "{", "}")
DECLARATIONS = ("export", "local", "declare", "readonly")
TEXT_TESTS = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
NUMBER_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")}
BREAK = "\x1f"  # Between the words that one word expands to.


def _parameter(text: str, state: ScriptState) -> list[str]:
    """Expand `$name`, or `${name}` with any default or alternative."""
    inside = text[2:-1] if text.startswith("${") else text[1:]
    match = re.fullmatch(r"(\w+|[@*])(?:\[[@*]\])?(?:(:?)([-=+?])(.*))?", inside, re.DOTALL)
    if not match:
        return [state.computed()]
    name, colon, operation, other = match.groups()
    if name in "@*":
        return []  # The script's own arguments, in whose place flags may follow its name.
    if operation in (None, "?"):
        return as_list(state.value(name))
    if state.is_set(name) and not is_known(as_text(state.value(name))):
        return as_list(state.value(name))

    has_value = state.is_set(name) and (not colon or as_text(state.value(name)) != "")
    if operation == "+":
        return _expanded(other, state) if has_value else []
    if has_value:
        return as_list(state.value(name))
    default = _one_word(other, state)
    if operation == "=":
        state.assign(name, default)
    return [default]


def _expansion(piece: str, state: ScriptState) -> str:
    if piece.startswith("\\"):
        return piece[1:].strip("\n")
    if piece.startswith(("$(", "`")):
        return state.computed()
    separator = BREAK if "@" in piece else " "
    return separator.join(_parameter(piece, state))


def _expanded(word: str, state: ScriptState, *, splits: bool = True) -> list[str]:
    """Remove the quotes and put in the variables. As in the shell, those outside quotes split at spaces."""
    text = ""
    for piece in PIECE.findall(word):
        if len(piece) == 1:
            text += piece
        elif piece.startswith("'"):
            text += piece[1:-1]
        elif piece.startswith('"'):
            text += IN_QUOTES.sub(lambda match: _expansion(match[0], state), piece[1:-1])
        elif splits and not piece.startswith("\\"):
            text += re.sub(r"\s+", BREAK, _expansion(piece, state))
        else:
            text += _expansion(piece, state)
    is_empty_on_purpose = not text and word.startswith(("'", '"')) and "@" not in word
    return [""] if is_empty_on_purpose else [part for part in text.split(BREAK) if part]


def _one_word(word: str, state: ScriptState) -> str:
    return " ".join(_expanded(word, state, splits=False))


def _words(tokens: list[Token], state: ScriptState) -> list[str]:
    first_line = state.line
    words = []
    for token in tokens:
        state.line = token.line
        words += _expanded(token.text, state)
    state.line = first_line
    return words


def _test(words: list[str]) -> Truth:
    """Judge what stands between the brackets of a test. One that asks about files is not known."""
    if not all(map(is_known, words)):
        return None
    match words:
        case ["!", *rest]:
            return negated(_test(rest))
        case [text] | ["-n", text]:
            return text != ""
        case ["-z", text]:
            return text == ""
        case [left, name, right] if name in TEXT_TESTS and not re.search(r"[*?\[]", right):
            return TEXT_TESTS[name](left, right)
        case [left, name, right] if name in NUMBER_TESTS and left.isdecimal() and right.isdecimal():
            return NUMBER_TESTS[name](int(left), int(right))
    return None


def _assign(assignment: re.Match[str], state: ScriptState) -> None:
    name, appends, text = assignment.groups()
    old = state.value(name) if appends and state.is_set(name) else []
    if text.startswith("("):
        items = [token for token in tokens_in(text[1:-1], TOKEN, state.line) if token.text != "\n"]
        state.assign(name, as_list(old) + _words(items, state))
    else:
        state.assign(name, as_text(old) + _one_word(text, state))


def _simple_command(tokens: list[Token], state: ScriptState) -> Truth:
    """Follow one command, and return whether it succeeds."""
    texts = [token.text for token in tokens]
    if not texts:
        return None
    if texts[0] in ("[", "[[") and texts[-1] in ("]", "]]"):
        return _test([_one_word(text, state) for text in texts[1:-1]])
    if texts[0] in DECLARATIONS or all(map(ASSIGNMENT.fullmatch, texts)):
        for assignment in filter(None, map(ASSIGNMENT.fullmatch, texts)):
            _assign(assignment, state)
        return True

    words = _words(tokens, state)
    match words:
        case ["true" | "false" as word]:
            return word == "true"
        case ["source" | ".", file, *_]:
            state.include(file)
        case ["read" | "unset" | "let" | "mapfile", *arguments]:
            for name in re.findall(r"(?:^| )([A-Za-z_]\w*)", " ".join(arguments)):
                state.assign(name, state.computed(name))
        case ["eval", *arguments]:
            state.run(split_words(" ".join(arguments)))
        case _:
            state.run(words)
    return None


def _chain(tokens: list[Token], state: ScriptState) -> Truth:
    """Follow commands that are joined by `&&`, `||` or `|`, and return whether the whole succeeds."""
    links: list[tuple[str, list[Token]]] = [("|", [])]
    for token in tokens:
        if token.text in ("&&", "||", "|"):
            links.append((token.text, []))
        else:
            links[-1][1].append(token)

    succeeds: Truth = None
    for joint, command in links:
        state.enter({"&&": succeeds, "||": negated(succeeds), "|": True}[joint])
        result = _simple_command(command, state)
        state.leave()
        succeeds = {"&&": both(succeeds, result), "||": either(succeeds, result), "|": result}[joint]
    return succeeds


def _statement(tokens: list[Token], state: ScriptState) -> None:
    if not tokens:
        return
    (keyword, state.line), *rest = tokens
    if keyword in ("then", "do"):
        _statement(rest, state)
    elif keyword == "if":
        state.enter(_chain(rest, state))
    elif keyword == "elif":
        earlier = state.leave()
        state.enter_else(earlier, _chain(rest, state))
    elif keyword == "else":
        state.enter_else(state.leave())
        _statement(rest, state)
    elif keyword in ("fi", "done", "esac"):
        state.leave()
    elif keyword == "case":
        state.enter(None)
    elif any(token.text in ("for", "while", "until") for token in _command_names(tokens)):
        state.enter(None, may_repeat=True)
        if keyword == "for" and rest:
            state.assign(rest[0].text, state.computed(rest[0].text))
    else:
        _chain(tokens, state)


def _command_names(tokens: list[Token]) -> list[Token]:
    """The first word, and that after each pipe, as in `ls | while read name`."""
    return [tokens[0]] + [token for before, token in zip(tokens, tokens[1:], strict=False) if before.text == "|"]


def read_sh(text: str, state: ScriptState) -> None:
    text = HERE_DOCUMENT.sub(lambda match: match[2] + "\n" * match[3].count("\n"), text)
    statement: list[Token] = []
    defines_function = False
    for token in tokens_in(text + "\n", TOKEN):
        goes_on = token.text == "\n" and bool(statement) and statement[-1].text in ("&&", "||", "|")
        if goes_on:
            continue
        if token.text not in ENDS_OF_STATEMENTS:
            statement.append(token)
            continue

        defines_function |= token.text == "()" or (bool(statement) and statement[0].text == "function")
        _statement(statement, state)
        statement = []
        state.line = token.line
        if token.text == "{":
            state.enter(None, may_repeat=defines_function)
            defines_function = False
        elif token.text == "}":
            state.leave()
