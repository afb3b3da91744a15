"""Ranks and alphas as peft records them: beside the tensors, in a diffusers file's header or in a JSON file."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import TrainingError
from ..files import read_text
from .layer import AdapterLayer

HEADER = "lora_adapter_metadata"
PEFT_FILE = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
# The others, such as PiSSA and OLoRA, also change the base weights.
PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva", "lycoris")


def peft_settings(layers: Mapping[str, AdapterLayer]) -> dict[str, Any]:
    """The arguments of the `LoraConfig` that gives these layers."""
    rank, alpha = Counter((layer.rank, layer.alpha) for layer in layers.values()).most_common(1)[0][0]
    return {
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: layer.rank for name, layer in layers.items() if layer.rank != rank},
        "alpha_pattern": {name: layer.alpha for name, layer in layers.items() if layer.alpha != alpha},
        "target_modules": sorted(layers),
        "use_dora": any(layer.is_dora for layer in layers.values()),
    }


class ByModule:
    """One of peft's values with the patterns that override it for some modules."""

    def __init__(self, usual: float | None, patterns: Mapping[str, float] | None) -> None:
        self.usual = usual
        self.patterns = {re.compile(rf"(.*\.)?({pattern})"): value for pattern, value in (patterns or {}).items()}

    def of(self, module: str) -> float | None:
        for pattern, value in self.patterns.items():
            if pattern.fullmatch(module) or pattern.fullmatch(f"text_model.{module}"):
                return value
        return self.usual


class RecordedSettings:
    """What a file records of one component's peft config. It may be nothing."""

    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        start = config.get("init_lora_weights", True)
        if start not in PLAIN_INITS:
            raise TrainingError(
                f"{path} began with init_lora_weights={start}, which also changes the base model. Save it again with "
                "peft's path_initial_model_for_weight_conversion, which makes it a plain LoRA"
            )
        self.ranks = ByModule(config.get("r"), config.get("rank_pattern"))
        self.alphas = ByModule(config.get("lora_alpha", config.get("alpha")), config.get("alpha_pattern"))
        self.is_rank_stabilized = bool(config.get("use_rslora"))

    def alpha(self, module: str, rank: int) -> float:
        """The alpha that gives peft's scale when it is divided by `rank`."""
        alpha = self.alphas.of(module)
        if alpha is None:
            return rank
        return alpha * rank**0.5 if self.is_rank_stabilized else alpha

    def scale_without_rank(self, module: str) -> float:
        """Unlike LyCORIS, peft also scales a LoKr whose factors are both whole."""
        alpha = self.alphas.of(module)
        rank = self.ranks.of(module)
        return alpha / rank if alpha is not None and rank else 1.0


def recorded_settings(path: Path, metadata: Mapping[str, str], component: str) -> RecordedSettings:
    beside = path.with_name(PEFT_CONFIG)
    has_config = path.stem == Path(PEFT_FILE).stem and beside.is_file()
    try:
        if has_config:
            return RecordedSettings(path, json.loads(read_text(beside)))
        header = json.loads(metadata.get(HEADER, "{}"))
        prefix = f"{component}."
        own = {name.removeprefix(prefix): value for name, value in header.items() if name.startswith(prefix)}
        return RecordedSettings(path, own)
    except (ValueError, AttributeError, re.error) as error:
        raise TrainingError(f"{beside if has_config else path}: its peft settings are damaged ({error})") from error
