"""Which entries of an adapter file's header may be passed on: its training settings, and nothing about its maker.

kohya's headers also hold captions, folder names, comments and dates. So text is kept only under known keys.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from ..diffusion.schedule import SCHEDULER_KEY, SHIFT_KEY
from .header import LATENT_KEYS, OWN_MARK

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
# What says which model an adapter is for, and how that is sampled.
OF_THE_MODEL = (
    "modelspec.prediction_type",
    "ss_sd_model_name",
    "ss_v_parameterization",
    "ss_zero_terminal_snr",
    SCHEDULER_KEY,
    SHIFT_KEY,
    *LATENT_KEYS.values(),
)
# What describes the file's format and nothing else. A writer sets these anew.
OF_THE_FORMAT = (
    "format",
    "lora_adapter_metadata",
    "modelspec.architecture",
    "modelspec.implementation",
    "modelspec.sai_model_spec",
    "ss_base_model_version",
    "train_utils.dora_scale",
)
COMMENT = "ss_training_comment"
# kohya's resizing notes the trained rank at the start of the comment, and ours adds the alpha.
RESIZED = re.compile(r"(?:resized|Dynamic resize with [^;]*) from (\d+)(?: with alpha (\d+(?:\.\d+)?))?")
TRIGGER = "modelspec.trigger_phrase"
# The arguments of an optimizer or a network may name a file, as LyCORIS' `preset` does.
NAMES_A_FILE = re.compile(r"[/\\]|\.toml")


def size_before_resizing(comment: str) -> tuple[str, str] | None:
    """The rank and alpha that were trained, if the comment says that the file was resized. Alpha may be empty."""
    notes = RESIZED.findall(comment)
    return notes[-1] if notes else None  # Each resizing puts its note in front.


def resizing_note(rank: str, alpha: str) -> str:
    return f"resized from {rank} with alpha {alpha}" if alpha else f"resized from {rank}"


def shareable_settings(header: Mapping[str, str]) -> dict[str, str]:
    kept = {}
    for key, value in header.items():
        if key in MODEL_NAMES:
            kept[key] = re.split(r"[/\\]", value.rstrip("/\\"))[-1]
        elif key == TRIGGER or OWN_MARK.get(key) == value or _is_setting(key, value):
            kept[key] = value
        elif key == COMMENT and (size := size_before_resizing(value)):
            kept[key] = resizing_note(*size)  # The rest of the comment is the maker's.
    return kept


def private_entries(header: Mapping[str, str], path: Path) -> dict[str, str]:
    """The entries that `shareable_settings` leaves out or shortens, if they tell more than the file's name does."""
    kept = shareable_settings(header)
    return {
        key: value
        for key, value in sorted(header.items())
        if key not in OF_THE_FORMAT and value not in (kept.get(key), path.stem, "", "None")
    }


def _is_setting(key: str, value: str) -> bool:
    if key in TEXT_SETTINGS:
        return not NAMES_A_FILE.search(value)
    if key in PERSONAL_NUMBERS or key.endswith(FREE_TEXT_ENDINGS):
        return False
    return key.startswith("ss_") and NOT_TEXT.fullmatch(value) is not None
