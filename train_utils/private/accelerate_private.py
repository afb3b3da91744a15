"""What the smoke test needs of accelerate. No training run depends on it."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.state import AcceleratorState, GradientState, PartialState

from .versions import relying_on


@contextmanager
def fresh_state() -> Iterator[None]:
    """A process's first Accelerator settles the device for all later ones. One made in here stays apart from them."""
    with relying_on("accelerate"):
        states = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]
    saved = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, values in zip(states, saved, strict=True):
            state.clear()
            state.update(values)
