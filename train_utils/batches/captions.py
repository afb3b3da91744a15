"""What happens to a caption between the dataset and the tokenizer."""

import re
from random import Random

from ..options.groups import CaptionOptions


def tags_of(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.split(",") if tag.strip()]


def has_word(caption: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", caption, re.IGNORECASE) is not None


def with_trigger(caption: str, trigger: str | None) -> str:
    return caption if not trigger or has_word(caption, trigger) else f"{trigger}, {caption}".rstrip(", ")


def caption_for_sample(captions: tuple[str, ...], trigger: str | None, opts: CaptionOptions, rng: Random) -> str:
    if rng.random() < opts.proportion_empty_prompts:
        return ""
    caption = rng.choice(captions)
    if opts.shuffle_caption:
        tags = tags_of(caption)
        kept = opts.keep_tokens + (tags[:1] == [trigger])
        caption = ", ".join(tags[:kept] + rng.sample(tags[kept:], len(tags[kept:])))
    return with_trigger(caption, trigger)
