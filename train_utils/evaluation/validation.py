"""Whether training works: held-out loss, validation images and the report, each when it is due."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from PIL import Image
from torch import Tensor, nn

from .. import ranks
from ..batches import Batch, TrainingData
from ..console import advice_for, listed, say, shell_command, warn
from ..errors import TrainingError, summary
from ..models import BaseModel, TextEncoders
from ..models.adapter_flags import continues_an_adapter
from ..models.text import Text
from ..optimization import Updater
from ..options.due_steps import validation_interval
from ..precision.devices import release_memory
from ..run import Run, Saved
from ..sampling.denoising import parameters, sample_latents
from ..sampling.images import sample_rows
from ..sampling.prompts import Prompt
from .comparison import BASE_LABEL, Column
from .objective_check import check_objective
from .page import Page
from .report import OWN_LIKENESS, Report
from .scorer import Scorer
from .validation_folder import columns_in, set_aside_other_prompts, write_before_after
from .validation_images import send_to_tracker, write_rows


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
        self.text_encoders = text_encoders
        self.image_guidance = image_guidance or {}
        self.images_per_prompt = run.opts.num_validation_images
        self._has_opened = False
        check_objective(run, updater, base, data, loss)

    # What follows from the data is made on first use: resuming may still change which images are held out.

    @cached_property
    def interval(self) -> int:
        return validation_interval(self.run.opts, self.data.steps_per_epoch)

    @cached_property
    def scorer(self) -> Scorer | None:
        embedder = self.run.embedder
        data = self.data
        return Scorer(embedder, data.examples, data.prompts, data.cache) if embedder else None

    @cached_property
    def page(self) -> Page:
        return Page(self.run.output_dir, self.data.prompts, self.scorer)

    @cached_property
    def report(self) -> Report:
        return Report(self.page, self.run, self.data)

    def _check_order(self, step: int, caller: str) -> None:
        self.updater.check_is_after(step, caller)

    def _denoise(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        batch.check_column = self.data.check_column
        return self.updater.module(noisy_latents, timesteps, batch)

    def _open(self) -> None:
        self.run.open_output()
        if not self._has_opened:
            self._has_opened = True
            with ranks.together():
                if ranks.is_main() and self.data.prompts:
                    set_aside_other_prompts(self.run.files, self.data.prompts)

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
        if is_first_call and self.scorer and self.run.first_step:
            self._judge_earlier_images()
        is_stopping = self.run.is_stopping(step)
        is_due = step % self.interval == 0 and step != self.data.total_steps and not is_stopping
        if is_due:
            self._sample_guarded(step)
        if is_due or is_stopping or is_first_call or self.report.is_stale():
            self._write_report()

    def finish(self, saved: Saved | None = None) -> None:
        """The last images, and the report with the code that loads `saved`."""
        self._open()
        self._sample_guarded(self.updater.steps_done)
        self._write_report(saved)
        if self.page.choice:
            self.run.say_at_the_end(f"{self.page.choice} {self._left_out_of_the_choice()}".strip())

    def _write_report(self, saved: Saved | None = None) -> None:
        updater = self.updater
        plan = {"precision": self.precision, "memory": updater.plan, "blocks": updater.memory.speedups}
        self.report.write(self._columns(), updater.steps_done, plan, saved)

    def _judge(self, step: int) -> None:
        self.page.judge(self._columns())
        if self.page.choice:
            with self.run.files.writing("choice", step) as scratch:
                self.page.choice.write(scratch)

    def _left_out_of_the_choice(self) -> str:
        """Snapshots are compared on the same prompts and seeds, which a resumed run may have changed."""
        scored = {column.step for column in self.page.scores}
        if not (steps := [str(step) for step in self.run.files.snapshots() if step not in scored]):
            return ""
        words = ["python", "-m", "train_utils.sample", str(self.run.output_dir), "--snapshots", "all", "--score"]
        return (
            f"The snapshots of steps {listed(steps)} were not compared, since they lack images of the present "
            f"prompts. This compares them all: {shell_command(words)}"
        )

    def _judge_earlier_images(self) -> None:
        """After resuming, so that best.json and the report need not wait for the next validation."""
        try:
            if ranks.is_main():
                self._judge(self.run.first_step)
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"the earlier sample images cannot be scored ({advice_for(error) or summary(error)})")

    def _sample_guarded(self, step: int) -> None:
        try:
            self._sample(step)
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"validation failed at step {step}; the weights are safe ({advice_for(error) or summary(error)})")

    def _encode(self, text: str, chunks: int) -> Text:
        tokens = self.base.tokenizers(text, chunks)
        device = self.base.device
        encodings = self.data.encodings
        if self.data.trains_text and self.text_encoders:
            with self.precision.autocast():
                return self.text_encoders(tokens[None].to(device))
        entry = encodings.read(encodings.text_key(tokens), repr(text))
        return Text(*(entry[part][None].to(device) for part in Text._fields))

    def _latents(self, prompt: Prompt, number: int) -> Tensor:
        texts = [self._encode(*pair) for pair in prompt.texts(self.base.tokenizers)]
        return sample_latents(self._denoise, self.base, prompt, texts, number, self.image_guidance)

    def _vae(self) -> Any:
        data = self.data
        return data.encodings.vae if data.loader.runs_vae else self.base.load_vae()

    def _sample(self, step: int) -> None:
        prompts = self.data.prompts
        run = self.run
        updater = self.updater
        if not prompts:
            return
        release_memory(run.device)  # What the steps have freed is in pieces too small for the VAE.
        with updater.evaluating():
            tile = updater.plan.vae_tile
            images = sample_rows(prompts, self.images_per_prompt, self._latents, self._vae, tile, share_work=True)
        release_memory(run.device)
        with ranks.together(Exception):
            if ranks.is_main():
                self._keep(images, step)

    def _keep(self, images: list[list[Image.Image]], step: int) -> None:
        prompts = self.data.prompts
        run = self.run
        describe = partial(parameters, self.base, image_guidance=self.image_guidance, more={"Training step": step})
        with run.files.writing("image", step) as scratch:
            write_rows(scratch, step, images, lambda index, number: describe(prompts[index], number))
        texts = [prompt.text for prompt in prompts]
        run.metrics.tell_trackers(partial(send_to_tracker, prompts=texts, images=images, step=step))
        if step:
            write_before_after(run.files, prompts, images, self.data.resolution)
        if self.scorer:
            self._judge(step)
            scores = next(own for column, own in self.page.scores.items() if column.step == step)
            run.metrics.add(step, scores.means() | {OWN_LIKENESS: self.scorer.references.likeness})
            say(f"Step {step}: {scores}")

    def _columns(self) -> list[Column]:
        start = BASE_LABEL if _starts_as_base(self.updater.module) else "starting weights"
        return columns_in(self.run.files, len(self.data.prompts), self.images_per_prompt, start)


def _starts_as_base(model: nn.Module) -> bool:
    """Whether the model surely draws what the base model draws until it is trained."""
    base_parts = [part for part in model.modules() if isinstance(part, UNet2DConditionModel | TextEncoders)]
    in_base = {parameter for part in base_parts for parameter in part.parameters()}
    return in_base.issuperset(model.parameters()) and not continues_an_adapter(model)
