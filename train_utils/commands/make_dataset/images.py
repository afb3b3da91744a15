"""From a photo to a dataset's image: its name, and its pixels with nothing else."""

import io
import math
import re
from collections.abc import Container
from pathlib import Path

from PIL import Image

from ...dataset.decoding import decode, on_background, read_bytes
from ...dataset.examples import LocalImage, composed
from ...dataset.layout import ONETRAINER_ENDING
from ...dataset.listing import stem_of, suffix_of
from ...files import is_reserved_on_windows

LOSSLESS = (".png", ".bmp", ".gif", ".tif", ".tiff")
JPEG_QUALITY = 95
LONGEST_STEM = 60  # Even at four bytes a letter, it fits a file name.
# What Windows forbids, and dots, since a.jpg.txt would also be a caption of a.jpg.
NOT_IN_A_STEM = re.compile(r'[<>:"\\|?*.\x00-\x1f]')


def name_key(stem: str) -> str:
    """Equal for stems that Windows or macOS would take for one."""
    return composed(stem).casefold()


def free_stem(photo_name: str, taken: Container[str]) -> str:
    """The photo's own stem if it is free, else with a number. `taken` holds name keys."""
    wanted = NOT_IN_A_STEM.sub("_", stem_of(photo_name))[:LONGEST_STEM].strip() or "photo"
    stem = wanted
    number = 1
    while name_key(stem) in taken or is_reserved_on_windows(stem) or ONETRAINER_ENDING.search(stem):
        number += 1
        stem = f"{wanted}-{number}"
    return stem


def suffix_for(photo_name: str) -> str:
    """Drawings stay lossless. Every trainer reads these two formats."""
    return ".png" if suffix_of(photo_name) in LOSSLESS else ".jpg"


def open_photo(path: Path) -> Image.Image:
    """Decode as the trainer does: upright, in sRGB, and white where it was transparent."""
    return on_background(decode(read_bytes(LocalImage(str(path))), str(path)))


def shrunk(image: Image.Image, resolution: int) -> Image.Image:
    """Scale down to `resolution` squared pixels. It limits the area, as buckets do, so a panorama keeps its height."""
    scale = resolution / math.sqrt(image.width * image.height)
    if scale >= 1:
        return image
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.LANCZOS)


def encoded(image: Image.Image, suffix: str) -> bytes:
    bare = Image.frombytes(image.mode, image.size, image.tobytes())  # Pillow would carry over comments and profiles.
    buffer = io.BytesIO()
    if suffix == ".png":
        bare.save(buffer, "PNG")
    else:
        bare.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
    return buffer.getvalue()
