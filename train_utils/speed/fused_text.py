"""The layers of a CLIP text encoder, fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CLIPTextConfig
from transformers.activations import GELUActivation, QuickGELUActivation
from transformers.models.clip.modeling_clip import CLIPMLP, CLIPAttention, CLIPEncoder, CLIPEncoderLayer

from ..precision.attention import attend
from .fusion import Fusion, merge_heads, split_qkv
from .projection import Norm, Projection
from .stock_layers import LAYER_METHODS

ACTIVATIONS = (GELUActivation, QuickGELUActivation)
PLAIN_ARGUMENTS = {"inputs_embeds", "is_causal", "output_hidden_states", "return_dict"}


def layer_forward(
    hidden: Tensor, projections: Sequence[Projection], norms: Sequence[Norm], heads: int, activation: Any
) -> Tensor:
    """Compute `CLIPEncoderLayer.forward`, where each token sees those before it."""
    to_qkv, to_out, fc1, fc2 = projections
    norm1, norm2 = norms
    batch, tokens, width = hidden.shape
    with torch.autocast(hidden.device.type, enabled=False):
        x = hidden.reshape(batch * tokens, width).to(norm1.weight.dtype)
        # x += attention(norm1(x))
        q, k, v = split_qkv(to_qkv(x, before=norm1), batch, tokens, heads)
        x = x + to_out(merge_heads(attend(q, k, v, is_causal=True), x.shape))
        # x += mlp(norm2(x))
        x = x + fc2(activation(fc1(x, before=norm2)))
        return x.view(batch, tokens, width)


def _is_stock_layer(block: Any) -> bool:
    if (type(block), type(block.self_attn), type(block.mlp)) != (CLIPEncoderLayer, CLIPAttention, CLIPMLP):
        return False
    attention = block.self_attn
    is_plain = not attention.dropout and attention.scale == attention.head_dim**-0.5
    return is_plain and type(block.mlp.activation_fn) in ACTIVATIONS and not block.gradient_checkpointing


class TextFusion(Fusion):
    title = "text encoder layers"
    methods = (
        (CLIPEncoderLayer, "forward"),
        (CLIPAttention, "forward"),
        (CLIPMLP, "forward"),
        *((activation, "forward") for activation in ACTIVATIONS),
        *LAYER_METHODS,
    )
    watched = ("p", "eps", "scale", "dropout", "head_dim", "gradient_checkpointing")
    function = staticmethod(layer_forward)
    is_wired_as_known = staticmethod(_is_stock_layer)

    @staticmethod
    def blocks_of(model: Any) -> list[Any]:
        is_text = type(model) is CLIPEncoder and model.config.model_type == "clip_text_model"
        if is_text and all(_is_stock_layer(layer) for layer in model.layers):
            return list(model.layers)
        return []

    @staticmethod
    def new_block() -> nn.Module:
        return CLIPEncoderLayer(CLIPTextConfig(hidden_size=8, intermediate_size=8, num_attention_heads=1))

    @staticmethod
    def layer_groups(block: Any) -> list[list[Any]]:
        attention = block.self_attn
        return [
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.out_proj],
            [block.mlp.fc1],
            [block.mlp.fc2],
        ]

    @staticmethod
    def norms_of(block: Any) -> list[Any]:
        return [block.layer_norm1, block.layer_norm2]

    @staticmethod
    def trial_inputs(block: Any, random: Callable[..., Tensor], batch: int) -> list[Tensor]:
        hidden = random(batch, 35, block.embed_dim)
        return [hidden, hidden.detach()]

    @staticmethod
    def call(block: Callable[..., Tensor], hidden: Tensor, context: Tensor) -> Tensor:
        return block(hidden, None, is_causal=True)

    def context_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Return the token embeddings, unless there is a mask. transformers passes none if attention is only causal."""
        given = {name for name, value in kwargs.items() if value is not None and value is not False}
        is_plain = not args and "is_causal" in given and given <= PLAIN_ARGUMENTS
        return kwargs["inputs_embeds"] if is_plain else None

    def arguments(self, context: Tensor, *, has_adapters: bool, with_dropout: bool) -> list[tuple[Any, ...]]:
        projections = self.projections(len(context), has_adapters=has_adapters, with_dropout=with_dropout)
        return [
            (block_projections, norms, block.self_attn.num_heads, block.mlp.activation_fn)
            for block, block_projections, norms in zip(self.blocks, projections, self.norms, strict=True)
        ]
