"""imagefolder's metadata.jsonl, .csv and .parquet, as rows."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ..errors import TrainingError, summary
from ..files import read_text
from .examples import plain_name

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

Rows = list[tuple[str, dict[str, Any]]]  # Each with its place in the file, for messages.


def read_metadata(path: Path, image_column: str) -> tuple[Rows, list[str]]:
    """The rows, with plain column names, and a problem for each row that cannot be read."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        rows, problems = _read_csv(path, image_column)
    else:
        rows, problems = _read_jsonl(path) if suffix == ".jsonl" else _read_parquet(path)
    return [(place, {plain_name(key): value for key, value in row.items()}) for place, row in rows], problems


def _read_parquet(path: Path) -> tuple[Rows, list[str]]:
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise TrainingError(f"{path} is not a readable Parquet file: {summary(error)}") from error
    return [(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)], []


def _read_jsonl(path: Path) -> tuple[Rows, list[str]]:
    rows, problems = [], []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            problems.append(f"{place}: not valid JSON ({error.msg}); each line must be one object")
            continue
        if isinstance(row, dict):
            rows.append((place, row))
        else:
            problems.append(f"{place}: each line must be one JSON object")
    return rows, problems


def _find_header(lines: list[str], path: Path, image_column: str) -> tuple[int, str]:
    """The header is the first row that names a file column. The separator is the one that makes it so."""
    for index, line in enumerate(lines[:50]):
        splits = {
            separator: next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for separator in ",;\t|"
        }
        separator = max(splits, key=lambda candidate: len(splits[candidate]))
        names = [plain_name(cell) for cell in splits[separator]]
        if any(name in ("file_name", plain_name(image_column)) or name.endswith("_file_name") for name in names):
            return index, separator
    raise TrainingError(f"{path} has no header row with a file_name column")


def _read_csv(path: Path, image_column: str) -> tuple[Rows, list[str]]:
    lines = list(io.StringIO(read_text(path)))
    rows, problems, number = [], [], 1
    try:
        start, separator = _find_header(lines, path, image_column)
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        header = [plain_name(name) for name in next(reader)]
        for name in {name for name in header if name and header.count(name) > 1}:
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
                row = {name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name}
                rows.append((f"{path}, line {number}", row))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise TrainingError(f"{path}, line {number}: not valid CSV ({error}); check the quotes") from error
    return rows, problems
