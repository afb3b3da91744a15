"""What tiles and half precision do to a VAE's latents and images, on real photos. It downloads SDXL's VAE, 335 MB."""

import argparse
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from torch import Tensor

from train_utils.errors import TrainingError
from train_utils.memory.budget import VAE_TILE
from train_utils.models.latents import in_tiles, scale_latents
from train_utils.precision import devices
from train_utils.sampling.images import decode_latents

WAYS = {  # The dtype, and the side of a tile. The first is what the others are compared with.
    "fp32": (torch.float32, None),
    f"{VAE_TILE} px tiles": (torch.float32, VAE_TILE),
    "bf16": (torch.bfloat16, None),
    "fp16": (torch.float16, None),
}


def encode(vae: Any, photo: Image.Image, tile: int | None) -> Tensor:
    pixels = torch.tensor(np.array(photo)).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
    with in_tiles(vae, tile):
        return scale_latents(vae.encode(pixels.to(vae.device, vae.dtype)).latent_dist.mean.float(), vae.config)


def psnr(image: Image.Image, expected: Image.Image) -> str:
    error = np.square(np.array(image, float) - np.array(expected, float)).mean()
    return f"{10 * math.log10(255**2 / error):.1f} dB" if error else "equal"


@torch.no_grad()
def compare(vaes: dict[torch.dtype, Any], photo: Image.Image, label: str, output_dir: Path) -> None:
    """A way's latents are decoded whole in fp32, and its decoder gets fp32's latents, so each half stands alone."""
    exact = vaes[torch.float32]
    latents = encode(exact, photo, None)
    image = decode_latents(exact, latents)
    image.save(output_dir / f"{label} fp32.png")
    print(f"| {label} | fp32 | | {psnr(image, photo)} | |", flush=True)
    for way, (dtype, tile) in list(WAYS.items())[1:]:
        own, cells = encode(vaes[dtype], photo, tile), ["not finite", "", "not finite"]
        if own.isfinite().all():
            (shown := decode_latents(exact, own)).save(output_dir / f"{label} encoded, {way}.png")
            cells[:2] = f"{(own - latents).norm() / latents.norm():.1%}", psnr(shown, photo)
        with suppress(TrainingError):  # The image is not finite.
            (decoded := decode_latents(vaes[dtype], latents, tile)).save(output_dir / f"{label} decoded, {way}.png")
            cells[2] = psnr(decoded, image)
        print(f"| {label} | {way} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--vae", default="stabilityai/sdxl-vae")
    parser.add_argument("--resolution", type=int, default=1024)
    parser.add_argument("--output_dir", type=Path, default=Path("demo-output/vae"))
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    vaes = {
        # Without `force_upcast`, or decoding would go back to fp32.
        dtype: AutoencoderKL.from_pretrained(args.vae, dtype=dtype, force_upcast=False).to(devices.resolve_device())
        for dtype in {dtype for dtype, _ in WAYS.values()}
    }
    print("| Photo | Way | Latents, off fp32's by | They decode to the photo within | Its decoder, against fp32's |")
    print("|---" * 5 + "|")
    for path in args.photos:
        photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        square = ImageOps.fit(photo, (args.resolution, args.resolution), Image.Resampling.LANCZOS)
        with devices.without_tf32():
            compare(vaes, square, f"{path.parent.name}-{path.stem}", args.output_dir)


if __name__ == "__main__":
    main()
