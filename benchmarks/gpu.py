"""Everything that needs an NVIDIA card, in under 8 minutes and with no network: doctor, tests and benchmark rows.

Each result is added to `results.jsonl` as it comes. What does not fit the card or the time is recorded as skipped.
"""

import argparse
import importlib.util
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from train_utils.console import clear_errors
from train_utils.precision import devices
from train_utils.precision.unused_gpu import check_gpu_is_used

from . import step
from .memory import RECIPE, SMALLEST_FINE_TUNE
from .table import CACHED, does_not_fit
from .workload import square_images

TESTS = ["tests/test_cuda.py", "tests/test_accelerator.py"]
TESTS_SHARE = 0.4  # Of the time; the benchmark rows get the rest.


class Row(NamedTuple):
    script: str
    contender: str
    flags: str
    gib: float  # The least memory that it needs.


ROWS = [  # The most useful first.
    Row("lora", "ours", "", 7),
    Row("lora", CACHED, "", 18),
    Row("lora", "ours", RECIPE, 10.5),
    Row("lora", "ours", "--frozen_dtype fp8 --max_memory 4.5GiB", 4.5),
    Row("fine_tune", "ours", f"{SMALLEST_FINE_TUNE} --max_memory 10GiB", 10),
    Row("lora", "ours", "--no_fusion", 7),
]


class Results:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.has_failed = folder, False
        self.deadline = psutil.Process().create_time() + seconds
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def add(self, name: str, status: str, **figures: Any) -> None:
        self.has_failed |= status == "failed"
        line = json.dumps({"name": name, "status": status, **figures})
        with (self.folder / "results.jsonl").open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        print(line, flush=True)

    def run(self, name: str, arguments: list[Any], seconds: float) -> None:
        """Its output goes to a log line by line, so that being cut short loses nothing."""
        log = self.folder / f"{name}.log"
        with log.open("wb") as file:
            command = [*step.PYTHON, *map(str, arguments)]
            process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, cwd=step.ROOT)
            try:
                status = "failed" if process.wait(max(0, seconds)) else "ok"
            except subprocess.TimeoutExpired:
                _end(process)
                status = "failed" if b"FAILED" in log.read_bytes() else "out of time"
        self.add(name, status, last_line=(log.read_text(errors="replace").strip().splitlines() or [""])[-1])


def _end(process: subprocess.Popen[bytes]) -> None:
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    process.kill()
    process.wait()


def run_row(row: Row, args: argparse.Namespace, model: Path, data: Path, results: Results) -> None:
    name = f"{row.script}: {row.contender} {row.flags}".strip()
    if row.gib * 2**30 > args.memory or ("bf16" in row.flags and args.mixed_precision != "bf16"):
        return results.add(name, "skipped", reason="does not fit this card")
    command = [*step.contenders(row.script, args, model, data)[row.contender], *shlex.split(row.flags)]
    try:
        measured = step.measure(command, args, timeout=max(0, results.seconds_left))
    except subprocess.TimeoutExpired:
        return results.add(name, "out of time")
    if "failed" in measured:
        return results.add(name, "skipped" if does_not_fit(measured) else "failed", reason=measured["failed"])
    figures = {"s/step": statistics.median(measured["seconds"]), "first step, s": measured["first_step"]}
    figures |= {"allocated GiB": measured["allocated"] / 2**30, "reserved GiB": measured["peak"] / 2**30}
    figures |= {"planned GiB": measured.get("estimate"), "operators": sum(measured.get("operators", {}).values())}
    results.add(name, "ok", **figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, default=Path("gpu-results"))
    parser.add_argument("--seconds", type=float, default=460, help="Stop after this long.")
    parser.add_argument("--tests", nargs="*", default=TESTS, help="pytest's arguments; none leaves the tests out.")
    parser.add_argument("--step_flags", default="", help="For benchmarks.step, such as --step_flags='--size mid'.")
    own = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    check_gpu_is_used("cuda")
    args = step.parse_arguments(["--gpu", *shlex.split(own.step_flags)])
    results, device = Results(own.output_dir.resolve(), own.seconds), torch.device(args.device)
    args.memory = devices.memory_available(device)
    results.add("machine", "ok", device=devices.describe(device), torch=torch.__version__, GiB=args.memory / 2**30)

    # The random model is written meanwhile. It needs no GPU.
    write = ["-m", "benchmarks.workload", args.size, args.mixed_precision, args.models]
    writer = subprocess.Popen([sys.executable, *map(str, write)], stdout=subprocess.PIPE, cwd=step.ROOT)
    results.run("doctor", ["-m", "train_utils.doctor", "--device", "cuda"], min(60, results.seconds_left))
    if own.tests:
        workers = min(8, (os.cpu_count() or 1) // 2, args.memory >> 31)  # Each has a CUDA context of its own.
        parallel = ["-n", workers] if workers > 1 and importlib.util.find_spec("xdist") else []
        results.run("tests", ["-m", "pytest", "-v", *parallel, *own.tests], TESTS_SHARE * results.seconds_left)
    try:
        printed = writer.communicate(timeout=max(0, results.seconds_left))[0]
    except subprocess.TimeoutExpired:
        _end(writer)
        results.add("writing the model", "out of time")
    else:
        if writer.returncode:
            raise SystemExit("the random model could not be written; it takes 7 GB of disk")
        with tempfile.TemporaryDirectory() as work_dir:
            args.work_dir = Path(work_dir)
            data = square_images(args.images, args.resolution, args.work_dir / "data")
            for row in ROWS:
                run_row(row, args, Path(printed.decode().splitlines()[-1]), data, results)
    raise SystemExit(results.has_failed)


if __name__ == "__main__":
    with clear_errors():
        main()
