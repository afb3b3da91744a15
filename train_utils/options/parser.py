"""From a dataclass to argparse and TOML. Precedence: default, resumed checkpoint, each `--config`, flag."""

import argparse
import dataclasses
import inspect
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tomli_w

from ..console import listed, say
from ..errors import TrainingError
from ..files import read_text
from ..kernel import command_line
from . import trial
from .diffusers_flags import abbreviated_by
from .kohya_flags import pointer_to_translator
from .merging import merge
from .recipes import find_config, is_recipe, recipe_names
from .resuming import (
    check_options_are_known,
    find_earlier_run,
    is_written_by_a_run,
    names_data,
    with_former_values,
    with_usual_names,
)
from .specs import UNSET, Spec, as_stored, specs_of
from .suggestions import hint_for
from .trial import MODEL

Options = TypeVar("Options")

# A second value is meant as one more, not as a correction, so it must not replace the first.
ONLY_ONE = ("train_data_dir", "metadata_file")
# Its groups are the dashes, the name and `=value`. A web page may have turned the two hyphens into a dash.
FLAG = re.compile(r"(--(?=\w)|[\u2013\u2014]-?(?=[a-z])|-(?=[A-Za-z]))([^\s=]+)(=.*)?", re.DOTALL)
PATH_KEYS = ("_dir", "_path", "_file", "_json", "_config", "_weights", "_prompts", "_image", "init_lora", "vae")
GIVEN = "_given_names"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainingError(message, exit_code=2)


def _add_flag(group: Any, spec: Spec) -> None:
    metavar = "|".join(map(str, spec.choices)) or spec.kind.__name__.upper()
    arguments: dict[str, Any] = {"action": "append", "metavar": metavar}
    if spec.kind is bool:
        arguments |= {"nargs": "?", "const": True, "metavar": "false"}
    elif spec.many:
        arguments |= {"nargs": "+", "action": "extend"}
    shows_default = not (spec.default is None or spec.default is False or spec.default in ((), []))
    help = f"{spec.rules.help} Default: {spec.default}." if shows_default else spec.rules.help
    group.add_argument(f"--{spec.name}", help=help.replace("%", "%%"), **arguments)


def _build_parser(specs: Mapping[str, Spec], description: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        description=description,
        usage="%(prog)s [--config RECIPE_OR_FILE] [options]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--config",
        action="append",
        metavar="RECIPE_OR_FILE",
        help=f"Read options from a TOML file, or from a recipe: {', '.join(recipe_names())}. Several merge in order, "
        "and flags override them.",
    )
    groups = {}
    essential_first = sorted(specs.values(), key=lambda spec: not spec.rules.essential)
    for spec in essential_first:
        title = "What most runs need" if spec.rules.essential else spec.group
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        _add_flag(groups[title], spec)
    return parser


def _known_words(argv: Sequence[str], specs: Mapping[str, Spec], problems: list[str]) -> Iterator[str]:
    """Yield the command's words, with abbreviations spelt out, and without unknown flags and their values."""
    names = [*specs, "config", "help"]
    is_known = True  # Of the last flag, to which the values after it belong.
    for word in argv:
        match = FLAG.fullmatch(word)
        if word == "-h" or not match:
            if is_known:
                yield word
            continue

        dashes, name, value = match.groups("")
        if dashes != "--":
            meanings = []
        elif name in names:
            meanings = [name]
        else:
            meanings = abbreviated_by(name, specs)
        is_known = len(meanings) == 1
        if is_known:
            yield f"--{meanings[0]}{value}"
        else:
            hint = hint_for(name, names)
            if meanings and hint == "see --help":
                hint = "it could be " + " or ".join(f"--{meaning}" for meaning in meanings)
            problems.append(f"unknown option {dashes}{name}; {hint}")


def _read_flags(
    argv: Sequence[str], specs: Mapping[str, Spec], description: str | None, problems: list[str]
) -> dict[str, Any]:
    words = list(_known_words(argv, specs, problems))
    try:
        namespace, strays = _build_parser(specs, description).parse_known_args(words)
    except TrainingError as error:
        problems.append(str(error))
        return {}
    if strays:
        problems.append(f"no flag takes {' '.join(strays)!r}; put quotes around a value that has spaces")
    flags = {}
    for name, values in vars(namespace).items():
        if name == "config" or specs[name].many:
            flags[name] = values
            continue
        flags[name] = values[-1]
        distinct = list(dict.fromkeys(values))
        sources = [value for value in distinct if value]
        takes_only_one = name in ONLY_ONE or specs[name].rules.instead_of in ONLY_ONE
        if takes_only_one and values[-1] and len(sources) > 1:
            hint = "; --subsets takes several folders" if name.endswith("_dir") else ""
            problems.append(f"--{name} is given as both {sources[0]} and {sources[1]}, but takes only one{hint}")
        elif len(distinct) > 1:
            shown = "" if name == "hub_token" else f": {values[-1]}"
            say(f"--{name} is given more than once, and the last counts{shown}.")
    return flags


def _garbled_paths(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield the option's name and the value for each path that has a control character."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _garbled_paths(name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _garbled_paths(key, item)
    elif isinstance(value, str) and key.endswith(PATH_KEYS) and re.search(r"[\x01-\x1f]", value):
        yield key, value


def read_toml(path: Path, flag: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except OSError as error:
        raise TrainingError(f"{flag} {path}: {error.strerror}") from error
    except ValueError as error:
        hint = "; put Windows paths in 'single quotes'" if re.search(r"\\|hex value", str(error)) else ""
        raise TrainingError(f"{path} is not valid TOML: {error}{hint}") from error
    for key, value in _garbled_paths("", table):  # In double quotes, D:\train\new has a tab and a line break.
        raise TrainingError(f"{path}: {key} reads as {value!r}; put Windows paths in 'single quotes'")
    return table


def _converted(table: Mapping[str, Any], specs: Mapping[str, Spec], where: str, problems: list[str]) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        try:
            if key in specs:
                values[key] = specs[key].convert(value)
            elif isinstance(value, dict):
                problems.append(f"{where}[{key}] is a table; options go at the top of the file, without one")
                _converted(value, specs, where, problems)
            else:
                problems.append(f"{where}unknown option {key}; {hint_for(key, specs)}")
        except TrainingError as error:
            problems.append(f"{where}{error}")
    return values


def _check_run_has_not_moved(path: Path, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    """Refuse to change a run through a copy of its config.toml, which names the folder that it was written in."""
    changes_a_run = flags.get("resume_from_checkpoint") or flags.get("overwrite_output_dir")
    folder_is_from_config = "output_dir" in stored and "output_dir" not in flags
    if not (changes_a_run and folder_is_from_config):
        return
    named = stored["output_dir"]
    is_a_runs_config = path.name == "config.toml" and (path.parent / "metrics.jsonl").exists()
    if is_a_runs_config and Path(named).expanduser().resolve() != path.parent.resolve():
        raise TrainingError(
            f"{path} lies in a run's folder but names another, {named}; say which is meant with --output_dir"
        )


@dataclasses.dataclass
class _Configs:
    """The `--config` files, merged in order."""

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    chosen: set[str] = dataclasses.field(default_factory=set)  # Somebody has set these on purpose.
    from_recipes: set[str] = dataclasses.field(default_factory=set)

    def add(self, path: Path, values: dict[str, Any], specs: Mapping[str, Spec]) -> None:
        chosen = set(values)
        if is_written_by_a_run(values):  # A run's own config.toml also lists what nobody chose.
            chosen = {name for name in values if values[name] not in (specs[name].default, specs[name].rules.formerly)}
            chosen -= {specs[name].rules.instead_of for name in values if values[name]}
            values = with_former_values(values, specs)
        elif is_recipe(path):  # Its settings for sample images, say, are there in case they are needed.
            chosen = {name for name in values if specs[name].rules.exact}
        self.values = merge(self.values, values, specs, say)
        self.chosen = (self.chosen - values.keys()) | chosen
        self.from_recipes -= values.keys()
        if is_recipe(path):
            self.from_recipes |= values.keys()


def _read_command(
    argv: Sequence[str], specs: Mapping[str, Spec], description: str | None
) -> tuple[dict[str, Any], _Configs]:
    """Read the flags and the configs. One error names all their problems."""
    problems: list[str] = []
    typed = _read_flags(argv, specs, description, problems)
    for name, value in _garbled_paths("", typed):  # The run's config.toml could not be read again.
        problems.append(f"--{name} {value!r} has a control character, as a shell script with Windows' line ends leaves")
    names = typed.pop("config", [])
    flags = _converted(typed, specs, "", problems)

    configs = _Configs()
    pointer = ""  # To the translator, if the options are kohya's.
    for name in names:
        try:
            path = find_config(name)
            table = read_toml(path, "--config")
            values = _converted(table, specs, f"{path}: ", problems)
            pointer = pointer or pointer_to_translator([], name, table, specs)
            _check_run_has_not_moved(path, values, flags)
            configs.add(path, values, specs)
        except TrainingError as error:
            problems.append(str(error))
    if problems:
        heading = f"{len(problems)} problems with the options:" if len(problems) > 1 else ""
        pointer = pointer or pointer_to_translator(argv, None, {}, specs)
        raise TrainingError("\n  ".join([heading, *problems, pointer]).strip(), exit_code=2)
    return flags, configs


def _over_config_of_run(given: Mapping[str, Any], specs: Mapping[str, Spec], default_output_dir: str) -> dict[str, Any]:
    """Merge `given` over the config of a run that died before its first checkpoint, unless the command gives data."""
    folder = given.get("output_dir", default_output_dir)
    path = Path(os.path.expanduser(folder), "config.toml")
    if given.get("resume_from_checkpoint") != "latest" or names_data(given, specs) or not os.path.isfile(path):
        return dict(given)
    table = read_toml(path, "the run's config")
    is_for_another_model = MODEL in given and given[MODEL] != table.get(MODEL)
    if is_for_another_model or not is_written_by_a_run(table):
        return dict(given)
    check_options_are_known(table, specs, path)
    say(f"Options that are not given are taken from {path}.")
    stored = with_former_values({name: table[name] for name in table.keys() & specs.keys()}, specs)
    return merge(stored | {"output_dir": folder}, given, specs, say)


def _over_checkpoint(
    given: Mapping[str, Any], from_recipes: set[str], specs: Mapping[str, Spec], default_output_dir: str
) -> dict[str, Any]:
    """Merge `given` over the options of the checkpoint that it resumes, if there is one."""
    earlier = find_earlier_run(given, specs, default_output_dir)
    if earlier is None:
        return _over_config_of_run(given, specs, default_output_dir)
    # A recipe may change between releases as defaults do, so it too leaves what a run trains alone.
    kept = {name for name in from_recipes & earlier.options.keys() & given.keys() if specs[name].rules.exact}
    say(f"Options that are not given are taken from {earlier.checkpoint}.")
    if differing := sorted(name for name in kept if as_stored(given[name]) != earlier.options[name]):
        say(f"So are these, in place of the recipe's values, unless a flag gives them: {listed(differing)}.")
    return merge(earlier.options, {name: given[name] for name in given.keys() - kept}, specs, say)


def _name_replaced_defaults(cls: type, specs: Mapping[str, Spec], filled: Mapping[str, Any]) -> None:
    """Say which of the defaults that a script has changed give way to a demo's values."""
    replaced = []
    for name, value in filled.items():
        declarations = [owner for owner in cls.__mro__ if name in inspect.get_annotations(owner)]
        is_redeclared = len(declarations) > 1  # By the script, over the library's own field.
        is_path = specs[name].rules.creates  # A demo's own output folder is no surprise.
        if is_redeclared and not is_path and value != specs[name].default:
            replaced.append(f"--{name} {value}")
    if replaced:
        say(f"In place of the script's own defaults, it takes {' '.join(replaced)}.")


def parse_options(
    cls: type[Options],
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    defaults: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> Options:
    """Read `cls` from the command line. `defaults` sees what the user gave and may fill in more, as the demos do."""
    specs = specs_of(cls)
    flags, configs = _read_command(command_line() if argv is None else argv, specs, description)
    stored = configs.values
    if stored and trial.is_trial(stored, flags):
        stored = trial.shrunk(stored, flags, specs)
    given = merge(stored, flags, specs, say)

    from_recipes = configs.from_recipes - flags.keys()
    values = _over_checkpoint(given, from_recipes, specs, getattr(cls, "output_dir", ""))
    filled = defaults(with_usual_names(values, specs)) if defaults else None
    if filled:
        if values == given and "output_dir" in filled:  # A demo has its own folder, which may hold the checkpoint.
            values = _over_checkpoint(given, from_recipes, specs, filled["output_dir"])
        not_given = {name: value for name, value in filled.items() if name not in values}
        _name_replaced_defaults(cls, specs, not_given)
        values = merge(filled, values, specs)

    opts = cls(**values)
    if hasattr(opts, "__dict__"):
        vars(opts)[GIVEN] = frozenset(given.keys() & {*configs.chosen, *flags})
    return opts


def given_names(opts: Any) -> frozenset[str]:
    """The options that the user has set: if they were not parsed, those that differ from their defaults."""
    if hasattr(opts, GIVEN):
        return getattr(opts, GIVEN)
    specs = specs_of(type(opts)) if dataclasses.is_dataclass(opts) else {}
    return frozenset(name for name, spec in specs.items() if getattr(opts, name) != spec.default)


def stored_values(opts: Any) -> dict[str, Any]:
    """The options as plain values, without secrets or one-off requests."""
    values = {name: getattr(opts, name) for name, spec in specs_of(type(opts)).items() if spec.rules.stored}
    return {name: as_stored(value) for name, value in values.items()}


def to_toml(opts: Any) -> str:
    specs = specs_of(type(opts))
    table = {}
    for name, value in stored_values(opts).items():
        if value is not None:
            table[name] = value
        elif specs[name].default is not None and specs[name].can_be_unset:
            table[name] = UNSET
    return tomli_w.dumps(table)
