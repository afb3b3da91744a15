"""Telling by its contents which tool wrote a recipe's file."""

from pathlib import Path

from ....errors import TrainingError
from ..recipe import KNOWN_FLAGS, Recipe, Table
from ..settings import Report
from .civitai import read_civitai
from .easy_scripts import read_easy_scripts
from .gui import read_preset
from .header import read_header, read_metadata
from .kohya_files import read_config, read_table

SUFFIXES = (".toml", ".json", ".safetensors")
GUI_KEYS = {"LoRA_type", "max_resolution", "model_list", "sdxl_no_half_vae", "additional_parameters"}
OTHER_TOOLS = {  # By keys that their files all have.
    "OneTrainer": {"training_method", "model_type"},
    "ai-toolkit": {"job", "config"},
    "SimpleTuner": {"--model_type"},
    "peft": {"peft_type"},
}


def _is_from_easy_scripts(table: Table) -> bool:
    groups = [group for group in table.values() if isinstance(group, dict)]
    return any("args" in group or "dataset_args" in group for group in groups)


def _is_mostly_kohyas(table: Table) -> bool:
    return 2 * len(KNOWN_FLAGS & table.keys()) > len(table)


def read_file(path: Path, report: Report) -> Recipe:
    if path.suffix.lower() == ".safetensors":
        return read_header(path, report)
    table = read_table(path, "the recipe")
    if _is_from_easy_scripts(table):
        return read_easy_scripts(table, report)
    if path.suffix.lower() == ".toml" or "datasets" in table:
        return read_config(table, path, report)

    for tool, keys in OTHER_TOOLS.items():
        if keys <= table.keys():
            raise TrainingError(
                f"{path} is a config of {tool}, which is not translated; start from one of the recipes in configs/",
                exit_code=2,
            )
    if GUI_KEYS & table.keys():
        return read_preset(table, path, report)
    if "unetLR" in table:
        return read_civitai(table, report)
    metadata = table.get("__metadata__", table)
    if isinstance(metadata, dict) and "ss_learning_rate" in metadata:  # A LoRA's header, as viewers show it.
        return read_metadata(metadata, path, report)
    if _is_mostly_kohyas(table):
        return read_config(table, path, report)
    raise TrainingError(
        f"{path} is not a recipe in any form that is known here; docs/from-kohya.md lists those", exit_code=2
    )
