"""Sample images through the script's own model while it trains, written to `validation/`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from .. import ranks
from ..batches import Batch, TrainingData
from ..files import write_png
from ..models import TextEncoders
from ..models.text import Text
from ..optimization import Updater
from ..precision.devices import release_memory
from ..run import Run
from ..sampling.denoising import sample_latents
from ..sampling.images import sample_rows
from ..sampling.prompts import Prompt, as_draft
from .image_records import describer
from .validation_folder import write_before_after
from .validation_images import image_name, send_to_tracker


@dataclass(frozen=True)
class Picture:
    """One image of a prompt. A prompt that has drafts gives a draft, unless the image is wanted `in_full`."""

    prompt: Prompt
    number: int  # It is added to the prompt's seed.
    in_full: bool = False

    def name(self, step: int) -> str:
        return image_name(step, self.prompt.number, self.number, in_full=self.in_full)


def pictures_of(prompts: Iterable[Prompt], count: int, *, in_full: bool = False) -> list[Picture]:
    return [Picture(prompt, number, in_full) for prompt in prompts for number in range(count)]


class LiveSampler:
    """Every rank makes every call, and they share the images among them."""

    def __init__(
        self,
        run: Run,
        updater: Updater,
        data: TrainingData,
        text_encoders: TextEncoders | None,
        image_guidance: Mapping[str, float],
    ) -> None:
        self.run = run
        self.updater = updater
        self.data = data
        self.base = data.base
        self.text_encoders = text_encoders
        self.image_guidance = image_guidance
        self._unpublished: set[int] = set()  # Steps with images that the trackers lack.

    def as_sampled(self, picture: Picture) -> Prompt:
        return picture.prompt if picture.in_full else as_draft(picture.prompt, self.base.schedule)

    def _denoise(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        batch.check_column = self.data.check_column
        return self.updater.module(noisy_latents, timesteps, batch)

    def _encode(self, text: str, chunks: int) -> Text:
        tokens = self.base.tokenizers(text, chunks)
        device = self.base.device
        encodings = self.data.encodings
        if self.data.trains_text and self.text_encoders:
            with self.run.precision.autocast():
                return self.text_encoders(tokens[None].to(device))
        entry = encodings.read(encodings.text_key(tokens), repr(text))
        return Text(*(entry[part][None].to(device) for part in Text._fields))

    def _latents(self, picture: Picture, _: int) -> Tensor:
        prompt = self.as_sampled(picture)
        texts = [self._encode(*pair) for pair in prompt.texts(self.base.tokenizers)]
        return sample_latents(self._denoise, self.base, prompt, texts, picture.number, self.image_guidance)

    def _vae(self) -> Any:
        data = self.data
        return data.encodings.vae if data.loader.runs_vae else self.base.load_vae()

    def missing(self, step: int, pictures: Sequence[Picture]) -> list[Picture]:
        exists = ranks.from_main(lambda: [self.run.files.owns(picture.name(step)) for picture in pictures])
        return [picture for picture, is_there in zip(pictures, exists, strict=True) if not is_there]

    def draw(self, step: int, pictures: Sequence[Picture], earlier: Mapping[str, Tensor] | None = None) -> None:
        """Make those of the pictures that `step` lacks. `earlier` are its weights, if it is not the current step."""
        pictures = self.missing(step, pictures)
        if not pictures:
            return
        release_memory(self.run.device)  # What the steps have freed is in pieces too small for the VAE.
        with self.updater.evaluating(earlier):
            rows = sample_rows(pictures, 1, self._latents, self._vae, self.updater.plan.vae_tile, share_work=True)
        release_memory(self.run.device)
        ranks.from_main(partial(self._write, step, pictures, [row[0] for row in rows]))
        self._unpublished.add(step)

    def _write(self, step: int, pictures: Sequence[Picture], images: Sequence[Image.Image]) -> None:
        describe = describer(self.run, self.base, self.updater.module, step, self.image_guidance)
        with self.run.files.writing("image", step) as scratch:
            for picture, image in zip(pictures, images, strict=True):
                record = describe(self.as_sampled(picture), picture.number)
                write_png(scratch / picture.name(step), image, parameters=record)

    def publish(self, step: int) -> None:
        """Send the step's images to the trackers, and put them below the untrained model's on the card's sheet."""
        if step in self._unpublished:
            self._unpublished.remove(step)
            ranks.from_main(partial(self._publish, step))

    def _read(self, step: int, prompt: Prompt) -> list[Image.Image]:
        names = [picture.name(step) for picture in pictures_of([prompt], self.run.opts.num_validation_images)]
        return [Image.open(self.run.output_dir / name).convert("RGB") for name in names if self.run.files.owns(name)]

    def _publish(self, step: int) -> None:
        prompts = [prompt for prompt in self.data.prompts if not prompt.is_class]
        rows = [self._read(step, prompt) for prompt in prompts]
        for prompt, row in zip(prompts, rows, strict=True):
            send = partial(send_to_tracker, number=prompt.number, prompt=prompt.text, images=row, step=step)
            self.run.metrics.tell_trackers(send)
        if step:
            write_before_after(self.run.files, prompts, rows, self.data.resolution)
