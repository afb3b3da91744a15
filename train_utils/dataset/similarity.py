"""Near-duplicates: the same image resized, recompressed, brightened, mirrored or trimmed a little."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..console import progress
from ..files import hash_values
from .cache import Cache
from .decoding import on_background, open_image, to_tensor
from .examples import Example
from .threads import map_ahead

SIDE = 16
SAME = 0.95  # The correlation of two thumbnails.
MAX_COMPARED = 20_000  # Every pair is compared.
BLOCK = 1024


def _thumbnail(example: Example, cache: Cache) -> Tensor:
    if (entry := cache.read(key := hash_values("thumbnail", SIDE, example.hashes["image"]))) is None:
        image = on_background(open_image(example, "image")).resize((SIDE, SIDE), Image.Resampling.BOX)
        cache.write(key, entry := {"pixels": to_tensor(image)})
    return entry["pixels"]


def correlations(thumbnails: Tensor, others: Tensor) -> Tensor:
    """Of each with each, mirrored or not, whichever is higher."""
    first, second, mirrored = (
        F.normalize((each - each.mean(dim=(2, 3), keepdim=True)).flatten(1), eps=1e-2)
        for each in (thumbnails, others, others.flip(-1))
    )
    return torch.maximum(first @ second.T, first @ mirrored.T)


def near_duplicates(examples: Sequence[Example], cache: Cache, workers: int) -> list[str]:
    """Each image that has a like one before it, as "that ~ this". Files with the same bytes count as one."""
    examples = list({example.hashes["image"]: example for example in reversed(examples)}.values())[::-1][:MAX_COMPARED]
    loaded = map_ahead(lambda example: _thumbnail(example, cache), examples, workers)
    thumbnails = torch.stack(list(progress(loaded, "Comparing images", total=len(examples), unit="image", delay=1)))
    pairs = []
    for start in range(0, len(examples), BLOCK):
        values, nearest = (
            correlations(thumbnails[start : start + BLOCK], thumbnails[: start + BLOCK]).tril(start - 1).max(1)
        )
        for row in (values >= SAME).nonzero().flatten().tolist():
            pairs.append(f"{examples[int(nearest[row])].label} ~ {examples[start + row].label}")
    return pairs
