"""Examples from the `datasets` library: a Hub name or a local dataset."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import TrainingError, summary
from ..options.groups import CacheOptions, DatasetOptions
from .examples import Example, Found, ImageFile, Request, choose_column, clean_captions, composed
from .folders import read_folder
from .listing import Listing, existing_folder
from .pairs import PairedFolders


def _load(name: str, opts: DatasetOptions, cache: CacheOptions, where: str) -> Any:
    import datasets  # Slow to import, and most runs read a folder.

    folder = Path(name).expanduser()
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            splits = datasets.load_from_disk(folder)
        else:
            splits = datasets.load_dataset(
                str(folder) if folder.is_dir() else name,
                opts.dataset_config_name,
                data_dir=opts.train_data_dir if opts.dataset_name else None,
                cache_dir=cache.cache_dir,
                token=cache.hub_token,
            )
    except Exception as error:  # Its builders and the HTTP client raise many kinds.
        raise TrainingError(f"{where} cannot be loaded: {summary(error)}") from error
    if not isinstance(splits, Mapping):
        return splits
    if "train" not in splits:
        raise TrainingError(f"{where} has no train split, only: {', '.join(splits)}")
    return splits["train"]


def _cell_bytes(rows: Any, index: int, column: str, folder: Path) -> bytes:
    from datasets.utils.file_utils import xopen

    cell = rows[index][column][0].as_py()
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        raise TrainingError(f"column {column} holds no image")
    with xopen(str(folder / cell) if (folder / cell).is_file() else cell, "rb") as file:
        return file.read()


def has_tables(listing: Listing) -> bool:
    return any(file.endswith((".parquet", ".arrow")) and "metadata" not in file for file in listing.files)


def read_dataset(name: str, opts: DatasetOptions, cache: CacheOptions, request: Request) -> Found:
    folder = Path(name).expanduser()
    if folder.is_dir():
        listing = Listing(folder)
        if listing.images and not has_tables(listing) and not opts.dataset_config_name:
            return read_folder(existing_folder(str(folder / (opts.train_data_dir or "")), "the data folder"), request)
    elif name.startswith((".", "/", "~")):
        raise TrainingError(f"--dataset_name {name}: no such folder")

    where = f"--{'dataset_name' if opts.dataset_name else 'train_data_dir'} {name}"
    if request.metadata_file:
        raise TrainingError(f"--metadata_file is for a folder of image files, and {where} has its own table")
    dataset = _load(name, opts, cache, where)
    columns, rows = dataset.column_names, dataset.with_format("arrow")
    image_column = choose_column([request.image_column], columns, "--image_column", where)
    caption_column = request.caption_column_in(columns, where)
    paired_columns = {
        c.key: choose_column([c.column], columns, "its --*_column flag", where) for c in request.paired if not c.folder
    }
    plain_columns = [c for c in columns if type(dataset.features[c]).__name__ not in ("Image", "Audio", "Video")]
    plain_columns = [c for c in plain_columns if c != image_column and c not in paired_columns.values()]
    values = {column: dataset.data.column(column).to_pylist() for column in plain_columns}
    if caption_column and caption_column not in values:
        raise TrainingError(f"{where}: column {caption_column} holds images, not captions")
    label_names = getattr(dataset.features.get(caption_column), "names", None)
    has_paths = type(dataset.features[image_column]).__name__ == "Image"
    paths = (
        [p for c in dataset.data.column(image_column).chunks for p in c.field("path").to_pylist()] if has_paths else []
    )

    found, paired = Found(has_table=True), PairedFolders(request.paired)
    if caption_column is None:
        found.unread_columns = plain_columns
    source = f"the column {caption_column}"
    for index in range(len(dataset)):
        label, row = f"{name}, row {index}", {column: cells[index] for column, cells in values.items()}
        caption = row.pop(caption_column, None)
        try:
            captions = clean_captions(label_names[caption] if label_names and caption is not None else caption, label)
            if not captions:
                request.check_has_no_other_caption(row, caption_column, label)
            file_name = composed(Path(paths[index]).name) if paths and paths[index] else f"{index:09d}"
            image = ImageFile(label, partial(_cell_bytes, rows, index, image_column, folder))
            example = Example(file_name, image, *request.or_fallback(captions, source, label), columns=row)
            for key, column in paired_columns.items():
                example.paired[key] = ImageFile(f"{label}, {column}", partial(_cell_bytes, rows, index, column, folder))
            found.examples.append(example)
        except TrainingError as error:
            found.problems.append(str(error))
    paired.attach(found)
    return found
