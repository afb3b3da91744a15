"""From diffusers' names to those of Stability's original code (SGM), which single files and kohya LoRAs use."""

import re
from collections.abc import Mapping
from typing import Any

UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
VAE_RULES = (
    (r"down_blocks", "down"),
    (r"mid_block\.resnets\.0", "mid.block_1"),
    (r"mid_block\.resnets\.1", "mid.block_2"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"resnets", "block"),
    (r"(down|up)samplers\.0", r"\1sample"),
    (r"group_norm", "norm"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
    (r"conv_shortcut", "nin_shortcut"),
    (r"conv_norm_out", "norm_out"),
)
OPEN_CLIP_RULES = (
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"embeddings\.", ""),
    (r"text_projection\.weight", "text_projection"),
    (r"final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
    (r"self_attn\.[qkv]_proj\.", "attn.in_proj_"),
    (r"self_attn", "attn"),
)


def _rewrite(name: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def unet_name(module: str, config: Mapping[str, Any]) -> str:
    """Translate the name of one of the UNet's modules. SGM numbers its blocks straight through the levels."""
    if module in UNET_ENDS:
        return UNET_ENDS[module]
    match = re.fullmatch(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?(\w+)\.(\d+)\.(.+)", module)
    assert match, f"{module} is not a module of SDXL's UNet"
    side, level_text, kind, index_text, rest = match.groups()
    level = int(level_text or 0)
    index = int(index_text)
    per_level = config["layers_per_block"] + 1
    start = per_level * level
    if kind == "downsamplers":
        return f"input_blocks.{start + per_level}.0.op"
    if kind == "upsamplers":  # It comes last in its block: after the resnet, and after the attention if there is one.
        slot = 2 if "Attn" in config["up_block_types"][level] else 1
        return f"output_blocks.{start + per_level - 1}.{slot}.conv"

    slot = 1 if kind == "attentions" else 0
    if kind == "resnets":
        rest = UNET_RESNET[rest]
    if side == "down":
        return f"input_blocks.{start + index + 1}.{slot}.{rest}"
    if side == "mid":
        return f"middle_block.{2 * index + slot}.{rest}"
    return f"output_blocks.{start + index}.{slot}.{rest}"


def vae_name(key: str, config: Mapping[str, Any]) -> str:
    """Translate the key of one of the VAE's tensors. SGM numbers the decoder's levels the other way round."""
    top = len(config["block_out_channels"]) - 1
    key = re.sub(r"up_blocks\.(\d+)", lambda match: f"up.{top - int(match[1])}", key)
    return _rewrite(key, VAE_RULES)


def single_file_key(component: str, key: str, config: Mapping[str, Any]) -> str:
    if component == "unet":
        module, _, tensor = key.rpartition(".")
        return f"model.diffusion_model.{unet_name(module, config)}.{tensor}"
    if component == "vae":
        return f"first_stage_model.{vae_name(key, config)}"
    key = key.removeprefix("text_model.")
    if component == "text_encoder":
        return f"conditioner.embedders.0.transformer.text_model.{key}"
    return f"conditioner.embedders.1.model.{_rewrite(key, OPEN_CLIP_RULES)}"
