"""A recipe in kohya's terms, whichever form it came in."""

from dataclasses import dataclass, field
from typing import Any

from ...options.kohya_flags import FLAGS
from .settings import Settings

LORA_SCRIPT = "sdxl_train_network.py"
FULL_SCRIPT = "sdxl_train.py"
# Forks that train SDXL on rectified flow, or in another latent space, add these.
FORK_SWITCHES = {
    "flow_model",
    "flow_use_ot",
    "flow_uniform_shift",
    "contrastive_flow_matching",
    "vae_reflection_padding",
}
FORK_VALUES = {
    "flow_uniform_static_ratio",
    "flow_uniform_base_pixels",
    "flow_timestep_distribution",
    "flow_logit_mean",
    "flow_logit_std",
    "vae_custom_scale",
    "vae_custom_shift",
}
KNOWN_FLAGS = FLAGS | FORK_SWITCHES | FORK_VALUES
LORA_PLUS = ("loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio")

Table = dict[str, Any]


@dataclass
class Dataset:
    settings: Table
    subsets: list[Table]


@dataclass
class DatasetConfig:
    """The tables of kohya's `--dataset_config`. A subset inherits from its dataset, and that from `general`."""

    general: Table
    datasets: list[Dataset]


@dataclass
class Recipe:
    # By the names of kohya's flags. A form whose images lie in one plain folder may add `num_repeats`, and one that
    # holds the prompts themselves gives `sample_prompts` as a list.
    values: Table = field(default_factory=dict)
    script: str | None = None  # None if the form does not say.
    datasets: DatasetConfig | None = None  # If the form has subsets of its own.
    launcher: list[str] = field(default_factory=list)  # The words ahead of the script.
    typed: set[str] = field(default_factory=set)  # The values that were given as flags.

    def label(self, name: str) -> str:
        is_from_a_file = name in self.values and name not in self.typed
        return name if is_from_a_file else f"--{name}"


def take_flags(stored: Settings) -> Table:
    """Take those of a file's remaining keys that are kohya's own. What then stays unread is not known."""
    names = [name for name in stored.unread if name in KNOWN_FLAGS and name not in stored.reasons]
    return {name: stored.take(name) for name in names}
