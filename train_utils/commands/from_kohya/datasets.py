"""kohya's folders and `--dataset_config`, as our data options and subsets."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...dataset.layout import kohya_folder
from ...dataset.listing import Listing
from ...errors import TrainingError
from ...files import check_path
from ...options.parser import read_toml
from ...options.subsets import subset_specs
from .settings import Settings
from .verdicts import OVERRIDDEN, REFUSED_IN_DATASETS

Config = dict[str, Any]

STEP_FOR_SDXL = 32
INTERPOLATIONS = {"linear": "bilinear", "cubic": "bicubic", "area": "box"}
IDLE_KEYS = """
    cache_info custom_attributes validation_seed token_warmup_min min_bucket_reso max_bucket_reso bucket_reso_steps
    bucket_no_upscale keep_tokens class_tokens caption_extension conditioning_data_dir
    """.split()  # noqa: SIM905
SUBSET_KEYS = {
    *("image_dir", "metadata_file", "is_reg", "num_repeats", "batch_size", "resolution", "enable_bucket", "flip_aug"),
    *("random_crop", "alpha_mask", "shuffle_caption", "keep_tokens_separator", "secondary_separator", "caption_prefix"),
    *("caption_suffix", "caption_separator", "enable_wildcard", "caption_dropout_rate", "caption_tag_dropout_rate"),
    *("validation_split", "resize_interpolation", "network_multiplier", *IDLE_KEYS, *REFUSED_IN_DATASETS),
}


def _buckets(own: Settings) -> Config:
    if match := re.fullmatch(r"(\d+)x(\d+)", str(own.raw("resolution"))):
        own.refuse("resolution", f"takes width,height, as in {match[1]},{match[2]}")
    sides = list(map(int, match.groups())) if match else own.numbers("resolution", int)
    if len(sides) > 2:
        own.refuse("resolution", "takes one number, or width,height")
    if not sides:
        own.report.notes.append("kohya needs a --resolution, and none is given, so it is SDXL's 1024.")
    width, height = ((sides or [1024]) * 2)[:2]
    config = {"resolution": width, "resolution_height": height, "no_buckets": not own.switch("enable_bucket")}
    if config["no_buckets"]:
        return config
    step = own.number("bucket_reso_steps", int) or 0
    config["bucket_step"] = max(1, -(-step // STEP_FOR_SDXL)) * STEP_FOR_SDXL
    if step != config["bucket_step"]:
        own.report.notes.append(f"kohya refuses a bucket step of {step} for SDXL, so it is {config['bucket_step']}.")
    config["bucket_no_upscale"] = own.switch("bucket_no_upscale")
    if not config["bucket_no_upscale"]:
        config |= {name: own.number(name, int) for name in ("min_bucket_reso", "max_bucket_reso")}
        if (
            not (config["min_bucket_reso"] or 0)
            <= min(width, height)
            <= max(width, height)
            <= (config["max_bucket_reso"] or 0)
        ):
            own.refuse("resolution", "must lie between min_bucket_reso and max_bucket_reso, in kohya too")
    return config


def _captions(own: Settings) -> Config:
    if own.text("caption_separator") not in (",", None):
        own.refuse("caption_separator", "not supported; tags have commas between them here")
    has_wildcards = own.switch("enable_wildcard")
    config = {
        "caption_extension": own.text("caption_extention") or own.text("caption_extension"),
        "caption_lines": "random" if has_wildcards else "first",
        "caption_wildcards": has_wildcards,
        "shuffle_caption": own.switch("shuffle_caption"),
        "caption_tag_dropout_rate": own.number("caption_tag_dropout_rate") or 0.0,
        "proportion_empty_prompts": own.number("caption_dropout_rate") or 0.0,
        "keep_tokens_separator": own.text("keep_tokens_separator") or "|||",
        **{name: own.text(name) or "" for name in ("caption_prefix", "caption_suffix", "secondary_separator")},
    }
    if not (own.is_given("caption_extension") or own.is_given("caption_extention")):
        own.report.notes.append(
            "Without --caption_extension, kohya reads only .caption files. If yours are .txt, change it in the config."
        )
    varies_tags = config["shuffle_caption"] or config["caption_tag_dropout_rate"]
    return config | {"keep_tokens": (own.number("keep_tokens", int) or 0) if varies_tags else 0}


def _images_and_captions(own: Settings) -> Config:
    """Every key has a value, since one subset may turn off what another has on."""
    crops_anew = own.switch("random_crop")
    crops = {"center_crop": not crops_anew, "random_crop": crops_anew, "random_flip": own.switch("flip_aug")}
    return {**_buckets(own), **crops, "masked_loss": own.switch("alpha_mask"), **_captions(own)}


def _masks(own: Settings) -> Config:
    return {"mask_data_dir": own.text("conditioning_data_dir")} if own.switch("masked_loss") else {}


def _regularization(flags: Settings) -> Config:
    weight = flags.number("prior_loss_weight")
    return {"regularization": True, "loss_weight": None if weight == 1 else weight}


def _folders_in(root: str, flags: Settings) -> list[Config]:
    """kohya reads only the images that lie directly in <repeats>_<caption> folders. We would read the others too."""
    path = Path(root).expanduser()
    if not path.is_dir():
        flags.report.notes.append(
            f"{root} is not here. A run reads all its images, and kohya only those in folders like 10_dog; if it has "
            "others, translate again where it is."
        )
    images = Listing(path).images if path.is_dir() else []
    if all(name.count("/") == 1 and kohya_folder(name) for name in images):
        return [{"train_data_dir": root}]
    names = dict.fromkeys(name.partition("/")[0] for name in images if name.count("/") == 1)
    matches = [match for name in names if (match := re.fullmatch(r"(0*[1-9]\d*)(?:_(.*))?", name))]
    if not matches:
        flags.report.notes.append(f"kohya would find no folder like 10_dog in {root}; here all its images are read.")
        return [{"train_data_dir": root}]
    flags.report.notes.append(f"The folders of {root} are listed one by one, to leave out the images that kohya does.")
    return [
        {
            "train_data_dir": str(Path(root, m[0])),
            "repeats": int(m[1]),
            "instance_prompt": m[2] or "",
            "recursive": False,
        }
        for m in matches
    ]


def _folders_from_flags(flags: Settings) -> list[Config]:
    if not (root := flags.text("train_data_dir")):
        return []
    if table := flags.text("in_json"):
        return [{"train_data_dir": root, "metadata_file": table, "repeats": flags.number("dataset_repeats", int)}]
    folders = _folders_in(root, flags)
    if root := flags.text("reg_data_dir"):
        folders += [folder | _regularization(flags) for folder in _folders_in(root, flags)]
    return folders


def _tables_in(owner: Any, key: str, path: Path) -> list[dict[str, Any]]:
    tables = owner.get(key)
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise TrainingError(f"{path} needs at least one [[datasets]], and a [[datasets.subsets]] in each", exit_code=2)
    return tables


def _subsets_in_file(path: Path, flags: Settings, levels: list[Settings]) -> Iterator[Settings]:
    """Adds every table's settings to `levels`."""

    def level(table: dict[str, Any], where: str, parent: Settings) -> Settings:
        values = {key: value for key, value in table.items() if key != "subsets"}
        levels.append(own := Settings(values, flags.report, f"{{}} in {where}", parent))
        for key in [key for key in own.unread if key not in SUBSET_KEYS]:
            own.refuse(key, "kohya has no such key in a dataset config")
        own.refuse_if_on(REFUSED_IN_DATASETS)
        return own

    if path.suffix.lower() != ".toml":
        raise TrainingError(f"--dataset_config {path}: only TOML files are read", exit_code=2)
    content = read_toml(path, "--dataset_config")
    if others := [
        key
        for key, value in content.items()
        if key != "datasets" and not (key == "general" and isinstance(value, dict))
    ]:
        flags.report.problems.append(f"{path} has {', '.join(others)} outside [general] and [[datasets]]")
    general = level({} if "general" in others else content.get("general", {}), "[general]", flags)
    for number, table in enumerate(_tables_in(content, "datasets", path), 1):
        dataset = level(table, f"dataset {number}", general)
        seen = []
        for index, subset in enumerate(_tables_in(table, "subsets", path), 1):
            if (source := subset.get("metadata_file") or subset.get("image_dir")) and source in seen:
                flags.report.notes.append(f"Dataset {number} has {source} twice; as in kohya, only the first counts.")
            else:
                seen.append(source)
                yield level(subset, f"subset {number}.{index}", dataset)


def _folder_of(own: Settings, flags: Settings) -> Config:
    if not (folder := own.text("image_dir")):
        own.report.problems.append(f"{own.label('image_dir')}: it is needed, also beside a metadata_file")
    repeats = own.number("num_repeats" if own.is_given("num_repeats") else "dataset_repeats", int)
    config: Config = {"train_data_dir": folder or "?", "repeats": repeats, **_masks(own)}
    if table := own.text("metadata_file"):
        return config | {"metadata_file": table}
    config |= {"instance_prompt": own.text("class_tokens") or "", "recursive": False}
    return config | (_regularization(flags) if own.switch("is_reg") else {})


def _for_the_whole_run(own: Settings) -> Config:
    if own.is_given("network_multiplier") and own.number("network_multiplier") != 1:
        own.refuse("network_multiplier", "not supported; scale the adapter in a copy of the script")
    interpolation = own.text("resize_interpolation")
    return {
        "train_batch_size": own.number("batch_size" if own.is_given("batch_size") else "train_batch_size", int),
        "validation_split": own.number("validation_split") or None,
        "image_interpolation_mode": INTERPOLATIONS.get(interpolation or "", interpolation),
    }


def _as_one_config(shared: Config, subsets: list[Config]) -> Config:
    """The top has `shared` without what is off, and a subset only what differs from it."""
    top = {key: value for key, value in shared.items() if value and value != subset_specs()[key].default}
    top["resolution"] = shared["resolution"]
    if shared["resolution_height"] == shared["resolution"]:
        del top["resolution_height"]
    tables = []
    for subset in subsets:
        table = {key: value for key, value in subset.items() if value is not None and value != shared.get(key)}
        if table.keys() & {"resolution", "resolution_height"}:
            table |= {key: subset[key] for key in ("resolution", "resolution_height")}
            if subset["resolution_height"] == subset["resolution"]:
                del table["resolution_height"]
        tables.append(table)
    return top | (tables[0] if len(tables) == 1 and "recursive" not in tables[0] else {"subsets": tables or None})


def data_options(flags: Settings) -> Config:
    """kohya reads repeats only from subfolders, and trains on every image in them whatever its name."""
    config = _folders_and_their_options(flags)
    config |= {"folder_repeats": "subfolders", "mask_like_files": "train"}
    if any(table.get("instance_prompt") for table in config.get("subsets") or ()):
        config["tolerate"] = ["unused_prompt"]  # Class tokens are only for the images that have no caption file.
    return config


def _folders_and_their_options(flags: Settings) -> Config:
    if not (name := flags.text("dataset_config")):
        shared, folders = _images_and_captions(flags), _folders_from_flags(flags)
        folders = [folder if "regularization" in folder else folder | _masks(flags) for folder in folders]
        return _as_one_config(shared, [folder | shared for folder in folders]) | _for_the_whole_run(flags)
    levels: list[Settings] = []
    subsets = list(_subsets_in_file(check_path("--dataset_config", name), flags, levels))
    first, *others = map(_for_the_whole_run, subsets)
    for key in (key for key in first if any(other[key] != first[key] for other in others)):
        flags.report.problems.append(f"the datasets differ in their {key}, and a run has only one here; choose it")
    folders = [_folder_of(own, flags) | _images_and_captions(own) for own in subsets]
    config = _as_one_config(_images_and_captions(subsets[0]), [folder for folder in folders if folder["repeats"] != 0])
    if len({own.parent for own in subsets}) > 1 and any("regularization" in folder for folder in folders):
        flags.report.notes.append("Regularization images are balanced against the whole run here, not each dataset.")
    for own in levels:
        own.ignore(list(own.unread), OVERRIDDEN)
    return config | first
