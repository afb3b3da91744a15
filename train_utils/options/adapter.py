"""The options of the scripts that train an adapter. A class's first docstring line is its heading in `--help`."""

from dataclasses import dataclass
from typing import Literal

from . import conditions as when
from .specs import When, option, specs_of

MAX_RANK = 4096
WITHOUT_LOKR = When("without --adapter_type lokr", lambda opts: opts.adapter_type != "lokr")
ON_LYCORIS = When("on LoHa or LoKr", lambda opts: opts.adapter_type != "lora")
WITHOUT_CONVOLUTIONS = When(
    "without --lora_targets convolutions", lambda opts: opts.lora_targets != "convolutions" and not opts.target_pattern
)


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """The adapter's layers."""

    conv_rank: int | None = option(
        None,
        "The rank on 3x3 convolutions; by default --rank.",
        at_least=1,
        below=2**31,
        ignored=[WITHOUT_CONVOLUTIONS],
    )
    conv_alpha: float | None = option(
        None, "Their alpha; by default it keeps the others' alpha / rank.", above=0, ignored=[WITHOUT_CONVOLUTIONS]
    )
    target_pattern: tuple[str, ...] = option(
        (),
        "In place of --lora_targets, adapt the layers whose names match a regular expression. Names are like "
        "`unet.mid_block.attentions.0.transformer_blocks.1.attn2.to_k` and `text_encoder_2.encoder.layers.0.mlp.fc1`.",
        overrides=["lora_targets"],
    )
    exclude_pattern: tuple[str, ...] = option((), "Leave out the layers whose names match.")
    rank_pattern: tuple[str, ...] = option((), "`PATTERN=RANK` for the layers that match; the first match counts.")
    alpha_pattern: tuple[str, ...] = option((), "`PATTERN=ALPHA`, in the same way.")
    adapter_init: Literal["peft", "kohya"] = option(
        "peft", "Whose starting weights. With kohya, a LoKr whose second factor is whole also ignores alpha."
    )
    network_dropout: float = option(0.0, "Dropout between LoRA's down and up matrices.", at_least=0, below=1)
    rank_dropout: float = option(
        0.0, "Drop whole ranks for each sample; for LoHa and LoKr, the update's rows.", at_least=0, below=1
    )
    module_dropout: float = option(0.0, "Drop a layer's whole adapter for a batch.", at_least=0, below=1)


@dataclass(frozen=True, kw_only=True)
class AdapterFlags(LayerOptions):
    """Adapter."""

    rank: int = option(
        4, f"The adapter's rank: up to {MAX_RANK}, or any for LoKr.", at_least=1, below=2**31, essential=True
    )
    lora_alpha: float | None = option(
        None, "The update is scaled by alpha / rank; by default alpha = rank.", above=0, essential=True
    )
    lora_dropout: float = option(
        0.0, "Dropout on the adapter's input; for LoHa and LoKr, peft's rank dropout.", at_least=0, below=1
    )
    adapter_type: Literal["lora", "loha", "lokr"] = option("lora", "LoRA, or LyCORIS' LoHa or LoKr.")
    lokr_factor: int | None = option(
        None,
        "The most rows or columns of LoKr's first factor; a lower one learns more.",
        at_least=1,
        ignored=[WITHOUT_LOKR],
    )
    use_dora: bool = option(False, "Also learn each output's magnitude (DoRA).")
    lora_targets: Literal["attention", "feedforward", "convolutions"] = option(
        "attention", "What gets adapters; each choice includes those before it.", essential=True
    )
    init_lora: str | None = option(
        None, "Continue from this file, in either format; it sets kind, rank and targets.", in_trial=False
    )
    train_text_encoder: bool = option(False, "Also train both text encoders.", essential=True)
    text_encoder_lr: float | None = option(
        None,
        "Their learning rate; by default the UNet's.",
        at_least=0,
        needs="train_text_encoder",
        ignored=[when.WITH_ONE_RATE, when.WITH_RELATIVE_STEP],
    )
    text_encoder_2_lr: float | None = option(
        None,
        "Another rate for the second, larger one.",
        at_least=0,
        needs="train_text_encoder",
        ignored=[when.WITH_ONE_RATE, when.WITH_RELATIVE_STEP],
    )
    loraplus_lr_ratio: float | None = option(
        None,
        "LoRA+: multiplies the up matrices' rate; 16 is usual.",
        above=0,
        ignored=[when.WITH_ONE_RATE, when.WITH_RELATIVE_STEP, ON_LYCORIS],
    )
    scale_weight_norms: float | None = option(
        None, "After each step, shrink any layer's update whose norm is above this.", above=0
    )
    adam_weight_decay_text_encoder: float | None = option(
        None, "Their weight decay; by default the UNet's.", at_least=0, needs="train_text_encoder"
    )
    new_tokens: tuple[str, ...] = option((), "Textual inversion of these words, such as `<toy>` (pivotal tuning).")
    new_token_init: str = option(
        "toy", "New tokens start from this text, with one vector for each of its tokens.", needs="new_tokens"
    )
    new_token_lr: float = option(
        5e-4,
        "The new tokens' learning rate.",
        at_least=0,
        needs="new_tokens",
        ignored=[when.WITH_ONE_RATE, when.WITH_RELATIVE_STEP],
    )
    output_kohya_format: bool | None = option(
        None, "The file that ComfyUI and A1111 read is written too, unless this is `false`.", exact=False
    )


# What an adapter looks like, as against what else such a script trains: the text encoders and new tokens.
ADAPTER_SHAPE = (
    "rank",
    "lora_alpha",
    "lora_dropout",
    "adapter_type",
    "lora_targets",
    "loraplus_lr_ratio",
    "scale_weight_norms",
    *specs_of(LayerOptions),
)
