"""A recipe's settings as they are read, and what became of each."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple, Self

from ...options.kohya_flags import FLAGS

Config = dict[str, Any]  # By the names of our options.

OFF = ("", "none", "false", "0", "0.0", "[]")
OVERRIDDEN = "a dataset's or subset's own value overrides it"


def is_off(value: Any) -> bool:
    return str(value).lower() in OFF


def skip_key(name: str) -> str:
    """Spell a name for `--skip`. Names come from anyone's files, and this one is safe to paste into any shell."""
    return re.sub(r"\W", "_", name)


class Unknown(str):
    """Stands for a value that the recipe does not state. It stops the translation only if the value is needed."""

    name: str
    why: str

    def __new__(cls, name: str, why: str, text: str = "?") -> Self:
        value = super().__new__(cls, text)
        value.name = name
        value.why = why
        return value


class Problem(NamedTuple):
    text: str
    key: str | None  # What `--skip` would leave out to be rid of it.


class Report:
    def __init__(self, skip: Iterable[str] = ()) -> None:
        self.skip = {skip_key(name) for name in skip}
        self.skipped: list[str] = []
        self.translated: list[str] = []
        self.no_effect: dict[str, list[str]] = defaultdict(list)  # By reason.
        self.notes: list[str] = []  # What differs here, or is still to do.
        self.problems: list[Problem] = []
        self.groups: list[Settings] = []

    def skips(self, name: str) -> bool:
        """Whether the user has asked to leave `name` out. If so, that is recorded."""
        key = skip_key(name)
        if key in self.skip and key not in self.skipped:
            self.skipped.append(key)
        return key in self.skip

    def note(self, text: str) -> None:
        self.notes.append(text)

    def refuse(self, text: str, name: str | None = None) -> None:
        self.problems.append(Problem(text, skip_key(name) if name else None))

    def close(self) -> None:
        """Account for what nothing has read: either a reason was given why it has no effect, or it is a problem."""
        has_stopped_early = bool(self.problems)
        for group in self.groups:
            for name in list(group.unread):
                if name in group.reasons:
                    self.no_effect[group.reasons[name]].append(group.label(name))
                elif not (has_stopped_early and name in FLAGS):  # That one may be read once the problem is gone.
                    group.refuse(name, f"not known here{_suggestion(name)}")


def _suggestion(name: str) -> str:
    close = get_close_matches(name, FLAGS - {name}, n=1, cutoff=0.85)
    return f" (did you mean {close[0]}?)" if close else ""


class Settings:
    """A group of settings, such as the flags, `--network_args` or a table of a dataset config.

    What it lacks comes from `parent`, then from `defaults`. It remembers what was read. `label` spells a name as the
    user would look for it.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        report: Report,
        label: Callable[[str], str] = str,
        parent: "Settings | None" = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.values = {name: value for name, value in values.items() if value is not None and not report.skips(name)}
        self.report = report
        self.label = label
        self.parent = parent
        self.defaults = defaults or {}
        self.unread = list(self.values)
        self.reasons: dict[str, str] = {}  # Why a setting has no effect, should it stay unread.
        report.groups.append(self)

    # Looking, which does not count as reading.

    def owner_of(self, name: str) -> "Settings":
        if name in self.values or self.parent is None:
            return self
        return self.parent.owner_of(name)

    def is_given(self, name: str) -> bool:
        return name in self.owner_of(name).values

    def is_on(self, name: str) -> bool:
        return not is_off(self.owner_of(name).values.get(name))

    # Verdicts.

    def take(self, name: str) -> Any:
        """Return a value and end its account here, as when it is handed on to another group."""
        owner = self.owner_of(name)
        if name in owner.unread:
            owner.unread.remove(name)
        if owner.parent:
            owner.parent.ignore([name], OVERRIDDEN)
        return owner.values.get(name, owner.defaults.get(name))

    def refuse(self, name: str, why: str) -> None:
        self.take(name)
        self.report.refuse(f"{self.owner_of(name).label(name)}: {why}", name)

    def ignore(self, names: Iterable[str], reason: str) -> None:
        """Say why these have no effect. One that is read after all, as for another subset, counts as translated."""
        for name in names:
            self.reasons.setdefault(name, reason)
            if self.parent:
                self.parent.ignore([name], reason)

    def drop(self, name: str, reason: str) -> None:
        """Say why a setting has no effect, and let whatever reads it get its default."""
        if name in self.values:
            self.take(name)
            del self.values[name]
            self.report.no_effect[reason].append(self.label(name))

    def refuse_if_on(self, advice: Mapping[str, str]) -> None:
        """Refuse what we lack, unless it is off, as front ends write many settings."""
        for name, text in advice.items():
            if self.is_on(name):
                self.refuse(name, f"not supported; {text}")
            else:
                self.ignore([name], "off")

    # Reading.

    def raw(self, name: str) -> Any:
        owner = self.owner_of(name)
        if name in owner.unread:
            self.report.translated.append(owner.label(name))
        value = self.take(name)
        if isinstance(value, Unknown):
            self.refuse(name, f"{value.why}; give --{name} after the file's name")
            return owner.defaults.get(name)
        return value

    def text(self, name: str) -> str | None:
        value = self.raw(name)
        if isinstance(value, list | dict):
            self.refuse(name, f"takes one value, not {value}")
            return None
        return None if value in (None, "") else str(value)

    def switch(self, name: str) -> bool:
        text = (self.text(name) or "").lower()
        if text not in (*OFF, "true", "1"):
            self.refuse(name, f"takes true or false, not {text!r}")
        return text in ("true", "1")

    def as_number(self, name: str, value: Any, kind: type = float) -> Any:
        """Convert `value`, which is all or part of the setting `name`."""
        try:
            number = float(value)
            if math.isfinite(number) and kind(number) == number:
                return kind(number)
        except (TypeError, ValueError, OverflowError):
            pass
        wanted = "a whole number" if kind is int else "a number"
        self.refuse(name, f"takes {wanted}, not {value!r}")
        return kind(1)  # So that the other problems are found too.

    def number(self, name: str, kind: type = float) -> Any:
        text = self.text(name)
        return None if text is None else self.as_number(name, text, kind)

    def words(self, name: str) -> list[str]:
        """Read a list, or a text with spaces between its items."""
        value = self.raw(name)
        if isinstance(value, list):
            return [str(item) for item in value]
        return [] if value is None else str(value).split()

    def numbers(self, name: str, kind: type = float) -> list[Any]:
        """Read a list, or a text with commas between its numbers. An empty place is 0."""
        value = self.raw(name)
        if value in (None, ""):
            return []
        items = value if isinstance(value, list) else str(value).split(",")
        return [self.as_number(name, str(item).strip() or 0, kind) for item in items]

    def rates(self, name: str) -> list[float]:
        """Read numbers with spaces between them, since a comma would be a decimal one."""
        return [self.as_number(name, word) for word in self.words(name)]

    def arguments(self, name: str) -> "Settings":
        """Read a list of `name=value`, such as `--network_args`, as a group of its own."""
        pairs = {}
        for word in self.words(name):
            key, sign, value = word.partition("=")
            if sign:
                pairs[key.strip()] = value.strip()
            else:
                self.refuse(name, f"takes name=value, not {word!r}")
        return Settings(pairs, self.report, lambda key: f"{key} in {self.label(name)}")
