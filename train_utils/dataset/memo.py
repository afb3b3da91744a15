"""What earlier starts found out about a dataset, so that this one need not open a file for each image."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import ranks
from ..files import hash_values, write_text

DAY = 86_400  # Seconds.
KEPT_DAYS = 365


def today() -> int:
    return int(time.time() // DAY)


def read_answers(path: Path) -> dict[str, list[Any]]:
    """Read a memo file: for each question, the day when it was last asked and the answer. A damaged file has none."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


class Memo:
    """Remembers answers between runs. A question holds all that its answer depends on.

    Answers come back as JSON gives them: tuples as lists.
    """

    def __init__(self, path: Path) -> None:
        self._entries = read_answers(path)
        self._today = today()
        self._changed: dict[str, list[Any]] = {}

    def get(self, question: object) -> Any:
        name = hash_values(question)
        entry = self._entries.get(name)
        if entry is None:
            return None
        last_asked = entry[0]
        answer = entry[1]
        if last_asked != self._today:  # An answer that is still in use must not expire.
            self._set(name, answer)
        return answer

    def put(self, question: object, answer: Any) -> None:
        self._set(hash_values(question), answer)

    def _set(self, name: str, answer: Any) -> None:
        entry = [self._today, answer]
        self._entries[name] = entry
        self._changed[name] = entry

    def answer(self, question: object, work_out: Callable[[], Any]) -> Any:
        """Return the remembered answer, or else work it out and remember it."""
        answer = self.get(question)
        if answer is None:
            answer = work_out()
            self.put(question, answer)
        return answer

    def save(self, path: Path) -> None:
        changed_by_rank = ranks.gather(self._changed)
        if not any(changed_by_rank):
            return
        for changed in changed_by_rank:
            self._entries |= changed
        expiry_day = self._today - KEPT_DAYS
        kept = {name: entry for name, entry in self._entries.items() if entry[0] > expiry_day}
        with suppress(OSError):  # A cache that cannot be written still serves, only more slowly.
            write_text(path, json.dumps(kept, separators=(",", ":")))


@contextmanager
def memo_at(path: Path) -> Iterator[Memo]:
    """Open a memo, and at the end save what any rank has added to it. Every rank must enter it."""
    memo = Memo(path)
    yield memo
    memo.save(path)
