"""The record of the files that a run has written. Only those are ever replaced, deleted or taken for its results.

Each line of `run_files.jsonl` is an `Entry`. Checkpoints are not in it, since each lists its own files and its run.
"""

import dataclasses
import errno
import json
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import xxhash

from ..console import say
from ..files import PARTIAL, read_text, remove, rename, stamp_of, write_text

RECORD_FILE = "run_files.jsonl"
CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
LOSSES_FILE = "private/losses.jsonl"
CARD_FILE = "README.md"
REPORT_FILE = "report.html"
CHOICE_FILE = "best.json"
BEST_FILE = "best_checkpoint.json"
SNAPSHOTS = "snapshots"

# A log grows, so its content does not identify it. A summary is kept up to date. The others belong to one step.
Kind = Literal["log", "summary", "image", "snapshot", "result", "card", "choice"]
UNKNOWN = "unknown"  # As a fingerprint: the file counts as the run's, but may have been edited, so it is never deleted.
FINGERPRINT_BYTES = 1 << 18


@dataclass(frozen=True)
class Entry:
    path: str  # Inside the folder, with forward slashes.
    run: str
    kind: Kind
    step: int
    fingerprint: str


def fingerprint(path: Path) -> str:
    """A hash of the file's size and its two ends. It survives copying, and is quick for a file of many gigabytes."""
    return _fingerprint(path.absolute(), stamp_of(path))


@lru_cache(maxsize=8192)
def _fingerprint(path: Path, stamp: tuple[int, int, int]) -> str:
    size = stamp[0]
    with path.open("rb") as file:
        start = file.read(FINGERPRINT_BYTES)
        file.seek(max(len(start), size - FINGERPRINT_BYTES))
        return xxhash.xxh3_64_hexdigest(start + file.read(), seed=size)


def _as_lines(entries: Iterable[Entry]) -> str:
    return "".join(json.dumps(dataclasses.asdict(entry)) + "\n" for entry in entries)


def write_entries(folder: Path, entries: Iterable[Entry]) -> None:
    write_text(folder / RECORD_FILE, _as_lines(entries))


def read_entries(folder: Path) -> list[Entry]:
    entries = []
    for line in (folder / RECORD_FILE).read_bytes().splitlines():
        with suppress(ValueError, TypeError):  # A full disk or a power cut may have cut a line short.
            entry = Entry(**json.loads(line))
            path = PureWindowsPath(entry.path)  # It reads both kinds of slash.
            if not path.anchor and ".." not in path.parts:
                entries.append(entry)
    return entries


class Record:
    """What a folder's entries say of the files that are there now."""

    def __init__(self, folder: Path, entries: Iterable[Entry] = ()) -> None:
        self.folder = folder
        # An entry is written before its file is moved into place, so after a crash an older one may be the true one.
        self._entries: dict[str, list[Entry]] = {}
        for entry in entries:
            self._entries.setdefault(entry.path, []).append(entry)

    def _matching(self, name: str) -> Entry | None:
        path = self.folder / name
        if name not in self._entries or not path.is_file():
            return None
        for entry in reversed(self._entries[name]):
            if entry.kind == "log" or entry.fingerprint in (UNKNOWN, fingerprint(path)):
                return entry
        return None

    def owns(self, name: str) -> bool:
        """Whether that file is as a run wrote it, so that nothing of the user's is lost with it."""
        entry = self._matching(name)
        return entry is not None and entry.fingerprint != UNKNOWN

    def files(self, kind: Kind) -> list[Entry]:
        """The recorded files of that kind, without those that have been changed or removed."""
        names = [name for name, entries in self._entries.items() if entries[-1].kind == kind]
        matches = [self._matching(name) for name in names]
        return [entry for entry in matches if entry]

    def all_files(self) -> list[Entry]:
        """Every recorded file that is still there, even if the user has changed it."""
        present = (name for name in self._entries if (self.folder / name).is_file())
        return [self._matching(name) or self._entries[name][-1] for name in present]

    def choice(self) -> dict[str, Any] | None:
        """Read best.json, if the run has scored its snapshots."""
        return json.loads(read_text(self.folder / CHOICE_FILE)) if self.files("choice") else None

    def snapshots(self) -> dict[int, Path]:
        """Find the snapshots by step, oldest first. Each is a file or a folder."""
        found = {}
        for entry in self.files("snapshot"):
            parts = entry.path.split("/")
            depth = 2 if parts[0] == SNAPSHOTS else 1
            found[entry.step] = self.folder.joinpath(*parts[:depth])
        return dict(sorted(found.items()))


def new_aside_folder(folder: Path) -> Path:
    return folder / f"superseded-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        rename(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # People link snapshots/ to ComfyUI's folder on another disk.
            raise
        shutil.move(path, target)


class RunFiles(Record):
    """The live run's record, through which it writes. Only the first process may use it."""

    def __init__(self, folder: Path, run_id: str, entries: Iterable[Entry] = ()) -> None:
        super().__init__(folder, entries)
        self.run_id = run_id
        self._aside = new_aside_folder(folder)
        self._is_behind = False  # The record on disk lacks entries.

    def _latest(self, name: str) -> Entry | None:
        return self._entries[name][-1] if name in self._entries else None

    def _add(self, entries: Sequence[Entry]) -> None:
        new = [entry for entry in entries if entry != self._latest(entry.path)]
        for entry in new:
            self._entries.setdefault(entry.path, []).append(entry)
        try:
            if self._is_behind or not (self.folder / RECORD_FILE).exists():
                write_entries(self.folder, (entry for versions in self._entries.values() for entry in versions))
            else:
                with (self.folder / RECORD_FILE).open("a", encoding="utf-8") as file:
                    file.write(_as_lines(new))
            self._is_behind = False
        except OSError:  # It must not cost the weights. A file without an entry is safe, as the user's are.
            self._is_behind = True

    def add_logs(self, paths: Iterable[Path]) -> None:
        self._add([Entry(path.relative_to(self.folder).as_posix(), self.run_id, "log", 0, "") for path in paths])

    def set_aside(self, names: Sequence[str], what: str) -> None:
        """Move them to a folder of their own. `what` begins the sentence that says so."""
        if not names:
            return
        if any((self._aside / name).exists() for name in names):
            self._aside = new_aside_folder(self.folder)
        for name in names:
            move(self.folder / name, self._aside / name)
        say(f"{what} now in {self._aside}.")

    def make_room(self, name: str) -> None:
        """Set aside what is under that name, unless it is as a run wrote it."""
        if (self.folder / name).exists() and not self.owns(name):
            self.set_aside([name], f"The run writes a new {name}. The one that you changed or put there is")

    def delete(self, name: str) -> None:
        if self.owns(name):
            remove(self.folder / name)

    @contextmanager
    def writing(self, kind: Kind, step: int = 0, inside: str = "") -> Iterator[Path]:
        """Yield a scratch folder. What is written there then moves into the output folder, or its folder `inside`."""
        scratch = self.folder / inside / f"{PARTIAL}{uuid.uuid4().hex[:12]}"
        try:
            yield scratch
            self._take_in(scratch, kind, step)
        finally:
            remove(scratch)

    def _take_in(self, scratch: Path, kind: Kind, step: int) -> None:
        entries = []
        for path in sorted(filter(Path.is_file, scratch.rglob("*"))):
            destination = scratch.parent / path.relative_to(scratch)
            name = destination.relative_to(self.folder).as_posix()
            entries.append(Entry(name, self.run_id, kind, step, fingerprint(path)))
        for entry in entries:
            self.make_room(entry.path)
        self._add(entries)
        if entries:
            self._move_in(scratch, scratch.parent)

    def _move_in(self, source: Path, target: Path) -> None:
        """Merge `source` into `target`. A new folder moves as a whole, so that it is never seen half filled."""
        if source.is_dir() and target.is_dir():
            for path in sorted(source.iterdir()):
                self._move_in(path, target / path.name)
            return
        if source.is_dir():
            self.make_room(target.relative_to(self.folder).as_posix())
        move(source, target)

    def write_text(self, name: str, text: str, kind: Kind = "summary", step: int = 0) -> None:
        with self.writing(kind, step) as scratch:
            write_text(scratch / name, text)
