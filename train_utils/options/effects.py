"""An option that is given has an effect, or a warning says why not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..console import say, warn
from .parser import given_names
from .specs import Spec, specs_of


def warn_of_no_effect(opts: object, names: Iterable[str], reason: str) -> None:
    """Warn about those of `names` that the user has given."""
    given = given_names(opts)
    flags = [f"--{name}" for name in names if name in given]
    if flags:
        verb = "has" if len(flags) == 1 else "have"
        warn(f"{', '.join(flags)} {verb} no effect {reason}")


def _is_set(value: object) -> bool:
    return value is not False and value not in (None, (), [], "", "none")


def _reasons_for_no_effect(spec: Spec, specs: Iterable[Spec], opts: Any) -> Iterator[str]:
    if needed := spec.rules.needs:
        value = getattr(opts, needed)
        if not value or value == "none":
            yield f"without --{needed}"
    for condition in spec.rules.ignored:
        if condition.holds(opts):
            yield condition.reason
    for other in specs:
        if spec.name in other.rules.overrides and _is_set(getattr(opts, other.name)):
            yield f"beside --{other.name}"


def check_effects(opts: Any) -> None:
    """Warn by the facts on the options' fields. The parts that know the model, the device or the data say the rest."""
    given = given_names(opts)
    specs = specs_of(type(opts))
    names_by_reason = defaultdict(list)
    for name, spec in specs.items():
        if name not in given:
            continue
        if spec.rules.obsolete:
            say(f"--{name} has no effect. {spec.rules.help}")
        for reason in _reasons_for_no_effect(spec, specs.values(), opts):
            names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        warn_of_no_effect(opts, names, reason)
