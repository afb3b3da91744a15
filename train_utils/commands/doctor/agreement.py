"""Whether the device computes what a CPU computes in fp32, in each precision mode."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...console import say
from ...errors import TrainingError, summary
from ...precision import devices
from ...precision.manager import AutocastManager
from .finding import Finding
from .operators import check_operators
from .text_encoder import check_text_encoder
from .training_step import Trace, compare, trace_step

MODES = {  # Precision, autocast, and the flags that select them.
    "fp32": ("no", True, "--mixed_precision no"),
    "fp16": ("fp16", True, "--mixed_precision fp16"),
    "fp16 without autocast": ("fp16", False, "--mixed_precision fp16 --no_autocast"),
    "bf16": ("bf16", True, "--mixed_precision bf16"),
}


@dataclass(frozen=True)
class Agreement:
    memory: int  # What was free before the checks.
    findings: dict[str, list[Finding]]  # By mode.
    working: list[str]  # The modes in which training is right.
    mode: str | None  # The best of those.
    flags: str  # What to train with.

    @property
    def all_findings(self) -> list[Finding]:
        return [finding for findings in self.findings.values() for finding in findings]

    @property
    def has_fault(self) -> bool:
        return not self.working or any(finding.status == "WRONG" for finding in self.all_findings)


def quiet_manager(name: str, device: torch.device, use_autocast: bool = True) -> AutocastManager:
    with contextlib.redirect_stdout(io.StringIO()):
        return AutocastManager(name, device, use_autocast=use_autocast, allow_mps_bf16=True)


def check_mode(mode: str, device: torch.device, reference: Trace) -> tuple[list[Finding], list[Finding]]:
    """Return the findings for single operators, and those for a training step and its text encoding."""
    name, use_autocast, _ = MODES[mode]
    try:
        precision = quiet_manager(name, device, use_autocast)
        operators = list(check_operators(device, precision.compute_dtype)) if use_autocast else []
        step = list(compare(mode, precision.compute_dtype, trace_step(precision, reference), reference))
        return operators, [check_text_encoder(mode, precision), *step]
    except (TrainingError, RuntimeError, TypeError) as error:
        return [], [Finding(f"{mode} forward", "unavailable", summary(error))]


def best_mode(device: torch.device, working: Sequence[str]) -> str | None:
    return next((mode for mode in devices.modes_by_preference(device) if mode in working), None)


def recommend(device: torch.device, mode: str | None, memory: int) -> str:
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


def conclusion(agreement: Agreement) -> list[str]:
    """What the findings mean for training, and what to do next."""
    findings = agreement.all_findings
    working = agreement.working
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
        lines.append("Please report that, with the page that --report writes. Another version of torch may cure it.")
    return [*lines, f"Train with: {agreement.flags}"]


def check_agreement(device: torch.device) -> Agreement:
    """Check every mode, and print each finding as it comes."""
    memory = devices.memory_available(device)
    say(f"{'memory':<14}{memory / 2**30:.1f} GiB free\n")
    reference = trace_step(quiet_manager("no", torch.device("cpu")))
    findings = {}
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
        findings[mode] = operators + step
        for finding in findings[mode]:
            say(f"{finding.status:<13}{finding.check:<40}{finding.detail}")
    best = best_mode(device, working)
    return Agreement(memory, findings, working, best, recommend(device, best, memory))
