"""Which file a table's cell names. Tables often leave out the folders above their files, or their suffixes."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from ..console import listed
from ..errors import TrainingError
from .examples import composed, plain_name
from .layout import in_mask_folder
from .listing import Listing, without_suffix
from .metadata import FILE_COLUMNS, Rows


def _written(cell: Any) -> str:
    return composed(cell.strip().replace("\\", "/")) if isinstance(cell, str) else ""


def _subject_of(column: str) -> str:
    """What a column's files are: `conditioning_image_file_name` has a conditioning_image."""
    return "image" if column in FILE_COLUMNS else column.removesuffix("_file_name")


class TablePaths:
    """Finds the files that the `rows` of one table name."""

    def __init__(self, listing: Listing, table: Path, rows: Rows) -> None:
        self._listing = listing
        self._table = table
        self._rows = rows
        self._other_columns_folders: dict[str, set[str]] = {}

    def locate(self, row: dict[str, Any], column: str, place: str) -> str:
        """The name in the listing of the file in this row and column."""
        written = _written(row.get(column))
        if not written:
            raise TrainingError(f"{place}: a file name is missing")
        if name := self._as_written(written):
            return name
        below = self._below(written)
        names = [name for name, folder in below.items() if folder not in self._folders_of_others(column)]
        if len(names) > 1:
            raise TrainingError(f"{place}: {row[column]} could be {listed(names)}; write its folder in the table too")
        if not names:
            raise TrainingError(f"{place}: {row[column]} does not exist")
        return names[0]

    def finds_any(self, column: str) -> bool:
        cells = filter(None, (_written(row.get(column)) for _, row in self._rows))
        return any(self._as_written(written) or self._below(written) for written in cells)

    def _as_written(self, written: str) -> str | None:
        """Look relative to the table and then to the data folder, with or without a suffix."""
        listing = self._listing
        if written in listing.files and self._table.parent == listing.root:
            return written
        paths = [os.path.join(folder, written) for folder in (self._table.parent, listing.root)]
        _, is_below, rest = written.rpartition(f"/{listing.root.absolute().name}/")
        if is_below and PureWindowsPath(written).anchor:  # The folder has moved, perhaps from another machine.
            paths.append(os.path.join(listing.root, rest))
        for path in paths:
            with suppress(ValueError):  # On another of Windows' drives, it stays absolute.
                path = os.path.relpath(path, listing.root)
            name = Path(path).as_posix()
            if in_listing := listing.find(name) or listing.find(composed(name)):
                return in_listing
            if os.path.isfile(listing.root / name):
                return name
            by_stem = listing.images_with_stem(name)  # kohya's tables leave out the suffix.
            if len(by_stem) == 1:
                return by_stem[0]
        return None

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        """The images that the table may mean, by their lower-case file names with and without the suffix."""
        root = self._listing.root
        # A table in a subfolder describes only that: train/ and test/ may number their images alike.
        parts = self._table.parent.relative_to(root).parts if self._table.is_relative_to(root) else ()
        own_folder = "" if ".." in parts else "".join(f"{part}/" for part in parts)
        images = defaultdict(list)
        for name in self._listing.images:
            if name.startswith(own_folder):
                file = name.rpartition("/")[2].lower()
                images[file].append(name)
                images[without_suffix(file)].append(name)
        return images

    def _below(self, written: str) -> dict[str, str]:
        """Find the images whose paths end as written. Returns the folder that was left out for each."""
        ending = written.removeprefix("./").lower()
        folders = {}
        for name in self._by_last_part.get(ending.rpartition("/")[2], ()):
            if name.lower().endswith(f"/{ending}") or without_suffix(name).lower().endswith(f"/{ending}"):
                folders[name] = name.rsplit("/", ending.count("/") + 1)[0]
        return folders

    def _folders_of_others(self, column: str) -> set[str]:
        """The folders whose files have this column's names but belong to another, as in images/ beside masks/.

        They are settled for the whole column, so that a mask never stands in for an image that is missing.
        """
        if column not in self._other_columns_folders:
            namesakes = (self._below(_written(row.get(column))) for _, row in self._rows)
            rivals = {folder for below in namesakes if len(below) > 1 for folder in below.values()}
            own = _own_folders(_subject_of(column), rivals)
            self._other_columns_folders[column] = rivals - own if own else set()
        return self._other_columns_folders[column]


def _own_folders(subject: str, folders: set[str]) -> set[str]:
    """Choose the folders that are named after a column's subject. Masks' folders go to a column of masks only."""
    names = {subject, f"{subject}s"}
    named = {folder for folder in folders if names.intersection(map(plain_name, folder.split("/")))}
    is_mask = any(in_mask_folder(f"{name}/") for name in names)
    return {folder for folder in named or folders if in_mask_folder(f"{folder}/") == is_mask} or named
