"""The weight of each pixel in a masked loss, and masks that would let nothing be learnt."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageChops

from .. import ranks
from ..console import counted, listed, warn
from ..errors import TrainingError
from .cache import Cache
from .decoding import on_background, open_image
from .examples import MASK_LABEL, Example
from .threads import map_ahead

FAINT = 4  # Of 255. Segmentation tools write 0 and 1.
TINT = 48  # Of 255, between a channel and the brightness. JPEG's fringes stay below it.
WANTED = "white where it applies, on black or transparency"


def mask_source(example: Example, mask_key: str | None, *, uses_alpha: bool) -> str | None:
    """The key of the image that holds its mask. `mask_key` is that of a paired image with the form "loss_mask"."""
    paired = next((key for key in (mask_key, MASK_LABEL) if key in example.paired), None)
    return paired or ("image" if uses_alpha and example.has_alpha else None)


def _as_stored(example: Example, key: str) -> Image.Image:
    if key == "image":
        return open_image(example, key).getchannel("A")
    return on_background(open_image(example, key, apply_profile=False), "black")


def open_mask(example: Example, key: str) -> Image.Image:
    return _as_stored(example, key).convert("L")


def _flaw_of(mask: Image.Image) -> Literal["faint", "coloured", "none"]:
    brightness = mask.convert("L")
    if np.asarray(brightness).max() <= FAINT:
        return "faint"
    tint = ImageChops.difference(mask.convert("RGB"), brightness.convert("RGB"))
    return "coloured" if np.asarray(tint).max() > TINT else "none"


def _warn_of_colour(names: Sequence[str]) -> None:
    warn(f"only a mask's brightness is read, and there is colour in: {listed(names)}. A mask is {WANTED}")


def check_validation_mask(mask: Image.Image, cropped: Image.Image, name: str) -> None:
    if (flaw := _flaw_of(on_background(mask, "black"))) == "faint":
        raise TrainingError(f"{name} is black, wholly transparent or valued 0 and 1. A mask is {WANTED}")
    if (brightest := np.asarray(cropped).max()) <= FAINT:  # The crop is already grey.
        raise TrainingError(
            f"nothing of {name} is left in the centre crop to {cropped.width}x{cropped.height}; "
            f"ask for a size with the shape of {mask.width}x{mask.height}"
        )
    if flaw == "coloured":
        _warn_of_colour([name])
    if brightest < 128:
        warn(f"{name} is nowhere half as bright as white, so inpainting fills in nothing. A mask is {WANTED}")


def check_masks(examples: Sequence[Example], mask_key: str | None, cache: Cache, workers: int) -> None:
    def flaw(example: Example) -> str:
        if (source := mask_source(example, mask_key, uses_alpha=True)) is None:
            return "missing"
        question = "flaw", example.hashes[source], source == "image"
        return memo.answer(question, lambda: _flaw_of(_as_stored(example, source)))

    with cache.memo("masks") as memo, ranks.together():
        mine = list(map_ahead(flaw, ranks.my_share(examples), workers))
    flaws = list(zip(examples, ranks.gather_shares(mine), strict=True))
    unmasked, faint, coloured = (
        [example.name for example, own in flaws if own == kind] for kind in ("missing", "faint", "coloured")
    )
    if len(unmasked) == len(examples):
        raise TrainingError(
            "--masked_loss: no image has an alpha channel or a -masklabel.png file; pass --mask_data_dir",
            on_every_rank=True,
        )
    if faint:
        message = (
            f"nothing would be learnt from {counted(len(faint), 'image')}, whose masks are black, wholly transparent "
            f"or valued 0 and 1; what counts must be 255: {listed(faint)}"
        )
        if len(faint) == len(examples):
            raise TrainingError(message, on_every_rank=True)
        warn(message)
    if coloured:
        _warn_of_colour([f"the mask of {name}" for name in coloured])
    if unmasked:
        warn(
            f"--masked_loss finds no mask for {counted(len(unmasked), 'image')}, which count whole: {listed(unmasked)}"
        )
