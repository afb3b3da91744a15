"""kohya's own `--config_file` and `--dataset_config`, which the Colab trainers and most front ends write too."""

import json
from pathlib import Path
from typing import Any

from ....errors import TrainingError
from ....files import read_text
from ....options.parser import read_toml
from ..recipe import FULL_SCRIPT, LORA_SCRIPT, Dataset, DatasetConfig, Recipe, Table, take_flags
from ..settings import Report, Settings

FRONT_END_KEYS = {
    "kohya's script ignores it; the GUI has turned it into other settings": ["epoch", "noise_offset_type"],
    "kohya's script ignores it, and reads lr_scheduler_num_cycles": ["lr_restart_cycles"],
    "only kohya's scripts for Stable Diffusion 1 and 2 read it": [
        "stop_text_encoder_training",
        "no_token_padding",
        "learning_rate_te",
    ],
}
NAME_A_COPY = "if you have it elsewhere, add {} FILE"  # Shared recipes name files by their authors' paths.
TRAIN_TYPES = {"sdxl-lora": LORA_SCRIPT, "sdxl-finetune": FULL_SCRIPT}  # Of the lora-scripts front end.


def read_table(path: Path, role: str) -> Table:
    """Read a TOML or JSON file. `role` says what it was given as."""
    if path.suffix.lower() != ".json":
        return read_toml(path, role)
    try:
        table = json.loads(read_text(path))
    except OSError as error:
        raise TrainingError(f"{role} {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(table, dict):
        raise TrainingError(f"{path} is not a recipe: it holds no object of settings")
    return table


def is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _dataset_config(table: Table, path: Path) -> DatasetConfig:
    general = table.get("general", {})
    datasets = table.get("datasets", [])
    has_datasets = isinstance(general, dict) and is_list_of_tables(datasets)
    if not (has_datasets and all(is_list_of_tables(dataset.get("subsets")) for dataset in datasets)):
        raise TrainingError(f"{path} needs at least one [[datasets]], and a [[datasets.subsets]] in each", exit_code=2)
    config = DatasetConfig(general, [])
    for dataset in datasets:
        settings = {name: value for name, value in dataset.items() if name != "subsets"}
        config.datasets.append(Dataset(settings, dataset["subsets"]))
    return config


def _outside_datasets(table: Table) -> Table:
    return {name: value for name, value in table.items() if name not in ("general", "datasets")}


def read_dataset_config(path: Path, report: Report) -> DatasetConfig:
    table = read_table(path, "--dataset_config")
    config = _dataset_config(table, path)
    others = Settings(_outside_datasets(table), report)
    for name in others.values:
        others.refuse(name, f"it lies outside [general] and [[datasets]] in {path}")
    return config


def _flattened(table: Table) -> Table:
    """As in kohya, a table's name means nothing. Front ends write what is not set as an empty text."""
    flat: Table = {}
    for name, value in table.items():
        flat |= value if isinstance(value, dict) else {name: value}
    return {name: value for name, value in flat.items() if value != ""}


def read_config(table: Table, path: Path, report: Report) -> Recipe:
    datasets = None
    if "datasets" in table:
        datasets = _dataset_config(table, path)
        table = _outside_datasets(table)
        if not table:
            raise TrainingError(
                f"{path} describes only datasets, so give it as --dataset_config, after kohya's script or the file "
                "with the other settings",
                exit_code=2,
            )

    stored = Settings(_flattened(table), report)
    for reason, names in FRONT_END_KEYS.items():
        stored.ignore(names, reason)
    if stored.is_given("sdxl") and not stored.switch("sdxl"):
        stored.refuse("sdxl", "it is off, so this recipe is for another model than SDXL")
    train_type = stored.text("model_train_type")
    if train_type and train_type not in TRAIN_TYPES:
        stored.refuse("model_train_type", f"{train_type} is not for SDXL")
    return Recipe(take_flags(stored), TRAIN_TYPES.get(train_type or ""), datasets)
