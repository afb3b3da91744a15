"""Prompts for `--score` when it is given none: the subject in places that its photos do not show."""

import re
from collections import Counter
from collections.abc import Sequence

from ..loading.captions import has_word

PROMPT_COUNT = 3
PLACES = {  # By the word that a caption of such a photo would have.
    "snow": "in the snow",
    "library": "in a library",
    "jungle": "in a jungle",
    "desert": "in the desert",
    "city": "on a city street at night",
    "moon": "on the moon",
}
POCKET_PLACES = {"black": "on black", "grey": "on grey", "white": "on white"}  # It knows no others.
NOT_A_CLASS = {"and", "at", "by", "in", "is", "near", "on", "with"}


def _with_its_class(trigger: str, captions: Sequence[str]) -> str:
    """Extend a lone `sks` to `sks dog`, if most captions go on so."""
    if len(trigger.split()) > 1:
        return trigger
    followed = re.compile(rf"(?<!\w){re.escape(trigger)} (\w+)", re.IGNORECASE)
    next_words = Counter(match[1].lower() for match in map(followed.search, captions) if match)
    for word, count in next_words.items():
        if count > len(captions) / 2 and word not in NOT_A_CLASS:
            return f"{trigger} {word}"
    return trigger


def subject_prompts(trigger: str, captions: Sequence[str], *, is_pocket: bool) -> list[str]:
    places = POCKET_PLACES if is_pocket else PLACES
    subject = _with_its_class(trigger.strip(" .,"), captions)

    def times_named(word: str) -> int:
        return sum(has_word(caption, word) for caption in captions)

    newest = sorted(places, key=times_named)[:PROMPT_COUNT]
    return [f"{subject} {places[word]}" for word in newest]
