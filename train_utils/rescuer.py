"""The link from an error to the run that it ends, so that the run can save first.

`Run.steps` registers the run here. `Outputs` and `clear_errors` call `rescue`, whichever sees the error first, and
`checkpoints/rescue.py` does the saving.
"""

import weakref
from collections.abc import Callable


class _Rescuer:
    """Holds the live run's way of saving, without keeping the run alive."""

    def __init__(self) -> None:
        self._method: Callable[[], Callable[[BaseException], str] | None] = lambda: None

    def follow(self, method: Callable[[BaseException], str]) -> None:
        self._method = weakref.WeakMethod(method)

    def forget(self) -> None:
        self._method = lambda: None

    def rescue(self, error: BaseException) -> str:
        """Save, unless that has been done for this error. Returns what is on disk, which also ends its traceback."""
        method = self._method()
        self.forget()
        if method and (outcome := method(error)):
            error.add_note(outcome)
            vars(error)["outcome_on_disk"] = outcome
        return vars(error).get("outcome_on_disk", "")


rescuer = _Rescuer()
