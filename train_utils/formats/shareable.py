"""Which entries of an adapter file's header may be passed on: its training settings, and nothing about its maker.

kohya's headers also hold captions, folder names, comments and dates. So text is kept only under known keys.
"""

import re
from collections.abc import Mapping

from .header import OWN_MARK

# Numbers, lists of them, and Python's constants.
NOT_TEXT = re.compile(r"[-+\d.e, ()\[\]]+|True|False|None")
# Numbers that say when, or in which session, the file was trained.
PERSONAL_NUMBERS = ("ss_session_id", "ss_training_started_at", "ss_training_finished_at")
# Free text, which is private even where it looks like a number, as a date does.
FREE_TEXT_ENDINGS = ("_name", "_comment")
MODEL_NAMES = ("ss_sd_model_name", "ss_vae_name")
TEXT_SETTINGS = (
    "modelspec.prediction_type",
    "modelspec.resolution",
    "scheduler_config",
    "ss_huber_schedule",
    "ss_loss_type",
    "ss_lr_scheduler",
    "ss_mixed_precision",
    "ss_network_args",
    "ss_network_module",
    "ss_new_sd_model_hash",
    "ss_new_vae_hash",
    "ss_optimizer",
    "ss_sd_model_hash",
    "ss_vae_hash",
)
TRIGGER = "modelspec.trigger_phrase"
# The arguments of an optimizer or a network may name a file, as LyCORIS' `preset` does.
NAMES_A_FILE = re.compile(r"[/\\]|\.toml")


def shareable_settings(header: Mapping[str, str]) -> dict[str, str]:
    kept = {}
    for key, value in header.items():
        if key in MODEL_NAMES:
            kept[key] = re.split(r"[/\\]", value.rstrip("/\\"))[-1]
        elif key == TRIGGER or OWN_MARK.get(key) == value or _is_setting(key, value):
            kept[key] = value
    return kept


def _is_setting(key: str, value: str) -> bool:
    if key in TEXT_SETTINGS:
        return not NAMES_A_FILE.search(value)
    if key in PERSONAL_NUMBERS or key.endswith(FREE_TEXT_ENDINGS):
        return False
    return key.startswith("ss_") and NOT_TEXT.fullmatch(value) is not None
