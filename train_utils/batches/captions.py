"""What happens to a caption between the dataset and the tokenizer."""

import re
from random import Random

from ..options.groups import CaptionOptions

PLACEHOLDER = "[trigger]"  # ai-toolkit's.
KEEP_SEPARATOR = "|||"  # kohya's: only the tags after the first, and before any second, are shuffled.


def tags_of(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.replace(KEEP_SEPARATOR, ",").split(",") if tag.strip()]


def has_word(caption: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", caption, re.IGNORECASE) is not None


def with_placeholder_filled(text: str, trigger: str | None) -> str:
    return text.replace(PLACEHOLDER, trigger) if trigger else text


def as_trained(caption: str, trigger: str | None) -> str:
    """With the trigger word, and without separators."""
    caption = with_placeholder_filled(", ".join(tags_of(caption)) if KEEP_SEPARATOR in caption else caption, trigger)
    return caption if not trigger or has_word(caption, trigger) else f"{trigger}, {caption}".rstrip(", ")


def _shuffled(caption: str, trigger: str | None, keep_tokens: int, rng: Random) -> str:
    if KEEP_SEPARATOR in caption:
        first, free, last = map(tags_of, [*caption.split(KEEP_SEPARATOR, 2), ""][:3])
    else:
        tags = tags_of(caption)
        kept = keep_tokens + (tags[:1] == [trigger])
        first, free, last = tags[:kept], tags[kept:], []
    return ", ".join(first + rng.sample(free, len(free)) + last)


def caption_for_sample(captions: tuple[str, ...], trigger: str | None, opts: CaptionOptions, rng: Random) -> str:
    if rng.random() < opts.proportion_empty_prompts:
        return ""
    caption = with_placeholder_filled(rng.choice(captions), trigger)
    return as_trained(_shuffled(caption, trigger, opts.keep_tokens, rng) if opts.shuffle_caption else caption, trigger)
