"""Declaring an option, and checking a value for it."""

import dataclasses
import inspect
import math
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import TrainingError

TYPE_HINTS = {  # Where kohya's flag of that name takes more.
    "resolution": "; --resolution_height gives a second side",
    "lr_warmup_steps": "; --lr_warmup_ratio takes a share of the run",
}


def option(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    exact: bool = True,
    stored: bool = True,
    obsolete: bool = False,
    instead_of: str | None = None,
    needs: str | None = None,
    formerly: Any = None,
) -> Any:
    """Declare an option.

    `exact`: changing it changes the trained weights, so resuming names the change. `stored`: it is written to
    config.toml, checkpoints and trackers. `obsolete`: it is accepted and ignored, and `help` says why.
    `instead_of`: another option for the same choice, so a flag for either overrides both in a file. `needs`: it has no
    effect while that option is off, and a warning says so. `formerly`: what runs did before this option existed, if its
    default does something else; a checkpoint or a run's config that lacks the option gets this value.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    stored = stored and not obsolete
    rules = Rules(help, bounds, exact and stored, stored, obsolete, instead_of, needs, formerly)
    return dataclasses.field(default=default, metadata={"rules": rules})


@dataclass(frozen=True)
class Rules:
    help: str = ""
    bounds: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    exact: bool = True
    stored: bool = True
    obsolete: bool = False
    instead_of: str | None = None
    needs: str | None = None
    formerly: Any = None


@dataclass(frozen=True)
class Spec:
    name: str
    group: str
    default: Any
    kind: type
    many: bool
    choices: tuple[str, ...]
    rules: Rules

    def convert(self, value: Any) -> Any:
        """Check a flag's text or a TOML value, and return it in the declared type."""
        if self.many:
            return tuple(map(self._convert_one, value if isinstance(value, list | tuple) else [value]))
        return self._convert_one(value)

    def _convert_one(self, given: Any) -> Any:
        if hasattr(self.kind, "parse"):
            return self.kind.parse(given)
        value = given
        if isinstance(given, str) and self.kind is bool:
            value = {"true": True, "1": True, "false": False, "0": False}.get(given.lower())
        elif (isinstance(given, str) and self.kind in (int, float)) or (type(given) is int and self.kind is float):
            try:
                value = self.kind(given)
            except (ValueError, OverflowError):
                value = None
        if type(value) is not self.kind or (isinstance(value, float) and not math.isfinite(value)):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(self.kind, "text")
            raise TrainingError(f"--{self.name} takes {wanted}, not {given!r}{TYPE_HINTS.get(self.name, '')}")
        if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
            raise TrainingError(
                f"--{self.name} {given!r} is not UTF-8 text; if it is a path, rename the file or folder"
            )
        if self.choices:
            value = next((choice for choice in self.choices if choice.lower() == str(given).lower()), None)
            if value is None:
                raise TrainingError(f"--{self.name} takes one of {', '.join(self.choices)}, not {given!r}")
        for relation, bound in self.rules.bounds.items():
            if bound is not None and not _holds(value, relation, bound):
                raise TrainingError(f"--{self.name} must be {relation} {bound:,}, not {given}")
        return value


def _holds(value: Any, relation: str, bound: float) -> bool:
    tests = {"at least": value >= bound, "above": value > bound, "at most": value <= bound, "below": value < bound}
    return tests[relation]


def _is_shadowed(cls: Any, field: dataclasses.Field[Any]) -> bool:
    value = getattr(cls, field.name, field.default)
    return value is not field.default and not inspect.ismemberdescriptor(value)  # With slots, it is one of those.


def specs_of(cls: Any) -> dict[str, Spec]:
    """A subclass that only changes a default keeps the option's help, limits and group."""
    hints, specs = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls):
        owners = [owner for owner in reversed(cls.__mro__) if field.name in getattr(owner, "__dataclass_fields__", ())]
        if field.default is not dataclasses.MISSING and _is_shadowed(cls, field):
            raise TrainingError(
                f"{cls.__name__}.{field.name} would be ignored: it needs a type annotation, in a class with @dataclass"
            )
        declared = [owner.__dataclass_fields__[field.name].metadata for owner in owners]
        rules = next((metadata["rules"] for metadata in reversed(declared) if metadata), Rules())
        hint = hints[field.name]
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        if many := typing.get_origin(hint) is tuple:
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        title = owners[0].__doc__.splitlines()[0].rstrip(".")
        group = "Accepted for diffusers' sake, and ignored" if rules.obsolete else title
        specs[field.name] = Spec(field.name, group, field.default, str if choices else hint, many, choices, rules)
    return specs
