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
    key = hash_values("thumbnail", SIDE, example.hashes["image"])
    entry = cache.read(key)
    if entry is None:
        image = on_background(open_image(example, "image")).resize((SIDE, SIDE), Image.Resampling.BOX)
        entry = {"pixels": to_tensor(image)}
        cache.write(key, entry)
    return entry["pixels"]


def _unit_vectors(thumbnails: Tensor) -> Tensor:
    centred = thumbnails - thumbnails.mean(dim=(2, 3), keepdim=True)
    return F.normalize(centred.flatten(1), eps=1e-2)


def correlations(thumbnails: Tensor, others: Tensor) -> Tensor:
    """Correlate every thumbnail with every one of `others`, mirrored or not, whichever is higher."""
    vectors = _unit_vectors(thumbnails)
    as_they_are = vectors @ _unit_vectors(others).T
    mirrored = vectors @ _unit_vectors(others.flip(-1)).T
    return torch.maximum(as_they_are, mirrored)


def near_duplicates(examples: Sequence[Example], cache: Cache, workers: int) -> list[str]:
    """List each image that has a like one before it, as "that ~ this". Files with the same bytes count as one."""
    by_content = {example.hashes["image"]: example for example in reversed(examples)}  # The first file wins.
    examples = list(reversed(by_content.values()))[:MAX_COMPARED]
    loaded = map_ahead(lambda example: _thumbnail(example, cache), examples, workers)
    thumbnails = torch.stack(list(progress(loaded, "Comparing images", total=len(examples), unit="image", delay=1)))
    pairs = []
    for start in range(0, len(examples), BLOCK):
        end = start + BLOCK
        with_earlier = correlations(thumbnails[start:end], thumbnails[:end]).tril(start - 1)
        values, nearest = with_earlier.max(dim=1)
        for row in (values >= SAME).nonzero().flatten().tolist():
            pairs.append(f"{examples[int(nearest[row])].label} ~ {examples[start + row].label}")
    return pairs
