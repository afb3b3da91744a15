"""Declaring an option, and checking a value for it."""

import copy
import dataclasses
import inspect
import math
import operator
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..errors import TrainingError

Options = TypeVar("Options")

UNSET = "none"  # For an option that may be None, which neither a flag nor TOML can spell.
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
RELATIONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
TYPE_HINTS = {  # Where kohya's flag of that name takes more.
    "resolution": "; --resolution_height gives a second side",
    "lr_warmup_steps": "; --lr_warmup_ratio takes a share of the run",
}


@dataclass(frozen=True)
class When:
    """A condition under which an option has no effect."""

    reason: str  # It ends the sentence "--option has no effect ...".
    holds: Callable[[Any], object]  # It gets the script's options.


@dataclass(frozen=True, kw_only=True)
class Rules:
    """All that is known about an option besides its type and default. `option` describes each."""

    help: str = ""
    bounds: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    exact: bool = True
    stored: bool = True
    obsolete: bool = False
    instead_of: str | None = None
    needs: str | None = None
    formerly: Any = None
    ignored: Sequence[When] = ()
    overrides: Sequence[str] = ()
    essential: bool = False
    creates: bool = False
    per_subset: bool = False
    in_trial: int | bool = True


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
    ignored: Sequence[When] = (),
    overrides: Sequence[str] = (),
    essential: bool = False,
    creates: bool = False,
    per_subset: bool = False,
    in_trial: int | bool = True,
) -> Any:
    """Declare an option, with its help, its limits and any of these facts.

    exact: changing it changes the trained weights, so resuming names the change.
    stored: it is written to config.toml, checkpoints and trackers.
    obsolete: it is accepted and ignored, and `help` says why.
    instead_of: another option for the same choice, so a flag for either overrides both in a file.
    needs: it has no effect while that option is off, and a warning says so.
    formerly: its earlier default, or what runs did before it existed. A resumed run that lacks it gets this value.
    ignored: other conditions under which it has no effect.
    overrides: options that have no effect while it is set.
    essential: `--help` lists it first.
    creates: the run makes a file or folder of this name, so every system must allow the name.
    per_subset: a subset may have its own value.
    in_trial: what a config's value becomes in a trial on the pocket model. False drops it, and a number caps it.
    """
    stored = stored and not obsolete
    rules = Rules(
        help=help,
        bounds={"at least": at_least, "above": above, "at most": at_most, "below": below},
        exact=exact and stored,
        stored=stored,
        obsolete=obsolete,
        instead_of=instead_of,
        needs=needs,
        formerly=formerly,
        ignored=ignored,
        overrides=overrides,
        essential=essential,
        creates=creates,
        per_subset=per_subset,
        in_trial=in_trial,
    )
    if isinstance(default, list):  # A dataclass shares no mutable default.
        return dataclasses.field(default_factory=default.copy, metadata={"rules": rules})
    return dataclasses.field(default=default, metadata={"rules": rules})


@dataclass(frozen=True)
class Spec:
    name: str
    group: str
    default: Any
    kind: type
    container: type | None  # tuple or list, for an option that takes several values.
    choices: tuple[Any, ...]
    is_optional: bool
    rules: Rules

    @property
    def many(self) -> bool:
        return self.container is not None

    @property
    def can_be_unset(self) -> bool:
        """Whether the word `none` unsets it. In free text, that word may be meant."""
        is_free_text = self.kind is str and not self.choices
        return self.is_optional and not is_free_text and UNSET not in self.choices

    def is_unset_by(self, value: Any) -> bool:
        return self.can_be_unset and isinstance(value, str) and value.lower() == UNSET

    def convert(self, value: Any) -> Any:
        """Check a flag's text or a TOML value, and return it in the declared type."""
        if self.is_unset_by(value):
            return None
        if self.container is None:
            return self._convert_one(value)
        values = value if isinstance(value, list | tuple) else [value]
        return self.container(map(self._convert_one, values))

    def _convert_one(self, given: Any) -> Any:
        if hasattr(self.kind, "parse"):
            return self.kind.parse(given)
        value = self._in_its_type(given)
        if isinstance(given, str) and re.search("[\0\ud800-\udfff]", given):
            raise TrainingError(
                f"--{self.name} {given!r} is not UTF-8 text; if it is a path, rename the file or folder"
            )
        if self.choices:
            value = next((choice for choice in self.choices if str(choice).lower() == str(value).lower()), None)
            if value is None:
                raise TrainingError(f"--{self.name} takes one of {', '.join(map(str, self.choices))}, not {given!r}")
        for relation, bound in self.rules.bounds.items():
            if bound is not None and not RELATIONS[relation](value, bound):
                raise TrainingError(f"--{self.name} must be {relation} {bound:,}, not {given}")
        return value

    def _in_its_type(self, given: Any) -> Any:
        if self.kind is Path and isinstance(given, str | Path):
            return Path(given)
        value = given
        is_number_as_text = isinstance(given, str) and self.kind in (int, float)
        is_int_for_float = type(given) is int and self.kind is float
        if isinstance(given, str) and self.kind is bool:
            value = {"true": True, "1": True, "false": False, "0": False}.get(given.lower())
        elif is_number_as_text or is_int_for_float:
            try:
                value = self.kind(given)
            except (ValueError, OverflowError):
                value = None
        is_finite = math.isfinite(value) if isinstance(value, float) else True
        if type(value) is self.kind and is_finite:
            return value
        if self.kind not in KINDS:
            raise TrainingError(
                f"--{self.name} is declared as {self.kind}, which no flag can give. Declare it as bool, int, float, "
                "str, Path or a Literal, or as a list or tuple of one of them"
            )
        raise TrainingError(f"--{self.name} takes {KINDS[self.kind]}, not {given!r}{TYPE_HINTS.get(self.name, '')}")


def as_stored(value: Any) -> Any:
    """Convert a value to the types of JSON and TOML."""
    if isinstance(value, tuple | list):
        return list(map(as_stored, value))
    if isinstance(value, dict):
        return dict(value)
    return str(value) if isinstance(value, Path) else value


def with_values(opts: Options, **values: object) -> Options:
    """A copy with these values. Unlike `dataclasses.replace`, it does not run `__post_init__` again."""
    changed = copy.copy(opts)
    for name, value in values.items():
        object.__setattr__(changed, name, value)
    return changed


def optional_group(kind: type[Options], opts: object) -> Options:
    """A group of options that not every script has, such as an adapter's. What `opts` lacks has its default.

    They are matched by name, so that a script can declare `text_encoder_lr`, say, without inheriting all the others.
    """
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: getattr(opts, name) for name in names if hasattr(opts, name)})


def _is_shadowed(cls: Any, field: dataclasses.Field[Any]) -> bool:
    """Whether a subclass has set the name as a plain attribute, which a dataclass does not take for a default."""
    value = getattr(cls, field.name, field.default)
    return value is not field.default and not inspect.ismemberdescriptor(value)  # With slots, it is one of those.


def specs_of(cls: Any) -> dict[str, Spec]:
    """Each option of a class, by name. A subclass that only changes a default keeps its help, limits and group."""
    hints = typing.get_type_hints(cls)
    specs = {}
    for field in dataclasses.fields(cls):
        owners = [owner for owner in reversed(cls.__mro__) if field.name in getattr(owner, "__dataclass_fields__", ())]
        if field.default is not dataclasses.MISSING and _is_shadowed(cls, field):
            raise TrainingError(
                f"{cls.__name__}.{field.name} would be ignored: it needs a type annotation, in a class with @dataclass"
            )
        declared = [owner.__dataclass_fields__[field.name].metadata for owner in owners]
        rules = next((metadata["rules"] for metadata in reversed(declared) if metadata), Rules())
        title = owners[0].__doc__.splitlines()[0].rstrip(".")
        group = "Accepted for diffusers' sake, and ignored" if rules.obsolete else title
        specs[field.name] = _spec_of(field, hints[field.name], group, rules)
    return specs


def _spec_of(field: dataclasses.Field[Any], hint: Any, group: str, rules: Rules) -> Spec:
    """Build a field's spec, unwrapping its annotation from the outside: `| None`, a list or tuple, a Literal."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    alternatives = typing.get_args(hint) if is_union else (hint,)
    hint = next(alternative for alternative in alternatives if alternative is not types.NoneType)

    container = {tuple: tuple, list: list, Sequence: tuple}.get(typing.get_origin(hint))
    if container:
        hint = typing.get_args(hint)[0]

    choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
    return Spec(
        name=field.name,
        group=group,
        default=field.default if field.default_factory is dataclasses.MISSING else field.default_factory(),
        kind=type(choices[0]) if choices else hint,
        container=container,
        choices=choices,
        is_optional=types.NoneType in alternatives,
        rules=rules,
    )
