"""The TOML of LoRA Easy Training Scripts, as its backend turns it into kohya's settings.

It has a table for each panel of the window, with `args` for the script and `dataset_args` for all subsets.
"""

from ..recipe import LORA_SCRIPT, Dataset, DatasetConfig, Recipe, Table, take_flags
from ..settings import Report, Settings
from .kohya_files import is_list_of_tables

OWN_FILES = ["save_toml", "save_toml_location", "tag_occurrence", "tag_file_location"]
OWN_OPTIMIZERS = {"compass": "compass.Compass", "lpfadamw": "lpfadamw.LPFAdamW", "rmsprop": "rmsprop.RMSProp"}
OWN_COSINES = ("CosineAnnealingWarmRestarts", "CosineAnnealingWarmupRestarts")
OWN_PACKAGE = "LoraEasyCustomOptimizer"
DROPPED = "0, off or empty, which Easy Training Scripts does not pass on"


def _passed_on(table: Table, report: Report) -> Table:
    values = {}
    for name, value in table.items():
        if value and str(value).lower() != "false":
            values[name] = value
        else:
            report.no_effect[DROPPED].append(name)
    return values


def _panels(table: Table, report: Report) -> Settings:
    """Join the panels' settings. What lies elsewhere in the file joins them, to be named if nothing reads it."""
    values: Table = {}
    for name, panel in table.items():
        if not isinstance(panel, dict):
            values[name] = panel
            continue
        for key, value in panel.items():
            is_group = key in ("args", "dataset_args") and isinstance(value, dict)
            values |= value if is_group else {key: value}
    return Settings(_passed_on(values, report), report)


def _as_words(arguments: Table) -> list[str]:
    words = []
    for name, value in arguments.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if text:
            words.append(f"{name}={text}")
    return words


def _table(stored: Settings, name: str) -> Table:
    value = stored.take(name) or {}
    if isinstance(value, dict):
        return value
    stored.refuse(name, "takes a table")
    return {}


def _network(stored: Settings) -> Table:
    arguments = _table(stored, "network_args")
    module = "networks.lora"
    if stored.switch("fa"):
        module = "networks.lora_fa"
    if "algo" in arguments:
        module = "lycoris.kohya"
    elif "unit" in arguments:
        module = "networks.dylora"
    return {"network_module": module, "network_args": _as_words(arguments)}


def _optimizer(stored: Settings) -> Table:
    name = stored.take("optimizer_type")
    if own := OWN_OPTIMIZERS.get(str(name).lower()):  # Not the namesakes of other packages.
        name = f"{OWN_PACKAGE}.{own}"
    return {"optimizer_type": name, "optimizer_args": _as_words(_table(stored, "optimizer_args"))}


def _schedule(stored: Settings) -> Table:
    arguments = _table(stored, "lr_scheduler_args")
    values: Table = {"lr_scheduler_args": _as_words(arguments) or None}
    if share := stored.number("warmup_ratio"):
        values["lr_warmup_steps"] = f"{100 * share:g}%"

    kind = str(stored.values.get("lr_scheduler_type"))
    is_own_cosine = kind.startswith(OWN_PACKAGE) and kind.endswith(OWN_COSINES)
    has_one_cycle = stored.values.get("lr_scheduler_num_cycles", 1) == 1
    if not (is_own_cosine and has_one_cycle):
        return values

    # With one cycle, that scheduler is a cosine with a floor.
    stored.raw("lr_scheduler_type")
    stored.take("lr_scheduler")
    own = Settings(arguments, stored.report, "{} in lr_scheduler_args".format)
    own.ignore(["gamma"], "with one cycle")
    rate_name = "unet_lr" if stored.is_given("unet_lr") else "learning_rate"
    rate = stored.as_number(rate_name, stored.values.get(rate_name, 1)) or 1
    floor = own.number("min_lr") if own.is_given("min_lr") else 1e-6
    stored.report.note("The warm-up starts from 0 here, not from min_lr, and each rate falls to the same share.")
    ratio = (floor or 0) / rate
    return values | {
        "lr_scheduler": "cosine_with_min_lr",
        "lr_scheduler_min_lr_ratio": ratio,
        "lr_scheduler_args": None,
    }


def _datasets(stored: Settings) -> DatasetConfig | None:
    subsets = stored.take("subsets")
    if subsets is None:
        return None
    if not is_list_of_tables(subsets):
        stored.refuse("subsets", "takes [[subsets]] tables")
        return None
    tables = [_passed_on(subset, stored.report) for subset in subsets]
    for table in tables:
        if table.pop("name", None):
            stored.report.no_effect["a label in the window"].append("a subset's name")
    return DatasetConfig({}, [Dataset({}, tables)])


def read_easy_scripts(table: Table, report: Report) -> Recipe:
    stored = _panels(table, report)
    if stored.text("train_mode") not in (None, "lora"):
        stored.refuse("train_mode", "only LoRAs are translated; textual inversion is --new_tokens in our scripts")
    if not report.skips("sdxl") and not stored.switch("sdxl"):
        stored.refuse("sdxl", "it is not set, so this recipe is for another model than SDXL")
    stored.ignore(OWN_FILES, "files that Easy Training Scripts writes for itself")

    datasets = _datasets(stored)
    values = _network(stored) | _optimizer(stored) | _schedule(stored)
    values["train_batch_size"] = stored.take("batch_size")
    values |= take_flags(stored)
    short_name = stored.text("easy_name") or ""
    for name in values.keys() & {"output_dir", "output_name"}:
        values[name] = str(values[name]).replace("${replace}", short_name)
    return Recipe(values, LORA_SCRIPT, datasets)
