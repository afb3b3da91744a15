"""Mistakes that show only beside the output folder, or in how a script uses its run."""

import sys
from pathlib import Path

from ..console import warn
from ..errors import TrainingError
from ..formats.checkpoint import Checkpoint
from ..options import TrainOptions, refuse_if
from ..options.parser import given_names, stored_values
from ..options.resuming import check_options_are_known
from ..options.specs import specs_of
from .record import CONFIG_FILE, Record
from .unrecorded_folders import config_in


def script_name(opts: TrainOptions) -> str | None:
    """The name of the file that defines these options, or None if there is none, as in a notebook."""
    file = getattr(sys.modules.get(type(opts).__module__), "__file__", None)
    return Path(file).name if file else None


def check_script_can_resume(opts: TrainOptions, resumed: Checkpoint) -> None:
    """Stop if this script lacks some of the run's options, and warn if it has another name: its loss may differ."""
    check_options_are_known(resumed.state["options"], specs_of(type(opts)), resumed.folder)
    before = resumed.state.get("script_name")
    now = script_name(opts)
    if before and now and before != now:
        warn(f"this run was trained by {before}, and {now} goes on with its own loss and model")


def check_config_edits_are_used(opts: TrainOptions, record: Record, resumed: Checkpoint) -> None:
    """Refuse to resume past an edit to the run's config.toml, since the options come from the checkpoint."""
    if record.owns(CONFIG_FILE) or resumed.folder.resolve().parent != record.folder.resolve():
        return
    in_use = stored_values(opts)
    stored = resumed.state["options"]
    specs = specs_of(type(opts))
    not_given = in_use.keys() - given_names(opts) - {"output_dir"}
    ignored = []
    for name, value in config_in(record.folder).items():
        if name not in not_given:
            continue
        meant = None if specs[name].is_unset_by(value) else value
        if meant not in (in_use[name], stored.get(name, in_use[name])):
            ignored.append(name)
    refuse_if(
        ignored,
        f"you have changed {', '.join(sorted(ignored))} in {record.folder / CONFIG_FILE}, which is not read unless "
        f"it is given. To use it, add --config {record.folder / CONFIG_FILE}; to go on as before, rename that file",
    )


def check_snapshots_are_written(opts: TrainOptions, has_snapshots: bool) -> None:
    flags = [f"--{name}" for name in ("snapshot_steps", "snapshot_epochs", "score") if getattr(opts, name)]
    if flags and not has_snapshots:
        raise TrainingError(
            f"{flags[0]} needs snapshots, which this script does not write; use `Outputs`, as the shipped scripts do",
            on_every_rank=True,
        )
