"""The layers of a CLIP text encoder, fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.activations import GELUActivation, QuickGELUActivation
from transformers.models.clip.modeling_clip import CLIPMLP, CLIPAttention, CLIPEncoder, CLIPEncoderLayer

from ..precision.attention import attend
from .fusion import Fusion
from .projection import Norm, Projection
from .stock_layers import LAYER_METHODS

ACTIVATIONS = (GELUActivation, QuickGELUActivation)
PLAIN_ARGUMENTS = {"inputs_embeds", "is_causal", "output_hidden_states", "return_dict"}


def layer_forward(
    hidden: Tensor, projections: Sequence[Projection], norms: Sequence[Norm], heads: int, activation: Any
) -> Tensor:
    """`CLIPEncoderLayer.forward`, where each token sees those before it."""
    (qkv, out, widen, narrow), (batch, tokens, width) = projections, hidden.shape
    with torch.autocast(hidden.device.type, enabled=False):
        x = hidden.reshape(batch * tokens, width).to(norms[0].weight.dtype)
        q, k, v = (part.transpose(1, 2) for part in qkv(x, norms[0]).view(batch, tokens, 3, heads, -1).unbind(2))
        x = x + out(attend(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))
        return (x + narrow(activation(widen(x, norms[1])))).view(batch, tokens, width)


def _is_stock_layer(layer: Any) -> bool:
    if (type(layer), type(layer.self_attn), type(layer.mlp)) != (CLIPEncoderLayer, CLIPAttention, CLIPMLP):
        return False
    attention = layer.self_attn
    is_plain = not attention.dropout and attention.scale == attention.head_dim**-0.5
    return is_plain and type(layer.mlp.activation_fn) in ACTIVATIONS and not layer.gradient_checkpointing


class TextFusion(Fusion):
    title = "text encoder layers"
    methods = (
        *((kind, "forward") for kind in (CLIPEncoderLayer, CLIPAttention, CLIPMLP, *ACTIVATIONS)),
        *LAYER_METHODS,
    )
    watched = ("p", "eps", "scale", "dropout", "head_dim", "gradient_checkpointing")
    function = staticmethod(layer_forward)

    @staticmethod
    def blocks_of(model: Any) -> list[Any]:
        is_text = type(model) is CLIPEncoder and model.config.model_type == "clip_text_model"
        return list(model.layers) if is_text and all(map(_is_stock_layer, model.layers)) else []

    @staticmethod
    def layer_groups(block: Any) -> list[list[Any]]:
        attention = block.self_attn
        singles = attention.out_proj, block.mlp.fc1, block.mlp.fc2
        return [[attention.q_proj, attention.k_proj, attention.v_proj], *([layer] for layer in singles)]

    @staticmethod
    def norms_of(block: Any) -> list[Any]:
        return [block.layer_norm1, block.layer_norm2]

    @staticmethod
    def trial_inputs(block: Any, random: Callable[..., Tensor], batch: int) -> list[Tensor]:
        return [hidden := random(batch, 35, block.embed_dim), hidden.detach()]

    @staticmethod
    def call(block: Callable[..., Tensor], hidden: Tensor, context: Tensor) -> Tensor:
        return block(hidden, None, is_causal=True)

    def context_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """transformers passes no mask if the attention is only causal."""
        given = {name for name, value in kwargs.items() if value is not None and value is not False}
        is_plain = not args and "is_causal" in given and given <= PLAIN_ARGUMENTS
        return kwargs["inputs_embeds"] if is_plain else None

    def arguments(self, context: Tensor, *, has_adapters: bool, drops: bool) -> list[tuple[Any, ...]]:
        projections = self.projections(len(context), has_adapters=has_adapters, drops=drops)
        return [
            (own, norms, block.self_attn.num_heads, block.mlp.activation_fn)
            for block, own, norms in zip(self.blocks, projections, self.norms, strict=True)
        ]
