"""Whether training works: held-out loss, validation images and the report, each when it is due."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from .. import ranks
from ..batches import Batch, TrainingData
from ..checks.disk_space import has_adapter
from ..console import advice_for, as_duration, listed, say, shell_command, warn
from ..errors import TrainingError, summary
from ..models import BaseModel, TextEncoders
from ..models.adapter_flags import continues_an_adapter
from ..optimization import Updater
from ..options.due_steps import DueSteps, validation_interval
from ..run import Run, Saved
from ..run.record import REPORT_FILE
from ..run.requests import REQUESTS, SAMPLE_NOW
from .comparison import BASE_LABEL, Column
from .contest import Contest
from .forecast import Forecast, passes_in_a_step, passes_to_sample
from .live_sampler import LiveSampler, Picture, pictures_of
from .objective_check import check_objective
from .page import Page
from .report import Report
from .scorer import Scorer
from .validation_folder import columns_in, number_prompts


@contextmanager
def _guarded(problem: str) -> Iterator[None]:
    """Whatever goes wrong while looking at the model, it must not cost the weights."""
    try:
        yield
    except Exception as error:
        warn(f"{problem} ({advice_for(error) or summary(error)})")


class Validation:
    """The held-out loss, sample images through the script's own model, and the report. Every rank makes every call.

    `loss` gives each sample's loss. `text_encoders` are those in the model, if they are trained. `image_guidance` gives
    guidance scales, by key, for paired images that training sometimes zeroes.
    """

    def __init__(
        self,
        run: Run,
        updater: Updater,
        base: BaseModel,
        data: TrainingData,
        loss: Callable[[nn.Module, Batch], Tensor],
        *,
        text_encoders: TextEncoders | None = None,
        image_guidance: Mapping[str, float] | None = None,
    ) -> None:
        if data.trains_text and data.prompts and text_encoders is None:
            raise TrainingError("the text encoders are trained, so Validation needs text_encoders=", on_every_rank=True)
        if missing := [key for key in image_guidance or () for prompt in data.prompts if key not in prompt.images]:
            raise TrainingError(f"image_guidance needs {missing[0]!r} for each validation prompt", on_every_rank=True)
        self.run = run
        self.updater = updater
        self.base = base
        self.data = data
        self.loss = loss
        self.precision = run.precision
        self.sampler = LiveSampler(run, updater, data, text_encoders, image_guidance or {})
        self.images_per_prompt = run.opts.num_validation_images
        self._has_opened = False
        self._has_written_report = False
        check_objective(run, updater, base, data, loss)
        updater.plan_memory(loss)

    # What follows from the data is made on first use: resuming may still change which images are held out.

    @cached_property
    def interval(self) -> int:
        return validation_interval(self.run.opts, self.data.steps_per_epoch)

    @cached_property
    def scorer(self) -> Scorer | None:
        judges = self.run.judges
        data = self.data
        if judges is None:
            return None
        return Scorer(judges, self.run.opts, data.examples, data.prompts, data.cache, self.base.tokenizers.new_words)

    @cached_property
    def page(self) -> Page:
        return Page(self.run.output_dir, self.data.prompts, self.scorer)

    @cached_property
    def report(self) -> Report:
        return Report(self.page, self.run, self.data, self.sampler.image_guidance)

    @cached_property
    def contest(self) -> Contest | None:
        return Contest(self.sampler, self.page, self._columns, self.interval) if self.scorer else None

    @cached_property
    def forecast(self) -> Forecast:
        data = self.data
        first_step = self.run.first_step
        validations = DueSteps((self.interval,), data.total_steps).count_after(first_step)
        at_start = [] if first_step else self._pictures_at(0)
        at_each = self._pictures_at(self.interval)
        at_end = self.contest.pictures_of_the_choice() if self.contest else []
        return Forecast(
            steps=data.total_steps - first_step,
            step=passes_in_a_step(self.updater, is_adapter=has_adapter(self.updater.module)),
            images=len(at_start) + validations * len(at_each) + len(at_end),
            sampling=self._passes(at_start) + validations * self._passes(at_each) + self._passes(at_end),
            held_out=validations * data.held_out_repeats * len(data.held_out),
        )

    def _pictures_at(self, step: int) -> list[Picture]:
        if self.contest:
            return self.contest.pictures_at(step)
        return pictures_of(self.data.prompts, self.images_per_prompt)

    def _passes(self, pictures: Sequence[Picture]) -> float:
        sampler = self.sampler
        return passes_to_sample(map(sampler.as_sampled, pictures), sampler.image_guidance, self.data.resolution)

    def _check_order(self, step: int, caller: str) -> None:
        self.updater.check_is_after(step, caller)

    def _is_last(self, step: int) -> bool:
        return self.run.ends_early(step) or step == self.data.total_steps

    def _open(self) -> None:
        self.run.open_output()
        if not self._has_opened:
            self._has_opened = True
            self._number_prompts()
            self.forecast.state()

    def _number_prompts(self) -> None:
        prompts = self.data.prompts
        if prompts:
            recorded = ranks.from_main(partial(number_prompts, self.run.files, prompts))
            for prompt, (number, draft_steps) in zip(prompts, recorded, strict=True):
                prompt.number = number
                prompt.draft_steps = draft_steps

    def sample_baseline(self) -> None:
        """The untrained model's images, before the loop. A resumed run has them already."""
        if self.run.first_step:
            return
        self._check_order(0, "validation.sample_baseline")
        self._open()
        if self.data.prompts:  # Unguarded: if validation cannot work, stopping now costs nothing.
            if self.scorer:
                ranks.from_main(self.scorer.read_training_images)  # It is done once, so it is not timed.
            started = time.perf_counter()
            self._sample(0)
            self.forecast.time_first_images(self._passes(self._pictures_at(0)), time.perf_counter() - started)
        self._write_report()

    def held_out_loss(self, step: int) -> float | None:
        """None unless there is a held-out split and validation is due."""
        self._check_order(step, "validation.held_out_loss")
        if not self.data.held_out or not (self._is_last(step) or step % self.interval == 0):
            return None
        with _guarded(f"the held-out loss failed at step {step}; training goes on"):
            with self.updater.evaluating(), ranks.together(Exception), self.precision.autocast():
                batches = self.data.held_out_batches()
                losses = [self.loss(self.updater.module, batch).float().expand(len(batch)) for batch in batches]
                mine = torch.cat(losses).tolist() if losses else []
            values = [value for share in ranks.gather(mine) for value in share]
            return sum(values) / len(values)
        return None

    def sample_if_due(self, step: int) -> None:
        """The last step's images wait for `finish`, so that the weights are saved first."""
        self._check_order(step, "validation.sample_if_due")
        is_first_call = not self._has_opened
        self._open()
        self.forecast.correct(self.run.metrics.step_seconds)
        if is_first_call and self.contest and self.run.first_step:
            # So that best.json and the report need not wait for the next validation.
            with _guarded("the earlier sample images cannot be scored"):
                ranks.from_main(partial(self.contest.write_choice, self.run.first_step))
        is_stopping = self.run.is_stopping(step)
        is_asked = SAMPLE_NOW in self.run.requests.by(step)
        if is_asked and not self.data.prompts:
            warn(f"{SAMPLE_NOW} has nothing to sample, since the run has no --validation_prompt")
        is_due = (is_asked or step % self.interval == 0) and not self._is_last(step) and not is_stopping
        if is_due:
            self._validate(step)
        if is_due or is_stopping or is_first_call or self.report.is_stale():
            self._write_report()

    def finish(self, saved: Saved | None = None) -> None:
        """The last images, and the report with the code that loads `saved`."""
        self._open()
        step = self.updater.steps_done
        self._validate(step, is_last=True)
        if self.contest:
            with _guarded("the chosen snapshot could not be sampled in full; the weights are safe"):
                self.contest.show_the_choice(step)
        self._write_report(saved, is_finished=True)
        if choice := self.page.choice:
            is_earlier = choice.column.step != step
            instead = "Use it in place of the final weights, which are the last step's." if is_earlier else ""
            self.run.say_at_the_end(" ".join(filter(None, [str(choice), instead, self._left_out_of_the_choice()])))

    def _state(self, step: int, *, is_finished: bool) -> str:
        if is_finished:
            return "Finished."
        if step and self.run.is_stopping(step):
            return "Stopped; it can be resumed."
        seconds = self.forecast.seconds_left(self.run.metrics.step_seconds)
        return f"About {as_duration(seconds)} left." if seconds else ""

    def _write_report(self, saved: Saved | None = None, *, is_finished: bool = False) -> None:
        updater = self.updater
        plan = {"precision": self.precision, "memory": updater.plan, "blocks": updater.speedups}
        state = self._state(updater.steps_done, is_finished=is_finished)
        self.report.write(self._columns(), updater.steps_done, state, plan, saved)
        if not self._has_written_report and updater.steps_done < self.data.total_steps:
            say(f"Follow the run in {(self.run.output_dir / REPORT_FILE).resolve()}")
            say(f"To steer it, put an empty file in that folder, named one of: {', '.join(REQUESTS)}.")
        self._has_written_report = True

    def _left_out_of_the_choice(self) -> str:
        """Snapshots are compared on the same prompts and seeds, which may have changed during the run."""
        scored = {column.step for column in self.page.scores}
        if not (steps := [str(step) for step in self.run.files.snapshots() if step not in scored]):
            return ""
        words = ["python", "-m", "train_utils.sample", str(self.run.output_dir), "--snapshots", "all", "--score"]
        return (
            f"The snapshots of steps {listed(steps)} were not compared, since they were not sampled with the present "
            f"prompts. This compares them all: {shell_command(words)}"
        )

    def _validate(self, step: int, *, is_last: bool = False) -> None:
        if not self.data.prompts:
            return
        with _guarded("the changed file of prompts is not used, and the earlier prompts stay"):
            if self.data.read_prompts_again():
                self._number_prompts()
        with _guarded(f"validation failed at step {step}; the weights are safe"):
            self._sample(step, is_last=is_last)

    def _sample(self, step: int, *, is_last: bool = False) -> None:
        if self.contest:
            self.contest.validate(step, is_last=is_last)
        else:
            self.sampler.draw(step, self._pictures_at(step))
        self.sampler.publish(step)

    def _columns(self) -> list[Column]:
        start = BASE_LABEL if _starts_as_base(self.updater.module) else "starting weights"
        return columns_in(self.run.files, self.data.prompts, self.images_per_prompt, start)


def _starts_as_base(model: nn.Module) -> bool:
    """Whether the model surely draws what the base model draws until it is trained."""
    base_parts = [part for part in model.modules() if isinstance(part, UNet2DConditionModel | TextEncoders)]
    in_base = {parameter for part in base_parts for parameter in part.parameters()}
    return in_base.issuperset(model.parameters()) and not continues_an_adapter(model)
