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


def _with_affixes(caption: str, trigger: str | None, opts: CaptionOptions) -> str:
    """Add the prefix and suffix, and put the trigger word in place of its placeholder."""
    parts = [opts.caption_prefix, caption, opts.caption_suffix]
    return with_placeholder_filled(" ".join(part for part in parts if part), trigger)


def _finished(caption: str, trigger: str | None, opts: CaptionOptions) -> str:
    """Turn the separators into commas, and put the trigger word first if the caption lacks it."""
    separator = opts.keep_tokens_separator
    if separator and separator in caption:
        caption = ", ".join(tags_of(caption.replace(separator, ",")))
    if opts.secondary_separator:
        caption = caption.replace(opts.secondary_separator, ",")
    if trigger and not has_word(caption, trigger):
        caption = f"{trigger}, {caption}".rstrip(", ")
    return caption


def as_trained(caption: str, trigger: str | None, opts: CaptionOptions) -> str:
    """Return the caption with its prefix, suffix and trigger word, without separators, and with no random change."""
    return _finished(_with_affixes(caption, trigger, opts), trigger, opts)


def _split_tags(caption: str, trigger: str | None, opts: CaptionOptions) -> tuple[list[str], list[str], list[str]]:
    """Return the tags that stay first, those that may be shuffled or dropped, and those that stay last."""
    separator = opts.keep_tokens_separator
    if separator and separator in caption:
        first, _, rest = caption.partition(separator)
        free, _, last = rest.partition(separator)
        return tags_of(first), tags_of(free), tags_of(last.replace(separator, ","))
    tags = tags_of(caption)
    kept = opts.keep_tokens
    if tags and tags[0] == trigger:
        kept += 1
    return tags[:kept], tags[kept:], []


def _with_tags_varied(caption: str, trigger: str | None, opts: CaptionOptions, rng: Random) -> str:
    first, free, last = _split_tags(caption, trigger, opts)
    if opts.shuffle_caption:
        free = rng.sample(free, len(free))
    free = [tag for tag in free if rng.random() >= opts.caption_tag_dropout_rate]
    return ", ".join(first + free + last)


def _with_wildcards_chosen(caption: str, rng: Random) -> str:
    """Replace each {a|b} by one of its choices, and each doubled brace by a single one."""

    def replacement(match: re.Match[str]) -> str:
        if choices := match[1]:
            return rng.choice(choices.split("|"))
        return match[0][0]

    return WILDCARD.sub(replacement, caption)


def caption_for_sample(captions: tuple[str, ...], trigger: str | None, opts: CaptionOptions, rng: Random) -> str:
    if rng.random() < opts.proportion_empty_prompts:
        return ""
    caption = _with_affixes(rng.choice(captions), trigger, opts)
    if opts.caption_wildcards:
        caption = _with_wildcards_chosen(caption, rng)
    if opts.shuffle_caption or opts.caption_tag_dropout_rate:
        caption = _with_tags_varied(caption, trigger, opts, rng)
    return _finished(caption, trigger, opts)


def check_prompts_are_filled(prompts: Iterable[str], tolerated: Collection[str]) -> None:
    unfilled = [repr(prompt) for prompt in dict.fromkeys(prompts) if PLACEHOLDER in prompt]
    if unfilled:
        problem = f"{PLACEHOLDER} would be read as a word in {listed(unfilled)}. --trigger_word replaces it"
        refuse_unless_tolerated("placeholder", tolerated, problem)
