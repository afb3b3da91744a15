"""Compare this machine's device with an fp32 CPU reference, and recommend flags. Exits with 1 on a mismatch.

With --report and a model, it also times training steps and attention backends, and names the fastest flags.
"""

import argparse
import json
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ...console import say
from ...errors import TrainingError
from ...files import check_path, write_text
from ...options.groups import SDXL
from ...precision import devices
from ...precision.unused_gpu import check_gpu_is_used
from .agreement import Agreement, check_agreement, conclusion
from .contest import Contest, in_own_process
from .job import Job
from .machine import describe_machine
from .report import TITLE, Report

BUCKET_STEP = 64  # At any other size, the runs would train on smaller pictures than the page says.
FEWEST_STEPS = 4


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m train_utils.doctor", description=__doc__)
    add = parser.add_argument
    add("--device", default="auto", choices=("auto", "cuda", "mps", "cpu"))
    add("--report", metavar="FILE", help="Write a Markdown page without personal data, for a bug report.")
    add("--json", metavar="FILE", help="Write the agreement checks here, for a program to read.")
    add = parser.add_argument_group("Timing a model, for the report").add_argument
    add("--pretrained_model_name_or_path", metavar="MODEL", help="A .safetensors file, folder, Hub name or `pocket`.")
    add("--model_config", default=SDXL, help="The Hub name or folder that has the configs for a single file.")
    add("--resolution", type=int, help="The pictures' side; by default the model's own.")
    add("--train_batch_size", type=int, default=1, help="Pictures in a step; 1 by default.")
    add("--steps", type=int, default=12, help="Timed steps in each run; 12 by default.")
    args = parser.parse_args(argv)

    if args.pretrained_model_name_or_path and not args.report:
        parser.error("a model is timed for the report, so add --report FILE")
    if args.resolution is not None and (args.resolution <= 0 or args.resolution % BUCKET_STEP):
        parser.error(f"--resolution must be a multiple of {BUCKET_STEP}, such as 1024")
    if args.train_batch_size < 1:
        parser.error("--train_batch_size must be at least 1")
    if args.steps < FEWEST_STEPS:
        parser.error(f"--steps must be at least {FEWEST_STEPS}, to show a spread")
    return args


def _own_file(flag: str, location: str, first_words: str) -> Path:
    """The file to write, which may only replace one that starts as ours do. A slip must not cost a model."""
    path = check_path(flag, location)
    if path.is_dir():
        raise TrainingError(f"{flag} {location} is a folder; name a file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            start = file.read(len(first_words))
    except OSError as error:
        raise TrainingError(f"{flag} {location} cannot be written: {error.strerror}") from error
    if start not in (b"", first_words.encode()):
        raise TrainingError(f"{flag} {location} exists and is not a doctor's report; choose another name")
    return path


def _write_json(path: Path, machine: dict[str, str], agreement: Agreement) -> None:
    results = {
        "machine": machine,
        "findings": list(map(asdict, agreement.all_findings)),
        "working": agreement.working,
        "recommended": agreement.flags,
    }
    write_text(path, json.dumps(results, indent=2) + "\n")


def _save(report: Report, path: Path | None) -> None:
    if path:
        write_text(path, str(report))


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    check_gpu_is_used(args.device)
    device = devices.resolve_device(args.device)
    job = None
    if model := args.pretrained_model_name_or_path:
        job = Job.for_model(model, args.model_config, args.resolution, args.train_batch_size, args.steps)

    path = _own_file("--report", args.report, TITLE) if args.report else None
    json_path = _own_file("--json", args.json, '{\n  "machine"') if args.json else None
    report = Report(job, describe_machine(device))
    save = partial(_save, report, path)
    save()  # At once, and after each result: however the doctor ends, the page has what was measured.
    contest = Contest(job, device, report, save) if job else None
    if contest:
        contest.say_how_long()
    say("\n".join(f"{name:<14}{value}" for name, value in report.machine.items()))

    try:
        agreement = in_own_process(check_agreement, device) if contest else check_agreement(device)
        report.machine["memory"] = f"{agreement.memory / 2**30:.1f} GiB free"
        report.agreement = agreement
        save()
        if json_path:
            _write_json(json_path, report.machine, agreement)
        say("\n" + "\n".join(conclusion(agreement)))
        if contest and agreement.mode:
            say("")
            contest.run(agreement.mode)
        report.is_complete = True
        save()
    except BrokenExecutor as error:
        raise TrainingError("the agreement checks crashed their process; please report that") from error
    finally:
        if path:
            say(f"\nThe report is in {path}. It holds no paths or names, so it can be pasted into a bug report.")
    if report.runs:
        say("\n".join(report.speed_conclusion()))
    return 1 if report.has_fault else 0
