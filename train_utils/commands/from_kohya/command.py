"""From a command as it was typed for kohya to its settings."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ...errors import TrainingError
from ...files import check_path
from ...options.kohya_flags import DEFAULTS, FLAGS, LISTS, SWITCHES
from ...options.parser import read_toml
from .header import settings_in_header
from .settings import Report, Settings

LORA_SCRIPT, FULL_SCRIPT = "sdxl_train_network.py", "sdxl_train.py"
DOCUMENTED = {"text_encoder_lr1", "text_encoder_lr2"}  # kohya's SDXL guide has them, though its script does not.
LINE_ENDS = ("\\", "^", "`")  # Of another shell than the one in use.
ONE_PROCESS_FLAGS = ("--num_cpu_threads_per_process", "--mixed_precision", "--dynamo_", "--quiet")


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    trains_adapter: bool
    launcher: list[str]  # The arguments of `accelerate launch` that still matter.
    processes: int


def _grouped(words: Sequence[str]) -> list[list[str]]:
    """Each flag with its values. Words ahead of the first flag make the first group."""
    groups: list[list[str]] = [[]]
    for word in words:
        if re.match(r"--\w[\w-]*(=|$)", word):
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return groups


def _suggestion(name: str) -> str:
    close = get_close_matches(name, FLAGS, 1, cutoff=0.85)
    return f" (did you mean {close[0]}?)" if close else ""


def _read_flags(words: Sequence[str], report: Report) -> dict[str, Any]:
    strays, *groups = _grouped(words)
    values: dict[str, Any] = {}
    for flag, *own in groups:
        meanings = (
            [flag[2:]] if flag[2:] in FLAGS | DOCUMENTED else [name for name in FLAGS if name.startswith(flag[2:])]
        )
        if len(meanings) != 1:
            report.problems.append(f"{flag}: kohya's SDXL scripts have no such flag{_suggestion(flag[2:])}")
        elif (name := meanings[0]) in LISTS:
            values[name] = own
        elif len(own) == (name not in SWITCHES):
            values[name] = own[0] if own else True
        else:
            wanted = "no value" if name in SWITCHES else "one value; put quotes around one that has spaces"
            report.problems.append(f"{flag}: takes {wanted}")
    if strays:
        report.problems.append(f"no flag takes {' '.join(strays)!r}")
    return values


def _refuse_preset(name: str) -> None:
    if name.lower().endswith(".json"):
        raise TrainingError(f"{name} is a preset of the GUI; its `Print training command` button gives the TOML file")


def _read_config_file(name: str, report: Report) -> dict[str, Any]:
    """As kohya: tables are flattened, and unknown keys pass."""
    _refuse_preset(name)
    table = read_toml(
        check_path("--config_file", name if name.lower().endswith(".toml") else f"{name}.toml"), "--config_file"
    )
    if "datasets" in table:
        raise TrainingError(f"{name} describes datasets, so give it as --dataset_config", exit_code=2)
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= value if isinstance(value, dict) else {key: value}
    if unknown := [key + _suggestion(key) for key in flat if key not in FLAGS]:
        report.no_effect["kohya's script ignores these keys too"] += unknown
    return {key: value for key, value in flat.items() if key in FLAGS and value != ""}


def _read_launcher(words: Sequence[str], report: Report) -> tuple[list[str], int]:
    start, *groups = _grouped(words)
    by_flag: Mapping[str, list[str]] = {flag: own for flag, *own in groups}
    if variables := [word.partition("=")[0] for word in start if re.match(r"\w+=", word)]:
        report.notes.append(f"Set {', '.join(variables)} for the new command too.")
    if own_count := by_flag.get("--nproc_per_node") or by_flag.get("--nproc-per-node"):  # torchrun's.
        report.notes.append("torchrun becomes `accelerate launch` on one machine; docs/distributed.md has the rest.")
        by_flag = {"--num_processes": own_count} if "".join(own_count).isdecimal() else {"--multi_gpu": []}
    gpus = re.findall(r"\d+", " ".join(by_flag.get("--gpu_ids", ()))) if "--multi_gpu" in by_flag else []
    count = "".join(by_flag.get("--num_processes", str(len(gpus) or 1)))
    if "--multi_gpu" in by_flag and not (gpus or "--num_processes" in by_flag):
        report.notes.append("kohya's warm-up depends on the number of GPUs; add --num_processes, or it counts as one.")
    processes = int(count) if count.isdecimal() else 1
    idle = (*ONE_PROCESS_FLAGS, *["--num_processes", "--num_machines"] * (count == "1"))
    if dropped := [flag for flag in by_flag if flag.startswith(idle)]:
        report.no_effect["the launcher's; the script's own settings count"] += dropped
    return [word for flag, own in by_flag.items() if flag not in dropped for word in (flag, *own)], max(1, processes)


def read_recipe(words: Sequence[str], report: Report) -> Recipe:
    if len(words) == 1 and re.search(r"\.py\b.*--", words[0], re.DOTALL):  # The whole command in one pair of quotes.
        lexer = shlex.shlex(words[0], posix=True)
        lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # Backslashes are Windows' paths.
        try:
            words = list(lexer)
        except ValueError as error:
            raise TrainingError(f"the quoted command cannot be read: {error}", exit_code=2) from error
    words = [word for word in words if word not in LINE_ENDS]
    start = next((index for index, word in enumerate(words) if word.lower().endswith(".py")), None)
    if words and words[0].lower().endswith(".safetensors"):
        start, script, stored = 0, LORA_SCRIPT, settings_in_header(Path(words[0]).expanduser(), report)
    elif start is None:
        if words:
            _refuse_preset(words[0])
        raise TrainingError(
            f"name kohya's script ahead of its flags, as in `{LORA_SCRIPT} --config_file FILE.toml`, or give a LoRA's "
            ".safetensors file",
            exit_code=2,
        )
    else:
        script, stored = re.split(r"[\\/]", words[start])[-1], {}
    if script not in (LORA_SCRIPT, FULL_SCRIPT):
        raise TrainingError(f"{script} is not translated; {LORA_SCRIPT} and {FULL_SCRIPT} are", exit_code=2)
    flags = _read_flags(words[start + 1 :], report)
    if name := flags.pop("config_file", None):
        stored |= _read_config_file(name, report)
    settings = Settings(stored | flags, report, defaults=DEFAULTS)
    return Recipe(settings, script == LORA_SCRIPT, *_read_launcher(words[:start], report))
