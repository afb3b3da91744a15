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
    """Return the signals to listen for. Only the main thread may set handlers."""
    if threading.current_thread() is not threading.main_thread():
        return []
    others = (getattr(signal, name) for name in OTHER_SIGNALS if hasattr(signal, name))
    # `nohup` ignores SIGHUP, and a script may have a handler of its own.
    unhandled = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGINT, signal.SIGTERM, *unhandled]


class StopRequest:
    def __init__(self) -> None:
        self._received: int | None = None
        self._agreed_step = -1
        self._agreed_signal: int | None = None

    def received(self) -> int | None:
        """The signal that any rank has had. Every rank must call it."""
        return next((number for number in ranks.gather(self._received) if number), None)

    def signal_by(self, step: int) -> int | None:
        """The signal that any rank had when this was first asked in `step`, so that all callers get one answer."""
        if self._agreed_step != step:
            self._agreed_signal = self.received()
            self._agreed_step = step
        return self._agreed_signal

    def _handle(self, number: int, _frame: Any) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self._received == signal.SIGINT
        # A launcher repeats the signal that a terminal has already sent to every process.
        if is_second_ctrl_c and ranks.count() == 1 and not ranks.has_launcher():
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
