"""What a model is asked, and how its answer becomes a caption.

What a caption describes stays free to change in a prompt, and what it leaves out is tied to the trigger. So a subject's
captions leave out its looks, and a style's leave out the style. The model never sees the trigger, which is added here.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ...checks.captions import NOT_PLAIN_TEXT
from ...loading.captions import has_word
from .options import Options

# Characters. Plain English of this length fills one chunk of 75 tokens, and no text of it passes the trainer's limit.
LONGEST = 280
PLACES = "on|in|at|by|near|next|beside|behind|under|inside|outside|against|among|between|atop"
PLACE_OR_POSE = rf"{PLACES}|seated|perched|placed|parked|held|[a-z]{{2,}}ing"
LINKS = rf"{PLACES}|with|and|while|which|that"  # A phrase starts with one of these.
LOOSE_END = re.compile(rf"(\W+({LINKS}|a|an|the|of|to|or|is|are|its|his|her|their|in front))*\W*$")
SENTENCE_END = re.compile(r"[.!?](\s|$)|\n")
NOT_PROSE = re.compile(r"[^\w\s,.'&/-]")
MEDIA = "photo|photograph|picture|image|painting|drawing|illustration|sketch|render|rendering|artwork|print|cartoon"
# As in "a bright watercolor painting of" and ", drawn in a flat style".
STYLE_PHRASES = re.compile(
    rf"^(an? |the )?((?!an? |the )[\w,-]+ ){{0,4}}({MEDIA}) (of|shows|showing|depicts|depicting) "
    r"|,? (\w+ed |drawn |done )?in (an? ([\w,-]+ ){1,4}style\b|the style of [^,]*)",
    re.IGNORECASE,
)

PLAIN_TAG = re.compile(r"[\w'()^:;.!?&/@=+-]+( [\w'()^:;.!?&/@=+-]+){0,4}")
LOOKS_TAG = re.compile(
    r"(?!closed eyes|half-closed eyes|wet hair|floating hair)"
    r"([\w-]+ )*(hair|eyes|skin|fur|ears|horns|tail|breasts|bangs|ponytail|twintails|braids?|ahoge|sidelocks|freckles)"
)
STYLE_TAG = re.compile(
    r".*\((medium|style)\)|.* (theme|style)|monochrome|greyscale|sketch|lineart|(photo)?realistic|3d|pixel art"
    r"|traditional media|flat color|limited palette|anime coloring|oekaki"
)


class Question(NamedTuple):
    instruction: str
    opening: str  # The answer is made to start so, which holds even a small model to the form.
    next_word: str | None = None  # A pattern for the word after the opening.


def question_for(opts: Options) -> Question:
    subject = opts.class_words or "main subject"
    if opts.tags:
        leave_out = f"the {subject}'s own looks" if opts.is_subject else "the art style or medium"
        return Question(
            f"Without naming {leave_out}, list booru tags for this image, separated by commas: the pose, place, "
            "objects and light.",
            f"Tags: {subject}," if opts.class_words else "Tags:",
        )
    if opts.is_subject:
        return Question(
            f"In one sentence, say where the {subject} is, its pose, the background and the light. "
            f"Do not say what the {subject} looks like.",
            f"A photo of the {subject}",
            PLACE_OR_POSE,  # Otherwise most models go on "with brown fur and".
        )
    return Question(
        "In one sentence, say what this image shows: who or what, doing what, and where. "
        "Do not mention its style, medium, technique or artist.",
        "The scene shows",
    )


def _without_last_phrase(text: str) -> str:
    starts = [match.start() for match in re.finditer(rf",| ({LINKS}) ", text)]
    shorter = text[: starts[-1]] if starts else text.rpartition(" ")[0]
    return LOOSE_END.sub("", f" {shorter}").lstrip()


def sentence_caption(answer: str, opts: Options, *, is_cut_off: bool = False, is_continuation: bool = True) -> str:
    """Join the trigger and the answer's first sentence. A continuation is what follows the question's opening."""
    text, *later = SENTENCE_END.split(answer.strip(), maxsplit=1)
    text = " ".join(NOT_PROSE.sub("", text).split())
    if not is_continuation:
        text = text[:1].lower() + text[1:]
    if not (opts.is_subject and is_continuation):
        text = STYLE_PHRASES.sub("", text)
    if opts.is_subject and not is_continuation:  # "a brown dog on a sofa" has the looks before the class.
        *before, text = re.split(rf"\b{re.escape(opts.class_words)} ", text, maxsplit=1)
        is_continuation = bool(before)

    if is_cut_off and not later:
        text = _without_last_phrase(text)
    while text and (has_word(text, opts.trigger) or len(f"{opts.trigger}, {text}") > LONGEST):
        text = _without_last_phrase(text)
    text = text.strip(" ,.-")
    if not text:
        return opts.trigger
    return f"{opts.trigger} {text}" if opts.is_subject and is_continuation else f"{opts.trigger}, {text}"


def _is_wanted(tag: str, opts: Options) -> bool:
    if not PLAIN_TAG.fullmatch(tag) or NOT_PLAIN_TEXT.search(tag):
        return False
    if has_word(tag, opts.trigger) or has_word(opts.trigger, tag):
        return False
    if not opts.is_subject:
        return not STYLE_TAG.fullmatch(tag)
    describes_subject = tag.endswith(f" {opts.class_words.lower()}")  # As "white dog" does.
    return not (describes_subject or LOOKS_TAG.fullmatch(tag))


def tag_caption(tags: Iterable[str], opts: Options) -> str:
    """Put the trigger first, and then as many of the tags as fit, spelt as Illustrious and Pony are prompted."""
    # Underscores become spaces, but faces such as ^_^ keep theirs.
    spelt = [re.sub(r"(?<=\w\w)_|_(?=\w\w)", " ", tag).strip().lower() for tag in tags]
    caption = opts.trigger
    for tag in dict.fromkeys(spelt):
        if _is_wanted(tag, opts) and len(f"{caption}, {tag}") <= LONGEST:
            caption += f", {tag}"
    return caption


def caption_from(answer: str, opts: Options, *, is_cut_off: bool, is_continuation: bool) -> str:
    """Turn an image-to-text model's answer into a caption."""
    if not opts.tags:
        return sentence_caption(answer, opts, is_cut_off=is_cut_off, is_continuation=is_continuation)
    listed, *later = SENTENCE_END.split(answer.strip(), maxsplit=1)
    tags = listed.split(",")
    return tag_caption(tags[:-1] if is_cut_off and not later else tags, opts)
