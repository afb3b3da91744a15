"""Captions that would train something else than the user means."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ..console import counted, listed, shell_command, warn
from ..dataset.examples import Example, composed
from ..dataset.flaws import refuse_unless_tolerated
from ..loading.captions import GENERATOR_SYNTAX, PLACEHOLDER, has_word
from ..loading.loader import Loader
from ..options import TrainOptions
from ..options.data import DataFlaw

NOT_PLAIN_TEXT = re.compile(
    r'^\[? ?\{ ?"|^\{\\rtf'  # JSON; what TextEdit saves.
    r"|Negative prompt: |Steps: \d+, Sampler: "  # A generator's settings.
    rf"|{GENERATOR_SYNTAX.pattern}"
)
CHOICE = re.compile(r"\{[^{}|]+\|[^{}]+\}")
FILLER_WORDS = {"a", "an", "the", "of", "in", "photo", "picture", "image"}  # As in "a photo of sks dog".


def subject_words(prompt: str) -> list[str]:
    """Pick the words that name the subject, without the punctuation between them."""
    words = [word.strip(".") for word in composed(prompt).replace(",", " ").split()]
    return [word for word in words if word and word.lower() not in FILLER_WORDS]


def check_trigger_is_trained(subject: Sequence[Example], loader: Loader, opts: TrainOptions) -> None:
    """Refuse captions that lack --instance_prompt's words.

    An image's caption replaces that prompt, and people still expect the prompt to call up their subject.
    """
    by_subset = opts.by_subset()
    wanted = [subject_words(subset.instance_prompt or "") for subset in by_subset]
    lacking = defaultdict(list)  # The names of the images, by the prompt that their captions lack.
    for example in subject:
        words = wanted[example.subset]
        if not words or not example.has_own_caption or loader.trigger_for(example):
            continue
        if not all(has_word(caption, word) for caption in loader.captions_of(example) for word in words):
            lacking[by_subset[example.subset].instance_prompt].append(example.name)
    for prompt, names in lacking.items():
        flag = shell_command(["--trigger_word", str(prompt)])
        problem = (
            f"--instance_prompt is only for images without a caption, so {prompt!r} is not trained with "
            f"{counted(len(names), 'image')} whose own caption lacks its words: {listed(names)}. "
            f"To put those words in front of every caption, pass {flag}, or give a subset its trigger_word"
        )
        refuse_unless_tolerated("unused_prompt", opts.tolerate, problem)


def warn_of_another_trigger(subject: Sequence[Example], loader: Loader) -> None:
    """A command that is copied from a tutorial may say `sks dog` for captions that were written for `sks cat`."""
    names = []
    for example in subject:
        trigger = loader.trigger_for(example) or ""
        first_word, *others = subject_words(trigger) or [""]
        if others and any(has_word(text, first_word) and not has_word(text, trigger) for text in example.captions):
            names.append(example.name)
    if names:
        warn(
            f"--trigger_word is put in front of {counted(len(names), 'caption')} with its first word before other "
            f"words already; check that it is the one that they were written for: {listed(names)}"
        )


def check_captions_are_plain(examples: Sequence[Example], loader: Loader) -> None:
    """Refuse what another program would have filled in or interpreted, and would be trained as words here."""
    unfilled: list[str] = []
    unfilled_in_class: list[str] = []
    with_markup: list[str] = []
    with_choices: list[str] = []
    for example in examples:
        if any(PLACEHOLDER in caption for caption in loader.captions_of(example)):
            if example.is_class:
                unfilled_in_class.append(example.label)
            else:
                unfilled.append(example.label)
        if any(map(NOT_PLAIN_TEXT.search, example.captions)):
            with_markup.append(example.label)
        if not loader.options_for(example).caption_wildcards and any(map(CHOICE.search, example.captions)):
            with_choices.append(example.label)

    def refuse(flaw: DataFlaw, names: list[str], what: str, advice: str) -> None:
        if names:
            problem = f"{counted(len(names), 'caption')} would be trained with {what}: {listed(names)}. {advice}"
            refuse_unless_tolerated(flaw, loader.opts.tolerate, problem)

    word = f"the word {PLACEHOLDER} itself"
    refuse("placeholder", unfilled, word, "--trigger_word replaces it")
    refuse("placeholder", unfilled_in_class, word, "Remove it, since class images never get the trigger word")
    refuse("markup", with_markup, "JSON, RTF or a generator's syntax as words", "Keep only the description")
    refuse("markup", with_choices, "a generator's syntax, {a|b}, as words", "--caption_wildcards chooses one")
