"""Examples from a folder: plain, with caption files, with metadata, or in kohya's layout."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ..console import say, warn
from ..errors import TrainingError
from ..files import read_text
from .examples import Example, Found, ImageFile, PairedImage, Request, choose_column, clean_captions, composed
from .metadata import METADATA_FILES, read_metadata

IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".bmp", ".gif"}
UNSUPPORTED_IMAGES = {".jxl", ".psd", ".svg", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"}
CAPTION_SUFFIXES = (".txt", ".caption")
LITTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")  # Not 2024_holiday, and not 01_first.


class Listing:
    """A folder's files by relative name, without hidden files and system litter."""

    def __init__(self, root: Path, excluded: Iterable[str] = ()) -> None:
        self.root = root
        self.files: dict[str, Path] = {}
        visited = {os.path.realpath(os.path.expanduser(folder)) for folder in excluded}

        def fail(error: OSError) -> None:
            raise error

        for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
            visited.add(os.path.realpath(folder))
            subfolders[:] = [
                name
                for name in sorted(subfolders)
                if name[0] != "." and name not in LITTER and os.path.realpath(Path(folder, name)) not in visited
            ]
            prefix = Path(folder).relative_to(root)
            self.files |= {_printable(prefix / n): Path(folder, n) for n in sorted(names) if n[0] != "."}
        self.images = [name for name in self.files if _suffix(name) in IMAGES | UNSUPPORTED_IMAGES]
        self.by_stem: dict[str, list[str]] = defaultdict(list)  # Keyed by the whole path without its suffix.
        for name in self.files:
            self.by_stem[_without_suffix(name)].append(name)
        self._by_lower_case = {name.lower(): name for name in self.files}

    def find(self, name: str) -> str | None:
        """In any letter case if need be, as on the system where the name may have been typed."""
        return name if name in self.files else self._by_lower_case.get(name.lower())

    def images_with_stem(self, stem: str) -> list[str]:
        return [name for name in self.by_stem.get(stem, []) if _suffix(name) in IMAGES]

    def sidecar_captions(self, name: str) -> tuple[str, ...]:
        candidates = (self.find(stem + suffix) for stem in (_without_suffix(name), name) for suffix in CAPTION_SUFFIXES)
        paths = [self.files[found] for found in dict.fromkeys(candidates) if found]
        captions = {clean_captions(read_text(path), str(path)) for path in paths} - {()}
        if len(captions) > 1:
            raise TrainingError(f"{paths[0]} and {paths[1].name} give different captions; keep one")
        return captions.pop() if captions else ()


def _printable(path: Path) -> str:
    """A ZIP file from Windows can leave names that are not UTF-8, which no page or log could hold."""
    return composed(os.fsencode(path.as_posix()).decode(errors="backslashreplace"))


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _without_suffix(name: str) -> str:
    return os.path.splitext(name)[0]


def existing_folder(location: str, what: str) -> Path:
    folder = Path(location).expanduser()
    if not folder.is_dir():
        raise TrainingError(f"{what} {location}: {'not a folder' if folder.exists() else 'no such folder'}")
    return folder


class PairedFolders:
    """Finds each example's paired images in their own folders, by stem."""

    def __init__(self, paired: Iterable[PairedImage]) -> None:
        self.listings = {
            spec.key: Listing(existing_folder(spec.folder, spec.folder_flag)) for spec in paired if spec.folder
        }

    def attach(self, found: Found) -> Found:
        """`found`, with its examples paired. Those that cannot be become problems."""
        paired, namesakes = Found(problems=found.problems), defaultdict(set)
        for example in found.examples:
            namesakes[example.stem].add(example.name)
        for example in found.examples:
            try:
                for key, listing in self.listings.items():
                    example.paired[key] = _pair_for(example, listing, namesakes[example.stem])
                paired.examples.append(example)
            except TrainingError as error:
                paired.problems.append(str(error))
        return paired


def _pair_for(example: Example, listing: Listing, namesakes: set[str]) -> ImageFile:
    """In the same subfolder, or else at the top, if no other example could claim that one."""
    label, stem = example.image.label, example.stem
    names = listing.images_with_stem(_without_suffix(example.name))
    if not names and (names := listing.images_with_stem(stem)) and len(namesakes) > 1:
        other = min(namesakes - {example.name})
        raise TrainingError(f"{label}: {names[0]} in {listing.root} could belong to {other}; use the same subfolders")
    if len(names) != 1:
        count = "several images" if names else "no image"
        raise TrainingError(f"{label}: {listing.root} has {count} with the stem {stem}")
    return ImageFile.at(listing.files[names[0]])


def read_folder(root: Path, request: Request) -> Found:
    splits = [name for name in ("test", "val", "valid", "validation") if (root / name).is_dir()]
    if splits and (root / "train").is_dir() and not any((root / name).exists() for name in METADATA_FILES):
        say(f"Reading the train split of {root}, not {' or '.join(splits)}.")
        root = root / "train"
    paired_folders = [spec.folder for spec in request.paired if spec.folder]
    listing = Listing(root, [*request.excluded_folders, *paired_folders])
    metadata = [name for name in listing.files if PurePosixPath(name).name.lower() in METADATA_FILES]
    return _read_with_metadata(listing, metadata, request) if metadata else _read_plain(listing, request)


def _read_plain(listing: Listing, request: Request) -> Found:
    found, paired = Found(), PairedFolders(request.paired)
    for spec in request.paired:
        if listing.images and not spec.folder:
            raise TrainingError(
                f"no {spec.key} images: pass {spec.folder_flag}, or give {listing.root} a metadata file "
                f"with a {spec.column}_file_name column"
            )
    matches = {name: KOHYA_FOLDER.fullmatch(name.split("/")[0]) if "/" in name else None for name in listing.images}
    if any(matches.values()):
        folders = sorted({match[0] for match in matches.values() if match})
        say(f"Reading {', '.join(folders)} as kohya folders: <repeats>_<caption>.")
    for name, kohya in matches.items():
        path = listing.files[name]
        try:
            if _suffix(name) in UNSUPPORTED_IMAGES:
                raise TrainingError(f"{path}: this file type is not supported; export it as PNG or JPEG")
            if (first := listing.images_with_stem(_without_suffix(name))[0]) != name:
                raise TrainingError(f"{path}: has the same stem as {first}; rename or remove one")
            captions = listing.sidecar_captions(name)
            if kohya and not captions and request.fallback_caption is None:
                captions = clean_captions(path.relative_to(listing.root).parts[0].partition("_")[2], str(path))
            example = Example(name, ImageFile.at(path), request.or_fallback(captions, str(path)))
            example.repeats = int(kohya[1]) if kohya else 1
            found.examples.append(example)
        except (TrainingError, OSError) as error:
            found.problems.append(str(error))
    return paired.attach(found)


def _file_column(column: str, columns: list[str], where: str) -> str:
    spellings = [f"{column}_file_name", column]
    wanted = ["file_name", *spellings] if column == "image" else spellings
    if column == "edited_image":
        wanted.append("file_name")
    return choose_column(wanted, columns, "its --*_column flag", where)


def _locate(listing: Listing, folder: str, value: Any, place: str) -> tuple[str, Path]:
    if not isinstance(value, str) or not value.strip():
        raise TrainingError(f"{place}: a file name is missing")
    name = Path(os.path.normpath(os.path.join(folder, composed(value.strip().replace("\\", "/"))))).as_posix()
    if listed := listing.find(name):
        return listed, listing.files[listed]
    if os.path.isfile(listing.root / name):
        return name, listing.root / name
    raise TrainingError(f"{place}: {value} does not exist")


def _read_with_metadata(listing: Listing, metadata: list[str], request: Request) -> Found:
    found, paired, mentioned = Found(), PairedFolders(request.paired), set()
    for file in metadata:
        folder, where = os.path.dirname(file), str(listing.files[file])
        if others := [other for other in metadata if other != file and os.path.dirname(other) == folder]:
            raise TrainingError(f"{where} and {others[0]} describe the same folder; keep one")
        rows, problems = read_metadata(listing.files[file], request.image_column)
        found.problems += problems
        if not rows:
            continue
        columns = list(dict.fromkeys(column for _, row in rows for column in row))
        image_column = _file_column(request.image_column, columns, where)
        has_sidecars = any(_suffix(name) in CAPTION_SUFFIXES for name in listing.files)
        caption_column = request.caption_column_in(columns, where, optional=has_sidecars)
        paired_columns = {
            spec.key: _file_column(spec.column, columns, where) for spec in request.paired if not spec.folder
        }
        file_columns = {image_column, *paired_columns.values(), *(c for c in columns if c.endswith("file_name"))}
        for place, row in rows:
            for column in file_columns:
                with suppress(TrainingError):  # Reported below if this run needs the file.
                    mentioned.add(_locate(listing, folder, row.get(column), place)[0])
            try:
                name, path = _locate(listing, folder, row.get(image_column), place)
                captions = clean_captions(row.get(caption_column or ""), place) or listing.sidecar_captions(name)
                extra = {key: value for key, value in row.items() if key not in file_columns and key != caption_column}
                example = Example(
                    name, ImageFile.at(path), request.or_fallback(captions, f"{place} ({name})"), columns=extra
                )
                for key, column in paired_columns.items():
                    example.paired[key] = ImageFile.at(_locate(listing, folder, row.get(column), place)[1])
                found.examples.append(example)
            except (TrainingError, OSError) as error:
                found.problems.append(str(error))
    unlisted = [name for name in listing.images if name not in mentioned]
    if unlisted:
        warn(f"{len(unlisted)} images are not in the metadata and are not trained on, such as {unlisted[0]}")
    return paired.attach(found)
