"""Which weights to take: those that show the subject as prompted, short of copying, if the scores can tell."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from ..console import counted
from ..files import write_text
from ..run.record import CHOICE_FILE
from .comparison import Column
from .merit import Ranking, novelty

FEWEST_IMAGES = 4
IF_TOO_WEAK = (
    "Check that the prompts have the captions' trigger word. Then double the learning rates or --max_train_steps; but "
    "if the images have turned to mush, halve the rates."
)
IF_RUINED = "The last images score lower than the untrained ones, so halve the learning rates."
IF_OVERTRAINED = "Halve the learning rates, and use photos with more varied backgrounds and captions that name them."


@dataclass(frozen=True)
class Choice:
    column: Column
    is_recommended: bool  # Otherwise it is only the one to begin with, for want of evidence.
    reason: str

    def sentence(self, file: str | None) -> str:
        """Word the choice for the user, calling the weights `file`."""
        if self.is_recommended:
            return f"Recommended: {file} ({self.column.label}). {self.reason}"
        return f"{self.reason} Until you have compared the images yourself, take {file} ({self.column.label})."

    def __str__(self) -> str:
        return self.sentence(self.column.file)

    def write(self, folder: Path) -> None:
        column = self.column
        record: dict[str, object] = {
            "step": column.step,
            "file": column.file,
            "reason": self.reason,
            "recommended": self.is_recommended,
        }
        if column.strength is not None:
            record["strength"] = column.strength
        write_text(folder / CHOICE_FILE, json.dumps(record, indent=1) + "\n")


def _describe(ranking: Ranking, column: Column) -> str:
    scores = ranking.scores[column]
    means = scores.means()
    following = f" and prompt following {means['prompt_following']:.2f}" if "prompt_following" in means else ""
    repeats = int((novelty(scores, ranking.references) < 1).sum())
    return (
        f"likeness {means['likeness']:.2f}{following}, with {repeats} of {scores.likeness.numel()} images unusually "
        "near a training image or another seed's"
    )


def _nothing_learnt(ranking: Ranking, base: Column, top: Column) -> Choice:
    last = ranking.candidates[-1]
    before = ranking.scores[base].likeness.mean()
    highest = max(ranking.scores[column].likeness.mean() for column in ranking.candidates)
    advice = IF_RUINED if ranking.beats(base, last) else IF_TOO_WEAK
    reason = (
        f"Nothing was learnt that the scores can see: likeness is {before:.2f} for the {base.label}, and at most "
        f"{highest:.2f} after training. {advice}"
    )
    return Choice(top if ranking.beats(top, last) else last, False, reason)


def _if_weak(ranking: Ranking, column: Column) -> str:
    """The best of a poor lot should not pass for a good result."""
    aim = ranking.references.likeness
    if ranking.base is None or aim is None:
        return ""
    before = ranking.scores[ranking.base].likeness.mean()
    is_weak = ranking.scores[column].likeness.mean() < (before + aim) / 2
    if not is_weak:
        return ""
    halfway = f"halfway from the untrained {before:.2f} to your photos' own {aim:.2f}"
    return f" The likeness of {column.label} is under {halfway}."


def _within_a_run(ranking: Ranking, top: Column) -> Choice:
    *earlier, last = ranking.candidates
    of_last = _describe(ranking, last)
    if ranking.beats(top, last) or ranking.follows_better(top, last):
        return Choice(top, True, f"It has {_describe(ranking, top)}; the last has {of_last}.")
    if top == last and any(ranking.beats(last, column) for column in earlier):
        return Choice(last, True, f"The last scores highest: {of_last}.")
    reason = f"The scores are too close to be sure of a best one; the highest has {_describe(ranking, top)}."
    return Choice(top, False, reason)


def _among_runs(ranking: Ranking, top: Column) -> Choice:
    """Runs have no order, so the best must beat the best of the other runs."""
    second = ranking.leader([column for column in ranking.candidates if column.run != top.run])
    assert second
    both = f"has {_describe(ranking, top)}; {second.label} has {_describe(ranking, second)}."
    if ranking.beats(top, second):
        return Choice(top, True, f"It {both}")
    return Choice(top, False, f"The scores are too close to name a best run. {top.label} {both}")


def choose(ranking: Ranking) -> Choice | None:
    """Choose among the weights that were kept, or return None if there are none yet."""
    top = ranking.leader()
    if top is None:
        return None
    base = ranking.base
    last = ranking.candidates[-1]

    image_count = ranking.scores[top].likeness.numel()
    if image_count < FEWEST_IMAGES:
        reason = (
            f"The scores cannot choose from {counted(image_count, 'image')} for each set of weights; it takes "
            f"{FEWEST_IMAGES}, so ask for more images of each prompt, or more prompts."
        )
        return Choice(last, False, reason)
    if base and not any(map(ranking.has_learnt, ranking.candidates)):
        return _nothing_learnt(ranking, base, top)
    if base and ranking.gains(top, over=base).mean() <= 0:
        reason = (
            "The subject was learnt, but only by weights that ignore their prompts or repeat themselves; the best "
            f"have {_describe(ranking, top)}. {IF_OVERTRAINED}"
        )
        return Choice(top, False, reason)
    has_several_runs = len({column.run for column in ranking.candidates}) > 1
    choice = _among_runs(ranking, top) if has_several_runs else _within_a_run(ranking, top)
    return replace(choice, reason=choice.reason + _if_weak(ranking, top))
