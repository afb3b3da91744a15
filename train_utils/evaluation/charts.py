"""Curves as points in a 300 x 120 box, for the report's SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Points = Sequence[tuple[float, float]]

WIDTH, HEIGHT, MAX_POINTS = 300, 120, 120


def _averaged(points: Points, size: int) -> Points:
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(sum(x for x, _ in run) / len(run), sum(y for _, y in run) / len(run)) for run in runs]


def chart(
    title: str,
    series: Mapping[str, Points],
    level: tuple[str, float] | None = None,
    mark: float | None = None,
    ends: tuple[str, str] | None = None,
) -> dict[str, Any]:
    """Long series are averaged in runs of equal length. `level` is a height to compare with, and `mark` an x."""
    size = math.ceil(max(map(len, series.values())) / MAX_POINTS)
    lines = {name: _averaged(points, size) for name, points in series.items()}
    xs = [x for points in series.values() for x, _ in points]
    ys = [y for points in lines.values() for _, y in points] + ([level[1]] if level else [])
    first, last, low, high = min(xs), max(xs), min(ys), max(ys)

    def across(x: float) -> float:
        return round(WIDTH * (x - first) / (last - first or 1), 1)

    def down(y: float) -> float:
        return HEIGHT / 2 if high - low <= 1e-9 * abs(high) else round(HEIGHT * (high - y) / (high - low), 1)

    return {
        "title": title + (f", mean of {size} steps" if size > 1 else ""),
        "lines": {name: [(across(x), down(y)) for x, y in points] for name, points in lines.items()},
        "level": level and {"name": level[0], "value": f"{level[1]:.2f}", "y": down(level[1])},
        "mark": None if mark is None else across(mark),
        "ends": ends or (f"step {first}", str(last)),
        "low": f"{low:.3g}",
        "high": f"{high:.3g}",
    }
