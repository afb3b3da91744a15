"""What a run says about its data: at start-up, in the dry run and in the report."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..console import warn
from ..dataset.examples import Example
from ..models.text import CHUNK, Tokenizers
from .buckets import Size
from .loader import Loader


def count_buckets(buckets: Sequence[Size]) -> str:
    return ", ".join(f"{width}x{height}: {count}" for (width, height), count in sorted(Counter(buckets).items()))


def find_flaws(
    examples: Sequence[Example], loader: Loader, tokenizers: Tokenizers, bucket_of: Callable[[Example], Size]
) -> dict[str, list[str]]:
    """The names of the examples that have each flaw. It warns of them too."""
    limit = loader.chunks * CHUNK
    lengths = {text: tokenizers.length(text) for text in {text for e in examples for text in loader.captions_of(e)}}
    cut = [e.name for e in examples if max(map(lengths.__getitem__, loader.captions_of(e))) > limit]
    escaped = [e.name for e in examples if re.search(r"\\[()]", " ".join(e.captions))]
    small = [e.name for e in examples if any(side < full for side, full in zip(e.size, bucket_of(e), strict=True))]
    if cut:
        warn(f"{len(cut)} captions are cut at {limit} tokens by --max_token_length: {cut[0]}, ...")
    if small:
        warn(f"{len(small)} images are smaller than their bucket and are upscaled, such as {small[0]}")
    if escaped:
        warn(
            f"{len(escaped)} captions, such as {escaped[0]}'s, have \\( or \\). The backslashes are trained, but "
            "ComfyUI and A1111 strip them from a prompt; remove them from the captions"
        )
    return {"cut captions": cut, "escaped brackets": escaped, "upscaled": small}


def describe(summary: Mapping[str, Any]) -> dict[str, str]:
    """As text. Long lists of names are cut short."""
    return {
        name: f"{len(value)} {textwrap.shorten(', '.join(value), 300, placeholder=' ...')}".strip()
        if isinstance(value, list)
        else str(value)
        for name, value in summary.items()
    }
