"""A signal during the loop only asks for a stop, so that the step can finish and be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import ranks
from ..errors import Aborted

# A closed terminal, Windows' Ctrl-Break, and the warnings of batch systems. Each would end the process.
OTHER_SIGNALS = ("SIGHUP", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def _signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    others = (getattr(signal, name) for name in OTHER_SIGNALS if hasattr(signal, name))
    # `nohup` ignores SIGHUP, and a script may have a handler of its own.
    return [signal.SIGINT, signal.SIGTERM, *(each for each in others if signal.getsignal(each) == signal.SIG_DFL)]


class StopRequest:
    def __init__(self) -> None:
        self._received: int | None = None
        self._agreed: tuple[int, int | None] = (-1, None)

    def received(self) -> int | None:
        """The signal that any rank has had. Every rank must call it."""
        return next(filter(None, ranks.gather(self._received)), None)

    def signal_by(self, step: int) -> int | None:
        """The same, but within a step every caller gets one answer."""
        if self._agreed[0] != step:
            self._agreed = step, self.received()
        return self._agreed[1]

    def _handle(self, number: int, _frame: Any) -> None:
        # A launcher repeats the signal that a terminal has already sent to every process.
        if self._received == number == signal.SIGINT and ranks.count() == 1 and not ranks.has_launcher():
            raise Aborted
        self._received = number
        if ranks.is_main():
            with suppress(OSError):  # Ctrl-C also ends `tee`, and a closed terminal takes no output.
                os.write(2, b"\nStopping as soon as the weights are saved.\n")

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._handle) for number in _signals()}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
