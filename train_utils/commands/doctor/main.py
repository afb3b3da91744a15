"""Compare this machine's device with an fp32 CPU reference, and recommend flags. Exits with 1 on a mismatch."""

import argparse
import contextlib
import io
import json
import platform
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import torch

from ...console import say
from ...errors import TrainingError, summary
from ...files import write_text
from ...precision import devices
from ...precision.manager import AutocastManager
from ...precision.unused_gpu import check_gpu_is_used
from .finding import Finding
from .operators import check_operators
from .training_step import Trace, compare, trace_step

PACKAGES = ("torch", "diffusers", "transformers", "accelerate", "peft")
MODES = {  # Precision, autocast, and the flags that select them.
    "fp32": ("no", True, "--mixed_precision no"),
    "fp16": ("fp16", True, "--mixed_precision fp16"),
    "fp16 without autocast": ("fp16", False, "--mixed_precision fp16 --no_autocast"),
    "bf16": ("bf16", True, "--mixed_precision bf16"),
}


def _manager(name: str, device: torch.device, use_autocast: bool = True) -> AutocastManager:
    with contextlib.redirect_stdout(io.StringIO()):
        return AutocastManager(name, device, use_autocast=use_autocast, allow_mps_bf16=True)


def check_mode(mode: str, device: torch.device, reference: Trace) -> tuple[list[Finding], list[Finding]]:
    """Return the findings for single operators, and those for a training step."""
    name, use_autocast, _ = MODES[mode]
    try:
        precision = _manager(name, device, use_autocast)
        operators = list(check_operators(device, precision.compute_dtype)) if use_autocast else []
        step = list(compare(mode, precision.compute_dtype, trace_step(precision, reference), reference))
        return operators, step
    except (TrainingError, RuntimeError, TypeError) as error:
        return [], [Finding(f"{mode} forward", "unavailable", summary(error))]


def recommend(device: torch.device, working: Sequence[str], memory: int) -> str:
    mode = next((mode for mode in devices.modes_by_preference(device) if mode in working), None)
    if mode is None:
        return "--device cpu, or another version of torch: no precision works on this device"
    _, _, flags = MODES[mode]
    if mode == "fp32" and memory < 16 * 2**30:
        return f"{flags} --frozen_dtype fp16"
    if device.type == "cuda" and memory < 6.5 * 2**30:
        return f"{flags} --frozen_dtype fp8"
    return flags


def _as_avoided(finding: Finding) -> Finding:
    return replace(finding, status="avoided") if finding.status == "WRONG" else finding


def conclusion(findings: Sequence[Finding], working: Sequence[str], flags: str) -> list[str]:
    """What the findings mean for training, and what to do next."""
    avoided = [finding.check for finding in findings if finding.status == "avoided"]
    wrong = [finding.check for finding in findings if finding.status == "WRONG"]
    failing = [mode for mode in MODES if mode not in working]
    lines = []
    if working:
        lines.append(f"A training step gives the right result in: {', '.join(working)}.")
    if failing:
        lines.append(f"Do not train in: {', '.join(failing)}. There a step gives a wrong result or cannot run.")
    if avoided:
        lines.append(f"Nothing needs doing about {', '.join(avoided)}: it is inexact here, but the step is unaffected.")
    if wrong:
        lines.append(f"This device computes these wrongly: {', '.join(wrong)}.")
        lines.append("Please report that, with the file that --json writes. Another version of torch may cure it.")
    return [*lines, f"Train with: {flags}"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m train_utils.doctor", description=__doc__)
    parser.add_argument("--device", default="auto", choices=("auto", "cuda", "mps", "cpu"))
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results here, for a bug report.")
    args = parser.parse_args(argv)

    check_gpu_is_used(args.device)
    device = devices.resolve_device(args.device)
    memory = devices.memory_available(device)
    machine = {
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in PACKAGES},
        "device": devices.describe(device),
        "memory": f"{memory / 2**30:.1f} GiB",
    }
    say("\n".join(f"{name:<14}{value}" for name, value in machine.items()) + "\n")

    reference = trace_step(_manager("no", torch.device("cpu")))
    findings: list[Finding] = []
    working = []
    for mode in MODES:
        with devices.without_tf32():
            operators, step = check_mode(mode, device, reference)
        trains_correctly = all(finding.status == "ok" for finding in step)
        if trains_correctly:
            working.append(mode)
        # CPUs are known for inexact operators in half precision, which is never recommended on them.
        if trains_correctly and device.type == "cpu" and mode not in devices.modes_by_preference(device):
            operators = [_as_avoided(finding) for finding in operators]
        for finding in operators + step:
            say(f"{finding.status:<13}{finding.check:<40}{finding.detail}")
        findings += operators + step
    flags = recommend(device, working, memory)
    say("\n" + "\n".join(conclusion(findings, working, flags)))
    if args.json:
        results = {
            "machine": machine,
            "findings": list(map(asdict, findings)),
            "working": working,
            "recommended": flags,
        }
        write_text(args.json, json.dumps(results, indent=2) + "\n")
    has_fault = any(finding.status == "WRONG" for finding in findings)
    return 1 if has_fault or not working else 0
