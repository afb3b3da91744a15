"""From a visit to an example to tensors, and from those to a batch on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..models.latents import scale_latents
from ..models.text import Text, chunks_for
from ..precision.devices import send
from ..randomness import generator_at, random_at
from .batch import Batch, Place
from .buckets import Crop, Size
from .captions import caption_for_visit, with_trigger
from .decoding import on_background, to_tensor
from .encodings import Encodings, Entry, open_picture
from .examples import Companion, Example


@dataclass(frozen=True, slots=True)
class Visit:
    example: Example
    bucket: Size
    place: Place
    augmented: bool = True  # Held-out examples are always seen the same way.


@dataclass
class Sample:
    """One visit on the host. Pixels stand in for latents that must be encoded live."""

    visit: Visit
    crop: Crop
    tokens: Tensor
    text: Entry | None
    latents: dict[str, Entry | Tensor]
    pictures: dict[str, Tensor]
    mask: Tensor


class Loader:
    def __init__(self, encodings: Encodings, companions: Sequence[Companion], trains_text: bool) -> None:
        self.encodings, self.base, self.opts = encodings, encodings.base, encodings.opts
        self.companions, self.trains_text = companions, trains_text
        self.chunks = chunks_for(self.opts.max_token_length)
        self.caches_latents = not self.opts.random_crop
        self.caches_text = not (trains_text or self.opts.shuffle_caption)

    def trigger_for(self, example: Example) -> str | None:
        return None if example.is_class else self.opts.trigger_word

    def captions_of(self, example: Example) -> list[str]:
        return [with_trigger(caption, self.trigger_for(example)) for caption in example.captions]

    def latent_keys(self, example: Example) -> list[str]:
        return ["image", *(c.key for c in self.companions if c.kind == "latents" and c.key in example.companions)]

    def fixed_crop(self, example: Example, bucket: Size, flipped: bool = False) -> Crop:
        rng = None if self.opts.center_crop else random_at(self.opts.seed, "crop", example.stem)
        return Crop.choose(example.size, bucket, rng, flipped)

    def crop_for(self, visit: Visit) -> Crop:
        flipped = visit.augmented and self.opts.random_flip and random_at(*visit.place, "flip").random() < 0.5
        if visit.augmented and self.opts.random_crop:
            return Crop.choose(visit.example.size, visit.bucket, random_at(*visit.place, "crop"), flipped)
        return self.fixed_crop(visit.example, visit.bucket, flipped)

    def caption_for(self, visit: Visit) -> str:
        example = visit.example
        if not visit.augmented:
            return self.captions_of(example)[0]
        return caption_for_visit(
            example.captions, self.trigger_for(example), self.opts, random_at(*visit.place, "caption")
        )

    def _mask(self, example: Example, crop: Crop) -> Tensor:
        stride = self.base.latent_stride
        grey = None
        if "mask" in example.companions:
            grey = on_background(open_picture(example, "mask", apply_profile=False), "black").convert("L")
        elif self.opts.masked_loss and (image := open_picture(example, "image")).mode == "RGBA":
            grey = image.getchannel("A")
        if grey is None:
            return torch.ones(1, crop.bucket[1] // stride, crop.bucket[0] // stride)
        return to_tensor(crop.apply(grey, "box").reduce(stride))

    def load(self, visit: Visit) -> Sample:
        """Reads files and touches no device, so any thread may call it."""
        example, crop, encodings = visit.example, self.crop_for(visit), self.encodings
        tokens = self.base.tokenizers(self.caption_for(visit), self.chunks)
        text = encodings.read(encodings.text_key(tokens), f"{example.name}'s caption") if self.caches_text else None
        latents: dict[str, Entry | Tensor] = {
            key: encodings.read(encodings.latent_key(example, key, crop), example.image.label)
            if self.caches_latents
            else encodings.pixels(example, key, crop)
            for key in self.latent_keys(example)
        }
        pictures = {}
        for key in (companion.key for companion in self.companions if companion.kind == "pixels"):
            image = on_background(open_picture(example, key, apply_profile=False))
            pictures[key] = to_tensor(crop.apply(image, self.opts.image_interpolation_mode))
        return Sample(visit, crop, tokens, text, latents, pictures, self._mask(example, crop))

    def _time_ids(self, crop: Crop) -> list[int]:
        ids = list(crop.time_ids)
        for index, override in ((2, self.opts.crops_coords_top_left_h), (3, self.opts.crops_coords_top_left_w)):
            ids[index] = ids[index] if override is None else override
        return ids

    def collate(self, samples: Sequence[Sample], **position: Any) -> Batch:
        """Runs the live encoders, if any, and queues the copies to the device without waiting for it."""
        device, encodings = self.base.precision.device, self.encodings

        def stack(tensors: Any) -> Tensor:
            return send(torch.stack(list(tensors)), device)

        def entries(key: str) -> list[Entry]:
            found = (sample.latents[key] for sample in samples)
            return [encodings.encode_pixels(entry) if isinstance(entry, Tensor) else entry for entry in found]

        visits, images = [sample.visit for sample in samples], entries("image")
        mean, deviation = (stack(entry[part] for entry in images) for part in ("mean", "deviation"))
        draws = stack(torch.randn(mean.shape[1:], generator=generator_at(*visit.place, "latents")) for visit in visits)
        pictures = {key: stack(sample.pictures[key] for sample in samples) for key in samples[0].pictures}
        pictures |= {key: stack(entry["mean"] for entry in entries(key)) for key in list(samples[0].latents)[1:]}
        text = None
        if not self.trains_text:
            texts = [sample.text or encodings.encode_tokens(sample.tokens) for sample in samples]
            text = Text(*(stack(entry[part] for entry in texts) for part in Text._fields))
        columns = dict.fromkeys(column for visit in visits for column in visit.example.columns)
        return Batch(
            latents=scale_latents(mean + deviation * draws, self.base.vae_config),
            time_ids=send(torch.tensor([self._time_ids(sample.crop) for sample in samples]), device),
            tokens=stack(sample.tokens for sample in samples),
            text=text,
            mask=stack(sample.mask for sample in samples),
            is_class=send(torch.tensor([visit.example.is_class for visit in visits]), device),
            pictures=pictures,
            columns={column: [visit.example.columns.get(column) for visit in visits] for column in columns},
            names=[f"class/{visit.example.name}" if visit.example.is_class else visit.example.name for visit in visits],
            places=[visit.place for visit in visits],
            **position,
        )
