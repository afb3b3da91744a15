"""Options whose values are regular expressions, `PATTERN=NUMBER` or `name=value`."""

import ast
import math
import re
from collections.abc import Sequence
from typing import Any

from ..errors import TrainingError

MAX_SIDE = 8192  # Pixels, of a training or sample image.


def compiled(option: str, patterns: Sequence[str]) -> list[re.Pattern[str]]:
    try:
        return [re.compile(pattern) for pattern in patterns]
    except re.error as error:
        raise TrainingError(f"--{option} {error.pattern!s} is not a regular expression: {error.msg}") from error


def numbers_by_pattern(
    option: str, values: Sequence[str], kind: type = float, *, at_least: float = 0, at_most: float = math.inf
) -> list[tuple[re.Pattern[str], Any]]:
    pairs = []
    for value in values:
        pattern, _, text = value.rpartition("=")
        try:
            number = kind(text)
        except ValueError:
            number = math.nan
        if not (pattern and at_least <= number <= at_most and math.isfinite(number)):
            limits = f"from {at_least} to {at_most}" if math.isfinite(at_most) else f"of at least {at_least}"
            noun = "a whole number" if kind is int else "a number"
            raise TrainingError(f"--{option} takes PATTERN=NUMBER with {noun} {limits}, not {value!r}")
        pairs.append((compiled(option, [pattern])[0], number))
    return pairs


def keyword_arguments(option: str, values: Sequence[str]) -> dict[str, Any]:
    """Parse `name=value` pairs. A value is a Python literal, so `betas=0.9,0.99` is a tuple. Nothing is evaluated."""
    arguments = {}
    for value in values:
        name, _, text = (part.strip() for part in value.partition("="))
        try:
            if not name.isidentifier():
                raise ValueError
            literal = {"true": "True", "false": "False", "inf": "1e999"}.get(text, text)
            arguments[name] = ast.literal_eval(literal)
        except (ValueError, SyntaxError, TypeError, RecursionError) as error:
            raise TrainingError(
                f"--{option} takes name=value, such as weight_decay=0.1, betas=0.9,0.99 or mode='text'; not {value!r}"
            ) from error
    return arguments


def width_and_height(flag: str, text: str | None) -> tuple[int, int] | None:
    """Parse `832x1216`, kohya's `832,1216`, or one number for a square."""
    if text is None:
        return None
    match = re.fullmatch(r"([1-9]\d{0,8})(?:\s*[xX\u00d7,]\s*([1-9]\d{0,8}))?", text.strip())
    if not match:
        raise TrainingError(f"{flag} takes a width and a height such as 832x1216, not {text!r}", exit_code=2)
    width = int(match[1])
    height = int(match[2] or match[1])
    if max(width, height) > MAX_SIDE:
        raise TrainingError(f"each side of {flag} must be at most {MAX_SIDE:,}, not {text}", exit_code=2)
    return width, height
