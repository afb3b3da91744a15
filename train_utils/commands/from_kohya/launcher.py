"""The arguments of `accelerate launch` or torchrun: how many processes there are, and which still matter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .forms.command import grouped
from .settings import Report, Settings, Unknown

LAUNCHER = re.compile(r"(^|\.)launch$|accelerate-launch|torchrun|distributed\.run$")
IDLE_FLAGS = ("num_cpu_threads_per_process", "mixed_precision", "dynamo_", "quiet")  # By their beginnings.
PLAIN_VALUE = re.compile(r"[\w .,:/\\~+-]*")  # No shell reads more into these than text.


@dataclass(frozen=True)
class Launch:
    arguments: list[str]  # For `accelerate launch`. With none, plain `python` will do.
    processes: int


def _launchers_flags(words: Sequence[str], report: Report) -> Settings:
    starts = [index + 1 for index, word in enumerate(words) if LAUNCHER.search(word)]
    strays, flags = grouped(words[starts[-1] :] if starts else [])
    for word in strays:
        if isinstance(word, Unknown) and not report.skips(word.name):
            report.refuse(f"the launcher's arguments: {word.why}", word.name)
    values = {name.replace("-", "_"): own for name, own in flags}
    return Settings(values, report, "the launcher's --{}".format)


def _processes(flags: dict[str, list[str]], report: Report) -> int:
    count = "".join(flags.get("num_processes", []))
    if count.isdecimal():
        return max(1, int(count))
    if "multi_gpu" not in flags:
        return 1
    gpus = re.findall(r"\d+", " ".join(flags.get("gpu_ids", [])))
    if not gpus:
        report.note("kohya's warm-up depends on the number of GPUs; add --num_processes, or it counts as one.")
    return len(gpus) or 1


def read_launcher(words: Sequence[str], report: Report) -> Launch:
    """`words` are all that stands ahead of the script."""
    if variables := [word.partition("=")[0] for word in words if re.match(r"\w+=", word)]:
        report.note(f"Set {', '.join(variables)} for the new command too.")

    given = _launchers_flags(words, report)
    flags = {}
    for name, values in given.values.items():
        unknown = [value for value in values if isinstance(value, Unknown)]
        if name.startswith(IDLE_FLAGS):
            given.ignore([name], "the script's own settings count")
        elif name in ("num_processes", "num_machines") and values == ["1"]:
            given.ignore([name], "so here by default")
        elif unknown:
            given.refuse(name, unknown[0].why)
        elif not all(map(PLAIN_VALUE.fullmatch, values)):
            given.refuse(name, "its value has characters that a shell would act on")
        else:
            flags[name] = given.take(name)

    if "nproc_per_node" in flags:
        report.note("torchrun becomes `accelerate launch` on one machine; docs/distributed.md has the rest.")
        count = flags["nproc_per_node"]
        flags = {"num_processes": count} if "".join(count).isdecimal() else {"multi_gpu": []}
    arguments = [word for name, values in flags.items() for word in (f"--{name}", *values)]
    return Launch(arguments, _processes(flags, report))
