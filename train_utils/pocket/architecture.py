"""Randomly initialised models with SDXL's topology, from pocket size to the real size."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, UNet2DConditionModel
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer


@dataclass(frozen=True)
class Dimensions:
    """The defaults are those of SDXL 1.0."""

    resolution: int = 1024
    unet_widths: tuple[int, ...] = (320, 640, 1280)
    unet_heads: tuple[int, ...] = (5, 10, 20)
    transformer_depths: tuple[int, ...] = (1, 2, 10)
    layers_per_block: int = 2
    unet_groups: int = 32
    time_id_width: int = 256
    vae_widths: tuple[int, ...] = (128, 256, 512, 512)
    vae_groups: int = 32
    text_widths: tuple[int, int] = (768, 1280)
    text_layers: tuple[int, int] = (12, 32)
    text_heads: tuple[int, int] = (12, 20)
    vocabulary: int = 49408


POCKET = Dimensions(
    resolution=64,
    unet_widths=(32, 64, 96),
    unet_heads=(2, 2, 3),
    transformer_depths=(1, 1, 1),
    layers_per_block=1,
    unet_groups=4,
    time_id_width=8,
    vae_widths=(16, 32, 48, 64),
    vae_groups=1,  # Narrow groups normalise colour away.
    text_widths=(32, 32),
    text_layers=(2, 2),
    text_heads=(2, 2),
    vocabulary=640,
)


def build_unet(size: Dimensions) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=size.resolution // 8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=size.unet_widths,
        attention_head_dim=size.unet_heads,
        transformer_layers_per_block=size.transformer_depths,
        layers_per_block=size.layers_per_block,
        norm_num_groups=size.unet_groups,
        cross_attention_dim=sum(size.text_widths),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=size.time_id_width,
        projection_class_embeddings_input_dim=6 * size.time_id_width + size.text_widths[1],
    )


def build_vae(size: Dimensions) -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=size.vae_widths,
        layers_per_block=size.layers_per_block,
        norm_num_groups=size.vae_groups,
        latent_channels=4,
        sample_size=size.resolution,
        scaling_factor=0.13025,
    )


def build_text_encoder(
    size: Dimensions, tokenizer: CLIPTokenizer, index: int
) -> CLIPTextModel | CLIPTextModelWithProjection:
    config = CLIPTextConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.text_widths[index],
        intermediate_size=4 * size.text_widths[index],
        projection_dim=size.text_widths[index],
        num_hidden_layers=size.text_layers[index],
        num_attention_heads=size.text_heads[index],
        hidden_act="quick_gelu" if index == 0 else "gelu",
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return CLIPTextModel(config) if index == 0 else CLIPTextModelWithProjection(config)


def build_tokenizer(words: Iterable[str]) -> CLIPTokenizer:
    """A CLIP tokenizer that gives each of `words` one token and spells out any other text in bytes."""
    learner = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    learner.train_from_iterator(words, trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False))
    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    word_endings = [byte + "</w>" for byte in alphabet]
    merged = ["".join(pair) for pair in merges]
    tokens = dict.fromkeys([*alphabet, *word_endings, *merged, "<|startoftext|>", "<|endoftext|>"])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=77)


def build_scheduler() -> EulerDiscreteScheduler:
    return EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    )


def sdxl_skeletons() -> dict[str, Any]:
    """The UNet and text encoders at their real size, without weights and without the Hub."""
    size = Dimensions()
    tokenizer = build_tokenizer([])
    with torch.device("meta"):
        encoders = [build_text_encoder(size, tokenizer, index) for index in (0, 1)]
        return {"unet": build_unet(size), "text_encoder": encoders[0], "text_encoder_2": encoders[1]}
