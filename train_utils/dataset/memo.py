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
    """By question: the day when it was last asked, and the answer. A damaged file has none."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


class Memo:
    """A question holds all that its answer depends on. Answers come back as JSON gives them: tuples as lists."""

    def __init__(self, path: Path) -> None:
        self._answers, self._today = read_answers(path), today()
        self._news: dict[str, list[Any]] = {}

    def get(self, question: object) -> Any:
        if (known := self._answers.get(name := hash_values(question))) is None:
            return None
        if known[0] != self._today:
            known[0], self._news[name] = self._today, known
        return known[1]

    def put(self, question: object, answer: Any) -> None:
        name = hash_values(question)
        self._answers[name] = self._news[name] = [self._today, answer]

    def answer(self, question: object, work_out: Callable[[], Any]) -> Any:
        if (answer := self.get(question)) is None:
            self.put(question, answer := work_out())
        return answer

    def save(self, path: Path) -> None:
        if any(all_news := ranks.gather(self._news)):
            for news in all_news:
                self._answers |= news
            kept = {name: known for name, known in self._answers.items() if known[0] > self._today - KEPT_DAYS}
            with suppress(OSError):  # A cache that cannot be written still serves, only more slowly.
                write_text(path, json.dumps(kept, separators=(",", ":")))


@contextmanager
def memo_at(path: Path) -> Iterator[Memo]:
    """Every rank must enter it. What any of them found out is saved at the end."""
    yield (memo := Memo(path))
    memo.save(path)
