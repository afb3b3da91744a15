"""Whether training works: held-out loss, validation images and the report, each when it is due."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from .. import ranks
from ..batches import Batch, TrainingData
from ..console import advice_for, warn
from ..errors import TrainingError, summary
from ..models import BaseModel, TextEncoders
from ..optimization import Updater
from ..options.groups import ValidationOptions
from ..options.parser import select
from ..precision.devices import release_memory
from ..run import Run, Saved
from .report import Report
from .sampler import Sampler, SamplingOptions
from .validation_folder import set_aside_other_prompts, write_before_after
from .validation_images import log_validation, send_to_tracker

DEFAULT_INTERVAL = 500


class Validation:
    """It samples through the script's own model. Every rank makes every call.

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
        self.run, self.updater, self.data, self.loss, self.precision = run, updater, data, loss, run.precision
        self.opts, self.sampling = select(ValidationOptions, run.opts), select(SamplingOptions, run.opts)
        self.make_sampler = partial(
            Sampler, self.sampling, self._denoise, base, data, text_encoders, image_guidance or {}
        )
        by_epochs = (self.opts.validation_epochs or 0) * data.steps_per_epoch
        self.interval = self.opts.validation_steps or by_epochs or DEFAULT_INTERVAL
        self.report = Report(run, data, self.opts.num_validation_images)
        self._has_opened = False

    def _check_order(self, step: int, caller: str) -> None:
        self.updater.check_is_after(step, caller)

    def _denoise(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        return self.updater.module(noisy_latents, timesteps, batch)

    def _open(self) -> None:
        self.run.open_output()
        if not self._has_opened:
            self._has_opened = True
            with ranks.together():
                if ranks.is_main() and self.data.prompts:
                    set_aside_other_prompts(self.run.output_dir, self.data.prompts, self.sampling.seed)

    def sample_baseline(self) -> None:
        """The untrained model's images, before the loop. A resumed run has them already."""
        if self.run.first_step == 0:
            self._check_order(0, "validation.sample_baseline")
            self._open()
            self._sample(0)  # Unguarded: if validation cannot work, stopping now costs nothing.
            self._write_report()

    def held_out_loss(self, step: int) -> float | None:
        """None unless there is a held-out split and validation is due."""
        self._check_order(step, "validation.held_out_loss")
        if not self.data.held_out or (step % self.interval and step != self.data.total_steps):
            return None
        try:
            with self.updater.evaluating(), ranks.together(Exception), self.precision.autocast():
                batches = self.data.held_out_batches()
                losses = [self.loss(self.updater.module, batch).float().expand(len(batch)) for batch in batches]
                mine = torch.cat(losses).tolist() if losses else []
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"the held-out loss failed at step {step}; training goes on ({advice_for(error) or summary(error)})")
            return None
        values = [value for share in ranks.gather(mine) for value in share]
        return sum(values) / len(values)

    def sample_if_due(self, step: int) -> None:
        """The last step's images wait for `finish`, so that the weights are saved first."""
        self._check_order(step, "validation.sample_if_due")
        is_first_call = not self._has_opened
        self._open()
        is_due = step % self.interval == 0 and step != self.data.total_steps and not self.run.is_stopping(step)
        if is_due:
            self._sample_guarded(step)
        if is_due or is_first_call or self.report.is_stale():
            self._write_report()

    def finish(self, saved: Saved | None = None) -> None:
        """The last images, and the report with the code that loads `saved`."""
        self._open()
        self._sample_guarded(self.updater.steps_done)
        self._write_report(saved.usage if saved else "")

    def _write_report(self, usage: str = "") -> None:
        updater = self.updater
        plan = {"precision": self.precision, "memory": updater.plan, "blocks": updater.memory.speedups}
        self.report.write(updater.steps_done, plan, usage)

    def _sample_guarded(self, step: int) -> None:
        try:
            self._sample(step)
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"validation failed at step {step}; the weights are safe ({advice_for(error) or summary(error)})")

    def _sample(self, step: int) -> None:
        prompts, run, updater = self.data.prompts, self.run, self.updater
        if not prompts:
            return
        release_memory(run.device)  # What the steps have freed is in pieces too small for the VAE.
        with updater.evaluating():
            images = log_validation(
                self.make_sampler(updater.plan.vae_tile),
                [{"prompt": prompt.text, "inputs": prompt} for prompt in prompts],
                step=step,
                output_dir=run.output_dir,
                num_images=self.opts.num_validation_images,
                seed=self.sampling.seed,
                precision=self.precision,
                share_work=True,
            )
        release_memory(run.device)  # The sampler's VAE is gone only now.
        if ranks.is_main():
            texts = [prompt.text for prompt in prompts]
            run.metrics.tell_trackers(partial(send_to_tracker, prompts=texts, images=images, step=step))
            if step:
                write_before_after(run.output_dir, prompts, images, self.data.resolution)
