"""Examples from the `datasets` library: a Hub name, a local dataset or WebDataset shards."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow

from ..console import shell_command
from ..errors import TrainingError, summary
from ..files import hash_values, stamp_of
from ..options.data import DatasetOptions
from ..options.groups import CacheOptions
from .archives import how_to_unpack, packed_archives, refuse_packed
from .cache import Cache
from .examples import Example, Found, Request, choose_column, clean_captions, composed
from .folders import read_folder
from .listing import SHARD_SUFFIXES, Listing, existing_folder, suffix_of
from .shards import check_shards, shards_in

SHARD_CAPTIONS = ("txt", "json.caption", "json.text", "json.prompt")
SHARD_IMAGES = ("jpg", "jpeg", "png", "webp")


def _version_of(listing: Listing) -> str:
    """Hash the files' stamps. `datasets` goes by modification times, which a copy or an unpacked archive keeps."""
    images = set(listing.images)  # These are read from where they lie.
    files = [path for name, path in listing.files.items() if name not in images and os.path.exists(path)]
    return hash_values([stamp_of(path) for path in files])


def _shard_features(schema: pyarrow.Schema, patterns: list[str]) -> Any:
    """The columns' types: for text and JSON as `check_shards` found them, and otherwise as `datasets` would choose."""
    import datasets

    features = datasets.Features.from_arrow_schema(schema)
    unread = [field.name for field in schema if field.type == pyarrow.null()]
    images = [suffix for suffix in unread if suffix.rpartition(".")[2].lower() in SHARD_IMAGES]
    features.update(dict.fromkeys(images, datasets.Image()))
    if unread != images:
        inferred = datasets.load_dataset("webdataset", data_files=patterns, split="train", streaming=True).features
        features.update({suffix: inferred[suffix] for suffix in unread})
    features.update(dict.fromkeys(["__key__", "__url__"], datasets.Value("string")))
    return features


def _how_to_download(name: str) -> str:
    """A dataset with a loading script mostly has a table and archives, which need no script once they are here."""
    folder = name.rpartition("/")[2]
    command = shell_command(["hf", "download", name, "--repo-type", "dataset", "--local-dir", folder])
    return f"Download its files with `{command}`, and give --train_data_dir {folder} in place of --dataset_name"


def _has_text_table(listing: Listing) -> bool:
    """Whether a table at the folder's top may name its images."""
    names = (name for name in listing.files if "/" not in name and not name.startswith("dataset_info"))
    return any(suffix_of(name) in (".json", ".jsonl", ".csv", ".tsv") for name in names)


def _load(
    name: str, opts: DatasetOptions, cache: CacheOptions, where: str, listing: Listing | None
) -> tuple[Any, bool]:
    """Load the train split. Also returns whether it came from local shards."""
    import datasets  # Slow to import, and most runs read a folder.

    folder = Path(name).expanduser()
    subfolder = opts.train_data_dir if opts.dataset_name else None
    shards = shards_in(listing, subfolder or "") if listing else []
    schema = check_shards(shards, Cache(cache)) if shards else None
    settings: dict[str, Any] = {"cache_dir": cache.cache_dir}
    if listing:
        settings["description"] = _version_of(listing)  # Any setting is part of the key under which it keeps its copy.
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            splits = datasets.load_from_disk(folder)
        elif schema is not None:  # One by one, since the tables that often lie beside them would be read too.
            patterns = list(map(glob.escape, shards))
            if "rounded_fields" not in opts.tolerate:
                settings["features"] = _shard_features(schema, patterns)
            splits = datasets.load_dataset("webdataset", data_files=patterns, **settings)
        else:
            source = str(folder) if folder.is_dir() else name
            splits = datasets.load_dataset(
                source, opts.dataset_config_name, data_dir=subfolder, token=cache.hub_token, **settings
            )
    except Exception as error:  # Its builders and the HTTP client raise many kinds.
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        problem = f"{where} cannot be loaded: {summary(cause or error)}"
        if "scripts are no longer supported" in problem and not listing:
            problem += f". {_how_to_download(name)}"
        raise TrainingError(problem) from error
    if not isinstance(splits, Mapping):
        return splits, bool(shards)
    if "train" not in splits:
        raise TrainingError(f"{where} has no train split, only: {', '.join(splits)}")
    return splits["train"], bool(shards)


class _ImageColumn:
    """A column whose cells hold images' bytes, or their paths."""

    def __init__(self, dataset: Any, name: str, folder: Path) -> None:
        self.rows = dataset.with_format("arrow")
        self.name = name
        self.folder = folder
        self.chunks = dataset.data.column(name).chunks if _is_image(dataset, name) else []
        is_embedded = self.chunks and not any(chunk.field("bytes").null_count for chunk in self.chunks)
        tables = [(file["filename"], stamp_of(file["filename"])) for file in dataset.cache_files]
        self.stamp = hash_values(tables, name) if tables and is_embedded else None

    def paths(self) -> list[str | None]:
        return [path for chunk in self.chunks for path in chunk.field("path").to_pylist()]

    def read(self, index: int) -> bytes:
        from datasets.utils.file_utils import xopen

        cell = self.rows[index][self.name][0].as_py()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str):
            raise TrainingError(f"column {self.name} holds no image")
        local_file = self.folder / cell
        with xopen(str(local_file) if local_file.is_file() else cell, "rb") as file:
            return file.read()


@dataclass(slots=True)
class _Cell:
    label: str
    column: _ImageColumn
    index: int

    def read(self) -> bytes:
        return self.column.read(self.index)

    def stamp(self) -> object:
        return self.column.stamp and (self.column.stamp, self.index)


def _is_image(dataset: Any, column: str) -> bool:
    return type(dataset.features[column]).__name__ == "Image"


def has_tables(listing: Listing) -> bool:
    suffixes = (".parquet", ".arrow") if listing.images else (".parquet", ".arrow", *SHARD_SUFFIXES)
    return any(file.endswith(suffixes) and "metadata" not in file for file in listing.files)


def _for_shards(request: Request, dataset: Any) -> Request:
    """Choose the image and caption columns of a WebDataset, which names them after its files' suffixes."""
    columns = dataset.column_names
    paired = {spec.column for spec in request.paired}
    images = [column for column in columns if _is_image(dataset, column) and column not in paired]
    if request.image_column == "image" and len(images) == 1:
        request = replace(request, image_column=images[0])
    captions = []
    if request.default_caption_columns:
        captions = [column for column in SHARD_CAPTIONS if column in columns]
    return replace(request, default_caption_columns=tuple(captions[:1]))


def _plain_columns(dataset: Any, image_columns: list[str]) -> list[str]:
    """List the columns that hold values, such as text and numbers, and neither media nor WebDataset's bookkeeping."""
    columns = []
    for column in dataset.column_names:
        is_media = type(dataset.features[column]).__name__ in ("Image", "Audio", "Video")
        if not is_media and column not in (*image_columns, "__key__", "__url__"):
            columns.append(column)
    return columns


def _file_names(dataset: Any, images: _ImageColumn) -> list[str | None]:
    """List each row's file name, or None for a row without one. The list is empty if the column has no paths."""
    names = [composed(os.path.basename(path)) if path else path for path in images.paths()]
    if "__url__" not in dataset.column_names:
        return names
    # Names may repeat from shard to shard.
    urls = dataset.data.column("__url__").to_pylist()
    return [f"{os.path.basename(url)}/{name}" if name else name for url, name in zip(urls, names, strict=False)]


def read_dataset(
    name: str, opts: DatasetOptions, cache: CacheOptions, request: Request, listing: Listing | None = None
) -> Found:
    """Read the examples of a dataset on the Hub or in a folder. `listing` is that folder's, if it has been walked."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        listing = listing or Listing(folder, request.other_folders, request.subset_folders)
        if listing.images and not has_tables(listing) and not opts.dataset_config_name:
            if opts.train_data_dir:
                inner = existing_folder(str(folder / opts.train_data_dir), "the data folder")
                listing = Listing(inner, request.other_folders, request.subset_folders)
            return read_folder(listing, request)
        has_image_data = listing.images or has_tables(listing)
        if not has_image_data and _has_text_table(listing):  # `datasets` would read the table alone.
            refuse_packed(listing, f"{folder} holds no images")
    elif name.startswith((".", "/", "~")):
        raise TrainingError(f"--dataset_name {name}: no such folder")

    flag = "--dataset_name" if opts.dataset_name else "--train_data_dir"
    where = f"{flag} {name}"
    if request.metadata_file:
        raise TrainingError(f"--metadata_file is for a folder of image files, and {where} has its own table")
    try:
        dataset, has_shards = _load(name, opts, cache, where, listing)
        if "__key__" in dataset.column_names:
            dataset = dataset.flatten()
            request = _for_shards(request, dataset)
        return _read_rows(dataset, name, request, where, has_shards=has_shards)
    except TrainingError as error:
        if not (listing and _has_text_table(listing) and (archives := packed_archives(listing, SHARD_SUFFIXES))):
            raise
        doubt = "The tar files were read as WebDataset shards, but the table beside them may name their images"
        raise TrainingError(f"{error}. {doubt}. {how_to_unpack(archives)}") from error


def _read_rows(dataset: Any, name: str, request: Request, where: str, *, has_shards: bool) -> Found:
    columns = dataset.column_names
    image_column = choose_column([request.image_column], columns, "--image_column", where)
    caption_column = request.caption_column_in(columns, where)
    paired_columns = {
        spec.key: choose_column([spec.column], columns, "its --*_column flag", where, spec.if_missing)
        for spec in request.paired
        if not spec.folder
    }
    image_columns = [image_column, *paired_columns.values()]
    plain_columns = _plain_columns(dataset, image_columns)
    values = {column: dataset.data.column(column).to_pylist() for column in plain_columns}
    if caption_column and caption_column not in values:
        raise TrainingError(f"{where}: column {caption_column} holds images, not captions")
    label_names = getattr(dataset.features.get(caption_column), "names", None)
    folder = Path(name).expanduser()
    images = {column: _ImageColumn(dataset, column, folder) for column in image_columns}
    names = _file_names(dataset, images[image_column])

    found = Found(has_table=True)
    if caption_column is None:
        found.unread_columns = plain_columns
    source = f"the column {caption_column}"
    for index in range(len(dataset)):
        label = f"{name}/{names[index]}" if has_shards and names else f"{name}, row {index}"
        row = {column: cells[index] for column, cells in values.items()}
        caption = None if caption_column is None else row.pop(caption_column, None)
        try:
            if label_names and caption is not None:  # A ClassLabel column holds numbers that stand for names.
                caption = label_names[caption]
            captions = clean_captions(caption, label)
            if not captions:
                request.check_has_no_other_caption(row, caption_column, label)
            stored_name = names[index] if names else None
            file_name = stored_name or f"{index:09d}"
            image = _Cell(label, images[image_column], index)
            example = Example(file_name, image, *request.or_fallback(captions, source, label), columns=row)
            for key, column in paired_columns.items():
                example.paired[key] = _Cell(f"{label}, {column}", images[column], index)
            found.examples.append(example)
        except TrainingError as error:
            found.problems.append(str(error))
    return found
