"""Timing real training steps: the LoRA script runs as a user would start it, and its metrics are read afterwards."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...console import say
from ...errors import is_out_of_memory
from ...pocket.demos import scenes, write_image
from .job import RANK, WARM_UP_STEPS, Job
from .timing import Timing

Flags = tuple[str, ...]  # Each is one flag with its value.

DEFAULT: Flags = ()
COMPILED_ALONE: Flags = ("--no_fusion", "--compile")
# The default runs again at the end, which shows how far two equal runs differ.
CONTENDERS: tuple[Flags, ...] = (DEFAULT, ("--no_fusion",), ("--compile",), COMPILED_ALONE, DEFAULT)
OUT_OF_MEMORY = "out of memory"
SHOWN_LINES = 6  # Of a failed run's output.


@dataclass(frozen=True)
class RunResult:
    flags: Flags
    problem: str = ""  # Why it has no time. Always our own words, never the run's.
    step: Timing | None = None
    peak_gib: float = 0.0
    planned_gib: float = 0.0
    checkpointed_blocks: int = 0
    fused_blocks: int = 0


def write_pictures(job: Job, folder: Path) -> None:
    """Write whole batches of pictures, so that every step does the same work."""
    for index, scene in enumerate(scenes(2 * job.batch_size, seed=0)):
        picture = scene.paint().resize((job.resolution, job.resolution))
        write_image(folder / "pictures" / f"{index}.png", picture, scene.caption)


def _command(job: Job, flags: Sequence[str], folder: Path, output: Path) -> list[str]:
    options = {
        "train_data_dir": folder / "pictures",
        "encoding_cache_dir": folder / "cache",
        "output_dir": output,
        "resolution": job.resolution,
        "train_batch_size": job.batch_size,
        "rank": RANK,
        "max_train_steps": WARM_UP_STEPS + job.steps,
        "checkpointing_steps": 0,
        "report_to": "none",
        "prediction_type": "epsilon",  # The time is the same, and no model is refused for what it predicts.
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "train_sdxl_lora", *job.model_flags, *words, *" ".join(flags).split()]


def _execute(command: Sequence[str], log: Path) -> int:
    with log.open("wb") as file:
        environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment).returncode


def _problem(exit_code: int, last_lines: str) -> str:
    is_refused_by_the_plan = "--max_memory" in last_lines
    if is_refused_by_the_plan or is_out_of_memory(RuntimeError(last_lines)):
        return OUT_OF_MEMORY
    return f"failed with exit code {exit_code}"


def time_run(job: Job, common: Sequence[str], flags: Flags, folder: Path, name: str) -> RunResult:
    """Train with the `common` flags and a contender's. `folder` holds the pictures, and gets the run as `name`."""
    output = folder / name
    log = folder / f"{name}.log"
    exit_code = _execute(_command(job, [*common, *flags], folder, output), log)
    printed = log.read_text("utf-8", errors="replace")
    if exit_code:
        last_lines = "\n".join(printed.splitlines()[-SHOWN_LINES:])
        say(last_lines)
        return RunResult(flags, _problem(exit_code, last_lines))

    for warning in re.findall(r"warning: .* They are not used.*", printed):
        say(warning)
    blocks = re.search(r"(\d+) of \d+ transformer blocks fused(, all compiled)?", printed)
    assert blocks, "a run says how many blocks are fused"
    if "--compile" in flags and not blocks[2]:
        return RunResult(flags, "the compiled blocks failed their check")

    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text("utf-8").splitlines()]
    timed = rows[WARM_UP_STEPS:]
    if any(row["loss"] is None for row in timed):
        return RunResult(flags, "the loss is not finite")
    return RunResult(
        flags,
        step=Timing.of([row["seconds"] for row in timed]),
        peak_gib=max(row["peak_memory_gib"] for row in timed),
        planned_gib=timed[-1]["planned_memory_gib"],
        checkpointed_blocks=timed[-1]["checkpointed_blocks"],
        fused_blocks=int(blocks[1]),
    )


def steps_of(results: Sequence[RunResult], flags: Flags) -> list[Timing]:
    return [result.step for result in results if result.flags == flags and result.step]


def drift_of(results: Sequence[RunResult]) -> float:
    """By how many seconds the default's runs differ."""
    seconds = [step.seconds for step in steps_of(results, DEFAULT)]
    return max(seconds) - min(seconds) if seconds else 0.0


def fastest_run(results: Sequence[RunResult]) -> RunResult | None:
    """Return the fastest run whose every flag counts: it clearly beats each run that has only some of its flags."""
    timed = [(result.step, result) for result in results if result.step]
    drift = drift_of(results)
    justified = []
    for step, result in timed:
        simpler = [other_step for other_step, other in timed if set(other.flags) < set(result.flags)]
        if all(step.beats(other_step, drift) for other_step in simpler):
            justified.append((step, result))
    return min(justified, key=lambda pair: pair[0].seconds)[1] if justified else None


def compiled_alone_ratio(results: Sequence[RunResult]) -> float | None:
    """The step time of compiled stock blocks over that of the default, if both ran and the default was fused."""
    compiled = steps_of(results, COMPILED_ALONE)
    fused = steps_of([result for result in results if result.fused_blocks], DEFAULT)
    if not (compiled and fused):
        return None
    return compiled[0].seconds / min(step.seconds for step in fused)
