"""Curves as points in a 300 x 120 box, for the report's SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Points = Sequence[tuple[float, float]]

WIDTH = 300
HEIGHT = 120
MAX_POINTS = 120


def _averaged(points: Points, window: int) -> Points:
    """Replace every `window` consecutive points by their mean."""
    means = []
    for start in range(0, len(points), window):
        xs, ys = zip(*points[start : start + window], strict=True)
        means.append((sum(xs) / len(xs), sum(ys) / len(ys)))
    return means


def chart(
    title: str,
    series: Mapping[str, Points],
    level: tuple[str, float] | None = None,
    mark: float | None = None,
    ends: tuple[str, str] | None = None,
) -> dict[str, Any]:
    """Lay out one chart for the report's template. Long series are averaged down to `MAX_POINTS`.

    `level` is a horizontal line's name and y, `mark` is an x to point out, and `ends` label the x axis.
    """
    longest = max(len(points) for points in series.values())
    window = math.ceil(longest / MAX_POINTS)
    lines = {name: _averaged(points, window) for name, points in series.items()}
    if window > 1:
        title += f", mean of {window} steps"

    xs = [x for points in series.values() for x, _ in points]
    ys = [y for points in lines.values() for _, y in points]
    if level:
        ys.append(level[1])
    first, last = min(xs), max(xs)
    low, high = min(ys), max(ys)
    is_flat = high - low <= 1e-9 * abs(high)

    def svg_x(x: float) -> float:
        return round(WIDTH * (x - first) / (last - first or 1), 1)

    def svg_y(y: float) -> float:
        if is_flat:
            return HEIGHT / 2
        return round(HEIGHT * (high - y) / (high - low), 1)

    def svg_points(points: Points) -> Points:
        return [(svg_x(x), svg_y(y)) for x, y in points]

    level_line = None
    if level:
        level_name, level_y = level
        level_line = {"name": level_name, "value": f"{level_y:.2f}", "y": svg_y(level_y)}
    return {
        "title": title,
        "lines": {name: svg_points(points) for name, points in lines.items()},
        "level": level_line,
        "mark": None if mark is None else svg_x(mark),
        "ends": ends or (f"step {first}", str(last)),
        "low": f"{low:.3g}",
        "high": f"{high:.3g}",
    }
