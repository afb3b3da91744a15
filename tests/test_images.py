"""Images as cameras, phones and editors save them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from train_utils import TrainingError
from train_utils.dataset.decoding import decode, on_background

from .support import load_data, metrics, scenes, train

pytestmark = pytest.mark.quick

IMAGE = scenes(1, seed=0)[0].paint().resize((96, 64))


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def seen(data, **options):
    return np.array(on_background(decode(data, "image", **options)), int)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize(("format", "suffix"), [("JPEG", "JPG"), ("AVIF", "avif"), ("HEIF", "HEIC"), ("WEBP", "webp")])
def test_lossy_formats_are_found_and_decoded(format, suffix, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / f"a.{suffix}").write_bytes(data := saved(IMAGE, format, quality=95))
    assert load_data(tmp_path / "set", "--instance_prompt a").examples[0].size == (96, 64)
    assert np.abs(seen(data) - IMAGE).mean() < 3


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(orientation, format):
    upright = np.array(IMAGE)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.swapaxes(0, 1), np.rot90(upright), upright[::-1, ::-1].swapaxes(0, 1), np.rot90(upright, -1)]
    assert np.array_equal(
        seen(saved(Image.fromarray(stored[orientation - 1]), format, exif=oriented(orientation))), upright
    )


@pytest.mark.parametrize("format", ["JPEG", "HEIF"])
def test_a_sideways_photo_gets_a_portrait_bucket(format, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.jpg").write_bytes(saved(IMAGE, format, exif=oriented(6)))
    found = load_data(tmp_path / "set", "--instance_prompt a --bucket_step 16")
    assert found.bucket_of(found.examples[0]) == (48, 80)


def test_a_sideways_photo_with_a_mistyped_tag_is_turned():
    orientation, resolution_as_text = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert np.array_equal(seen(saved(IMAGE, exif=exif)), np.rot90(IMAGE, -1))


def test_hidden_colours_become_white():
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    noise[..., 3] = 0
    palette = Image.new("P", (8, 8))
    palette.putpalette([9, 9, 9])
    for data in (
        saved(Image.fromarray(noise)),
        saved(Image.fromarray(noise).convert("LA")),
        saved(palette, transparency=0),
    ):
        assert (seen(data) == 255).all()


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "TIFF"), ("P", "PNG"), ("L", "PNG"), ("1", "PNG")])
def test_other_modes(mode, format):
    image = IMAGE.convert(mode)
    assert np.array_equal(seen(saved(image, format)), image.convert("RGB"))


@pytest.mark.parametrize(
    ("dtype", "top", "format"), [(np.uint16, 65535, "PNG"), (">u2", 65535, "TIFF"), (np.float32, 1, "TIFF")]
)
def test_deep_grey_is_scaled_not_clipped(dtype, top, format):
    ramp = Image.fromarray((np.arange(256)[None] * top / 255).astype(dtype))
    assert seen(saved(ramp, format))[0, :, 0].tolist() == list(range(256))


def test_a_colour_profile_is_applied_except_to_control_maps():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tmp!").replace(b"bXYZ", b"rXYZ").replace(b"tmp!", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert np.abs(seen(saved(IMAGE, icc_profile=swapped)) - np.array(IMAGE)[..., ::-1]).max() <= 1
    assert np.array_equal(seen(saved(IMAGE, icc_profile=swapped), apply_profile=False), IMAGE)
    assert np.array_equal(seen(saved(IMAGE, icc_profile=srgb)), IMAGE)


def test_a_huge_image_is_refused_from_its_header():
    data = bytearray(saved(IMAGE))
    data[16:24] = struct.pack(">II", 20000, 20000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(TrainingError, match="image: more than 250,000,000 pixels"):
        seen(bytes(data))


def test_tiny_odd_and_panoramic_images_all_train(tmp_path):
    (tmp_path / "set").mkdir()
    for width, height in [(1, 1), (7, 5), (333, 77), (5000, 40), (3, 900)]:
        IMAGE.resize((width, height)).save(tmp_path / "set" / f"{width}.png")
    out = train(
        "lora", tmp_path / "set", "out", "--instance_prompt a --train_batch_size 5 --max_train_steps 1 --debug_loss"
    )
    assert len([key for key, value in metrics(out)[0].items() if key.startswith("loss_for_") and value > 0]) == 5
