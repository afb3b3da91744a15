"""Examples from tables of file names and captions that lie among the images."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..console import say
from ..errors import TrainingError
from .archives import packed_archives, refuse_packed
from .caption_files import CaptionFiles
from .examples import (
    CAPTION_COLUMNS,
    CAPTION_FILES,
    Example,
    Found,
    LocalImage,
    Request,
    choose_column,
    plain_name,
)
from .layout import kohya_folder
from .listing import Listing, suffix_of, without_suffix
from .metadata import FILE_COLUMNS, METADATA_FILES, Rows, captions_in_cell, read_metadata
from .table_paths import TablePaths


def _file_column(column: str, columns: list[str], where: str, advice: str = "") -> str:
    spellings = [f"{column}_file_name", column]
    wanted = ["file_name", *spellings, *FILE_COLUMNS] if column == "image" else spellings
    if column == "edited_image":
        wanted.append("file_name")
    return choose_column(wanted, columns, "its --*_column flag", where, advice)


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(column for _, row in rows for column in row))


def _has_captions(table: Path, listing: Listing, request: Request) -> bool:
    """Whether the table has a column of captions, and names any of the folder's images, or they may be packed."""
    with suppress(TrainingError, OSError):
        rows, _ = read_metadata(table, request.image_column)
        columns = _columns(rows)
        image_column = _file_column(request.image_column, columns, str(table))
        wanted = [plain_name(request.caption_column)] if request.caption_column else CAPTION_COLUMNS
        if not any(column in columns for column in wanted):
            return False
        return TablePaths(listing, table, rows).finds_any(image_column) or bool(packed_archives(listing))
    return False


def _named_table(named: str, listing: Listing) -> Path:
    candidates = (Path(named).expanduser(), listing.root / named)
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        raise TrainingError(f"--metadata_file {named}: no such file, here or in {listing.root}")
    for name, other in listing.files.items():
        if os.path.basename(other) == path.name and path.samefile(other):
            listing.use(name)
    return path


def find_tables(listing: Listing, files: CaptionFiles, request: Request) -> list[Path]:
    """Find the tables to read: the one that is named; else imagefolder's; else any, if nothing else gives captions."""
    if request.metadata_file:
        return [_named_table(request.metadata_file, listing)]
    names = [name for name in listing.files if name.rpartition("/")[2].lower() in METADATA_FILES]
    if not names and not any(files.names_for(image) or kohya_folder(image) for image in listing.images):
        names = [
            name
            for name, path in listing.files.items()
            if "/" not in name
            and suffix_of(name) in (".json", ".jsonl", ".csv", ".tsv")
            and not listing.images_with_stem(without_suffix(name))
            and _has_captions(Path(path), listing, request)
        ]
        if len(names) == 1:
            say(f"Reading {names[0]} as the metadata file.")
    by_folder: dict[str, str] = {}
    for name in names:
        first = by_folder.setdefault(os.path.dirname(name), name)
        if first != name:
            raise TrainingError(
                f"{listing.files[first]} and {name} describe the same folder; choose one with --metadata_file"
            )
    return [Path(listing.use(name)) for name in names]


def read_tables(tables: Sequence[Path], listing: Listing, files: CaptionFiles, request: Request, found: Found) -> None:
    """Add an example to `found` for each row of the tables, or a problem if the row cannot be used."""
    found.has_table = True
    has_caption_files = any(files.names_for(image) for image in listing.images)
    overridden: list[str] = []
    for table in tables:
        rows, problems = read_metadata(table, request.image_column)
        found.problems += problems
        if not rows:
            continue
        columns = _columns(rows)
        where = str(table)
        image_column = _file_column(request.image_column, columns, where)
        caption_column = request.caption_column_in(columns, where, optional=has_caption_files)
        paired_columns = {
            spec.key: _file_column(spec.column, columns, where, spec.if_missing)
            for spec in request.paired
            if not spec.folder
        }
        file_columns = {column for column in columns if column.endswith("file_name")}
        file_columns |= {image_column, *paired_columns.values()}
        if caption_column is None:
            found.unread_columns += [column for column in columns if column not in file_columns]
        paths = TablePaths(listing, table, rows)
        for column in (image_column, *paired_columns.values()):
            if not paths.finds_any(column):
                refuse_packed(listing, f"none of the files in the column {column} of {table} exists")
        for place, row in rows:
            for column in file_columns:
                with suppress(TrainingError):  # Reported below if this run needs the file.
                    listing.use(paths.locate(row, column, place))
            try:
                name = paths.locate(row, image_column, place)
                captions = captions_in_cell(row.get(caption_column or ""), request.caption_lines, place)
                source = table.name
                if captions:
                    overridden += files.names_for(name)
                else:
                    request.check_has_no_other_caption(row, caption_column, place)
                    captions = files.read(name)
                    source = CAPTION_FILES
                extra = {key: value for key, value in row.items() if key not in file_columns and key != caption_column}
                captions, source = request.or_fallback(captions, source, f"{place} ({name})")
                example = Example(name, LocalImage(listing.use(name)), captions, source, columns=extra)
                for key, column in paired_columns.items():
                    paired_name = paths.locate(row, column, place)
                    example.paired[key] = LocalImage(listing.use(paired_name))
                found.examples.append(example)
            except (TrainingError, OSError) as error:
                found.problems.append(str(error))
    why = "not read, since the metadata's captions come first (to use them, move the metadata out of the folder)"
    listing.leave_out(list(dict.fromkeys(overridden)), "caption file", why)
