"""Sampling in a run with --score, where an image is made only if it can change the choice, or shows what was chosen.

Each snapshot gets drafts of half the seeds, and of the rest only if it may still beat the best so far. The class
prompt is sampled for the untrained model and the chosen snapshot, and only that snapshot is sampled in full.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from .. import ranks
from ..console import say, shell_command
from ..run import Run
from ..sampling.prompts import Prompt
from .best_weights import BestWeights
from .comparison import Column
from .live_sampler import LiveSampler, Picture, pictures_of
from .merit import Ranking
from .page import Page
from .report import OWN_LIKENESS

FEWEST_TO_DROP_OUT = 3  # Images.
FULL_IMAGES = 3  # At least, in whole seeds.
CLASS_IMAGES = 2
PATIENCE = 4  # Validations without a new best, after which --stop_when_done ends the run.


def _on_schedule(ranking: Ranking, interval: int) -> list[Column]:
    """The candidates without those that `sample-now` added, so that looking at a run never changes its length."""
    return [column for column in ranking.candidates if (column.step or 0) % interval == 0]


def is_out_of_the_running(ranking: Ranking, step: int, interval: int) -> bool:
    challenger = next((column for column in ranking.candidates if column.step == step), None)
    leader = ranking.leader([column for column in _on_schedule(ranking, interval) if column != challenger])
    return challenger is not None and leader is not None and ranking.trails(challenger, leader)


def last_improvement(ranking: Ranking, interval: int) -> int | None:
    """The step of the best snapshot, or None while that has not learnt the subject: then more steps may yet help."""
    leader = ranking.leader(_on_schedule(ranking, interval))
    return leader.step if leader and ranking.has_learnt(leader) else None


class Contest:
    """Every rank makes every call. The first one scores, and tells the others what follows."""

    def __init__(self, sampler: LiveSampler, page: Page, columns: Callable[[], list[Column]], interval: int) -> None:
        self.sampler = sampler
        self.run: Run = sampler.run
        self.prompts: Sequence[Prompt] = sampler.data.prompts
        self.page = page
        self.columns = columns
        self.interval = interval
        self.seeds = self.run.opts.num_validation_images
        self.best_weights = BestWeights(self.run, sampler.updater)

    @property
    def _subject_prompts(self) -> list[Prompt]:
        return [prompt for prompt in self.prompts if not prompt.is_class]

    @property
    def _class_pictures(self) -> list[Picture]:
        return pictures_of([prompt for prompt in self.prompts if prompt.is_class], min(self.seeds, CLASS_IMAGES))

    def pictures_at(self, step: int) -> list[Picture]:
        """The most that a validation makes."""
        pictures = pictures_of(self._subject_prompts, self.seeds)
        return pictures if step else pictures + self._class_pictures

    def pictures_of_the_choice(self) -> list[Picture]:
        with_drafts = [prompt for prompt in self._subject_prompts if prompt.draft_steps]
        seeds_in_full = min(self.seeds, math.ceil(FULL_IMAGES / len(self._subject_prompts)))
        return pictures_of(with_drafts, seeds_in_full, in_full=True) + self._class_pictures

    def _ranking(self) -> Ranking:
        """Score the images that there are now."""
        self.page.judge(self.columns())
        return self.page.ranking

    def write_choice(self, step: int) -> None:
        """Score the images that there are, and write best.json as of `step`. Only the first process calls it."""
        self.page.judge(self.columns())
        if self.page.choice:
            with self.run.files.writing("choice", step) as scratch:
                self.page.choice.write(scratch)

    def _log_scores(self, step: int) -> None:
        self.write_choice(step)
        ranking = self.page.ranking
        for column, scores in ranking.scores.items():
            if column.step == step:
                self.run.metrics.add(step, scores.means() | {OWN_LIKENESS: ranking.references.likeness})
                say(f"Step {step}: {scores}")

    def _leads(self, step: int) -> bool:
        leader = self._ranking().leader()
        return leader is not None and leader.step == step

    def _drops_out_early(self, step: int) -> bool:
        first_round = pictures_of(self._subject_prompts, math.ceil(self.seeds / 2))
        if len(first_round) < FEWEST_TO_DROP_OUT:
            return False
        self.sampler.draw(step, first_round)
        return ranks.from_main(lambda: is_out_of_the_running(self._ranking(), step, self.interval))

    def _stop_if_done(self, step: int) -> None:
        best_step = ranks.from_main(lambda: last_improvement(self._ranking(), self.interval))
        if best_step is not None and step >= best_step + PATIENCE * self.interval:
            self.run.end_after(step, f"no snapshot since step {best_step:,} has scored higher (--stop_when_done)")

    def validate(self, step: int, *, is_last: bool) -> None:
        """Sample and score the model as it is now. The first and the last are compared with all, so they get all."""
        is_between = step > 0 and not is_last
        if not (is_between and self._drops_out_early(step)):
            self.sampler.draw(step, self.pictures_at(step))
        if is_between and self.run.opts.stop_when_done and step % self.interval == 0:
            self._stop_if_done(step)
            if self.run.ends_early(step):  # It is validated again, as the last.
                return
        ranks.from_main(partial(self._log_scores, step))
        if is_between and ranks.from_main(partial(self._leads, step)):
            self.best_weights.keep(step)

    def show_the_choice(self, last_step: int) -> None:
        """Sample the chosen snapshot as the user will, and see what it has done to the class prompt."""
        step = ranks.from_main(lambda: self.page.choice and self.page.choice.column.step)
        pictures = self.sampler.missing(step, self.pictures_of_the_choice()) if step else []
        if step and pictures:
            earlier = None if step == last_step else self.best_weights.of(step)
            if step == last_step or earlier is not None:
                self.sampler.draw(step, pictures, earlier)
                ranks.from_main(partial(self._log_drift, last_step))
            else:
                words = ["python", "-m", "train_utils.sample", str(self.run.output_dir), "--snapshots", "best"]
                self.run.say_at_the_end(f"To see the chosen snapshot's images in full: {shell_command(words)}")
        self.best_weights.discard()

    def _log_drift(self, last_step: int) -> None:
        ranking = self._ranking()
        assert self.page.choice
        self.run.metrics.add(last_step, {"drift": ranking.scores[self.page.choice.column].means().get("drift")})
