"""The settings in which the compared runs differ, for a report that may be shared."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...formats.shareable import NAMES_A_FILE
from ...options import AdapterOptions, ControlOptions, groups
from ...options.resuming import with_former_values
from ...options.specs import Spec, specs_of
from ...run.output_folder import read_record
from .contender import Contender
from .models import resolved

NOT_OF_THE_TRAINING = (
    *(groups.CacheOptions, groups.ValidationOptions, groups.ScoreOptions, groups.SnapshotOptions),
    *(groups.OutputOptions, groups.LoggingOptions, groups.HubOptions),
)
HAVE_THEIR_OWN_ROW = ("pretrained_model_name_or_path", "trigger_word")
# Free text is hidden, except for these, which name classes and layers.
SHOWN_TEXT = (
    *("optimizer", "optimizer_args", "control_from"),
    *("target_pattern", "exclude_pattern", "rank_pattern", "alpha_pattern", "lr_pattern"),
)
HIDDEN = "hidden text"
NOT_SET = "not set"
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Differences:
    labels: list[str]
    rows: dict[str, list[str]]  # By setting, with a value for each label.
    origin: str  # Where the prompts came from.

    @property
    def hides_text(self) -> bool:
        return any(value.startswith(HIDDEN) for values in self.rows.values() for value in values)


@cache
def _specs() -> dict[str, Spec]:
    return specs_of(AdapterOptions) | specs_of(ControlOptions)


def _may_be_shown(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_may_be_shown(name, item) for item in value)
    if not isinstance(value, str):
        return isinstance(value, int | float)
    is_a_choice = name in _specs() and value in _specs()[name].choices
    return is_a_choice or (name in SHOWN_TEXT and not NAMES_A_FILE.search(value))


def _cells(name: str, values: Sequence[Any]) -> list[str]:
    hidden: list[Any] = []
    cells = []
    for value in values:
        if value is None:
            cells.append(NOT_SET)
        elif _may_be_shown(name, value):
            cells.append(" ".join(map(str, value)) if isinstance(value, list) else str(value))
        else:
            if value not in hidden:
                hidden.append(value)
            cells.append(f"{HIDDEN} {hidden.index(value) + 1}")
    return cells


def _option_rows(contenders: Sequence[Contender]) -> dict[str, list[str]]:
    """The options that differ between the runs. A file that lies in no run has none."""
    runs = {each.label: with_former_values(each.source.run, _specs()) for each in contenders if each.source.run_folder}
    left_out = {*HAVE_THEIR_OWN_ROW, *(name for group in NOT_OF_THE_TRAINING for name in specs_of(group))}
    rows = {}
    for name in dict.fromkeys(name for run in runs.values() for name in run if name not in left_out):
        values = [None if run.get(name) in ("", []) else run.get(name) for run in runs.values()]
        is_only_off = all(value is None or value is False for value in values)  # One script may lack the option.
        if not is_only_off and any(value != values[0] for value in values):
            cells = dict(zip(runs, _cells(name, values), strict=True))
            rows[f"--{name}"] = [cells.get(each.label, UNKNOWN) for each in contenders]
    return rows


def _base_names(contenders: Sequence[Contender]) -> list[str]:
    """Each base model's name without its path, with a number where two models have the same."""
    locations: dict[str, list[str]] = {}
    names = []
    for each in contenders:
        if not each.has_base:
            names.append(UNKNOWN)
            continue
        base = each.models.open(each.models.choice_for(None))
        namesakes = locations.setdefault(base.name, [])
        location = resolved(base.repository.name)
        if location not in namesakes:
            namesakes.append(location)
        number = namesakes.index(location) + 1
        names.append(base.name if number == 1 else f"{base.name} ({number})")
    return names


def _steps_trained(contender: Contender) -> str:
    """A run may have ended before its --max_train_steps."""
    folder = contender.source.run_folder
    steps = [entry.step for entry in read_record(folder).all_files()] if folder else []
    return str(max(steps, default=UNKNOWN))


def differences(contenders: Sequence[Contender], origin: str) -> Differences:
    facts = {
        "Base model": _base_names(contenders),
        "Objective": [str(each.model.schedule) for each in contenders],
        "Trigger": [each.trigger or NOT_SET for each in contenders],
        "Steps trained": [_steps_trained(each) for each in contenders],
    }
    rows = {name: values for name, values in facts.items() if len(set(values)) > 1}
    if not all(each.source.run_folder for each in contenders):
        rows["Settings"] = ["recorded" if each.source.run_folder else UNKNOWN for each in contenders]
    return Differences([each.label for each in contenders], rows | _option_rows(contenders), origin)
