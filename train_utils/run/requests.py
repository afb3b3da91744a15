"""Steering a run from outside: a file of a certain name in its output folder asks for something."""

import os
import re
from contextlib import suppress
from pathlib import Path

from .. import ranks
from ..console import say

SAMPLE_NOW = "sample-now"
SNAPSHOT_NOW = "snapshot-now"
FINISH_NOW = "finish-now"
REQUESTS = (SAMPLE_NOW, SNAPSHOT_NOW, FINISH_NOW)


def _request_in(file_name: str) -> str | None:
    """Explorer and Notepad add `.txt` to a name without showing it, also where it was typed."""
    name = re.sub("[ _]", "-", file_name.lower().replace(".txt", ""))
    return name if name in REQUESTS else None


class Requests:
    """Looks for the files once in each step, and deletes them. Files, unlike signals, work on any system."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._step = -1
        self._of_step: frozenset[str] = frozenset()
        # With their times, so that a file that cannot be deleted counts once, and again when it is saved again.
        self._seen = set(self._files())
        for path, _ in sorted(self._seen):  # One that came too late for the last run must not end this one.
            say(f"{path} is older than this run, so it is ignored. Make it again once training has begun.")

    def _files(self) -> list[tuple[Path, int]]:
        files = []
        with suppress(OSError), os.scandir(self._folder) as entries:  # Looking must never end a run.
            for entry in entries:
                if _request_in(entry.name):
                    files.append((Path(entry.path), entry.stat().st_mtime_ns))
        return files

    def _take(self) -> frozenset[str]:
        files = self._files()
        new = [path for path, written_at in files if (path, written_at) not in self._seen]
        self._seen = set()
        for path, written_at in files:
            try:
                path.unlink()
            except OSError:
                self._seen.add((path, written_at))
        return frozenset(str(_request_in(path.name)) for path in new)

    def by(self, step: int) -> frozenset[str]:
        """What was asked when this was first called in `step`, so that all callers and ranks get one answer."""
        if self._step != step:
            self._step = step
            self._of_step = ranks.from_main(self._take)
            for request in sorted(self._of_step):
                say(f"Found {request} after step {step}.")
        return self._of_step
