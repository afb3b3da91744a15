"""The step benchmark's measurements as a table, and what in them counts as a failure."""

import statistics
from typing import Any

Results = dict[str, list[dict[str, Any]]]  # For each contender, its measurements in each round.

CACHED, ENCODING = "plain loop, cached", "plain loop, encoding"
EXACT_FLAGS = {"--no_fusion", "--compile", "--cuda_graphs"}  # They may change a result only by rounding.


def _worked(results: Results) -> Results:
    return {name: runs for name, runs in results.items() if not any("failed" in run for run in runs)}


def _step_time(runs: list[dict[str, Any]]) -> float:
    return statistics.median(seconds for run in runs for seconds in run["seconds"])


def _differences(results: Results) -> dict[str, float]:
    """For each variant of ours, the largest relative difference from the plainest in a loss or gradient norm."""
    ours = {name: runs[0]["metrics"] for name, runs in _worked(results).items() if runs[0].get("metrics")}
    reference = ours.pop("ours --no_fusion", None) or ours.pop("ours", None)

    def difference(value: float | None, expected: float | None) -> float:
        if value == expected:
            return 0
        return abs(value / expected - 1) if value and expected else float("inf")  # None stands for NaN.

    return {
        name: max(
            difference(a[key], b[key]) for a, b in zip(rows, reference, strict=False) for key in ("loss", "grad_norm")
        )
        for name, rows in ours.items()
        if reference
    }


def does_not_fit(run: dict[str, Any]) -> bool:
    """Refused by the memory plan, or a plain loop that ran out. Ours running out means that its plan was wrong."""
    return any(words in run.get("failed", "") for words in ("and the limit is", "OutOfMemoryError"))


def faults(results: Results, tolerance: float) -> list[str]:
    failed = [(name, run) for name, runs in results.items() for run in runs if "failed" in run]
    found = [f"{name} failed: {run['failed']}" for name, run in failed if not does_not_fit(run)]
    for name, difference in _differences(results).items():
        if difference > tolerance and set(name.split()[1:]) <= EXACT_FLAGS:
            found.append(f"{name} differs from eager by {difference:.1e}")
    return list(dict.fromkeys(found))


def table(results: Results, rate: float) -> str:
    worked, differences = _worked(results), _differences(results)
    flops = worked[CACHED][0].get("flops") if CACHED in worked else None
    columns = ["", "s/step", "range", "images/s", "x cached", "x encoding", "of matmul rate", "operators"]
    rows = [[*columns, "first step, s", "peak GiB", "estimate", "against eager"], ["---"] * 12]
    for name, runs in worked.items():
        seconds, every, last = _step_time(runs), [s for run in runs for s in run["seconds"]], runs[-1]
        ratios = [f"{_step_time(worked[b]) / seconds:.2f}" if b in worked else "" for b in (CACHED, ENCODING)]
        rows.append(
            [
                *(name, f"{seconds:.3f}", f"{min(every):.3f}-{max(every):.3f}", f"{1 / seconds:.2f}", *ratios),
                f"{flops / seconds / rate:.0%}" if flops else "",
                f"{sum(last['operators'].values()):,}" if "operators" in last else "",
                " then ".join(f"{run['first_step']:.0f}" for run in runs),
                f"{max(run['peak'] for run in runs) / 2**30:.2f}",
                str(last.get("estimate", "")),
                f"{differences[name]:.1e}" if name in differences else "",
            ]
        )
    rows += [[name, "does not fit", *[""] * 10] for name, runs in results.items() if any(map(does_not_fit, runs))]
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)
