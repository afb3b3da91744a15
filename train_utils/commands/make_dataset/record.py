"""What the command has written, so that it can go on where it stopped and tell its own files from the user's."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ...dataset.decoding import content_hash
from ...errors import TrainingError, summary
from ...files import atomic, hash_file, read_text, remove, write_text

OWN_FOLDER = ".make_dataset"  # Hidden, so trainers pass over it.
RECORD = "record.json"

Part = Literal["image", "caption", "mask"]


@dataclass
class Written:
    """A file as the command wrote it."""

    digest: str  # Of its bytes. A file with another one has been edited.
    recipe: str  # A hash of all that it was made from.
    note: str = ""  # A flaw to mention for as long as the file stays so.


@dataclass
class Entry:
    """One photo's place in the dataset."""

    source: str  # The photo's name within the photos' folder.
    source_digest: str
    stem: str
    suffix: str
    written: dict[Part, Written] = field(default_factory=dict)
    pending: dict[Part, Written] = field(default_factory=dict)  # About to be written.


class Record:
    """The entries of a dataset. Every file goes through `write` or `discard`, which leave the user's alone."""

    def __init__(self, folder: Path, masks_folder: Path) -> None:
        self.folder = folder
        self.masks_folder = masks_folder
        self.file = folder / OWN_FOLDER / RECORD
        self.entries = self._read() if self.file.exists() else []
        for entry in self.entries:
            self._settle(entry)

    def _read(self) -> list[Entry]:
        try:
            entries = [Entry(**values) for values in json.loads(read_text(self.file))]
            for entry in entries:
                for files in (entry.written, entry.pending):
                    files.update({part: Written(**values) for part, values in files.items()})  # type: ignore[arg-type]
                name = entry.stem + entry.suffix
                if Path(name).name != name:
                    raise ValueError(f"{name} lies in another folder")
        except (ValueError, TypeError, AttributeError) as error:
            raise TrainingError(
                f"{self.file} is damaged ({summary(error)}), so your edits cannot be told from the rest. "
                "The dataset still trains; to make it again, choose another --output_dir"
            ) from error
        return entries

    def _settle(self, entry: Entry) -> None:
        """Count a pending file as written if it has reached the disk."""
        for part, written in entry.pending.items():
            if self._digest(entry, part) == written.digest:
                entry.written[part] = written
        entry.pending.clear()

    def save(self) -> None:
        write_text(self.file, json.dumps(self.entries, default=vars))

    def path(self, entry: Entry, part: Part) -> Path:
        if part == "mask":
            return self.masks_folder / f"{entry.stem}.png"
        return self.folder / (entry.stem + (entry.suffix if part == "image" else ".txt"))

    def _digest(self, entry: Entry, part: Part) -> str | None:
        path = self.path(entry, part)
        return hash_file(path) if path.exists() else None

    def unedited(self, entry: Entry, part: Part) -> Written | None:
        """The file's record, if it is still as the command wrote it."""
        written = entry.written.get(part)
        return written if written and written.digest == self._digest(entry, part) else None

    def is_users(self, entry: Entry, part: Part) -> bool:
        """Whether the user has written or edited the file."""
        return self.path(entry, part).exists() and not self.unedited(entry, part)

    def is_due(self, entry: Entry, part: Part, recipe: str) -> bool:
        """Whether the file is missing, or is the command's own and was made from something else."""
        if written := self.unedited(entry, part):
            return written.recipe != recipe
        return not self.path(entry, part).exists()

    def write(self, entry: Entry, part: Part, content: bytes, recipe: str, note: str = "") -> None:
        if self.is_users(entry, part):  # They may have edited it while the model was at work.
            return
        # Announced first: after a crash between the file and its record, it would pass for the user's.
        entry.pending[part] = Written(content_hash(content), recipe, note)
        self.save()
        with atomic(self.path(entry, part)) as scratch:
            scratch.write_bytes(content)
        self._settle(entry)
        self.save()

    def discard(self, entry: Entry, part: Part) -> None:
        if self.unedited(entry, part):
            remove(self.path(entry, part))
