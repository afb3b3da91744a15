"""A metadata file as rows: JSON Lines, JSON, CSV or Parquet."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ..errors import TrainingError, summary
from ..files import read_text
from .examples import CAPTION_COLUMNS, clean_captions, plain_name

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
FILE_COLUMNS = ("file_name", "filename", "file", "image_path")

Rows = list[tuple[str, dict[str, Any]]]  # Each with its place in the file, for messages.


def read_metadata(path: Path, image_column: str) -> tuple[Rows, list[str]]:
    """Read the rows, with plain column names. Also returns a problem for each row that cannot be read."""
    suffix = path.suffix.lower()
    readers = {".jsonl": _read_jsonl, ".json": _read_json, ".parquet": _read_parquet}
    if suffix in (".csv", ".tsv"):
        rows, problems = _read_csv(path, image_column)
    elif suffix in readers:
        rows, problems = readers[suffix](path)
    else:
        raise TrainingError(f"{path}: a metadata file is .jsonl, .json, .csv, .tsv or .parquet")
    return [(place, _with_plain_names(row)) for place, row in rows], problems


def _with_plain_names(row: dict[str, Any]) -> dict[str, Any]:
    return {plain_name(column): value for column, value in row.items()}


def _read_parquet(path: Path) -> tuple[Rows, list[str]]:
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise TrainingError(f"{path} is not a readable Parquet file: {summary(error)}") from error
    return [(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)], []


def _read_jsonl(path: Path) -> tuple[Rows, list[str]]:
    rows = []
    problems = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            problems.append(f"{place}: not valid JSON ({getattr(error, 'msg', error)}); each line must be one object")
            continue
        if isinstance(row, dict):
            is_kohyas = "image_path" in row  # In other tables, tags are a column of their own.
            rows.append((place, _with_tags_in_caption(row) if is_kohyas else row))
        else:
            problems.append(f"{place}: each line must be one JSON object")
    return rows, problems


class TaggedCaption(str):
    """kohya's tables have a `caption` and `tags`, and it trains on both."""

    tags_on_each_line: str  # For when each line is a caption of its own.


def _with_tags_in_caption(row: dict[str, Any]) -> dict[str, Any]:
    caption = row.get("caption") or ""
    tags = row.get("tags")
    has_other_caption = any(column in row for column in CAPTION_COLUMNS if column != "caption")
    if has_other_caption or not (isinstance(caption, str) and isinstance(tags, str)):
        return row
    tagged = TaggedCaption(_joined(caption, tags))
    tags = tags.replace("\n", ", ")
    lines = [_joined(line, tags) for line in caption.split("\n") if line.strip()]
    tagged.tags_on_each_line = "\n".join(lines) or tags
    return row | {"caption": tagged}


def _joined(caption: str, tags: str) -> str:
    return ", ".join(part for part in (caption, tags) if part)


def _row_for(name: str, value: Any) -> dict[str, Any]:
    """Make a row from an entry of an object keyed by file name."""
    if not isinstance(value, dict):
        return {"file_name": name, "text": value}
    return _with_tags_in_caption({"file_name": name, **value})


def captions_in_cell(value: Any, caption_lines: str | None, place: str) -> tuple[str, ...]:
    """Read a cell's captions. One of several lines is read as `--caption_lines` says, like a caption file."""
    if isinstance(value, TaggedCaption) and caption_lines == "random":
        value = value.tags_on_each_line
    if not isinstance(value, str) or caption_lines not in ("first", "random"):
        return clean_captions(value, place)
    lines = clean_captions(value.split("\n"), place)
    return lines[:1] if caption_lines == "first" else lines


def _read_json(path: Path) -> tuple[Rows, list[str]]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"{path} is not valid JSON ({error}); with one object a line, name it .jsonl") from error
    if isinstance(content, dict):
        return [(f"{path}, entry {name}", _row_for(name, value)) for name, value in content.items()], []
    if not isinstance(content, list) or not all(isinstance(row, dict) for row in content):
        raise TrainingError(f"{path} must hold a list of objects, or one object whose keys are file names")
    return [(f"{path}, entry {number}", row) for number, row in enumerate(content, 1)], []


def _cells_of(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: list[str], path: Path, image_column: str) -> tuple[int, str]:
    """Find the first line that names a file column. Returns its index, and the separator that gives it most cells."""
    file_columns = (*FILE_COLUMNS, plain_name(image_column))
    for index, line in enumerate(lines[:50]):
        splits = {separator: _cells_of(line, separator) for separator in ",;\t|"}
        separator = max(splits, key=lambda candidate: len(splits[candidate]))
        names = [plain_name(cell) for cell in splits[separator]]
        if any(name in file_columns or name.endswith("_file_name") for name in names):
            return index, separator
    raise TrainingError(f"{path} has no header row with a file_name column; --image_column names another")


def _read_csv(path: Path, image_column: str) -> tuple[Rows, list[str]]:
    lines = list(io.StringIO(read_text(path)))
    rows = []
    problems = []
    number = 1  # Of the line on which the next row starts.
    try:
        start, separator = _find_header(lines, path, image_column)
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        header = [plain_name(name) for name in next(reader)]
        for name in header:
            if name and header.count(name) > 1:
                raise TrainingError(f"{path} has two columns named {name}")
        while header and not header[-1]:
            header.pop()
        number = start + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                problems.append(
                    f"{path}, line {number}: more cells than columns; put quotes around text with {separator!r}"
                )
            elif any(cell.strip() for cell in cells):
                padded = cells + [""] * len(header)
                row = {name: cell for name, cell in zip(header, padded, strict=False) if name}
                rows.append((f"{path}, line {number}", row))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise TrainingError(f"{path}, line {number}: not valid CSV ({error}); check the quotes") from error
    return rows, problems
