"""Whether training works: held-out loss, validation pictures and the report, each when it is due."""

import json
import uuid
from collections.abc import Callable, Mapping
from functools import partial

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from .. import ranks
from ..console import advice_for, say, warn
from ..data import Batch
from ..errors import TrainingError, summary
from ..files import hash_values, read_text, rename, write_png, write_text
from ..precision.devices import release_memory
from .report import Report
from .sampler import Sampler
from .updater import Updater
from .validation_images import log_validation, picture_path, send_to_tracker

DEFAULT_INTERVAL = 500


class Validation:
    """Creating it draws the untrained model's pictures. Every rank makes every call.

    `loss` gives each sample's loss. `picture_guidance` gives guidance scales for companion pictures that training
    sometimes zeroes.
    """

    def __init__(
        self,
        updater: Updater,
        loss: Callable[[nn.Module, Batch], Tensor],
        picture_guidance: Mapping[str, float] | None = None,
    ) -> None:
        self.updater, self.loss, self.picture_guidance = updater, loss, picture_guidance or {}
        self.run, self.data, self.opts = updater.run, updater.data, updater.opts
        by_epochs = (self.opts.validation_epochs or 0) * self.data.steps_per_epoch
        self.interval = self.opts.validation_steps or by_epochs or DEFAULT_INTERVAL
        self.report = Report(updater)
        with ranks.together():
            if ranks.is_main() and self.data.prompts.items:
                self._set_aside_other_prompts()
        if self.run.steps_done == 0:
            self._draw(0)  # Unguarded: if validation cannot work, stopping now costs nothing.
        self.report.write()

    def _set_aside_other_prompts(self) -> None:
        """Pictures are named by their prompt's number, which a resumed run may have given to another prompt."""
        folder = self.run.output_dir / "validation"
        index, aside = folder / "prompts.json", folder / f"superseded-{uuid.uuid4().hex[:6]}"
        now = [
            {"prompt": p.text, "given": p.given and hash_values(p.given.tobytes()), "seed": self.opts.seed}
            for p in self.data.prompts.items
        ]
        try:
            before = json.loads(read_text(index)) if index.exists() else []
        except json.JSONDecodeError as error:
            raise TrainingError(f"{index} is damaged; delete it ({error})") from error
        changed = [number for number, old in enumerate(before) if [old] != now[number : number + 1]]
        if paths := [path for number in changed for path in folder.glob(f"step-*-p{number}-*.png")]:
            aside.mkdir()
            for path in paths:
                rename(path, aside / path.name)
            say(f"The validation prompts have changed; the earlier ones' pictures are kept in {aside}.")
        write_text(index, json.dumps(now, indent=1) + "\n")

    def held_out_loss(self, step: int) -> float | None:
        """None unless there is a held-out split and validation is due."""
        if not self.data.held_out or (step % self.interval and step != self.data.total_steps):
            return None
        try:
            with self.updater.evaluating(), ranks.together(Exception), self.run.precision.autocast():
                batches = self.data.held_out_batches()
                losses = [self.loss(self.updater.module, batch).float().expand(len(batch)) for batch in batches]
                mine = torch.cat(losses).tolist() if losses else []
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"the held-out loss failed at step {step}; training goes on ({advice_for(error) or summary(error)})")
            return None
        values = [value for share in ranks.gather(mine) for value in share]
        return sum(values) / len(values)

    def draw_if_due(self, step: int) -> None:
        """The last step's pictures wait for `finish`, so that the weights are saved first."""
        if step % self.interval == 0 and step != self.data.total_steps:
            self._draw_guarded(step)
            self.report.write()
        elif self.report.is_stale():
            self.report.write()

    def finish(self) -> None:
        self._draw_guarded(self.run.steps_done)
        self.report.write()

    def _draw_guarded(self, step: int) -> None:
        try:
            self._draw(step)
        except Exception as error:  # Whatever went wrong, it must not cost the weights.
            warn(f"validation failed at step {step}; the weights are safe ({advice_for(error) or summary(error)})")

    def _draw(self, step: int) -> None:
        prompts, run = self.data.prompts.items, self.run
        if not prompts:
            return
        release_memory(run.precision.device)  # What the steps have freed is in pieces too small for the VAE.
        with self.updater.evaluating():
            pictures = log_validation(
                Sampler(self.updater.module, self.data, self.picture_guidance, self.updater.plan.vae_tile),
                [{"prompt": prompt.text, "inputs": prompt} for prompt in prompts],
                step=step,
                output_dir=run.output_dir,
                num_images=self.opts.num_validation_images,
                seed=self.opts.seed,
                precision=run.precision,
                share_work=True,
            )
        release_memory(run.precision.device)  # The sampler's VAE is gone only now.
        if ranks.is_main():
            run.metrics.tell_trackers(
                partial(send_to_tracker, prompts=[p.text for p in prompts], pictures=pictures, step=step)
            )
            if step:
                self._write_before_after(pictures)

    def _write_before_after(self, after: list[list[Image.Image]]) -> None:
        """One column for each picture. From the top: the given picture if any, step 0, and now."""
        columns = []
        for index, (prompt, row) in enumerate(zip(self.data.prompts.items, after, strict=True)):
            for number, picture in enumerate(row):
                path = picture_path(self.run.output_dir, 0, index, number)
                before = Image.open(path).convert("RGB") if path.exists() else None
                columns.append((prompt.given, before, picture))
        rows = [row for row in zip(*columns, strict=True) if any(row)]
        side, gap = min(384, max(128, self.opts.resolution)), 4
        sheet = Image.new("RGB", (len(columns) * (side + gap) + gap, len(rows) * (side + gap) + gap), (200,) * 3)
        for y, cells in enumerate(rows):
            for x, cell in enumerate(cells):
                if cell:  # A prompt that was added on resuming has no picture from step 0.
                    sheet.paste(ImageOps.contain(cell, (side, side)), (gap + x * (side + gap), gap + y * (side + gap)))
        write_png(self.run.output_dir / "validation" / "before_after.png", sheet)
