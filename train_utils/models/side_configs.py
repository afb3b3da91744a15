"""A ControlNet's or T2I-Adapter's config: measured from its tensors, and checked against the base model's UNet."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from diffusers import ControlNetModel

from ..formats.side_models import OLD_ADAPTER, TITLES, UNION, SideKind, StoredNames

Config = dict[str, Any]
Shapes = Mapping[str, Sequence[int]]

RGB = 3
VERSION_BY_TEXT_WIDTH = {768: "1.5", 1024: "2"}
# What a ControlNet's inputs and residuals depend on. Its depth and its attention are its own.
SHARED_WITH_THE_UNET = (
    "block_out_channels",
    "layers_per_block",
    "cross_attention_dim",
    "projection_class_embeddings_input_dim",
)


@dataclass(frozen=True)
class Host:
    """What a side model has to fit."""

    unet: Mapping[str, Any]  # Its config.
    latent_stride: int
    control_channels: int | None = RGB  # None takes any number.


class _Tensors:
    """A file's shapes, by diffusers' names whichever names it has."""

    def __init__(self, shapes: Shapes, stored_name: StoredNames) -> None:
        self.shapes = shapes
        self.stored_name = stored_name

    def has(self, module: str) -> bool:
        return self.stored_name(f"{module}.weight") in self.shapes

    def count(self, pattern: str) -> int:
        """How many modules there are whose names are `pattern` with 0, 1, 2 and so on in its braces."""
        number = 0
        while self.has(pattern.format(number)):
            number += 1
        return number

    def channels(self, module: str) -> tuple[int, int]:
        """A layer's inputs and outputs. A missing one gets a stand-in, and is reported with all that are missing."""
        outputs, inputs, *_ = self.shapes.get(self.stored_name(f"{module}.weight"), (1, 1))
        return inputs, outputs


def _measure_controlnet(tensors: _Tensors, host: Host) -> Config:
    """Start from a copy of the UNet. The small and mid-sized ControlNets have less attention than that, or none."""
    arguments = inspect.signature(ControlNetModel.__init__).parameters
    config = {name: value for name, value in host.unet.items() if name in arguments}

    levels = [f"down_blocks.{level}" for level in range(len(config["block_out_channels"]))]
    attends = {block: tensors.has(f"{block}.attentions.0.proj_in") for block in (*levels, "mid_block")}
    config["down_block_types"] = ["CrossAttnDownBlock2D" if attends[level] else "DownBlock2D" for level in levels]
    config["mid_block_type"] = "UNetMidBlock2DCrossAttn" if attends["mid_block"] else "UNetMidBlock2D"
    config["transformer_layers_per_block"] = [
        tensors.count(block + ".attentions.0.transformer_blocks.{}.norm1")
        for block in (*levels[:-1], "mid_block" if attends["mid_block"] else levels[-1])  # These two share a depth.
    ]

    text_layers = (shape for name, shape in tensors.shapes.items() if name.endswith("attn2.to_k.weight"))
    if shape := next(text_layers, None):
        config["cross_attention_dim"] = shape[1]
    if not tensors.has("add_embedding.linear_1"):
        config["addition_embed_type"] = None
    config["in_channels"], _ = tensors.channels("conv_in")

    # After its first convolution, each pair of them halves the control image and widens it.
    config["conditioning_channels"], first_width = tensors.channels("controlnet_cond_embedding.conv_in")
    halvings = tensors.count("controlnet_cond_embedding.blocks.{}") // 2
    widths = [tensors.channels(f"controlnet_cond_embedding.blocks.{2 * pair + 1}")[1] for pair in range(halvings)]
    config["conditioning_embedding_out_channels"] = [first_width, *widths]
    return config


def _measure_adapter(tensors: _Tensors, host: Host) -> Config:
    """Its input is the control image cut into squares: of two latents' side for SDXL, and of one's for SD 1.5."""
    inputs, _ = tensors.channels("adapter.conv_in")
    side = 2 * host.latent_stride
    widths = host.unet["block_out_channels"]
    return {
        "adapter_type": "full_adapter" if inputs % side**2 else "full_adapter_xl",
        "in_channels": inputs // side**2,
        "downscale_factor": side,
        "channels": [*widths, widths[-1]],
        "num_res_blocks": sum(name.endswith(".block1.weight") for name in tensors.shapes) // (len(widths) + 1),
    }


def measured_config(kind: SideKind, shapes: Shapes, host: Host) -> Config:
    """The config of a file that has none. What no shape shows, such as the number of heads, is as in the UNet."""
    tensors = _Tensors(shapes, StoredNames(kind, shapes, host.unet))
    measure = _measure_controlnet if kind == "ControlNetModel" else _measure_adapter
    return {"_class_name": kind, **measure(tensors, host)}


def _difference(config: Config, wanted: Config) -> str | None:
    for name, value in wanted.items():
        if config.get(name, value) != value:
            return f"its {name} is {config[name]}, where the base model needs {value}"
    return None


def _controlnet_misfit(config: Config, host: Host) -> str | None:
    if "num_control_type" in config:  # Its authors' config names the plain class.
        return f"{UNION}, which is not supported"
    if config.get("addition_embed_type") != "text_time":
        version = VERSION_BY_TEXT_WIDTH.get(config.get("cross_attention_dim", 0), "1.5 or 2")
        return f"a ControlNet for Stable Diffusion {version}, not for SDXL"
    wanted = {name: host.unet[name] for name in SHARED_WITH_THE_UNET}
    if config.get("in_channels") != host.unet["out_channels"]:  # Beside an inpainting UNet, it may see only latents.
        wanted["in_channels"] = host.unet["in_channels"]
    if difference := _difference(config, wanted):
        return f"a ControlNet for another UNet: {difference}"
    return _channel_misfit("ControlNetModel", config.get("conditioning_channels", RGB), host)


def _adapter_misfit(config: Config, host: Host) -> str | None:
    if config.get("adapter_type") != "full_adapter_xl":
        return f"{OLD_ADAPTER}, not for SDXL"
    widths = host.unet["block_out_channels"]
    wanted = {"channels": [*widths, widths[-1]], "downscale_factor": 2 * host.latent_stride}
    if difference := _difference(config, wanted):
        return f"a T2I-Adapter for another UNet: {difference}"
    channels = config.get("in_channels", RGB)
    return None if channels == 1 else _channel_misfit("T2IAdapter", channels, host)  # One channel gets the grey image.


def _channel_misfit(kind: SideKind, channels: int, host: Host) -> str | None:
    if host.control_channels in (None, channels):
        return None
    return f"{TITLES[kind]} for {channels}-channel control images, and these have {host.control_channels} channels"


def misfit(kind: SideKind, config: Config, host: Host) -> str | None:
    """What the model with this config is, unless it is of this `kind` and can steer the host."""
    found = config.get("_class_name")
    if found == "ControlNetUnionModel":
        return f"{UNION}, which is not supported"
    if found != kind:
        title = TITLES.get(found, f"a {found}") if found else "another kind of model"
        return f"{title}, not {TITLES[kind]} for SDXL"
    return _controlnet_misfit(config, host) if kind == "ControlNetModel" else _adapter_misfit(config, host)
