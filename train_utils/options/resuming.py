"""The options of the run that `--resume_from_checkpoint` continues, so that a changed default never alters it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..console import listed
from ..errors import TrainingError
from .specs import Spec, as_stored
from .trial import MODEL, POCKET

DATA_OPTIONS = ("train_data_dir", "dataset_name", "subsets")
ONLY_A_RUN_WRITES = {"model_config", "lr_power", "debug_loss", "tracker_project_name"}


@dataclass(frozen=True)
class EarlierRun:
    checkpoint: Path
    options: dict[str, Any]


def is_written_by_a_run(config: Mapping[str, Any]) -> bool:
    """A run writes every option that has a value, including a set that nobody would choose all together."""
    return config.keys() >= ONLY_A_RUN_WRITES


def with_usual_names(given: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Any]:
    """`given`, with the data also under its usual name if the script has another, as DreamBooth does."""
    usual = {specs[name].rules.instead_of: value for name, value in given.items() if name in specs}
    return {name: usual[name] for name in DATA_OPTIONS if name in usual} | dict(given)


def names_data(given: Mapping[str, Any], specs: Mapping[str, Spec]) -> bool:
    values = with_usual_names(given, specs)
    return any(values.get(name) for name in DATA_OPTIONS)


def with_former_values(stored: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Any]:
    """A run's stored options, and for each one that did not exist then, the value that does what the run did.

    An option whose default is None is left alone, since config.toml leaves out every such value.
    """
    former = {
        name: as_stored(spec.rules.formerly)
        for name, spec in specs.items()
        if spec.rules.formerly is not None and spec.default is not None
    }
    return former | dict(stored)


def check_options_are_known(stored: Mapping[str, Any], specs: Mapping[str, Spec], where: Path) -> None:
    """Refuse to go on without some of a run's options. Those that were off or unset are not missed."""
    if unknown := [f"--{name}" for name, value in stored.items() if value and name not in specs]:
        raise TrainingError(
            f"{where} is from a script with options that this one lacks: {listed(unknown)}. Resume with that script, "
            "or declare them in this one's Options",
            on_every_rank=True,
        )


def _candidates(wanted: str, output_dir: Path) -> list[Path]:
    """In the order in which a run tries them."""
    if wanted != "latest":
        return [path for path in (Path(wanted).expanduser(), output_dir / wanted) if path.exists()][:1]
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in output_dir.glob("checkpoint-*"))
    numbered = sorted((int(match[1]), path) for match, path in matches if match)
    return [path for _, path in reversed(numbered)]


def _first_readable(wanted: str, output_dir: str) -> EarlierRun | None:
    """What is wrong with a path or a checkpoint is for `Run` to say."""
    try:
        folders = _candidates(wanted, Path(output_dir).expanduser())
    except (OSError, ValueError, RuntimeError):
        return None
    for folder in folders:
        try:
            state = json.loads((folder / "state.json").read_bytes())
            if wanted != "latest" or folder.name == f"checkpoint-{state['step']}":
                return EarlierRun(folder, dict(state["options"]))
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return None


def _is_a_trial_in_the_way(earlier: EarlierRun, given: Mapping[str, Any], specs: Mapping[str, Spec]) -> bool:
    """A real run moves a trial's files aside, and starts from the beginning."""
    if given["resume_from_checkpoint"] != "latest" or earlier.options.get(MODEL) != POCKET:
        return False
    if MODEL not in given and names_data(given, specs):
        raise TrainingError(
            f"{earlier.checkpoint} is from a trial on the pocket model. To continue the trial, add --{MODEL} {POCKET}; "
            "to start the real run, leave out --resume_from_checkpoint",
            exit_code=2,
        )
    return given.get(MODEL, POCKET) != POCKET


def find_earlier_run(given: Mapping[str, Any], specs: Mapping[str, Spec], default_output_dir: str) -> EarlierRun | None:
    """None unless `given` resumes from a checkpoint that can be read."""
    if not (wanted := given.get("resume_from_checkpoint")):
        return None
    earlier = _first_readable(wanted, given.get("output_dir", default_output_dir))
    if earlier is None or _is_a_trial_in_the_way(earlier, given, specs):
        return None

    known = {name: value for name, value in earlier.options.items() if name in specs and specs[name].rules.stored}
    options = with_former_values(known, specs)
    # The folder may have moved, so the stored name is not used.
    folder = earlier.checkpoint.parent
    options["output_dir"] = str(folder) if (folder / "metrics.jsonl").exists() else default_output_dir
    return EarlierRun(earlier.checkpoint, options)
