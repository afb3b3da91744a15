"""The weight of each pixel in a masked loss, and masks that would let nothing be learnt."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

from .. import ranks
from ..console import counted, listed, warn
from ..errors import TrainingError
from .cache import Cache
from .decoding import on_background, open_image
from .examples import MASK_LABEL, Example
from .flaws import refuse_unless_tolerated
from .threads import map_ahead

FAINT = 4  # Of 255. Segmentation tools write 0 and 1.
HALF = 128  # Inpainting fills in the pixels that are at least this bright.
TINT = 48  # Of 255, between a channel and the brightness. JPEG's fringes stay below it.
WANTED = "white where it applies, on black or transparency"


def mask_source(example: Example, mask_key: str | None, *, uses_alpha: bool) -> str | None:
    """The key of the image that holds its mask. `mask_key` is that of a paired image with the form "loss_mask"."""
    for key in (mask_key, MASK_LABEL):
        if key in example.paired:
            return key
    if uses_alpha and example.has_alpha:
        return "image"
    return None


def _as_stored(example: Example, key: str) -> Image.Image:
    if key == "image":
        return open_image(example, key).getchannel("A")
    return on_background(open_image(example, key, apply_profile=False), "black")


def open_mask(example: Example, key: str) -> Image.Image:
    return _as_stored(example, key).convert("L")


def brightest(mask: Image.Image) -> int:
    return int(np.asarray(mask.convert("L")).max())


def has_colour(image: Image.Image) -> bool:
    tint = ImageChops.difference(image.convert("RGB"), image.convert("L").convert("RGB"))
    return bool(np.asarray(tint).max() > TINT)


def is_two_toned(image: Image.Image) -> bool:
    """Whether two shades cover nine tenths of it, as in a mask or a map of edges but hardly in a photo."""
    pixels_by_shade = np.array(image.convert("L").histogram()).reshape(16, 16).sum(axis=1)
    return bool(np.sort(pixels_by_shade)[-2:].sum() >= 0.9 * pixels_by_shade.sum())


def _refuse_colour(names: Sequence[str], tolerated: Collection[str]) -> None:
    problem = f"only a mask's brightness is read, and there is colour in: {listed(names)}. A mask is {WANTED}"
    refuse_unless_tolerated("bad_masks", tolerated, problem)


def _refuse_dimness(names: Sequence[str], tolerated: Collection[str]) -> None:
    problem = f"a mask fills in nothing if it is nowhere half as bright as white: {listed(names)}. A mask is {WANTED}"
    refuse_unless_tolerated("bad_masks", tolerated, problem)


def check_validation_mask(mask: Image.Image, cropped: Image.Image, name: str, tolerated: Collection[str]) -> None:
    mask = on_background(mask, "black")
    if brightest(mask) <= FAINT:
        raise TrainingError(f"{name} is black, wholly transparent or valued 0 and 1. A mask is {WANTED}")
    if brightest(cropped) <= FAINT:
        raise TrainingError(
            f"nothing of {name} is left in the centre crop to {cropped.width}x{cropped.height}; "
            f"ask for a size with the shape of {mask.width}x{mask.height}"
        )
    if has_colour(mask):
        _refuse_colour([name], tolerated)
    if brightest(cropped) < HALF:
        _refuse_dimness([name], tolerated)


class MaskUse(NamedTuple):
    """An example that should have a mask."""

    example: Example
    source: str | None  # The key of the image that holds the mask, if any does.
    weights_the_loss: bool  # Otherwise it is an input of the model, as in inpainting.


def _flaws_of(uses: Sequence[MaskUse], cache: Cache, workers: int) -> list[str]:
    """Judge each mask as "missing", "faint", "coloured", "dim" or "none"."""

    def look_at(example: Example, source: str) -> tuple[int, bool]:
        mask = _as_stored(example, source)
        return brightest(mask), has_colour(mask)

    def flaw(use: MaskUse) -> str:
        example, source, weights_the_loss = use
        if source is None:
            return "missing"
        question = ("brightness and colour", example.hashes[source], source == "image")
        brightness, is_coloured = memo.answer(question, lambda: look_at(example, source))
        if brightness <= FAINT:
            return "faint"
        if is_coloured:
            return "coloured"
        return "dim" if brightness < HALF and not weights_the_loss else "none"

    with cache.memo("masks") as memo, ranks.together():
        my_flaws = list(map_ahead(flaw, ranks.my_share(uses), workers))
    return ranks.gather_shares(my_flaws)


def check_masks(uses: Sequence[MaskUse], cache: Cache, workers: int, tolerated: Collection[str]) -> None:
    masked_subsets = {use.example.subset for use in uses if use.weights_the_loss and use.source}
    if any(use.source is None and use.example.subset not in masked_subsets for use in uses):
        raise TrainingError(
            "--masked_loss: no image has an alpha channel or a -masklabel.png file; pass --mask_data_dir",
            on_every_rank=True,
        )
    names = defaultdict(list)  # By flaw.
    for use, flaw in zip(uses, _flaws_of(uses, cache, workers), strict=True):
        names[flaw].append(use.example.name)
    if faint := names["faint"]:
        problem = (
            f"nothing would be learnt from {counted(len(faint), 'image')}, whose masks are black, wholly transparent "
            f"or valued 0 and 1; what counts must be 255: {listed(faint)}"
        )
        if len(faint) == len(uses):
            raise TrainingError(problem, on_every_rank=True)
        refuse_unless_tolerated("bad_masks", tolerated, problem)
    if names["coloured"]:
        _refuse_colour([f"the mask of {name}" for name in names["coloured"]], tolerated)
    if names["dim"]:
        _refuse_dimness([f"the mask of {name}" for name in names["dim"]], tolerated)
    if unmasked := names["missing"]:
        warn(
            f"--masked_loss finds no mask for {counted(len(unmasked), 'image')}, which count whole: {listed(unmasked)}"
        )
