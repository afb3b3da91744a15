"""What a training step holds beside its weights, counted from the tensors that autograd saves.

`benchmarks.memory` holds these counts against a trace of the real step.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from diffusers import ControlNetModel, Transformer2DModel, UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D, Upsample2D
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..speed.frozen_layers import lean_layers
from ..speed.fused_text import TextFusion
from ..speed.fused_unet import UNetFusion
from ..speed.quantization import QuantizedConv2d
from ..speed.stock_layers import adapter_kind

BLOCK_TYPES = (BasicTransformerBlock, ResnetBlock2D)  # Each is checkpointed, or exchanged between ranks, as one.
STACKS = 1.2  # Stacked adapters against their own numbers, for the zeros beside the diagonal.
TEXT_INPUTS = ("attn2.to_k", "attn2.to_v")


@dataclass(frozen=True)
class Stage:
    """A part of the forward pass. Sizes are in bytes."""

    name: str
    kept: int  # From forward until its own backward.
    trained: int = 0  # The numbers whose gradients its backward produces.
    scratch: int = 0  # Held only during its backward.
    kept_if_checkpointed: int | None = None  # None if it cannot be checkpointed.
    work: int = 0  # The multiplications that recomputing it repeats.
    stacked: int = 0  # Numbers whose gradients arrive all at once, and so lie beside those of an earlier batch.


@dataclass(frozen=True)
class Arithmetic:
    item_size: int  # Of the dtype that products compute in.
    uses_autocast: bool = False
    has_fp32_norms: bool = False  # Autocast's rule on GPUs, whose fp32 copies are kept.
    may_fuse: bool = False  # And frozen convolutions and norms keep less.
    is_compiled: bool = False  # What the compiler keeps is unknown, so it counts as keeping all.
    update_size: int = 0  # What updating a weight during backward takes, for each of its numbers.


def _trained(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The linear and convolutional layers, with or without adapters, but not the layers inside an adapter."""
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | nn.Linear | nn.Conv2d):
            yield prefix + name, child
        elif not isinstance(child, BLOCK_TYPES):
            yield from _layers(child, f"{prefix}{name}.")


class Footprint:
    """Counts what each stage of a model keeps. `latent_pixels` and `text_tokens` are over the whole batch."""

    def __init__(self, model: nn.Module, latent_pixels: int, text_tokens: int, arithmetic: Arithmetic) -> None:
        self.latent_pixels = latent_pixels
        self.text_tokens = text_tokens
        self.arithmetic = arithmetic
        self.item = arithmetic.item_size
        self.norm = 4 if arithmetic.has_fp32_norms else self.item
        self.trained = _trained(model)
        self.largest_trained = max((p.numel() for p in model.parameters() if p.requires_grad), default=0)
        nets = {n: m for n, m in model.named_modules() if isinstance(m, UNet2DConditionModel | ControlNetModel)}
        has_controlnet = any(isinstance(net, ControlNetModel) for net in nets.values())
        kinds = (UNetFusion, TextFusion) if arithmetic.may_fuse else ()
        self.fused = {block for m in model.modules() for kind in kinds for block in kind.fusable_blocks(m)}
        unets = (net for net in nets.values() if arithmetic.may_fuse and isinstance(net, UNet2DConditionModel))
        self.lean = {layer for unet in unets for layer in lean_layers(unet)}
        self.stages = [self._text_layer(m) for m in model.modules() if type(m).__name__ == "CLIPEncoderLayer"]
        for name, net in sorted(nets.items(), key=lambda item: not isinstance(item[1], ControlNetModel)):
            # A ControlNet's residuals join the UNet on its way up, so backward never visits the way down.
            self.stages += self._net(name, net, only_up=has_controlnet and not _trained(net))
        elsewhere = self.trained - sum(stage.trained for stage in self.stages)
        casts_elsewhere = elsewhere * self.item if arithmetic.uses_autocast else 0
        self.stages.insert(0, Stage("the rest", casts_elsewhere, elsewhere))
        blocks = (stage for stage in self.stages if stage.kept_if_checkpointed is not None)
        by_cost = sorted(blocks, key=lambda b: b.work / max(1, b.kept - (b.kept_if_checkpointed or 0)))
        self.cheapest_first = [block.name for block in by_cost]

    def _casts(self, module: nn.Module) -> int:
        """Count the bytes of the half copies that autocast keeps of the trained weights."""
        if not self.arithmetic.uses_autocast:
            return 0
        cast = (p for p in module.parameters() if p.requires_grad and p.element_size() > self.item)
        return self.item * sum(p.numel() for p in cast)

    def _keeps_input(self, layer: Any) -> bool:
        """Whether a frozen layer keeps its input. torch's convolution does; a quantized or lean one does not."""
        plain = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
        return isinstance(plain, nn.Conv2d) and not isinstance(plain, QuantizedConv2d) and plain not in self.lean

    def _norm_size(self, norm: nn.Module) -> int:
        return self.item if norm in self.lean else self.norm

    def _kept_by_fused_adapters(self, block: nn.Module, pixels: int) -> int:
        total = 0
        for name, layer in _layers(block):
            if kind := adapter_kind(layer):
                rows = self.text_tokens if name in TEXT_INPUTS else pixels
                total += rows * self.item * kind.rank
                if kind.is_dora:
                    total += rows * self.item * layer.out_features
                if kind.inner_dropout.network:
                    total += rows * 2 * kind.rank
                if kind.input_dropout:  # Its mask, and for the text also what that leaves.
                    total += rows * layer.in_features
                    if name in TEXT_INPUTS:
                        total += rows * layer.in_features * self.item
        return total

    def _kept_by_layers(self, module: nn.Module, pixels: int) -> int:
        """What training a layer, or an adapter on it, adds to that which a frozen one keeps."""
        total = 0
        shares_inputs = self.item == 4
        for name, layer in _layers(module):
            if not _trained(layer):
                continue
            has_adapter = isinstance(layer, BaseTunerLayer)
            weight = (layer.get_base_layer() if has_adapter else layer).weight
            if name == "time_emb_proj":
                rows = 1
            elif name in TEXT_INPUTS:
                rows = self.text_tokens
            else:
                rows = pixels
            inputs = rows * weight.shape[1]
            outputs = rows * len(weight)
            is_kept_anyway = name.endswith("to_out.0") or self._keeps_input(layer)
            if has_adapter and not shares_inputs:  # peft casts the input to fp32, so each adapter has its own copy.
                total += inputs * (self.item if self.arithmetic.uses_autocast else 4)
            elif not (is_kept_anyway or (shares_inputs and name.endswith(("to_k", "to_v")))):
                total += inputs * self.item
            if isinstance(layer, LoraLayer) and layer.active_adapters[0] in layer.lora_A:
                adapter = layer.active_adapters[0]
                total += rows * layer.r[adapter] * self.item
                if layer.use_dora.get(adapter):
                    total += 2 * outputs * self.item
                if isinstance(layer.lora_dropout[adapter], nn.Dropout):  # A GPU's mask has one byte a number.
                    total += inputs * (1 if self.arithmetic.has_fp32_norms else 8)
            elif has_adapter:
                total += weight.numel() * self.item  # LoHa and LoKr build their whole update, and multiply by that.
                if name == "ff.net.0.proj":  # They answer in their input's dtype, the norm's, and GEGLU keeps that.
                    total += 3 * outputs * (self.norm - self.item) // 2
        return total

    def _text_layer(self, layer: Any) -> Stage:
        size = self.text_tokens * layer.embed_dim
        trained = _trained(layer)
        if layer in self.fused:  # Two norms' inputs, attention's four tensors, and eight around the activation.
            kept = size * 14 * self.item + self._kept_by_fused_adapters(layer, self.text_tokens)
            return Stage("text", kept + int(STACKS * self.item * trained), trained)
        kept = size * (2 * self.norm + 12 * self.item)
        return Stage("text", kept + self._kept_by_layers(layer, self.text_tokens) + self._casts(layer), trained)

    def _block(self, name: str, block: Any, pixels: int) -> Stage:
        if block in self.fused:
            # The inputs of three norms; attention's six tensors; GEGLU's input of eight.
            entering = block.dim
            widths = 28 if self.arithmetic.is_compiled else 17
            kept = pixels * entering * widths * self.item
            scratch = pixels * entering * 20 * self.item
        elif isinstance(block, BasicTransformerBlock):  # The same, and GEGLU's gate.
            entering = block.dim
            kept = pixels * entering * (3 * self.norm + 18 * self.item)
            scratch = pixels * entering * 20 * self.item
        else:
            # For each convolution: the inputs of its norm, of its activation and of itself.
            entering = block.in_channels
            norm = self._norm_size(block.norm1)
            conv_input = self.item if self._keeps_input(block.conv1) else 0
            kept = pixels * (entering + block.out_channels) * (2 * norm + conv_input)
            if block.conv_shortcut is not None:
                kept += pixels * entering * conv_input
            scratch = pixels * entering * 6 * norm
        if isinstance(block, BasicTransformerBlock):
            kept += 2 * self.text_tokens * entering * self.item  # The text's key and value.
        if block in self.fused:
            kept += self._kept_by_fused_adapters(block, pixels)
            casts = 0
        else:
            kept += self._kept_by_layers(block, pixels)
            casts = self._casts(block)
        work = pixels * sum(p.numel() for p in block.parameters())
        return Stage(
            name,
            kept=kept + casts,
            trained=_trained(block),
            scratch=scratch + casts,
            kept_if_checkpointed=pixels * entering * self.item + casts,
            work=work,
        )

    def _net(self, prefix: str, net: Any, *, only_up: bool) -> Iterator[Stage]:
        top = len(net.down_blocks) - 1
        if isinstance(net, ControlNetModel):
            widths = reversed(net.config.conditioning_embedding_out_channels)
            yield Stage("control", self.latent_pixels * self.item * sum(4 * w * 4**i for i, w in enumerate(widths)))
        # The stacked adapters live through the step, and their gradients are unstacked at its end.
        if stacked := sum(_trained(block) for block in net.modules() if block in self.fused):
            yield Stage("stacks", int(STACKS * self.item * stacked), stacked=stacked)
        sides = []
        if not only_up:
            sides += [(f"down_blocks.{i}", i) for i in range(top + 1)]
            sides.append(("mid_block", top))
        sides += [(f"up_blocks.{i}", top - i) for i in range(len(getattr(net, "up_blocks", ())))]
        for side, level in sides:
            pixels = self.latent_pixels // 4**level
            for name, part in net.get_submodule(side).named_modules(prefix=f"{prefix}.{side}".lstrip(".")):
                if isinstance(part, BLOCK_TYPES):
                    yield self._block(name, part, pixels)
                elif isinstance(part, Transformer2DModel):
                    yield Stage(
                        name,
                        pixels * part.in_channels * self._norm_size(part.norm) + self._kept_by_layers(part, pixels),
                    )
                elif isinstance(part, Upsample2D):
                    conv_input = 4 * pixels * part.channels * self.item if self._keeps_input(part.conv) else 0
                    yield Stage(name, conv_input + self._kept_by_layers(part, 4 * pixels))

    @property
    def scratch(self) -> int:
        return max(stage.scratch for stage in self.stages)

    def peak(self, checkpointed: Collection[str], gradient_size: int, *, passes: int = 1, accumulates: bool) -> int:
        """Return the most bytes held during backward, which frees each stage's activations as it adds its gradients."""
        chosen = set(checkpointed)
        held = [(stage.kept_if_checkpointed or 0) if stage.name in chosen else stage.kept for stage in self.stages]
        has_gradients = accumulates
        total = passes * sum(held)
        if has_gradients:
            total += self.trained * gradient_size
        peak = 0
        for _ in range(passes):
            for stage, stage_held in zip(reversed(self.stages), reversed(held), strict=True):
                total -= stage_held
                if not has_gradients:
                    total += stage.trained * gradient_size
                update = self.arithmetic.update_size * min(stage.trained, self.largest_trained)
                stacked_gradients = 4 * stage.stacked if has_gradients else 0
                peak = max(peak, total + stage.kept + stage.scratch + update + stacked_gradients)
            has_gradients = True
        return peak
