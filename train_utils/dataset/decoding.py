"""From a file's bytes to the upright 8-bit image that a viewer would show."""

import io
import struct
import warnings
from contextlib import suppress

import numpy as np
import pillow_heif
import torch
import xxhash
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError
from torch import Tensor

from ..errors import TrainingError, summary
from .examples import Example, ImageFile

MAX_PIXELS = 250_000_000  # Above a 200-megapixel phone.
UPRIGHT = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Photoshop's and ComfyUI's notes pass the usual 1 MB.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `decode` refuses these itself.


def read_bytes(file: ImageFile) -> bytes:
    try:
        return file.read()
    except (OSError, TrainingError) as error:
        raise TrainingError(f"{file.label}: cannot be read ({getattr(error, 'strerror', None) or error})") from error


def content_hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def open_image(example: Example, key: str, *, apply_profile: bool = True) -> Image.Image:
    file = example.image if key == "image" else example.paired[key]
    data = read_bytes(file)
    if content_hash(data) != example.hashes[key]:
        raise TrainingError(f"{file.label} changed during the run; resuming reads it afresh")
    return decode(data, file.label, apply_profile=apply_profile)


def decode(data: bytes, label: str, *, apply_profile: bool = True) -> Image.Image:
    """Decode to an upright 8-bit image: RGB, or RGBA if the file has transparency."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        # Not ImageOps.exif_transpose, which also rewrites the EXIF data and fails on any mistyped tag in it.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in UPRIGHT:
            image = image.transpose(UPRIGHT[orientation])
        profile = image.info.get("icc_profile") if apply_profile else None
        image = _to_eight_bits(image)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = _to_srgb(image, profile)
    except Image.DecompressionBombError as error:
        raise TrainingError(f"{label}: more than {MAX_PIXELS:,} pixels; scale it down") from error
    except UnidentifiedImageError as error:
        raise TrainingError(f"{label}: not an image, or an empty or damaged one") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise TrainingError(f"{label}: cannot be decoded ({summary(error)})") from error
    if alpha:
        image.putalpha(alpha)
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deeper image to 8 bits. Pillow's own conversion clips at 255, which turns a 16-bit depth map white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image, dtype=np.float32)
    top = 1.0 if image.mode == "F" else 65535.0
    if not 0 <= values.min() <= values.max() <= top:
        raise ValueError(f"its values are not between 0 and {top:g}")
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))


def _fitting_profile_modes(image: Image.Image) -> set[str]:
    """Return the modes of the colour profiles that can apply to this image."""
    if image.mode == "CMYK":
        return {"CMYK"}
    if image.mode in ("1", "L", "LA"):
        return {"L", "RGB"}
    return {"RGB"}


def _to_srgb(image: Image.Image, profile_bytes: bytes | None) -> Image.Image:
    # Editors leave stale profiles behind when they change the mode. Viewers ignore those, and damaged ones.
    with suppress(OSError, ValueError, TypeError, ImageCms.PyCMSError):
        if profile_bytes:
            profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
            mode = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}.get(profile.profile.xcolor_space)
            is_srgb = (profile.profile.profile_description or "").startswith("sRGB")
            if mode in _fitting_profile_modes(image) and not is_srgb:
                converted = ImageCms.profileToProfile(
                    image.convert(mode), profile, ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
                assert converted is not None
                return converted
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def on_background(image: Image.Image, colour: str = "white") -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA")).convert("RGB")


def to_tensor(image: Image.Image) -> Tensor:
    """Convert to [channels, height, width], from 0 to 1."""
    values = np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
    return torch.from_numpy(values.astype(np.float32, order="C") / 255)
