"""What happens to a caption between the dataset and the tokenizer."""

import re
from collections.abc import Collection, Iterable
from random import Random

from ..console import listed
from ..dataset.flaws import refuse_unless_tolerated
from ..options.data import CaptionOptions

PLACEHOLDER = "[trigger]"  # ai-toolkit's.
GENERATOR_SYNTAX = re.compile(r"<lora:[^<>]*>?|\([^()]+:\d\.\d+\)")  # A1111's and ComfyUI's LoRAs and weights.
WILDCARD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # Doubled braces stand for themselves.


def tags_of(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.split(",") if tag.strip()]


def has_word(caption: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", caption, re.IGNORECASE) is not None


def with_placeholder_filled(text: str, trigger: str | None) -> str:
    return text.replace(PLACEHOLDER, trigger) if trigger else text


def varies(opts: CaptionOptions) -> bool:
    """Whether a caption has too many forms to cache."""
    return opts.shuffle_caption or opts.caption_wildcards or opts.caption_tag_dropout_rate > 0


def _completed(caption: str, trigger: str | None, opts: CaptionOptions) -> str:
    return with_placeholder_filled(" ".join(filter(None, [opts.caption_prefix, caption, opts.caption_suffix])), trigger)


def _finished(caption: str, trigger: str | None, opts: CaptionOptions) -> str:
    if (separator := opts.keep_tokens_separator) and separator in caption:
        caption = ", ".join(tags_of(caption.replace(separator, ",")))
    if opts.secondary_separator:
        caption = caption.replace(opts.secondary_separator, ",")
    return caption if not trigger or has_word(caption, trigger) else f"{trigger}, {caption}".rstrip(", ")


def as_trained(caption: str, trigger: str | None, opts: CaptionOptions) -> str:
    """With the prefix, suffix and trigger word, without separators, and with nothing left to chance."""
    return _finished(_completed(caption, trigger, opts), trigger, opts)


def _with_tags_varied(caption: str, trigger: str | None, opts: CaptionOptions, rng: Random) -> str:
    if (separator := opts.keep_tokens_separator) and separator in caption:
        first, free, last = (tags_of(part.replace(separator, ",")) for part in [*caption.split(separator, 2), ""][:3])
    else:
        tags = tags_of(caption)
        kept = opts.keep_tokens + (tags[:1] == [trigger])
        first, free, last = tags[:kept], tags[kept:], []
    free = rng.sample(free, len(free)) if opts.shuffle_caption else free
    return ", ".join([*first, *(tag for tag in free if rng.random() >= opts.caption_tag_dropout_rate), *last])


def caption_for_sample(captions: tuple[str, ...], trigger: str | None, opts: CaptionOptions, rng: Random) -> str:
    if rng.random() < opts.proportion_empty_prompts:
        return ""
    caption = _completed(rng.choice(captions), trigger, opts)
    if opts.caption_wildcards:
        caption = WILDCARD.sub(lambda match: rng.choice(match[1].split("|")) if match[1] else match[0][0], caption)
    if opts.shuffle_caption or opts.caption_tag_dropout_rate:
        caption = _with_tags_varied(caption, trigger, opts, rng)
    return _finished(caption, trigger, opts)


def check_prompts_are_filled(prompts: Iterable[str], tolerated: Collection[str]) -> None:
    if unfilled := [repr(prompt) for prompt in dict.fromkeys(prompts) if PLACEHOLDER in prompt]:
        problem = f"{PLACEHOLDER} would be read as a word in {listed(unfilled)}. --trigger_word replaces it"
        refuse_unless_tolerated("placeholder", tolerated, problem)
