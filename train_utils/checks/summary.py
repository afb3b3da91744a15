"""What a run says about its data: at start-up, in the dry run and in the report."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..console import counted, listed, warn
from ..dataset.examples import INSTANCE_PROMPT, Example
from ..errors import TrainingError
from ..loading.buckets import Size
from ..loading.caption_lengths import SHUFFLE_SLACK
from ..loading.captions import tags_of
from ..loading.loader import Loader
from ..models.text import CHUNK, ESCAPED_BRACKET, Tokenizers
from ..options import TrainOptions
from ..options.data import source_of

HEAVY_CROP = 0.25  # The share of an image's area that is cut off.
TOO_FEW_STEPS = 100
TOO_FEW_FOR_A_NEW_INPUT = 1000
TOO_MANY_PASSES = 500


def describe_length(total_steps: int, per_step: int, noun: str) -> str:
    return f"The run has {counted(total_steps, 'step')}, and each step trains on {counted(per_step, noun)}."


def count_buckets(buckets: Sequence[Size]) -> str:
    return ", ".join(f"{width}x{height}: {count}" for (width, height), count in sorted(Counter(buckets).items()))


def count_caption_sources(examples: Sequence[Example]) -> str:
    sources = Counter(example.caption_source for example in examples)
    return ", ".join(f"{count:,} from {source}" for source, count in sources.most_common())


def count_values(examples: Sequence[Example], column: str, most: int = 5) -> str:
    values = Counter(str(example.columns.get(column)) for example in examples).most_common()
    return listed([f"{value} ({count:,})" for value, count in values], most)


def count_subsets(examples: Sequence[Example], epoch: Sequence[int], by_subset: Sequence[TrainOptions]) -> str:
    """Say how many of an epoch's samples each subset has. `epoch` has the index of each sample's example."""
    samples = Counter(examples[index].subset for index in epoch)
    return ", ".join(f"{counted(count, 'sample')} of {source_of(by_subset[i])}" for i, count in sorted(samples.items()))


def _warn_of(names: list[str], noun: str, flaw: str, advice: str = "") -> list[str]:
    """Warn that these have the flaw, if there are any, and return them."""
    if names:
        verb = "is" if len(names) == 1 else "are"
        warn(f"{counted(len(names), noun)} {verb} {flaw}: {listed(names)}{advice}")
    return names


def _lost_share(size: Size, bucket: Size) -> float:
    """The share of an image's area that is cut off to fit the bucket: 1 - smaller aspect ratio / larger one."""
    aspect_ratio_quotient = size[0] * bucket[1] / (size[1] * bucket[0])
    return 1 - math.exp(-abs(math.log(aspect_ratio_quotient)))


def _is_upscaled(size: Size, bucket: Size) -> bool:
    return size[0] < bucket[0] or size[1] < bucket[1]


def _duplicates(examples: Sequence[Example]) -> list[str]:
    """List each group of files with the same content, as "this = that"."""
    by_content = defaultdict(list)
    for example in examples:
        by_content[tuple(example.hashes.values())].append(example.label)
    groups = [list(dict.fromkeys(labels)) for labels in by_content.values()]
    return [" = ".join(labels) for labels in groups if len(labels) > 1]


def image_flaws(examples: Sequence[Example], bucket_of: Callable[[Example], Size]) -> dict[str, list[str]]:
    """Warn of upscaled, heavily cropped and duplicate images, and return their names by flaw."""
    small = [example.label for example in examples if _is_upscaled(example.size, bucket_of(example))]
    cropped = [example.label for example in examples if _lost_share(example.size, bucket_of(example)) > HEAVY_CROP]
    return {
        "upscaled": _warn_of(small, "image", "smaller than the bucket and upscaled"),
        "heavily cropped": _warn_of(cropped, "image", f"cropped by more than {HEAVY_CROP:.0%} to fit a bucket"),
        "duplicates": _warn_of(_duplicates(examples), "image", "there more than once"),
    }


def count_tokens(texts: Iterable[str], loader: Loader, tokenizers: Tokenizers) -> dict[str, int]:
    """Count the tokens of those texts that fill a chunk, or might once they are shuffled."""
    rules = tokenizers.fingerprint()
    with loader.encodings.cache.memo("lengths") as memo:

        def length(text: str) -> int:
            return memo.answer((rules, text), lambda: tokenizers.length(text))

        long_texts = {}
        for text in texts:
            count = length(text)
            if count > CHUNK - SHUFFLE_SLACK:
                long_texts[text] = count
        return long_texts


def name_cut_texts(names: list[str], noun: str, loader: Loader) -> list[str]:
    """Refuse the texts that are over the limit, or only warn of them if the user has given a length to cut at."""
    if names and loader.opts.max_token_length is None:
        raise TrainingError(
            f"a {noun} may have {loader.token_limit} tokens, and there are more in: {listed(names)}. Shorten those, or "
            "cut all with --max_token_length",
            on_every_rank=True,
        )
    return _warn_of(names, noun, f"cut at {loader.token_limit} tokens by --max_token_length")


def _cut_captions(examples: Sequence[Example], loader: Loader, token_counts: Mapping[str, int]) -> list[str] | str:
    if loader.token_limit is None:
        return "not counted, since the pocket model's tokens are not SDXL's"
    too_long = {text for text, count in token_counts.items() if count > loader.token_limit}
    names = []
    if too_long:
        names = [example.label for example in examples if too_long.intersection(loader.captions_of(example))]
    return name_cut_texts(names, "caption", loader)


def caption_flaws(
    examples: Sequence[Example], loader: Loader, token_counts: Mapping[str, int]
) -> dict[str, list[str] | str]:
    """Warn of missing, cut and escaped captions, and return their images' names by flaw."""
    subject = [example for example in examples if not example.is_class]
    defaulted = [example.label for example in subject if not example.has_own_caption]
    if len(defaulted) < len(subject):  # If it is all of them, that is what was meant.
        default = next((e.caption_source for e in subject if not e.has_own_caption), INSTANCE_PROMPT)
        _warn_of(defaulted, "image", f"captioned by {default}, since the own caption is missing or empty")
    if loader.opts.shuffle_caption:
        captions = (caption for example in subject for caption in loader.captions_of(example))
        if not any(len(tags_of(caption)) > 1 for caption in captions):
            warn("--shuffle_caption has no effect, since no caption has tags with commas between them")
    flaws = {"default caption": defaulted, "cut captions": _cut_captions(examples, loader, token_counts)}
    if loader.opts.keep_backslashes:
        escaped = [e.label for e in examples if any(map(ESCAPED_BRACKET.search, e.captions))]
        advice = ". ComfyUI and A1111 strip the backslashes from a prompt, as a run does with --keep_backslashes false"
        flaws["escaped brackets"] = _warn_of(escaped, "caption", "trained with \\( or \\)", advice)
    return flaws


def check_new_tokens(captions: set[str], loader: Loader, tokenizers: Tokenizers) -> None:
    """Refuse a new token unless some caption has all its vectors ahead of the cut."""
    limit = loader.token_limit
    shuffles = any(subset.shuffle_caption for subset in loader.by_subset)
    for word in tokenizers.new_words:
        ends = [tokenizers.end_of(word, caption) for caption in captions]
        earliest = min((end for end in ends if end), default=None)
        if earliest is None:
            raise TrainingError(f"--new_tokens {word}: no caption uses it; try --trigger_word")
        if limit and earliest > limit and not shuffles:
            raise TrainingError(
                f"--new_tokens {word}: every caption has it past the cut at {limit} tokens, so it would not be "
                "trained; move it to the front or raise --max_token_length"
            )


def check_length(steps: int, epochs: int, passes: float, *, has_new_input: bool) -> None:
    """Warn if epochs and repeats make the run far too short or long. `passes` is how often the mean image is seen."""
    verb = "is" if epochs == 1 else "are"
    length = f"{counted(epochs, 'epoch')} of this dataset {verb} {counted(steps, 'step')}"
    least = TOO_FEW_FOR_A_NEW_INPUT if has_new_input else TOO_FEW_STEPS
    if steps < least:
        warn(f"{length}, too few to learn from; set --max_train_steps to {least:,} or more")
    elif passes >= TOO_MANY_PASSES:
        warn(
            f"{length}, which with the repeats show each image {passes:,.0f} times. That is probably far too long; "
            "set --max_train_steps or --num_train_epochs"
        )


def describe(summary: Mapping[str, Any], most: int = 12) -> dict[str, str]:
    """Turn the summary's values into text, with at most `most` names in a list."""
    return {
        name: f"{len(value)} {listed(value, most)}".strip() if isinstance(value, list) else str(value)
        for name, value in summary.items()
    }
