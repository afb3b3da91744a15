"""Encoding, the cache, tiling and decoding at the VAE's real size, against stock diffusers.

It uses SDXL's own VAE after `hf download stabilityai/sdxl-vae`, and otherwise a random one. pytest says which.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from huggingface_hub import try_to_load_from_cache

from train_utils.evaluation.validation_images import decode_latents
from train_utils.models import pretrained
from train_utils.pocket.architecture import Dimensions, build_vae
from train_utils.pocket.demos import scenes

from .support import encoded, relative

FILES = ("config.json", "diffusion_pytorch_model.safetensors")
CACHED = [try_to_load_from_cache("stabilityai/sdxl-vae", name, os.environ["USERS_HUB_CACHE"]) for name in FILES]
KIND = "stabilityai-sdxl-vae" if all(isinstance(path, str) for path in CACHED) else "random-vae"
SIDE, TILE = 48, 32


@pytest.fixture(scope="module", params=[KIND])
def folder(request, tmp_path_factory):
    if request.param != "random-vae":
        return Path(CACHED[0]).parent
    torch.manual_seed(0)
    build_vae(Dimensions()).save_pretrained(path := tmp_path_factory.mktemp("vae"))
    return path


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("--mixed_precision no", torch.float32),
        ("--mixed_precision fp16", torch.float32),
        ("--mixed_precision bf16", torch.float32),
        ("--mixed_precision bf16 --vae_precision bf16", torch.bfloat16),
        ("--mixed_precision fp16 --vae_tiling", torch.float32),
    ],
)
@torch.no_grad()
def test_latents_and_images_equal_stock_diffusers(flags, dtype, folder, monkeypatch, capsys):
    Path("photos").mkdir()
    (image := scenes(1, seed=0)[0].paint().resize((SIDE, SIDE))).save("photos/a.png")
    stock, processor = AutoencoderKL.from_pretrained(folder, torch_dtype=dtype), VaeImageProcessor()
    monkeypatch.setattr(pretrained, "VAE_TILE", TILE)
    if "tiling" in flags:
        stock.enable_tiling()
        stock.tile_sample_min_size, stock.tile_latent_min_size = TILE, TILE // 8
    expected = stock.encode(processor.preprocess(image).to(dtype)).latent_dist
    flags += f" --pretrained_vae_model_name_or_path {folder} --resolution {SIDE} --no_buckets --instance_prompt a"

    for extra in ("--random_crop", "", ""):  # Encoded live, then into the cache, then from it.
        data = encoded(Path("photos"), f"{flags} --encoding_cache_dir cache {extra}")
        with data.base.precision.autocast():
            (batch,) = data.batches(1)
        sampled = expected.mean.float() + expected.std.float() * batch.normal("latents", 4, SIDE // 8, SIDE // 8)
        assert relative(batch.latents, sampled * stock.config.scaling_factor) < (1e-5 if dtype.itemsize == 4 else 1e-2)
    assert "Latents: 0 encoded, 1 from the cache" in capsys.readouterr().out

    (stock_image,) = processor.postprocess(
        stock.decode((batch.latents / stock.config.scaling_factor).to(dtype)).sample.float()
    )
    with data.base.precision.autocast():
        ours = decode_latents(data.base.load_vae(), batch.latents)
    assert np.abs(np.array(ours, dtype=int) - np.array(stock_image)).max() <= 1 < np.array(ours).std()
