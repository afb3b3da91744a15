"""One list of prompts for runs that were trained with different triggers."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ...console import say, warn
from ...errors import TrainingError
from ...formats.header import Header
from ...formats.shareable import TRIGGER
from ...loading.captions import PLACEHOLDER
from ...options import refuse_if
from ...run.results import result_at
from ...sampling.prompts import ValidationInput
from .weights import Source

ADVICE = f"Give a --prompt with {PLACEHOLDER} in it, which becomes each run's own"


def trigger_of(source: Source) -> str | None:
    """The words that the weights answer to, as far as their header or their run says."""
    file = result_at(source.weights[-1].path).file
    header = Header(file).metadata if file and file.suffix.lower() == ".safetensors" else {}
    run = source.run
    # A run that wrote its settings and no trigger had captions, and did not use its instance prompt.
    instance_prompt = None if "ss_steps" in header else run.get("instance_prompt")
    new_tokens = " ".join(run.get("new_tokens", ()))
    return header.get(TRIGGER) or run.get("trigger_word") or instance_prompt or new_tokens or None


def filled(inputs: Sequence[ValidationInput], trigger: str | None) -> list[ValidationInput]:
    """Put the trigger in place of the placeholder, or without one take the placeholder out."""

    def fill(text: str) -> str:
        if trigger:
            return text.replace(PLACEHOLDER, trigger)
        return re.sub(rf"{re.escape(PLACEHOLDER)},? ?", "", text).rstrip(", ") if PLACEHOLDER in text else text

    return [
        replace(given, prompt=fill(given.prompt), negative_prompt=given.negative_prompt and fill(given.negative_prompt))
        for given in inputs
    ]


def with_placeholder(inputs: Sequence[ValidationInput], trigger: str) -> list[ValidationInput]:
    """Turn one run's prompts into prompts for every run."""
    pattern = re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)", re.IGNORECASE)
    return [replace(given, prompt=pattern.sub(PLACEHOLDER, given.prompt)) for given in inputs]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def check_triggers(texts: Sequence[str], triggers: dict[str, str | None], *, are_typed: bool) -> None:
    """Stop if a prompt would call on one run's subject and not on another's. `triggers` are by the runs' labels."""
    words = {label: _words(trigger) for label, trigger in triggers.items() if trigger}
    # Of "a sks dog" and "a ohwx dog", only "sks" and "ohwx" tell the runs apart.
    common = set.intersection(*words.values()) if words else set()
    telling = {label: own - common or own for label, own in words.items()}
    has_placeholder = any(PLACEHOLDER in text for text in texts)

    for text in texts:
        called = [label for label, own in telling.items() if own <= _words(text)]
        missed = [label for label in telling if label not in called]
        if called and missed and PLACEHOLDER not in text:
            raise TrainingError(
                f"{text!r} suits {called[0]}, but {missed[0]} has the trigger {triggers[missed[0]]!r}. {ADVICE}",
                exit_code=2,
            )

    for label, trigger in triggers.items():
        if has_placeholder:
            say(f"For {label}, {PLACEHOLDER} is {repr(trigger) if trigger else 'left out, since it records none'}.")
        elif trigger and not any(telling[label] <= _words(text) for text in texts):
            problem = f"no prompt has {trigger!r}, the trigger of {label}"
            # Typed prompts may be meant to show what the weights do to other subjects.
            refuse_if(not are_typed and len(set(triggers.values())) > 1, f"{problem}. {ADVICE}")
            warn(problem)
