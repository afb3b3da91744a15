"""Claiming an output folder: what is in a run's way is refused, set aside or, on request, deleted."""

import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..console import listed, say
from ..errors import TrainingError
from ..files import PARTIAL, remove
from ..formats.checkpoint import STATE_FILE, Checkpoint
from ..options.trial import POCKET
from .checkpoint_folders import can_be_deleted, checkpoints_in, is_in_our_format, mark_best, state_of
from .record import (
    BEST_FILE,
    CARD_FILE,
    CHOICE_FILE,
    CONFIG_FILE,
    LOSSES_FILE,
    METRICS_FILE,
    RECORD_FILE,
    REPORT_FILE,
    SNAPSHOTS,
    Entry,
    Record,
    RunFiles,
    move,
    new_aside_folder,
    read_entries,
    write_entries,
)
from .resume_point import ways_on
from .unrecorded_folders import config_in, infer_entries

EVERY_RUNS_FILES = (CARD_FILE, CONFIG_FILE, METRICS_FILE, REPORT_FILE, CHOICE_FILE, BEST_FILE)


def read_record(folder: Path) -> Record:
    has_record = (folder / RECORD_FILE).is_file()
    entries = read_entries(folder) if has_record else infer_entries(folder)
    return Record(folder, entries)


def is_run_folder(folder: Path) -> bool:
    return bool(config_in(folder)) and any((folder / name).is_file() for name in (RECORD_FILE, METRICS_FILE))


def run_folder_of(path: Path) -> Path | None:
    """Find the run's folder, given that folder, a file in it, or one of its checkpoints or snapshots."""
    folder = (path if path.is_dir() else path.parent).resolve()
    if is_run_folder(folder):
        return folder
    if (folder / STATE_FILE).exists() and is_run_folder(folder.parent):
        return folder.parent
    for candidate in (folder, *folder.parents[:2]):
        if candidate.name == SNAPSHOTS:
            return candidate.parent if is_run_folder(candidate.parent) else None
    return None


def holds_a_trial(folder: Path, model: str) -> bool:
    """Whether a real run finds a trial on the pocket model there. A trial is refused in a real run's folder."""
    earlier = config_in(folder).get("pretrained_model_name_or_path") if is_run_folder(folder) else None
    if earlier is None:
        return False
    was_trial = earlier == POCKET
    is_trial = model == POCKET
    if is_trial and not was_trial:
        raise TrainingError(f"{folder} holds a run on {earlier}; give the pocket model another --output_dir")
    return was_trial and not is_trial


def choose_run_id(folder: Path, resumed: Checkpoint | None) -> str:
    """Keep a run's id when it resumes in its folder. Elsewhere it is a branch, whose files are not the original's."""
    if resumed:
        states = [state_of(checkpoint) for checkpoint in checkpoints_in(folder).values()]
        runs_here = {state["run_id"] for state in states if state}
        runs_here |= {entry.run for entry in read_record(folder).all_files()}
        if resumed.state["run_id"] in runs_here:
            return resumed.state["run_id"]
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A run's claim to its output folder."""

    folder: Path
    run_id: str
    resumed: Checkpoint | None
    overwrite: bool
    replaces_trial: bool

    def _other_checkpoints(self) -> list[Path]:
        def is_this_runs(folder: Path) -> bool:
            if state := state_of(folder):
                return state["run_id"] == self.run_id
            return self.resumed is not None and is_in_our_format(folder)  # A damaged one.

        return [folder for folder in checkpoints_in(self.folder).values() if not is_this_runs(folder)]

    def _users_files(self, record: Record) -> list[str]:
        """List the user's files under names that every run writes. A run in its own folder makes room as it goes."""
        entries = record.all_files()
        if any(entry.run == self.run_id for entry in entries):
            return []
        recorded = {entry.path for entry in entries}
        return [name for name in EVERY_RUNS_FILES if (self.folder / name).exists() and name not in recorded]

    def check(self) -> None:
        """Refuse a folder that cannot be taken, without changing anything in it."""
        if self.overwrite:
            return
        others = self._other_checkpoints()
        if others and not (others[-1] / STATE_FILE).exists():
            raise TrainingError(f"{others[-1]} was written by another program. {ways_on(others[::-1])}")
        if others and not self.replaces_trial:
            raise TrainingError(
                f"{others[-1]} belongs to another run. Continue it with --resume_from_checkpoint latest, choose "
                "another --output_dir, or delete that run's files with --overwrite_output_dir"
            )
        if names := self._users_files(read_record(self.folder)):
            raise TrainingError(
                f"{self.folder / names[0]} would be replaced, and no run wrote it; choose another --output_dir, or "
                "pass --overwrite_output_dir to have it set aside"
            )

    def take(self) -> RunFiles:
        """Clear the folder, so that its record holds only this run's files, and none past the point of resuming."""
        self.check()  # Another run may have saved there while this one loaded.
        for path in [*self.folder.glob(f"{PARTIAL}*"), *(self.folder / SNAPSHOTS).glob(f"{PARTIAL}*")]:
            remove(path)
        record = read_record(self.folder)
        self._clear_other_runs(record)
        self._clear_later_steps(record)

        entries = [entry for entry in record.all_files() if entry.run == self.run_id]
        write_entries(self.folder, entries)
        files = RunFiles(self.folder, self.run_id, entries)
        mark_best(files, self.resumed.state["best"] if self.resumed else None)
        return files

    def _clear_other_runs(self, record: Record) -> None:
        users_files = self._users_files(record)
        checkpoints = self._other_checkpoints()
        entries = [entry for entry in record.all_files() if entry.run != self.run_id]
        if self.overwrite:
            for folder in filter(can_be_deleted, checkpoints):
                remove(folder)
        # A run that never finished a step has nothing worth keeping.
        is_empty = not checkpoints and all(entry.step == 0 for entry in entries) and not self._has_logged_steps()
        if is_empty or (self.overwrite and not self.resumed):
            self._delete([entry.path for entry in entries if record.owns(entry.path)])

        entries = [entry for entry in entries if (self.folder / entry.path).exists()]
        others = users_files + [folder.name for folder in checkpoints if folder.exists()]
        if entries or others:
            aside = self._set_aside(entries, others)
            is_a_run = any(entry.path == METRICS_FILE for entry in entries)
            if not is_a_run:
                names = others + [entry.path for entry in entries]
                what = f"What was in the way ({listed(names, 4)}) is"
            elif self.replaces_trial:
                what = "The trial on the pocket model is"
            else:
                what = "The earlier run is"
            say(f"{what} kept in {aside}.")

    def _has_logged_steps(self) -> bool:
        path = self.folder / METRICS_FILE
        return path.is_file() and path.stat().st_size > 0

    def _clear_later_steps(self, record: Record) -> None:
        step = self.resumed.step if self.resumed else 0
        entries = [entry for entry in record.all_files() if entry.run == self.run_id and entry.step > step]
        checkpoints = [folder.name for number, folder in checkpoints_in(self.folder).items() if number > step]
        if entries or checkpoints:
            context = [entry for entry in record.all_files() if entry.path in (CONFIG_FILE, METRICS_FILE, LOSSES_FILE)]
            aside = self._set_aside(entries, checkpoints, copied=context)
            say(f"What the run had written after step {step} is kept in {aside}.")

    def _set_aside(self, entries: list[Entry], others: list[str], copied: Sequence[Entry] = ()) -> Path:
        """Move files to a new folder, with their entries and config, so that it can be sampled as any run's."""
        aside = new_aside_folder(self.folder)
        aside.mkdir()
        if entries or copied:
            write_entries(aside, [*entries, *copied])
        for entry in copied:
            (aside / entry.path).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.folder / entry.path, aside / entry.path)
        names = [entry.path for entry in entries] + others
        for name in names:
            move(self.folder / name, aside / name)
        self._remove_empty_folders(names)
        return aside

    def _delete(self, names: list[str]) -> None:
        for name in names:
            remove(self.folder / name)
        self._remove_empty_folders(names)

    def _remove_empty_folders(self, names: list[str]) -> None:
        parents = {parent for name in names for parent in Path(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # It is not empty.
                (self.folder / parent).rmdir()
