"""Letting the flags after a recipe's file have their way, also where kohya would prefer another of its settings."""

import os

from ....errors import TrainingError
from ....files import check_path
from ..recipe import DatasetConfig, Recipe, Table
from ..settings import Report
from .kohya_files import read_dataset_config

BESIDE_THE_IMAGES = ("in_json", "reg_data_dir")


def _first_subset_as_flags(config: DatasetConfig) -> Table:
    """For other images than the recipe's: what it says about crops, captions and repeats."""
    dataset = config.datasets[0]
    subset = next((subset for subset in dataset.subsets if not subset.get("is_reg")), dataset.subsets[0])
    values = config.general | dataset.settings | subset
    for name in ("image_dir", "metadata_file", "is_reg"):
        values.pop(name, None)
    if "batch_size" in values:
        values["train_batch_size"] = values.pop("batch_size")
    return values


def override_subsets(flags: Table, recipe: Recipe, report: Report) -> None:
    """Let flags override the recipe's own subsets too."""
    if recipe.datasets is None:
        return
    if "dataset_config" in flags:
        report.note("--dataset_config takes the place of the recipe's own subsets.")
        recipe.datasets = None
    elif "train_data_dir" in flags:
        report.note("--train_data_dir takes the place of the recipe's own subsets, with the settings of the first.")
        recipe.values |= _first_subset_as_flags(recipe.datasets)
        recipe.datasets = None
    else:
        tables = [recipe.datasets.general]
        for dataset in recipe.datasets.datasets:
            tables += [dataset.settings, *dataset.subsets]
        for table in tables:
            for name in flags:
                table.pop("batch_size" if name == "train_batch_size" else name, None)


def _displace(asked: str, name: str, recipe: Recipe, report: Report) -> None:
    if recipe.values.pop(name, None):
        report.note(f"--{asked} takes the place of the recipe's {name}.")


def _replace_dataset_config(flags: Table, recipe: Recipe, report: Report) -> None:
    """The resolution, the buckets and the captions' suffix are often stated only there."""
    name = str(recipe.values["dataset_config"])
    _displace("train_data_dir", "dataset_config", recipe, report)
    for unused in set(BESIDE_THE_IMAGES) - flags.keys():  # kohya does not read them beside a dataset config.
        recipe.values.pop(unused, None)
    if report.skips("dataset_config"):
        return
    try:
        tables = read_dataset_config(check_path("--dataset_config", name), report)
    except TrainingError:
        report.note(f"{name} cannot be read here, so what it says about sizes, captions and repeats is missing.")
        return
    report.note(f"The images get the settings of the first subset in {name}.")
    settings = {key: value for key, value in _first_subset_as_flags(tables).items() if key not in flags}
    recipe.values |= settings
    recipe.typed -= settings.keys()


def _leave_out_absent_companions(flags: Table, recipe: Recipe, report: Report) -> None:
    """They belong to the author's images, and the run would stop for want of them."""
    for name in BESIDE_THE_IMAGES:
        path = recipe.values.get(name)
        if not path or name in flags or os.path.exists(os.path.expanduser(str(path))):
            continue
        del recipe.values[name]
        report.note(f"The recipe's {name}, {path}, is not here, so it is left out. If you have one, add --{name}.")
        if name == "in_json" and "dataset_repeats" in recipe.values:
            recipe.values["num_repeats"] = recipe.values.pop("dataset_repeats")


def override_rivals(flags: Table, recipe: Recipe, report: Report) -> None:
    """`recipe` is whole, and has the flags' values already."""

    def has_rival(asked: str, rival: str) -> bool:
        return asked in flags and rival not in flags and bool(recipe.values.get(rival))

    if has_rival("max_train_steps", "max_train_epochs"):
        _displace("max_train_steps", "max_train_epochs", recipe, report)
    if has_rival("lr_scheduler", "lr_scheduler_type"):
        _displace("lr_scheduler", "lr_scheduler_type", recipe, report)
        if has_rival("lr_scheduler", "lr_scheduler_args"):
            _displace("lr_scheduler", "lr_scheduler_args", recipe, report)
    if has_rival("train_data_dir", "dataset_config"):
        _replace_dataset_config(flags, recipe, report)
    # If the new images are elsewhere too, the translation is for another machine, which may have everything.
    if "train_data_dir" in flags and os.path.isdir(os.path.expanduser(flags["train_data_dir"])):
        _leave_out_absent_companions(flags, recipe, report)
