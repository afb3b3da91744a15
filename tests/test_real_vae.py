"""Encoding, the cache, tiling and decoding of a photo, against stock diffusers.

At the real size, it uses SDXL's own VAE after `hf download stabilityai/sdxl-vae`, and otherwise a random one.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from huggingface_hub import try_to_load_from_cache
from PIL import Image, ImageOps

from train_utils import TrainingError
from train_utils.models import pretrained
from train_utils.models.locate import POCKET_MODEL
from train_utils.pocket.architecture import Dimensions, build_vae
from train_utils.sampling.images import decode_latents

from .support import ROOT, encoded, relative

FILES = ("config.json", "diffusion_pytorch_model.safetensors")
CACHED = [try_to_load_from_cache("stabilityai/sdxl-vae", name, os.environ["USERS_HUB_CACHE"]) for name in FILES]
HAS_SDXLS = all(isinstance(path, str) for path in CACHED)
SIDE, TILE = 48, 32


@pytest.fixture(
    scope="module", params=["pocket", pytest.param("sdxl" if HAS_SDXLS else "random", marks=pytest.mark.slow)]
)
def folder(request, tmp_path_factory):
    if request.param != "random":
        return Path(CACHED[0]).parent if request.param == "sdxl" else POCKET_MODEL / "vae"
    torch.manual_seed(0)
    build_vae(Dimensions()).save_pretrained(path := tmp_path_factory.mktemp("vae"))
    return path


def photo(side):
    Path("photos").mkdir()
    image = ImageOps.fit(Image.open(ROOT / "tests/data/photos/monster_toy/00.jpg").convert("RGB"), (side, side))
    image.save("photos/a.png")
    return image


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
    image = photo(SIDE)
    stock, processor = AutoencoderKL.from_pretrained(folder, torch_dtype=dtype), VaeImageProcessor()
    monkeypatch.setattr(pretrained, "VAE_TILE", TILE)
    if "tiling" in flags:
        stock.enable_tiling()
        stock.tile_sample_min_size, stock.tile_latent_min_size = TILE, TILE // 8
    # The processor's tensor is channels-last, which takes other kernels, and SDXL's VAE magnifies their rounding.
    expected = stock.encode(processor.preprocess(image).contiguous().to(dtype)).latent_dist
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


@pytest.mark.slow
@pytest.mark.skipif(not HAS_SDXLS, reason="needs `hf download stabilityai/sdxl-vae`")
def test_sdxls_vae_in_fp16_is_refused_and_its_overflow_is_caught_if_its_config_denies_it():
    photo(128)
    folder = shutil.copytree(Path(CACHED[0]).parent, Path("vae"), ignore=shutil.ignore_patterns("sdxl_vae*", "*.bin"))
    flags = "--pretrained_vae_model_name_or_path vae --resolution 128 --instance_prompt a --mixed_precision fp16"
    with pytest.raises(TrainingError, match="SDXL's own overflows"):
        encoded(Path("photos"), f"{flags} --vae_precision fp16")
    (batch,) = encoded(Path("photos"), flags).batches(1)

    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"force_upcast": False}))
    with pytest.raises(TrainingError, match=r"a\.png gave NaN"):
        encoded(Path("photos"), flags)
    with torch.no_grad(), pytest.raises(TrainingError, match="image is not finite"):
        decode_latents(AutoencoderKL.from_pretrained(folder).half(), batch.latents)
