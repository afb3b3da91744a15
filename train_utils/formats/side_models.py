"""ControlNets and T2I-Adapters: what a file's tensors say it is, and their names in the original code."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from .sgm import unet_name

SideKind = Literal["ControlNetModel", "T2IAdapter"]
TITLES = {"ControlNetModel": "a ControlNet", "T2IAdapter": "a T2I-Adapter"}
UNION = "a ControlNet Union"
OLD_ADAPTER = "a T2I-Adapter for Stable Diffusion 1.5"

# A tensor that every such model has, in diffusers' name and in the original one. Any prefix may precede it.
LANDMARKS: dict[SideKind, tuple[str, str]] = {
    "ControlNetModel": ("controlnet_cond_embedding.conv_in.weight", "input_hint_block.0.weight"),
    "T2IAdapter": ("adapter.body.0.resnets.0.block1.weight", "body.0.block1.weight"),
}
# By a pattern in some tensor's name; the first match counts. Most of these have a landmark too.
UNSUPPORTED_CONTROLS = {
    r"control_add_embedding\.|task_embedding$": UNION,
    r"^lora_controlnet$": "a Control-LoRA",
    r"^lllite_": "a ControlNet-LLLite",
    r"^difference$": "a ControlNet that is stored as its difference from a base model",
    r"^controlnet_(single_)?blocks\.": "a ControlNet for a transformer, such as Flux or Stable Diffusion 3",
    r"\.ctrl_to_base\.": "a ControlNet-XS",
    r"^(adapter\.)?body\.0\.out_conv\.|^style_embedding$": OLD_ADAPTER,
    r"^ip_adapter\.": "an IP-Adapter",
}
LORA_FACTOR = r"lora[_.]|hada_w|lokr_w"
OTHER_MODELS = {
    LORA_FACTOR: "a LoRA",
    r"^model\.diffusion_model\.": "a whole checkpoint",
    r"^(up_blocks|output_blocks)\.": "a UNet",
    r"^decoder\.": "a VAE",
}


def _has(names: Collection[str], pattern: str) -> bool:
    return any(map(re.compile(pattern).search, names))


def first_match(names: Collection[str], titles: Mapping[str, str]) -> str | None:
    """The title of the first pattern that is found in any of the names."""
    return next((title for pattern, title in titles.items() if _has(names, pattern)), None)


def _prefix_of(landmark: str, names: Collection[str]) -> str | None:
    return next((name.removesuffix(landmark) for name in names if f".{name}".endswith(f".{landmark}")), None)


def side_kind(names: Collection[str]) -> SideKind | None:
    """The class that tensors of these names belong to, if it is one of the two."""
    for kind, landmarks in LANDMARKS.items():
        if any(_prefix_of(landmark, names) is not None for landmark in landmarks):
            return kind
    return None


def unsupported_control(names: Collection[str]) -> str | None:
    """What these tensors are, if they steer a model by an image in a way that neither class does."""
    if side_kind(names) and _has(names, LORA_FACTOR):
        return "a Control-LoRA"
    return first_match(names, UNSUPPORTED_CONTROLS)


def title_of(names: Collection[str]) -> str:
    """What these tensors are, for a message."""
    if title := unsupported_control(names):
        return title
    if kind := side_kind(names):
        return TITLES[kind]
    return first_match(names, OTHER_MODELS) or "another kind of model"


class StoredNames:
    """Translates diffusers' keys for a model of this `kind` into a file's own `names`."""

    def __init__(self, kind: SideKind, names: Collection[str], unet_config: Mapping[str, Any]) -> None:
        self._kind = kind
        self._unet_config = unet_config
        in_diffusers, in_original = (_prefix_of(landmark, names) for landmark in LANDMARKS[kind])
        self._is_original = in_diffusers is None
        self._prefix = in_diffusers or in_original or ""
        self._hint_convolutions = _count(names, r"input_hint_block\.\d+\.weight$")
        self._adapter_resnets = _count(names, r"body\.\d+\.block1\.weight$")

    def __call__(self, key: str) -> str:
        module, _, tensor = key.rpartition(".")
        if self._is_original:
            module = self._in_controlnet(module) if self._kind == "ControlNetModel" else self._in_adapter(module)
        return f"{self._prefix}{module}.{tensor}"

    def _in_controlnet(self, module: str) -> str:
        """SGM has the control image's convolutions in one sequence, with an activation between each two."""
        match module.split("."):
            case ["controlnet_cond_embedding", "conv_in"]:
                return "input_hint_block.0"
            case ["controlnet_cond_embedding", "blocks", index]:
                return f"input_hint_block.{2 * (int(index) + 1)}"
            case ["controlnet_cond_embedding", "conv_out"]:
                return f"input_hint_block.{2 * (self._hint_convolutions - 1)}"
            case ["controlnet_down_blocks", index]:
                return f"zero_convs.{index}.0"
            case ["controlnet_mid_block"]:
                return "middle_block_out.0"
        return unet_name(module, self._unet_config)

    def _in_adapter(self, module: str) -> str:
        """TencentARC numbers the resnets straight through the four levels. A level's first has its `in_conv`."""
        per_level = self._adapter_resnets // 4
        match module.split("."):
            case ["adapter", "body", level, "resnets", index, layer]:
                return f"body.{per_level * int(level) + int(index)}.{layer}"
            case ["adapter", "body", level, layer]:
                return f"body.{per_level * int(level)}.{layer}"
        return module.removeprefix("adapter.")


def _count(names: Collection[str], pattern: str) -> int:
    return sum(bool(re.search(pattern, name)) for name in names)
