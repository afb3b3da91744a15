"""How well images fit their prompts, read without the trigger word, which means nothing to SigLIP."""

import re
from collections.abc import Callable, Iterable
from functools import cache

from torch import Tensor

from ..checks.captions import subject_words
from ..loading.captions import PLACEHOLDER
from ..models.prompt_embedder import PromptEmbedder
from ..options import ClassOptions, TrainOptions
from ..options.specs import optional_group


def _words_in_all(captions: Iterable[str]) -> str:
    first, *others = [subject_words(caption.lower()) for caption in captions] or [[]]
    return " ".join(word for word in first if all(word in other for other in others))


def trigger_words(opts: TrainOptions, captions: Iterable[str], token_count: Callable[[str], int]) -> set[str]:
    """Pick the invented word from each trigger word and instance prompt: `sks` from `a photo of sks dog`.

    It is the one that is not in the class prompt and that takes the most tokens, since a common word has its own.
    Where neither is given, it is among the words that all captions share.
    """
    class_prompt = opts.score_class_prompt or optional_group(ClassOptions, opts).class_prompt or ""
    of_class = subject_words(class_prompt.lower())
    declared = [subset.trigger_word or subset.instance_prompt for subset in opts.by_subset()]
    found = set()
    for phrase in list(filter(None, declared)) or [_words_in_all(captions)]:
        words = [word for word in subject_words(phrase.lower()) if word not in of_class]
        if words:
            found.add(max(words, key=token_count))
    return found


def without_words(text: str, words: Iterable[str]) -> str:
    for word in words:
        text = re.sub(rf"(?<!\w){re.escape(word)}(?!\w),?", "", text, flags=re.IGNORECASE)
    return " ".join(text.split())


class PromptJudge:
    def __init__(
        self, embedder: PromptEmbedder, opts: TrainOptions, captions: Iterable[str], new_words: Iterable[str]
    ) -> None:
        self.embedder = embedder
        self.triggers = sorted({*trigger_words(opts, captions, embedder.token_count), *new_words, PLACEHOLDER})
        self._embedded = cache(embedder.text)

    def as_read(self, prompt: str) -> str:
        return without_words(prompt, self.triggers)

    def fit(self, prompt: str, images: Tensor) -> Tensor:
        """The cosine between the prompt and each of SigLIP's embeddings in `images`."""
        return images @ self._embedded(self.as_read(prompt))
