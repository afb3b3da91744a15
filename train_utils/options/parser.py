"""From a dataclass to argparse and TOML. Precedence: default, `--config` file, flag."""

import argparse
import dataclasses
import difflib
import math
import re
import tomllib
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import tomli_w

from ..errors import TrainingError
from ..files import read_text

Options = TypeVar("Options")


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
) -> Any:
    """Declare an option.

    `exact`: changing it changes the trained weights, so resuming names the change. `stored`: it is written to
    config.toml, checkpoints and trackers. `obsolete`: it is accepted and ignored, and `help` says why.
    `instead_of`: another option for the same choice, so a flag for either overrides both in a file. `needs`: it has no
    effect while that option is off, and a notice says so.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    rules = Rules(help, bounds, exact and stored and not obsolete, stored and not obsolete, obsolete, instead_of, needs)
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
        value = given
        if isinstance(given, str) and self.kind is bool:
            value = {"true": True, "1": True, "false": False, "0": False}.get(given.lower())
        elif (isinstance(given, str) and self.kind in (int, float)) or (type(given) is int and self.kind is float):
            try:
                value = self.kind(given)
            except ValueError:
                value = None
        if type(value) is not self.kind or (isinstance(value, float) and not math.isfinite(value)):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(self.kind, "text")
            raise TrainingError(f"--{self.name} takes {wanted}, not {given!r}")
        if self.choices:
            value = next((choice for choice in self.choices if choice.lower() == str(given).lower()), None)
            if value is None:
                raise TrainingError(f"--{self.name} takes one of {', '.join(self.choices)}, not {given!r}")
        for relation, bound in self.rules.bounds.items():
            if bound is not None and not _holds(value, relation, bound):
                raise TrainingError(f"--{self.name} must be {relation} {bound}, not {given}")
        return value


def _holds(value: Any, relation: str, bound: float) -> bool:
    tests = {"at least": value >= bound, "above": value > bound, "at most": value <= bound, "below": value < bound}
    return tests[relation]


def specs_of(cls: Any) -> dict[str, Spec]:
    """A subclass that only changes a default keeps the option's help, limits and group."""
    hints, specs = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls):
        owners = [owner for owner in reversed(cls.__mro__) if field.name in getattr(owner, "__dataclass_fields__", ())]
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainingError(message, exit_code=2)


def _build_parser(specs: Mapping[str, Spec], description: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        description=description,
        usage="%(prog)s [--config FILE.toml] [options]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", metavar="FILE.toml", help="Read options from this file; flags override it.")
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(s.group for s in specs.values())}
    for spec in specs.values():
        shape: dict[str, Any] = {"metavar": "|".join(spec.choices) or spec.kind.__name__.upper()}
        if spec.kind is bool:
            shape = {"nargs": "?", "const": True, "metavar": "false"}
        elif spec.many:
            shape |= {"nargs": "+", "action": "extend"}
        shows_default = not (spec.default is None or spec.default is False or spec.default == ())
        help = f"{spec.rules.help} Default: {spec.default}." if shows_default else spec.rules.help
        groups[spec.group].add_argument(f"--{spec.name}", help=help.replace("%", "%%"), **shape)
    return parser


def _unknown(name: str, specs: Mapping[str, Spec]) -> str:
    close = difflib.get_close_matches(name.lstrip("-").split("=")[0], specs, n=1)
    return f"unknown option {name}" + (f"; did you mean --{close[0]}?" if close else "; see --help")


def _read_config(path: Path, specs: Mapping[str, Spec]) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except OSError as error:
        raise TrainingError(f"--config {path}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        hint = "; put Windows paths in 'single quotes'" if re.search(r"\\|hex value", str(error)) else ""
        raise TrainingError(f"{path} is not valid TOML: {error}{hint}") from error
    try:
        for key in table.keys() - specs.keys():
            raise TrainingError(_unknown(key, specs))
        return {key: specs[key].convert(value) for key, value in table.items()}
    except TrainingError as error:
        raise TrainingError(f"{path}: {error}") from error


def _check_run_has_not_moved(path: Path, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    """A run's config.toml names the folder it was written in, and a copy of it must not change the original."""
    changes_a_run = flags.get("resume_from_checkpoint") or flags.get("overwrite_output_dir")
    if changes_a_run and "output_dir" in stored.keys() - flags.keys() and (path.parent / "metrics.jsonl").exists():
        named = stored["output_dir"]
        if path.name == "config.toml" and Path(named).expanduser().resolve() != path.parent.resolve():
            raise TrainingError(
                f"{path} lies in a run's folder but names another, {named}; say which is meant with --output_dir"
            )


def _overridden(lower: Mapping[str, Any], upper: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Any]:
    pairs = [(name, spec.rules.instead_of) for name, spec in specs.items() if spec.rules.instead_of]
    outdated = {other for pair in pairs for name, other in (pair, pair[::-1]) if upper.get(name)}
    return {**{name: value for name, value in lower.items() if name not in outdated}, **upper}


def parse_options(
    cls: type[Options],
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    defaults: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> Options:
    """Read `cls` from the command line. `defaults` sees what the user gave and may fill in more, as the demos do."""
    specs = specs_of(cls)
    namespace, unknown = _build_parser(specs, description).parse_known_args(argv)
    if unknown:
        raise TrainingError(_unknown(unknown[0], specs), exit_code=2)
    flags = {name: specs[name].convert(value) for name, value in vars(namespace).items() if name != "config"}
    given = flags
    if "config" in namespace:
        stored = _read_config(path := Path(namespace.config).expanduser(), specs)
        _check_run_has_not_moved(path, stored, flags)
        given = _overridden(stored, flags, specs)
    return cls(**_overridden(defaults(given) if defaults else {}, given, specs))


def select(kind: type[Options], opts: object) -> Options:
    """Only the options that `kind` declares. One that the script does not have keeps `kind`'s default."""
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(opts, name) for name in names if hasattr(opts, name)})


def stored_values(opts: Any) -> dict[str, Any]:
    """The options as plain values, without secrets or one-off requests."""
    values = {name: getattr(opts, name) for name, spec in specs_of(type(opts)).items() if spec.rules.stored}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def to_toml(opts: Any) -> str:
    return tomli_w.dumps({name: value for name, value in stored_values(opts).items() if value is not None})
