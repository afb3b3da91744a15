"""Random models and a few images to time on. A step's time does not depend on the weights' values."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import nn

from train_utils.dataset.decoding import decode, on_background
from train_utils.dataset.listing import Listing
from train_utils.export.whole_models import Part, write_model
from train_utils.files import atomic
from train_utils.models.locate import POCKET_MODEL
from train_utils.pocket import architecture
from train_utils.pocket.demos import scenes
from train_utils.precision.manager import dtype_name

CAPTION = "a photo of a sks toy"
SIZES = {
    "real": architecture.Dimensions(),
    # The same depth, and so the same operators, at about a tenth of the arithmetic.
    "mid": replace(
        architecture.Dimensions(),
        unet_widths=(96, 192, 384),
        unet_heads=(3, 3, 6),
        vae_widths=(32, 64, 128, 128),
        text_widths=(192, 384),
        text_heads=(3, 6),
    ),
}


def _components(size: architecture.Dimensions) -> Iterator[tuple[str, Any]]:
    yield "unet", architecture.build_unet(size)
    yield "vae", architecture.build_vae(size)
    for index, name in enumerate(("text_encoder", "text_encoder_2")):
        encoder = architecture.build_text_encoder(size, architecture.build_tokenizer(CAPTION.split()), index)
        encoder.config.architectures = [type(encoder).__name__]  # diffusers' scripts choose the class by it.
        yield name, encoder


def write_configs(size: architecture.Dimensions, folder: Path) -> Path:
    """A model's folder with everything but the weights."""
    with torch.device("meta"):
        for name, model in _components(size):
            (model.save_config if name in ("unet", "vae") else model.config.save_pretrained)(folder / name)
    architecture.build_scheduler().save_pretrained(folder / "scheduler")
    tokenizer = architecture.build_tokenizer(CAPTION.split())
    for name in ("tokenizer", "tokenizer_2"):
        tokenizer.save_pretrained(folder / name)
        tokenizer.backend_tokenizer.model.save(str(folder / name))  # For older transformers.
    (folder / "model_index.json").write_bytes((POCKET_MODEL / "model_index.json").read_bytes())
    return folder


def random_model(size_name: str, mixed_precision: str, folder: Path) -> Path:
    """Stored in fp16 for a run in half precision, as community models are."""
    dtype = torch.float32 if mixed_precision == "no" else torch.float16
    if size_name == "pocket":
        return POCKET_MODEL
    path = folder / f"model-{size_name}-{dtype_name(dtype)}"
    if not path.exists():
        print(f"Writing a random {size_name}-size model to {path}", flush=True)
        torch.manual_seed(0)
        with atomic(path, durable=False) as scratch:
            write_configs(SIZES[size_name], scratch)
            for name, model in _components(SIZES[size_name]):
                write_model(scratch / name, Part.of(nn.Module.to(model, dtype)))
    return path


def square_images(source: Path | None, side: int, folder: Path) -> Path:
    """Every contender gets the same square JPEGs, in `folder/1_toy` with metadata that every script can read."""
    if source:
        listing = Listing(source)
        images = [on_background(decode(Path(listing.files[name]).read_bytes(), name)) for name in listing.images[:8]]
    else:
        images = [scene.paint() for scene in scenes(4, seed=0)]
    target, rows = folder / "1_toy", []
    target.mkdir(parents=True)
    for index, image in enumerate(images):
        name = f"{index}.jpg"
        ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS).save(target / name, quality=95)
        (target / f"{index}.txt").write_text(CAPTION)
        rows.append({"file_name": name, "text": CAPTION})
    (target / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return target


if __name__ == "__main__":
    print(random_model(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
