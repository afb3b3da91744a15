"""The weight of each pixel in a masked loss, and masks that would let nothing be learnt."""

from collections.abc import Sequence

from PIL import Image

from .. import ranks
from ..console import counted, listed, warn
from ..errors import TrainingError
from .cache import Cache
from .decoding import on_background, open_image
from .examples import MASK_LABEL, Example
from .threads import map_ahead

FAINT = 4  # Of 255. Segmentation tools write 0 and 1.


def mask_source(example: Example, mask_key: str | None, *, uses_alpha: bool) -> str | None:
    """The key of the image that holds its mask. `mask_key` is that of a paired image with the form "loss_mask"."""
    paired = next((key for key in (mask_key, MASK_LABEL) if key in example.paired), None)
    return paired or ("image" if uses_alpha and example.has_alpha else None)


def open_mask(example: Example, key: str) -> Image.Image:
    if key == "image":
        return open_image(example, key).getchannel("A")
    return on_background(open_image(example, key, apply_profile=False), "black").convert("L")


def check_masks(examples: Sequence[Example], mask_key: str | None, cache: Cache, workers: int) -> None:
    def peak(example: Example) -> int | None:
        if (source := mask_source(example, mask_key, uses_alpha=True)) is None:
            return None
        question = example.hashes[source], source == "image"
        return memo.answer(question, lambda: open_mask(example, source).getextrema()[1])

    with cache.memo("masks") as memo, ranks.together():
        mine = list(map_ahead(peak, ranks.my_share(examples), workers))
    peaks = list(zip(examples, ranks.gather_shares(mine), strict=True))
    unmasked = [example.name for example, value in peaks if value is None]
    faint = [example.name for example, value in peaks if value is not None and value <= FAINT]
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
    if unmasked:
        warn(
            f"--masked_loss finds no mask for {counted(len(unmasked), 'image')}, which count whole: {listed(unmasked)}"
        )
