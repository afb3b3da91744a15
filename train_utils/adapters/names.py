"""Which module and which of its tensors a key means, however a trainer has spelt it.

A key is a prefix, a module's name and a part, as in `lora_unet_` `middle_block_1_proj_in` `.lora_down.weight`.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..formats.sgm import unet_name
from .layer import BIAS_DIFF, DIFF, MAGNITUDE, Place

PARTS = {  # A pattern for each part's name; the first that fits counts.
    r"lora[._](?:\w*layer\.)?(?:A|down)": "lora_A",
    r"lora[._](?:\w*layer\.)?(?:B|up)": "lora_B",
    "w_norm": DIFF,
    "b_norm": BIAS_DIFF,
    rf"lora_mid|(?:hada|lokr)_[wt][12](?:_[ab])?|alpha|dora_scale|{MAGNITUDE}|{DIFF}|{BIAS_DIFF}": r"\g<0>",
}
# peft may leave its adapter's name after the part, as in `lora_A.default.weight`.
KEY = re.compile(rf"(?P<module>.+?)[._](?P<part>{'|'.join(PARTS)})(?:\.(?!bias$)[^.]+)??(?:\.weight)?")

# The words of a prefix, with every separator as an underscore. Those under None say nothing about the component.
PREFIX_WORDS = {
    None: "lora|lycoris|lyco|base_model|text_model|model|module|orig_mod|transformer|text_encoders|conditioner",
    "unet": "unet|diffusion_model",
    "text_encoder_2": "te2|text_encoder_2|clip_g|embedders_1",
    "text_encoder": "te1?|text_encoder(?:_1)?|clip_l|embedders_0",
}
SYNONYMS = {  # diffusers once kept a LoRA in an attention's processor, under the UNet's names also for CLIP.
    r"_processor_": "_",
    r"_to_out_0$": "_to_out",
    r"self_attn_(q|k|v|out)_proj$": r"self_attn_to_\1",
}
# ComfyUI's and OneTrainer's first text encoder has this layer, whose output SDXL never uses.
UNUSED = Place("text_encoder", "text_projection")


class Key(NamedTuple):
    module: str  # As the file spells it, with its prefix.
    part: str  # As `forms.py` knows it.


def split_key(key: str) -> Key | None:
    """None for a tensor that is no part of an adapter that we know."""
    match = KEY.fullmatch(key)
    if not match:
        return None
    pattern = next(pattern for pattern in PARTS if re.fullmatch(pattern, match["part"]))
    return Key(match["module"], re.sub(pattern, PARTS[pattern], match["part"]))


def _without_prefix(name: str) -> tuple[str | None, str]:
    """The component that the prefix names, if it does, and the rest."""
    for component, words in PREFIX_WORDS.items():
        if match := re.match(f"(?:{words})_", name):
            named_later, rest = _without_prefix(name[match.end() :])
            return component or named_later, rest
    return None, name


def _normalized(name: str) -> tuple[str | None, str]:
    name = re.sub(r"[._]+", "_", name).lstrip("_")
    for pattern, replacement in SYNONYMS.items():
        name = re.sub(pattern, replacement, name)
    return _without_prefix(name)


def component_called(name: str) -> str | None:
    """The component that a folder's name means, if it is just a prefix, such as text_encoder_1."""
    component, rest = _normalized(f"{name}_")
    return None if rest else component


def is_unused(name: str) -> bool:
    return _normalized(name) == UNUSED


class Modules:
    """A base model's modules that have a weight, to be found by any of their names. They need no values."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.models = models
        self.unet_config: Any = models["unet"].config
        self.by_place: dict[Place, Any] = {}
        self._by_name: dict[str, list[Place]] = {}
        for component, model in models.items():
            for name, module in model.named_modules():
                if isinstance(getattr(module, "weight", None), nn.Parameter):
                    self._add(Place(component, name.removeprefix("text_model.")), module)

    def _add(self, place: Place, module: nn.Module) -> None:
        self.by_place[place] = module
        names = [place.module]
        if place.component == "unet":
            names.append(unet_name(place.module, self.unet_config))
        for name in names:
            _, normalized = _normalized(name)
            self._by_name.setdefault(normalized, []).append(place)

    def shape(self, place: Place) -> torch.Size:
        return self.by_place[place].weight.shape

    def find(self, name: str, component: str | None = None) -> list[Place]:
        """The modules that `name` may mean: two if nothing says which text encoder. Its prefix outranks `component`."""
        named, normalized = _normalized(name)
        component = named or component
        return [place for place in self._by_name.get(normalized, []) if component in (None, place.component)]
