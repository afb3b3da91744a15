"""From a sample to tensors, and from those to a batch on the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..dataset.decoding import on_background, to_tensor
from ..dataset.examples import Example, PairedImage
from ..dataset.masks import mask_source, open_mask
from ..errors import TrainingError
from ..models.text import Text, chunks_for
from ..options.groups import CaptionOptions, CropOptions
from ..precision.devices import send
from ..randomness import generator_at, random_at, seeded_at
from .batch import Batch, Images, Place
from .buckets import Crop, Size
from .captions import as_trained, caption_for_sample
from .encodings import Encodings, Entry


@dataclass(frozen=True, kw_only=True)
class LoaderOptions(CropOptions, CaptionOptions):
    seed: int
    masked_loss: bool


@dataclass(frozen=True, slots=True)
class Sample:
    """One use of an example. Its crop, flip, caption and noise follow from its place in the stream."""

    example: Example
    bucket: Size
    place: Place
    augmented: bool = True  # Held-out examples are always seen the same way.


@dataclass
class LoadedSample:
    """On the host."""

    sample: Sample
    crop: Crop
    tokens: Tensor
    text: Entry | None
    cached: dict[str, Entry]
    images: dict[str, Tensor | Image.Image]  # An image still awaits its transform.
    mask: Tensor


def transformed(image: Image.Image, spec: PairedImage, place: Place) -> Image.Image:
    """Only in the main thread, since transforms use the global generators. A sample's images share one seed."""
    if spec.transform is None:
        return image
    with seeded_at(*place, "transform"):
        result = spec.transform(image.copy())
    if not isinstance(result, Image.Image) or result.size != image.size:
        got = "a {}x{} one".format(*result.size) if isinstance(result, Image.Image) else f"a {type(result).__name__}"
        size = "{}x{}".format(*image.size)
        raise TrainingError(f"a transform must return a PIL image of the size that it gets; it made {got} of {size}")
    return on_background(result).convert("RGB")


class Loader:
    """`specs` are the training image, under the key "image", and the images paired with it."""

    def __init__(
        self, opts: LoaderOptions, encodings: Encodings, specs: Sequence[PairedImage], trains_text: bool
    ) -> None:
        self.opts, self.encodings, self.specs, self.trains_text = opts, encodings, specs, trains_text
        self.chunks = chunks_for(opts.max_token_length)
        self.cached_keys = {s.key for s in specs if s.is_encoded and not (opts.random_crop or s.transform)}
        self.runs_vae = any(spec.is_encoded and spec.key not in self.cached_keys for spec in specs)
        self.caches_text = not (trains_text or opts.shuffle_caption)
        self.mask_key = next((spec.key for spec in specs if "loss_mask" in spec.forms), None)

    def trigger_for(self, example: Example) -> str | None:
        return None if example.is_class else self.opts.trigger_word

    def captions_of(self, example: Example) -> list[str]:
        return [as_trained(caption, self.trigger_for(example)) for caption in example.captions]

    def specs_for(self, example: Example) -> list[PairedImage]:
        return [spec for spec in self.specs if spec.key == "image" or spec.key in example.paired]

    def cached_keys_of(self, example: Example) -> list[str]:
        return [spec.key for spec in self.specs_for(example) if spec.key in self.cached_keys]

    def fixed_crop(self, example: Example, bucket: Size, flipped: bool = False) -> Crop:
        rng = None if self.opts.center_crop else random_at(self.opts.seed, "crop", example.stem)
        return Crop.choose(example.size, bucket, rng, flipped)

    def crop_for(self, sample: Sample) -> Crop:
        flipped = sample.augmented and self.opts.random_flip and random_at(*sample.place, "flip").random() < 0.5
        if sample.augmented and self.opts.random_crop:
            return Crop.choose(sample.example.size, sample.bucket, random_at(*sample.place, "crop"), flipped)
        return self.fixed_crop(sample.example, sample.bucket, flipped)

    def caption_for(self, sample: Sample) -> str:
        example = sample.example
        if not sample.augmented:
            return self.captions_of(example)[0]
        rng = random_at(*sample.place, "caption")
        return caption_for_sample(example.captions, self.trigger_for(example), self.opts, rng)

    def cropped(self, example: Example, spec: PairedImage, crop: Crop) -> Image.Image:
        return self.encodings.cropped(example, spec.key, crop, apply_profile=spec.is_encoded)

    def _mask(self, example: Example, crop: Crop) -> Tensor:
        stride = self.encodings.latent_stride
        if (source := mask_source(example, self.mask_key, uses_alpha=self.opts.masked_loss)) is None:
            return torch.ones(1, crop.bucket[1] // stride, crop.bucket[0] // stride)
        return to_tensor(crop.apply(open_mask(example, source), "box").reduce(stride))

    def load(self, sample: Sample) -> LoadedSample:
        """Reads files and touches no device, so any thread may call it."""
        example, crop, encodings = sample.example, self.crop_for(sample), self.encodings
        tokens = encodings.tokenizers(self.caption_for(sample), self.chunks)
        text = encodings.read(encodings.text_key(tokens), f"{example.name}'s caption") if self.caches_text else None
        keys = self.cached_keys_of(example)
        cached = {key: encodings.read(encodings.latent_key(example, key, crop), example.image.label) for key in keys}
        images: dict[str, Tensor | Image.Image] = {}
        for spec in self.specs_for(example):
            if "pixels" in spec.forms or (spec.is_encoded and spec.key not in cached):
                image = self.cropped(example, spec, crop)
                images[spec.key] = image if spec.transform else to_tensor(image)
        return LoadedSample(sample, crop, tokens, text, cached, images, self._mask(example, crop))

    def _time_ids(self, crop: Crop) -> list[int]:
        ids = list(crop.time_ids)
        for index, override in ((2, self.opts.crops_coords_top_left_h), (3, self.opts.crops_coords_top_left_w)):
            ids[index] = ids[index] if override is None else override
        return ids

    def _stack(self, tensors: Iterable[Tensor]) -> Tensor:
        return send(torch.stack(list(tensors)), self.encodings.device)

    def _forms_of(self, spec: PairedImage, loaded: Sequence[LoadedSample]) -> dict[str, Tensor]:
        places, encodings, forms = [each.sample.place for each in loaded], self.encodings, {}
        images = [each.images[spec.key] for each in loaded if spec.key in each.images]
        pixels = [
            image if isinstance(image, Tensor) else to_tensor(transformed(image, spec, place))
            for image, place in zip(images, places, strict=False)
        ]
        if "pixels" in spec.forms:
            forms["pixels"] = self._stack(pixels)
        if spec.is_encoded:
            is_cached = spec.key in self.cached_keys
            entries = (
                [each.cached[spec.key] for each in loaded] if is_cached else list(map(encodings.encode_pixels, pixels))
            )
            forms["vae_mode"] = mean = self._stack(entry["mean"] for entry in entries)
            if "latents" in spec.forms:
                purpose = "latents" if spec.key == "image" else f"latents of {spec.key}"
                noise = self._stack(torch.randn(mean.shape[1:], generator=generator_at(*p, purpose)) for p in places)
                forms["latents"] = encodings.scale(mean + self._stack(e["deviation"] for e in entries) * noise)
        return {form: tensor for form, tensor in forms.items() if form in spec.forms}

    def collate(self, loaded: Sequence[LoadedSample], **other_fields: Any) -> Batch:
        """Runs the transforms and live encoders, if any, and queues the copies to the device without waiting for it."""
        device, examples = self.encodings.device, [each.sample.example for each in loaded]
        shared = [spec for spec in self.specs if all(spec in self.specs_for(example) for example in examples)]
        forms = {spec.key: self._forms_of(spec, loaded) for spec in shared}
        latents, text = forms["image"].pop("latents"), None
        if not self.trains_text:
            texts = [each.text or self.encodings.encode_tokens(each.tokens) for each in loaded]
            text = Text(*(self._stack(entry[part] for entry in texts) for part in Text._fields))
        columns = dict.fromkeys(column for example in examples for column in example.columns)
        return Batch(
            latents=latents,
            time_ids=send(torch.tensor([self._time_ids(each.crop) for each in loaded]), device),
            tokens=self._stack(each.tokens for each in loaded),
            text=text,
            mask=self._stack(each.mask for each in loaded),
            is_class=send(torch.tensor([example.is_class for example in examples]), device),
            **Images.fields_for(forms),
            columns={column: [example.columns.get(column) for example in examples] for column in columns},
            names=[example.label for example in examples],
            places=[each.sample.place for each in loaded],
            **other_fields,
        )
