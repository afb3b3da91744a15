"""The page to paste into a bug report.

It holds only numbers, versions, the hardware's names and our own words. No error message is quoted, since any may hold
a path or a name; those go to the terminal.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .agreement import Agreement, conclusion
from .attention import BackendResult, fastest_backend
from .finding import Finding
from .job import RANK, WARM_UP_STEPS, Job
from .runs import COMPILED_ALONE, DEFAULT, Flags, RunResult, compiled_alone_ratio, drift_of, fastest_run, steps_of

TITLE = "## Doctor's report"
RESULT_COLUMNS = (
    "Device",
    "System, torch",
    "Model",
    "Precision",
    "Default, ms",
    "Peak / plan, GiB",
    "`--no_fusion`",
    "`--compile`",
    "Both",
    "Fastest flags",
)
MAIN_CHECKS = ("text encoder", "forward", "gradients", "optimizer step")
NOTHING = "-"


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join([_row(columns), "|" + "---|" * len(columns), *map(_row, rows)])


def _cell(finding: Finding | None) -> str:
    if finding is None:
        return NOTHING
    if finding.status == "unavailable":
        return finding.status
    return f"{finding.status} {finding.detail.removeprefix('relative error ')}"


def _agreement_row(mode: str, findings: Sequence[Finding]) -> list[str]:
    by_check = {finding.check.removeprefix(f"{mode} "): finding for finding in findings}
    main = [_cell(by_check.pop(check, None)) for check in MAIN_CHECKS]
    operators = [f"{check}: {_cell(finding)}" for check, finding in by_check.items() if finding.status != "ok"]
    if right := len(by_check) - len(operators):
        operators.insert(0, f"{right} ok")
    return [mode, *main, "; ".join(operators) or NOTHING]


def _flags_cell(flags: Sequence[str]) -> str:
    return f"`{' '.join(flags)}`" if flags else "none"


def _run_row(run: RunResult) -> list[object]:
    if run.step is None:
        return [_flags_cell(run.flags), run.problem, *[NOTHING] * 4]
    memory = (f"{run.peak_gib:.2f}", f"{run.planned_gib:.2f}")
    return [_flags_cell(run.flags), run.step, *memory, run.checkpointed_blocks, run.fused_blocks]


def _backend_row(backend: BackendResult) -> list[object]:
    name = f"{backend.name} (torch's choice)" if backend.is_automatic else backend.name
    status = backend.status if backend.error is None else f"{backend.status} {backend.error:.1e}"
    return [name, status, backend.forward or NOTHING, backend.backward or NOTHING]


@dataclass
class Report:
    """What has been measured so far."""

    job: Job | None
    machine: dict[str, str] = field(default_factory=dict)
    agreement: Agreement | None = None
    backends: list[BackendResult] = field(default_factory=list)
    runs: list[RunResult] = field(default_factory=list)
    is_complete: bool = False

    @property
    def has_fault(self) -> bool:
        has_wrong_backend = any(backend.status == "WRONG" for backend in self.backends)
        return self.agreement is None or self.agreement.has_fault or has_wrong_backend

    def needed_flags(self) -> list[str]:
        """The flags without which training here is wrong or does not fit. Every timed run has them."""
        assert self.agreement
        flags = [self.agreement.flags]
        fastest = fastest_backend(self.backends)
        if fastest and any(backend.is_automatic and backend.status == "WRONG" for backend in self.backends):
            flags.append(f"--attention_backend {fastest.name}")
        return flags

    def speed_conclusion(self) -> list[str]:
        """What the timings mean, and last the flags to train with."""
        lines = [f"The {each.name} attention is WRONG here." for each in self.backends if each.status == "WRONG"]
        if not self.is_complete:
            return [*lines, "Not all contenders have run, so no flags are known to be fastest."]
        ratio = compiled_alone_ratio(self.runs)
        if ratio is None:
            lines.append("Compiling alone could not be compared with the fused default.")
        else:
            verdict = "comes" if ratio <= 1.1 else "does not come"
            lines.append(
                f"Compiling alone {verdict} within a tenth of the default: it takes {ratio:.2f} times as long."
            )
        defaults = steps_of(self.runs, DEFAULT)
        drift = drift_of(self.runs) / min(defaults).seconds if defaults else 0
        if drift > 0.1:
            lines.append(f"The default's two runs differ by {drift:.0%}, so measure again while the machine is idle.")
        fastest = fastest_run(self.runs)
        if fastest is None:
            return [*lines, "No run was timed, so no flags are known to be fastest."]
        if not fastest.flags:
            lines.append("No other flag gains more than the spread of the timings.")
        return [*lines, f"Fastest: {' '.join([*self.needed_flags(), *fastest.flags])}"]

    def _result_row(self) -> list[object]:
        """This machine's row for the table of results in the docs."""
        assert self.agreement
        machine = self.machine
        fastest = fastest_run(self.runs)
        # The later run's memory counts, since the first has also encoded the pictures.
        default = next((run for run in reversed(self.runs) if run.step and run.flags == DEFAULT), None)

        def milliseconds(flags: Flags) -> str:
            steps = steps_of(self.runs, flags)
            return f"{1000 * min(steps).seconds:,.0f}" if steps else NOTHING

        return [
            machine["processor"] if machine["device"].startswith("cpu") else machine["device"],
            f"{machine['system']}, {machine['torch']}",
            self.job,
            self.agreement.mode,
            milliseconds(DEFAULT),
            f"{default.peak_gib:.1f} / {default.planned_gib:.1f}" if default else NOTHING,
            *map(milliseconds, (("--no_fusion",), ("--compile",), COMPILED_ALONE)),
            _flags_cell(fastest.flags) if fastest else NOTHING,
        ]

    def _agreement_section(self, agreement: Agreement) -> list[str]:
        columns = ("Mode", *(check.capitalize() for check in MAIN_CHECKS), "Operators")
        rows = [_agreement_row(mode, findings) for mode, findings in agreement.findings.items()]
        lines = "\n".join(f"- {line}" for line in conclusion(agreement))
        legend = "The figures are relative errors. `avoided` is an inexact operator that training here does not use."
        return ["### Agreement with fp32 on the CPU", legend, table(columns, rows), lines]

    def _attention_section(self) -> list[str]:
        columns = ("Backend", "Against math in fp32", "Forward, ms", "Backward, ms")
        rows = map(_backend_row, self.backends)
        return ["### Attention", "All attention of one pass through the UNet.", table(columns, rows)]

    def _steps_section(self, job: Job) -> list[str]:
        columns = ("Added flags", "Step, ms", "Peak, GiB", "Plan, GiB", "Checkpointed blocks", "Fused blocks")
        return [
            "### Training steps",
            f"A LoRA of rank {RANK}, with `{' '.join(self.needed_flags())}`. The median ± the interquartile range of "
            f"{job.steps} steps, after {WARM_UP_STEPS} to warm up. The plan is the peak that the run expected.",
            table(columns, map(_run_row, self.runs)),
            "\n".join(f"- {line}" for line in self.speed_conclusion()),
        ]

    def __str__(self) -> str:
        parts = [TITLE]
        if not self.is_complete:
            parts.append("**The doctor did not finish.** This is what it had measured.")
        facts = self.machine | ({"model": str(self.job)} if self.job else {})
        parts.append("\n".join(f"- {name}: {value}" for name, value in facts.items()))
        if self.agreement:
            parts += self._agreement_section(self.agreement)
        if self.backends:
            parts += self._attention_section()
        if self.job and self.runs:
            parts += self._steps_section(self.job)
        if self.is_complete and fastest_run(self.runs):
            parts += ["### Row for the table of results", table(RESULT_COLUMNS, [self._result_row()])]
        return "\n\n".join(parts) + "\n"
