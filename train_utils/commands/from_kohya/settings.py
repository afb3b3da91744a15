"""kohya's settings as they are read, and what became of each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

OFF = ("", "none", "false", "0", "0.0", "[]")


@dataclass
class Report:
    translated: dict[str, None] = field(default_factory=dict)  # In order, and each once.
    no_effect: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By reason.
    notes: list[str] = field(default_factory=list)  # What differs here, or is still to do.
    problems: list[str] = field(default_factory=list)


class Settings:
    """The flags, `--network_args` or a table of a dataset config. What it lacks comes from `parent`, then `defaults`.

    It remembers what was read, so that no setting can go unmentioned. `label` spells a name as the user wrote it.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        report: Report,
        label: str = "--{}",
        parent: "Settings | None" = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.report, self.label, self.parent, self.defaults = report, label.format, parent, defaults or {}
        self.unread = dict.fromkeys(self.values)

    def owner_of(self, name: str) -> "Settings":
        return self if name in self.values or self.parent is None else self.parent.owner_of(name)

    def is_given(self, name: str) -> bool:
        return name in self.owner_of(name).values

    def raw(self, name: str) -> Any:
        owner = self.owner_of(name)
        if owner.unread.pop(name, False) is None:
            self.report.translated[owner.label(name)] = None
        return owner.values.get(name, owner.defaults.get(name))

    def refuse(self, name: str, why: str) -> None:
        owner = self.owner_of(name)
        owner.unread.pop(name, None)
        self.report.problems.append(f"{owner.label(name)}: {why}")

    def ignore(self, names: Iterable[str], reason: str) -> None:
        for name in [name for name in names if name in self.unread]:
            del self.unread[name]
            self.report.no_effect[reason].append(self.label(name))

    def refuse_if_on(self, alternatives: Mapping[str, str]) -> None:
        """The GUI writes many settings that are off."""
        for name in (name for name in alternatives if name in self.unread):
            if str(self.values[name]).lower() in (*OFF, self.defaults.get(name)):
                self.ignore([name], "off")
            else:
                self.refuse(name, f"not supported; {alternatives[name]}")

    def text(self, name: str) -> str | None:
        if isinstance(value := self.raw(name), list | dict):
            self.refuse(name, f"takes one value, not {value}")
            return None
        return None if value in (None, "") else str(value)

    def switch(self, name: str) -> bool:
        if (text := (self.text(name) or "").lower()) not in (*OFF, "true", "1"):
            self.refuse(name, f"takes true or false, not {text!r}")
        return text in ("true", "1")

    def _as_number(self, name: str, value: Any, kind: type) -> Any:
        try:
            if math.isfinite(number := float(value)) and kind(number) == number:
                return kind(number)
        except (TypeError, ValueError, OverflowError):
            pass
        self.refuse(name, f"takes {'a whole number' if kind is int else 'a number'}, not {value!r}")
        return kind(1)  # So that the other problems are found too.

    def number(self, name: str, kind: type = float) -> Any:
        return None if (text := self.text(name)) is None else self._as_number(name, text, kind)

    def words(self, name: str) -> list[str]:
        value = self.raw(name)
        return [str(each) for each in value] if isinstance(value, list) else [] if value is None else str(value).split()

    def numbers(self, name: str, kind: type = float) -> list[Any]:
        """From a list, or with commas between them. An empty place is 0."""
        text = ",".join(map(str, value)) if isinstance(value := self.raw(name), list) else value
        return [] if text in (None, "") else [self._as_number(name, p.strip() or 0, kind) for p in str(text).split(",")]

    def rates(self, name: str) -> list[float]:
        """With spaces between them, since a comma would be a decimal one."""
        return [self._as_number(name, word, float) for word in self.words(name)]

    def pairs(self, name: str) -> dict[str, str]:
        words = self.words(name)
        for word in (word for word in words if "=" not in word):
            self.refuse(name, f"takes name=value, not {word!r}")
        return {key.strip(): value.strip() for key, sign, value in (word.partition("=") for word in words) if sign}
