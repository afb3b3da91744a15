"""kohya's folders and dataset config, as our data options and subsets."""

import re
from pathlib import Path

from ...dataset.layout import kohya_folder
from ...dataset.listing import Listing
from ...errors import TrainingError
from ...files import check_path
from ...options.subsets import subset_specs
from .forms.kohya_files import NAME_A_COPY, read_dataset_config
from .images import image_and_caption_options
from .recipe import DatasetConfig, Table
from .settings import Config, Settings
from .verdicts import REFUSED_IN_DATASETS

INTERPOLATIONS = {"linear": "bilinear", "cubic": "bicubic", "area": "box"}
IDLE_IN_TABLES = {
    "cache_info": "so here by default, wherever it can be",
    "custom_attributes": "only for scripts of one's own",
    "validation_seed": "the held-out loss has its own seed and length",
    "token_warmup_min": "without token_warmup_step",
}
FOR_THE_WHOLE_RUN = {  # Our option, and kohya's flag for it.
    "train_batch_size": "train_batch_size",
    "validation_split": "validation_split",
    "image_interpolation_mode": "resize_interpolation",
}


def _masks(own: Settings) -> Config:
    if not own.is_on("conditioning_data_dir"):
        own.ignore(["masked_loss", "conditioning_data_dir"], "no folder of masks is named; alpha_mask needs no more")
        return {}
    own.ignore(["conditioning_data_dir"], "without masked_loss")
    return {"mask_data_dir": own.text("conditioning_data_dir")} if own.switch("masked_loss") else {}


def _regularization(flags: Settings) -> Config:
    weight = flags.number("prior_loss_weight")
    return {"regularization": True, "loss_weight": None if weight == 1 else weight}


def _for_the_whole_run(own: Settings) -> Config:
    if own.number("network_multiplier") not in (None, 1):
        own.refuse("network_multiplier", "not supported; scale the adapter in a copy of the script")
    own.ignore(["train_batch_size"], "the datasets have their own batch_size")
    interpolation = own.text("resize_interpolation")
    return {
        "train_batch_size": own.number("batch_size" if own.is_given("batch_size") else "train_batch_size", int),
        "validation_split": own.number("validation_split") or None,
        "image_interpolation_mode": INTERPOLATIONS.get(interpolation or "", interpolation),
    }


# Folders that flags name.


def _folders_in(root: str, flags: Settings) -> list[Config]:
    """kohya reads only the images that lie directly in <repeats>_<caption> folders. We would read the others too."""
    path = check_path("the folder", root)
    if not path.is_dir():
        flags.report.note(
            f"{root} is not here. A run reads all its images, and kohya only those in folders like 10_dog; if it has "
            "others, translate again where it is."
        )
        return [{"train_data_dir": root}]
    images = Listing(path).images
    if all(name.count("/") == 1 and kohya_folder(name) for name in images):
        return [{"train_data_dir": root}]

    folders = []
    for name in dict.fromkeys(image.partition("/")[0] for image in images if image.count("/") == 1):
        if match := re.fullmatch(r"(0*[1-9]\d*)(?:_(.*))?", name):
            own = {"repeats": int(match[1]), "instance_prompt": match[2] or "", "recursive": False}
            folders.append({"train_data_dir": str(Path(root, name)), **own})
    if not folders:
        flags.report.note(f"kohya would find no folder like 10_dog in {root}; here all its images are read.")
        return [{"train_data_dir": root}]
    flags.report.note(f"The folders of {root} are listed one by one, to leave out the images that kohya does.")
    return folders


def _has_numbered_folders(root: str) -> bool:
    path = check_path("the folder", root)
    return path.is_dir() and any(map(kohya_folder, Listing(path).images))


def _training_folders(flags: Settings) -> list[Config]:
    """With no folder, the one table still has what goes with the images that the run will be given."""
    root = flags.text("train_data_dir")
    if table := flags.text("in_json"):
        repeats = flags.number("dataset_repeats", int) or 0
        if repeats < 1:
            flags.refuse("dataset_repeats", "must be at least 1")
        return [{"train_data_dir": root, "metadata_file": table, "repeats": max(1, repeats)}]
    flags.ignore(["dataset_repeats"], "kohya reads it only with in_json or a dataset config")
    if flags.is_given("num_repeats") and not (root and _has_numbered_folders(root)):
        own = {"repeats": flags.number("num_repeats", int), "instance_prompt": flags.text("class_tokens")}
        return [{"train_data_dir": root, **own}]
    flags.ignore(["num_repeats", "class_tokens"], "the folders' names give it")
    return _folders_in(root, flags) if root else [{}]


def _from_flags(flags: Settings) -> Config:
    flags.refuse_if_on(REFUSED_IN_DATASETS)
    masks = _masks(flags)
    folders = [folder | masks for folder in _training_folders(flags)]
    if flags.is_on("in_json") or not flags.is_on("train_data_dir"):
        flags.ignore(["reg_data_dir"], "kohya reads it only beside train_data_dir, and without in_json")
    elif root := flags.text("reg_data_dir"):
        folders += [folder | _regularization(flags) for folder in _folders_in(root, flags)]
    if not flags.is_on("train_data_dir"):
        flags.report.note("The recipe names no images. If it came with a dataset config, add --dataset_config FILE.")
    shared = image_and_caption_options(flags)
    return _as_one_config(shared, [folder | shared for folder in folders]) | _for_the_whole_run(flags)


# The tables of a dataset config.


def _level(table: Table, place: str, parent: Settings) -> Settings:
    own = Settings(table, parent.report, lambda name: f"{name} in {place}", parent)
    for name, reason in IDLE_IN_TABLES.items():
        own.ignore([name], reason)
    return own


def _subsets(config: DatasetConfig, flags: Settings) -> list[Settings]:
    general = _level(config.general, "[general]", flags)
    subsets = []
    for number, dataset in enumerate(config.datasets, 1):
        parent = _level(dataset.settings, f"dataset {number}", general)
        sources = []
        for index, table in enumerate(dataset.subsets, 1):
            source = table.get("metadata_file") or table.get("image_dir")
            if source and source in sources:
                flags.report.note(f"Dataset {number} has {source} twice; as in kohya, only the first counts.")
                continue
            sources.append(source)
            subsets.append(_level(table, f"subset {number}.{index}", parent))
    return subsets


def _folder_of(own: Settings, flags: Settings) -> Config:
    own.refuse_if_on(REFUSED_IN_DATASETS)
    folder = own.text("image_dir")
    if not folder:
        own.report.refuse(f"{own.label('image_dir')}: it is needed, also beside a metadata_file")
    own.ignore(["dataset_repeats"], "the subsets have their own num_repeats")
    repeats = own.number("num_repeats" if own.is_given("num_repeats") else "dataset_repeats", int)
    config: Config = {"train_data_dir": folder or "?", "repeats": repeats, **_masks(own)}
    if table := own.text("metadata_file"):
        own.ignore(["class_tokens", "is_reg"], "beside a metadata_file")
        return config | {"metadata_file": table}
    config |= {"instance_prompt": own.text("class_tokens") or "", "recursive": False}
    if own.switch("is_reg"):
        config |= _regularization(flags)
    return config


def _agreed(subsets: list[Settings], flags: Settings) -> Config:
    """The options of which a run has only one. Where the datasets differ, kohya's flag settles it."""
    config, *others = (_for_the_whole_run(own) for own in subsets)
    for ours, flag in FOR_THE_WHOLE_RUN.items():
        if all(other[ours] == config[ours] for other in others):
            continue
        if flags.is_given(flag):
            config[ours] = _for_the_whole_run(flags)[ours]
            flags.report.note(
                f"The datasets differ in their {flag}, and a run has only one here, so the flag's counts."
            )
        else:
            text = f"the datasets differ in their {flag}, and a run has only one here; choose it with --{flag}"
            flags.report.refuse(text, "batch_size" if flag == "train_batch_size" else flag)
    return config


def _from_tables(tables: DatasetConfig, flags: Settings) -> Config:
    flags.ignore(["train_data_dir", "reg_data_dir", "in_json"], "the dataset config names the images; in kohya too")
    subsets = _subsets(tables, flags)
    options = [image_and_caption_options(own) for own in subsets]
    folders = [_folder_of(own, flags) | own_options for own, own_options in zip(subsets, options, strict=True)]
    if len(tables.datasets) > 1 and any("regularization" in folder for folder in folders):
        flags.report.note("Regularization images are balanced against the whole run here, not each dataset.")
    used = [folder for folder in folders if folder["repeats"] != 0]
    if not used:
        flags.report.refuse("num_repeats: it is 0 in every subset, so nothing would be trained", "num_repeats")
    return _as_one_config(options[0], used) | _agreed(subsets, flags)


# Our config.


def _own_values(subset: Config, shared: Config) -> Config:
    table = {name: value for name, value in subset.items() if value is not None and value != shared.get(name)}
    if table.keys() & {"resolution", "resolution_height"}:  # A subset's width does not inherit the top's height.
        table["resolution"] = subset["resolution"]
        table["resolution_height"] = subset["resolution_height"]
        if table["resolution_height"] == table["resolution"]:
            del table["resolution_height"]
    return table


def _as_one_config(shared: Config, subsets: list[Config]) -> Config:
    """The top has `shared` without what is off, and a subset only what differs from it."""
    top = {name: value for name, value in shared.items() if value and value != subset_specs()[name].default}
    top["resolution"] = shared["resolution"]
    if shared["resolution_height"] == shared["resolution"]:
        top.pop("resolution_height", None)
    tables = [_own_values(subset, shared) for subset in subsets]
    if len(tables) == 1 and "recursive" not in tables[0]:
        return top | tables[0]
    return top | {"subsets": tables}


def data_options(flags: Settings, tables: DatasetConfig | None) -> Config:
    """`tables` are the recipe's own subsets, if it has any."""
    if name := flags.text("dataset_config"):
        try:
            tables = read_dataset_config(check_path("--dataset_config", name), flags.report)
        except TrainingError as error:
            advice = f"; {NAME_A_COPY.format('--dataset_config')}" if isinstance(error.__cause__, OSError) else ""
            flags.report.refuse(f"{error}{advice}", "dataset_config")
            return {}
    flags.ignore(["prior_loss_weight"], "without regularization images")
    config = _from_tables(tables, flags) if tables else _from_flags(flags)

    # kohya reads repeats only from subfolders, and trains on every image in them whatever its name.
    config |= {"folder_repeats": "subfolders", "mask_like_files": "train"}
    if any(table.get("instance_prompt") for table in config.get("subsets", [config])):
        config["tolerate"] = ["unused_prompt"]  # Class tokens are only for the images that have no caption file.
    return config
