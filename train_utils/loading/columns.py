"""A dataset's extra columns, read as numbers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..dataset.examples import Example
from ..errors import TrainingError

MAX_LISTED = 8
ANY_NUMBER = (-math.inf, math.inf)


def columns_in(examples: Iterable[Example]) -> list[str]:
    return list(dict.fromkeys(name for example in examples for name in example.columns))


def as_numbers(value: Any) -> np.ndarray | None:
    """Read a number or a list of them, also from a CSV file's text. None for anything else, such as an empty cell."""
    try:
        numbers = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        return None
    return numbers if np.isfinite(numbers).all() else None


def check_numeric(column: str, examples: Sequence[Example], limits: tuple[float, float] = ANY_NUMBER) -> None:
    """Stop unless every example has numbers of one shape in `column`, all within `limits`."""

    def require(wanted: str, verdicts: Iterable[object]) -> None:
        wrong = [example for example, is_right in zip(examples, verdicts, strict=True) if not is_right]
        if wrong:
            listed = ", ".join(f"{e.label} ({e.columns.get(column, '')!r:.40})" for e in wrong[:MAX_LISTED])
            more = f" and {len(wrong) - MAX_LISTED} more" if len(wrong) > MAX_LISTED else ""
            raise TrainingError(f"column {column!r} is not {wanted} for {listed}{more}", on_every_rank=True)

    present = columns_in(examples)
    if column not in present:
        others = f"its extra columns are: {', '.join(present)}" if present else "it has no extra columns"
        raise TrainingError(f"the dataset has no column {column!r}; {others}", on_every_rank=True)
    values = [as_numbers(example.columns.get(column)) for example in examples]
    shape = next((value.shape for value in values if value is not None), ())
    wanted = f"a list of {shape[0]} numbers" if shape else "numeric"
    require(wanted, (value is not None and value.shape == shape for value in values))

    low, high = limits
    numbers = np.array(values).reshape(len(values), -1)
    is_within = (low <= numbers) & (numbers <= high)
    require(f"between {low:g} and {high:g}", (row.all() for row in is_within))
