"""Calling a file what it is, when it is not an adapter for the model at hand."""

import re
from collections.abc import Collection, Mapping, Sequence

from ..formats.side_models import first_match, side_kind, title_of, unsupported_control
from .names import split_key

Shapes = Mapping[str, Sequence[int]]

EMBEDDING_KEYS = {"clip_l", "clip_g", "text_encoders_0", "text_encoders_1", "emb_params"}
# By a pattern in some tensor's name, with underscores for its dots. The first that is found counts.
NOT_A_LORA = {
    "oft_(blocks|diag|R)|boft_": "an OFT adapter, which is not supported",
    "_a1_weight$": "a GLoRA, which is not supported",
    "_on_input$|_ia3_l": "an IA3 adapter, which is not supported",
    "^model_diffusion_model_.*_bias$": "a whole model; `lora_tool extract` makes a LoRA from one",
    "^(first_stage_model_)?(post_)?quant_conv_weight$": "a VAE",
}
MODELS_BY_NAME = {
    "double_blocks_|single_blocks_|single_transformer_blocks_": "Flux or a model like it",
    "img_mlp_net|txt_mlp_net": "Qwen-Image",
    "joint_blocks_|ff_context|attn_add_[qkv]_proj": "Stable Diffusion 3 or a model like it",
    r"blocks_\d+_cross_attn_[qkvo]_": "Wan or a model like it",
    "lora_prior_": "Stable Cascade",
    "motion_modules_": "AnimateDiff",
    r"^(lora_)?(transformer|diffusion_model|unet)_(transformer_blocks|blocks|layers)_\d": "a diffusion transformer",
    r"model_layers_\d+_self_attn": "a language model",
}
MODELS_BY_TEXT_WIDTH = {768: "Stable Diffusion 1.x", 1024: "Stable Diffusion 2.x", 1280: "SDXL's refiner"}
FIRST_LEVEL_ATTENTION = "down_blocks_0_attentions|input_blocks_[12]_1_"  # SDXL has none there.


def is_embedding(names: Collection[str]) -> bool:
    return bool(names) and set(names) <= EMBEDDING_KEYS


def _first_found(titles: Mapping[str, str], shapes: Shapes) -> str | None:
    return first_match([name.replace(".", "_") for name in shapes], titles)


def _text_width(shapes: Shapes) -> int | None:
    """The width of the text states that the UNet takes, as the factors on a cross-attention's key or value show it."""
    widths: dict[str, int] = {}
    for name, shape in shapes.items():
        key = split_key(name)
        if not (key and re.search("attn2.*to_[kv]$", key.module) and len(shape) > 1):
            continue
        if key.part in ("lora_A", "hada_w1_b", "lokr_w1", "lokr_w1_b", "lokr_w2", "lokr_w2_b"):
            widths[key.module] = widths.get(key.module, 1) * shape[1]  # A LoKr's is the product of its two factors'.
    return next(iter(widths.values()), None)


def other_model(shapes: Shapes) -> str | None:
    """The model that an adapter is for, if its tensors show that it is not SDXL."""
    return (
        _first_found(MODELS_BY_NAME, shapes)
        or MODELS_BY_TEXT_WIDTH.get(_text_width(shapes) or 0)
        or _first_found({FIRST_LEVEL_ATTENTION: "Stable Diffusion 1.x or 2.x"}, shapes)
    )


def what_it_is(shapes: Shapes) -> str | None:
    """Words to follow "the file is", or None if its tensors show nothing but an adapter for some shape of SDXL."""
    if is_embedding(shapes):
        return "a textual-inversion embedding"
    if side_kind(shapes) or unsupported_control(shapes):
        return title_of(shapes)
    if title := _first_found(NOT_A_LORA, shapes):
        return title
    if not any(map(split_key, shapes)):
        return f"no LoRA, LoHa or LoKr: it holds tensors such as {next(iter(shapes))}" if shapes else "empty"
    model = other_model(shapes)
    return f"an adapter for {model}, not for SDXL" if model else None
