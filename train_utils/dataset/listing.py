"""A folder's files, and an account of them: each is used, a known junk file, or named in a warning."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from ..console import counted, listed, warn
from ..errors import TrainingError
from .examples import composed

IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".bmp", ".gif"}
UNSUPPORTED_IMAGES = {".jxl", ".psd", ".svg", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"}
CAPTION_SUFFIXES = (".txt", ".caption")
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
SHARD_SUFFIXES = (".tar", ".tar.gz")
ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar")
JUNK = re.compile(  # Hidden files, what systems leave behind, and the caches of kohya and ai-toolkit.
    r"\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN|Thumbs\.db|desktop\.ini|.*Zone\.Identifier"
    r"|.*\.npz|metadata_cache\.json|_latent_cache|_t_e_cache",
    re.IGNORECASE | re.DOTALL,
)
MAX_DEPTH = 64


def suffix_of(name: str) -> str:
    return name[len(without_suffix(name)) :].lower()


def without_suffix(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if stem and "/" not in suffix else name


def stem_of(name: str) -> str:
    return without_suffix(name.rpartition("/")[2])


def _printable(path: str) -> str:
    """Escape bytes that are not UTF-8, which a ZIP file from Windows can leave and no page or log could hold."""
    return path if path.isascii() else composed(os.fsencode(path).decode(errors="backslashreplace"))


def existing_folder(location: str, what: str) -> Path:
    folder = Path(location).expanduser()
    if not folder.is_dir():
        problem = "not a folder" if folder.exists() else "no such folder"
        if folder.exists() and suffix_of(folder.name) in ARCHIVE_SUFFIXES:
            problem += "; unpack it, and give the folder that holds its files"
        raise TrainingError(f"{what} {location}: {problem}")
    return folder


def _walk(root: Path, excluded: Iterable[str | Path], excluded_real_paths: Container[str]) -> dict[str, str]:
    """Map each file's relative name to its path, as text: for a million files, Paths take longer than the walk."""
    files = {}
    visited = {os.path.realpath(os.path.expanduser(folder)) for folder in excluded}

    def fail(error: OSError) -> None:
        raise error

    def is_wanted(folder: Path) -> bool:
        real_path = os.path.realpath(folder)
        return not (JUNK.fullmatch(folder.name) or real_path in visited or real_path in excluded_real_paths)

    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        visited.add(os.path.realpath(folder))
        parts = Path(folder).relative_to(root).parts
        if len(parts) > MAX_DEPTH:
            raise TrainingError(f"{root / parts[0]} is more than {MAX_DEPTH} folders deep")
        subfolders[:] = [name for name in sorted(subfolders) if is_wanted(Path(folder, name))]
        name_prefix = "".join(f"{part}/" for part in parts)
        path_prefix = os.path.join(folder, "")
        for name in sorted(names):
            if not JUNK.fullmatch(name):
                files[_printable(name_prefix + name)] = path_prefix + name
    return files


class Listing:
    """A folder's files by relative name, without junk files and without the `excluded` folders.

    `excluded_real_paths` are more of those, resolved once by a caller that lists many folders.
    """

    def __init__(
        self, root: Path, excluded: Iterable[str | Path] = (), excluded_real_paths: Container[str] = ()
    ) -> None:
        self.root = root
        self.files = _walk(root, excluded, excluded_real_paths)
        suffixes = IMAGES | UNSUPPORTED_IMAGES
        self.images = [name for name in self.files if suffix_of(name) in suffixes]
        self._by_stem: dict[str, list[str]] = defaultdict(list)  # Keyed by the whole path without its suffix.
        for name in self.images:
            self._by_stem[without_suffix(name)].append(name)
        self._by_lower_case = {name.lower(): name for name in self.files}
        self._accounted_for: set[str] = set()
        self.unused: list[str] = []  # The paths that warnings have named.

    def find(self, name: str) -> str | None:
        """Find a file's name, in any letter case if need be, as on the system where it may have been typed."""
        return name if name in self.files else self._by_lower_case.get(name.lower())

    def images_with_stem(self, stem: str) -> list[str]:
        return [name for name in self._by_stem.get(stem, []) if suffix_of(name) in IMAGES]

    def use(self, name: str) -> str:
        """Mark a file as accounted for, and return its path. Call it also for a file that an error will name."""
        self._accounted_for.add(name)
        return self.files.get(name) or str(self.root / name)

    def leave_out(self, names: Sequence[str], noun: str, why: str) -> None:
        """Warn of those of `names` that are not accounted for yet, saying `why` they are left out."""
        names = [name for name in names if name not in self._accounted_for]
        if not names:
            return
        verb = "is" if len(names) == 1 else "are"
        warn(f"{counted(len(names), noun)} in {self.root} {verb} {why}: {listed(names)}")
        self._accounted_for.update(names)
        self.unused += [_printable((self.root / name).as_posix()) for name in names]

    def name_the_rest(self) -> None:
        """Warn of every file that is not accounted for, by kind."""
        rest = [name for name in self.files if name not in self._accounted_for]

        def having(suffixes: Sequence[str]) -> list[str]:
            return [name for name in rest if suffix_of(name) in suffixes]

        self.leave_out(having(CAPTION_SUFFIXES), "text file", "not read as the caption of any image")
        self.leave_out(having(TABLE_SUFFIXES), "table", "not read (--metadata_file reads captions from one)")
        shards = [name for name in rest if name.endswith(SHARD_SUFFIXES)]
        self.leave_out(shards, "tar file", "not read (as WebDataset shards, they need a folder without loose images)")
        self.leave_out(having(ARCHIVE_SUFFIXES), "archive", "not read (images count only once they are unpacked)")
        self.leave_out(rest, "file", "not used")
