"""From a dataclass to argparse and TOML. Precedence: default, `--config` file, flag."""

import argparse
import dataclasses
import re
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tomli_w

from ..console import say
from ..errors import TrainingError
from ..files import check_path, read_text
from . import trial
from .diffusers_flags import abbreviated_by
from .kohya_flags import pointer_to_translator
from .specs import Spec, specs_of
from .suggestions import hint_for

Options = TypeVar("Options")

# A second value is meant as one more, not as a correction, so it must not replace the first.
ONLY_ONE = ("train_data_dir", "instance_data_dir", "metadata_file")
FLAG = re.compile(
    r"(--(?=\w)|[\u2013\u2014]-?(?=[a-z])|-(?=[A-Za-z]))([^\s=]+)(=.*)?", re.DOTALL
)  # Or a dash, from a web page.
PATH_KEYS = ("_dir", "_path", "_file", "_json", "_config", "_weights", "_prompts", "_image", "init_lora", "vae")
GIVEN = "_given_names"
MOST_NEEDED = """
    pretrained_model_name_or_path train_data_dir conditioning_data_dir original_image_data_dir instance_prompt
    trigger_word output_dir resolution mixed_precision train_batch_size max_train_steps learning_rate lr_scheduler
    optimizer rank lora_alpha lora_targets train_text_encoder validation_prompt validation_image val_image_url_or_path
    resume_from_checkpoint dry_run validation_steps gradient_accumulation_steps checkpointing_steps max_memory seed
    """.split()  # noqa: SIM905 (--help starts with the first twenty that a script has)
ONLY_A_RUN_WRITES = {"model_config", "lr_power", "debug_loss", "tracker_project_name"}  # All of them together.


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
    parser.add_argument(
        "--config", action="append", metavar="FILE.toml", help="Read options from this file; flags override it."
    )
    titles = dict.fromkeys([name for name in MOST_NEEDED if name in specs][:20], "What most runs need")
    titles |= {name: spec.group for name, spec in specs.items() if name not in titles}
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(titles.values())}
    for spec in map(specs.__getitem__, titles):
        shape: dict[str, Any] = {"action": "append", "metavar": "|".join(spec.choices) or spec.kind.__name__.upper()}
        if spec.kind is bool:
            shape |= {"nargs": "?", "const": True, "metavar": "false"}
        elif spec.many:
            shape |= {"nargs": "+", "action": "extend"}
        shows_default = not (spec.default is None or spec.default is False or spec.default == ())
        help = f"{spec.rules.help} Default: {spec.default}." if shows_default else spec.rules.help
        groups[titles[spec.name]].add_argument(f"--{spec.name}", help=help.replace("%", "%%"), **shape)
    return parser


def _known_words(argv: Sequence[str], specs: Mapping[str, Spec], problems: list[str]) -> Iterator[str]:
    """With abbreviations spelt out, and without unknown flags and their values."""
    is_known, names = True, [*specs, "config", "help"]
    for word in argv:
        if word != "-h" and (match := FLAG.fullmatch(word)):
            dashes, name, value = match.groups("")
            meanings = [] if dashes != "--" else [name] if name in names else abbreviated_by(name, specs)
            if is_known := len(meanings) == 1:
                word = f"--{meanings[0]}{value}"
            else:
                hint = hint_for(name, names)
                if meanings and hint == "see --help":
                    hint = "it could be " + " or ".join(f"--{meaning}" for meaning in meanings)
                problems.append(f"unknown option {dashes}{name}; {hint}")
        if is_known:
            yield word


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
        if name in specs and specs[name].many:
            flags[name] = values
            continue
        flags[name], distinct = values[-1], list(dict.fromkeys(values))
        if name in ONLY_ONE and values[-1] and len(sources := list(filter(None, distinct))) > 1:
            hint = "; --subsets takes several folders" * name.endswith("_dir")
            problems.append(f"--{name} is given as both {sources[0]} and {sources[1]}, but takes only one{hint}")
        elif len(distinct) > 1:
            say(f"--{name} is given more than once, and the last counts{f': {values[-1]}' * (name != 'hub_token')}.")
    return flags


def _garbled_paths(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Those with a control character, and their options' names."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _garbled_paths(name, each)
    elif isinstance(value, list):
        for each in value:
            yield from _garbled_paths(key, each)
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
    problems: list[str] = []
    specs, stored, table, argv = specs_of(cls), {}, {}, sys.argv[1:] if argv is None else argv
    typed = _read_flags(argv, specs, description, problems)
    for name, value in _garbled_paths("", typed):  # The run's config.toml could not be read again.
        problems.append(f"--{name} {value!r} has a control character, as a shell script with Windows' line ends leaves")
    config = typed.pop("config", None)
    flags = _converted(typed, specs, "", problems)
    if config is not None:
        try:
            table = read_toml(path := check_path("--config", config), "--config")
            stored = _converted(table, specs, f"{path}: ", problems)
            _check_run_has_not_moved(path, stored, flags)
        except TrainingError as error:
            problems.append(str(error))
    if problems:
        heading = f"{len(problems)} problems with the options:" * (len(problems) > 1)
        pointer = pointer_to_translator(argv, config, table, specs)
        raise TrainingError("\n  ".join([heading, *problems, pointer]).strip(), exit_code=2)

    is_resolved = stored.keys() >= ONLY_A_RUN_WRITES  # A run's own config.toml also lists what nobody chose.
    chosen = {name for name, value in stored.items() if not is_resolved or value != specs[name].default}
    chosen -= {other for name in stored if stored.get(other := specs[name].rules.instead_of or "") == stored[name]}
    if config is not None and trial.is_trial(stored, flags):
        stored = trial.shrunk(stored, flags, {name: spec.default for name, spec in specs.items()})
    given = _overridden(stored, flags, specs)
    opts = cls(**_overridden(defaults(given) if defaults else {}, given, specs))
    if hasattr(opts, "__dict__"):
        vars(opts)[GIVEN] = frozenset(given.keys() & {*chosen, *flags})
    return opts


def given_names(opts: Any) -> frozenset[str]:
    """The options that the user has set: if they were not parsed, those that differ from their defaults."""
    if hasattr(opts, GIVEN):
        return getattr(opts, GIVEN)
    specs = specs_of(type(opts)) if dataclasses.is_dataclass(opts) else {}
    return frozenset(name for name, spec in specs.items() if getattr(opts, name) != spec.default)


def select(kind: type[Options], opts: object) -> Options:
    """Only the options that `kind` declares. One that the script does not have keeps `kind`'s default."""
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(opts, name) for name in names if hasattr(opts, name)})


def as_stored(value: Any) -> Any:
    return (
        list(map(as_stored, value)) if isinstance(value, tuple) else dict(value) if isinstance(value, dict) else value
    )


def stored_values(opts: Any) -> dict[str, Any]:
    """The options as plain values, without secrets or one-off requests."""
    values = {name: getattr(opts, name) for name, spec in specs_of(type(opts)).items() if spec.rules.stored}
    return {name: as_stored(value) for name, value in values.items()}


def to_toml(opts: Any) -> str:
    return tomli_w.dumps({name: value for name, value in stored_values(opts).items() if value is not None})
