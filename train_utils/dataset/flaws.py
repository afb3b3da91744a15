"""Flaws in the data that stop a run, unless the user says that they are meant."""

from collections.abc import Collection

from ..console import warn
from ..errors import TrainingError
from ..options.data import DataFlaw


def refuse_unless_tolerated(flaw: DataFlaw, tolerated: Collection[str], problem: str) -> None:
    """Stop with `problem`, or only warn of it if --tolerate names the flaw. Every rank must find the same problem."""
    if flaw not in tolerated:
        raise TrainingError(f"{problem}. If this is meant, pass --tolerate {flaw}", on_every_rank=True)
    warn(problem)
