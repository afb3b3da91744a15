"""From a sample to tensors, and from those to a batch on the device."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..dataset.decoding import to_tensor
from ..dataset.examples import Example, PairedImage
from ..dataset.masks import mask_source, open_mask
from ..errors import TrainingError
from ..models.text import Text
from ..options import TrainOptions
from ..precision.devices import send
from ..randomness import generator_at, random_at
from .augmentation import completed
from .batch import Batch, Images, Place
from .buckets import Crop, Size
from .caption_lengths import CaptionLengths
from .captions import as_trained, caption_for_sample, varies, with_placeholder_filled
from .columns import columns_in
from .encodings import Encodings, Entry, cropped_mask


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
    pixels: dict[str, Tensor]
    unfinished: dict[str, Image.Image]  # They await a transform, or others are made from them.
    mask: Tensor


class Loader:
    """`specs` are the training image, under the key "image", and the images paired with it; none for prompts alone."""

    def __init__(
        self,
        opts: TrainOptions,
        encodings: Encodings,
        specs: Sequence[PairedImage],
        trains_text: bool,
        other_prompts: Iterable[str] = (),
    ) -> None:
        self.opts, self.encodings, self.specs, self.trains_text = opts, encodings, specs, trains_text
        self.lengths = CaptionLengths(encodings.tokenizers, opts.max_token_length, one_pass=opts.fused_backward)
        # What captions are checked against. The pocket model spells out most words, so its counts are not SDXL's.
        self.token_limit = None if encodings.base.is_pocket else self.lengths.token_limit
        self.by_subset, self.loss_weights = opts.by_subset(), [subset.own.loss_weight for subset in opts.all_subsets]
        crops_anew = any(own.random_crop for own in self.by_subset)
        self.runs_vae = any(spec.is_encoded and (crops_anew or not spec.is_as_stored) for spec in specs)
        self.sources = {key for spec in specs if spec.make for key in spec.made_from}
        trigger = None if "placeholder" in opts.tolerate else opts.trigger_word
        # From a prompt as the script gives it to the text that is encoded.
        self.other_prompts = {prompt: with_placeholder_filled(prompt, trigger) for prompt in other_prompts}
        self.captions_vary = any(map(varies, self.by_subset))
        self.caches_text = not (trains_text or self.captions_vary)
        self.mask_key = next((spec.key for spec in specs if "loss_mask" in spec.forms), None)

    def options_for(self, example: Example) -> TrainOptions:
        return self.by_subset[example.subset]

    def trigger_for(self, example: Example) -> str | None:
        return None if example.is_class else self.options_for(example).trigger_word

    def captions_of(self, example: Example) -> list[str]:
        return [as_trained(text, self.trigger_for(example), self.options_for(example)) for text in example.captions]

    def specs_for(self, example: Example) -> list[PairedImage]:
        keys = {"image", *example.paired}
        for spec in self.specs:
            if spec.make and keys.issuperset(spec.made_from):
                keys.add(spec.key)
        return [spec for spec in self.specs if spec.key in keys]

    def cached_keys_of(self, example: Example) -> list[str]:
        if self.options_for(example).random_crop:
            return []
        return [spec.key for spec in self.specs_for(example) if spec.is_encoded and spec.is_as_stored]

    def _crop(self, example: Example, bucket: Size, rng: Random | None, flipped: bool) -> Crop:
        opts = self.options_for(example)
        is_only_cut = (
            opts.bucket_no_upscale and not opts.no_buckets and math.prod(example.size) <= math.prod(opts.image_size)
        )
        return Crop.choose(example.size, bucket, rng, flipped, least_scale=int(is_only_cut))

    def fixed_crop(self, example: Example, bucket: Size, flipped: bool = False) -> Crop:
        rng = None if self.options_for(example).center_crop else random_at(self.opts.seed, "crop", example.stem)
        return self._crop(example, bucket, rng, flipped)

    def crop_for(self, sample: Sample) -> Crop:
        opts = self.options_for(sample.example)
        flipped = sample.augmented and opts.random_flip and random_at(*sample.place, "flip").random() < 0.5
        if sample.augmented and opts.random_crop:
            return self._crop(sample.example, sample.bucket, random_at(*sample.place, "crop"), flipped)
        return self.fixed_crop(sample.example, sample.bucket, flipped)

    def caption_for(self, sample: Sample) -> str:
        example = sample.example
        if not sample.augmented:
            return self.captions_of(example)[0]
        rng = random_at(*sample.place, "caption")
        return caption_for_sample(example.captions, self.trigger_for(example), self.options_for(example), rng)

    def batch_kind(self, sample: Sample) -> tuple[Size, int]:
        """Samples of one kind can be stacked into a batch."""
        if not self.lengths.splits_batches:
            return sample.bucket, 0
        return sample.bucket, self.lengths.group_of(self.lengths.of(self.caption_for(sample)))

    def cropped(self, example: Example, spec: PairedImage, crop: Crop) -> Image.Image:
        if spec.is_mask:
            return cropped_mask(example, spec.key, crop)
        return self.encodings.cropped(example, spec.key, crop, apply_profile=spec.is_encoded)

    def images_of(self, sample: Sample) -> dict[str, Image.Image]:
        """All of them, as they are trained on. Only in the main thread."""
        crop, specs = self.crop_for(sample), self.specs_for(sample.example)
        crops = {spec.key: self.cropped(sample.example, spec, crop) for spec in specs if not spec.make}
        images = completed(crops, specs, sample.place)
        return {spec.key: images[spec.key] for spec in specs}

    def loss_mask(self, example: Example, crop: Crop) -> Image.Image | None:
        """At the crop's size, be it from a folder, a -masklabel.png file or the alpha channel."""
        source = mask_source(example, self.mask_key, uses_alpha=self.options_for(example).masked_loss)
        return None if source is None else crop.apply(open_mask(example, source), "box")

    def _mask(self, example: Example, crop: Crop) -> Tensor:
        stride = self.encodings.latent_stride
        weight = self.loss_weights[example.subset]
        if (mask := self.loss_mask(example, crop)) is None:
            return torch.full((1, crop.bucket[1] // stride, crop.bucket[0] // stride), weight)
        return weight * to_tensor(mask.reduce(stride))

    def _read_text(self, caption: str, label: str) -> tuple[Tensor, Entry | None]:
        tokens = self.encodings.tokenizers(caption, self.lengths.of(caption))
        return tokens, self.encodings.read(self.encodings.text_key(tokens), label) if self.caches_text else None

    def load(self, sample: Sample) -> LoadedSample:
        """Reads files and touches no device, so any thread may call it."""
        example, crop, encodings = sample.example, self.crop_for(sample), self.encodings
        tokens, text = self._read_text(self.caption_for(sample), f"{example.name}'s caption")
        keys = self.cached_keys_of(example)
        cached = {key: encodings.read(encodings.latent_key(example, key, crop), example.image.label) for key in keys}
        pixels, unfinished = {}, {}
        for spec in (spec for spec in self.specs_for(example) if not spec.make):
            if spec.transform or spec.key in self.sources:
                unfinished[spec.key] = self.cropped(example, spec, crop)
            elif "pixels" in spec.forms or (spec.is_encoded and spec.key not in cached):
                pixels[spec.key] = to_tensor(self.cropped(example, spec, crop))
        return LoadedSample(sample, crop, tokens, text, cached, pixels, unfinished, self._mask(example, crop))

    def _finish_images(self, loaded: LoadedSample) -> None:
        images = completed(loaded.unfinished, self.specs, loaded.sample.place)
        loaded.pixels |= {key: to_tensor(image) for key, image in images.items()}
        loaded.unfinished = {}

    def _time_ids(self, crop: Crop) -> list[int]:
        ids = list(crop.time_ids)
        for index, override in ((2, self.opts.crops_coords_top_left_h), (3, self.opts.crops_coords_top_left_w)):
            ids[index] = ids[index] if override is None else override
        return ids

    def _stack(self, tensors: Iterable[Tensor]) -> Tensor:
        parts, device = list(tensors), self.encodings.device
        if len({part.device for part in parts}) > 1:  # One subset's are cached, and another's were just encoded.
            parts = [send(part, device) for part in parts]
        return send(torch.stack(parts), device)

    def _forms_of(self, spec: PairedImage, loaded: Sequence[LoadedSample]) -> dict[str, Tensor]:
        places, encodings, forms = [each.sample.place for each in loaded], self.encodings, {}
        if "pixels" in spec.forms:
            forms["pixels"] = self._stack(each.pixels[spec.key] for each in loaded)
        if spec.is_encoded:
            entries = [each.cached.get(spec.key) or encodings.encode_pixels(each.pixels[spec.key]) for each in loaded]
            forms["vae_mode"] = mean = self._stack(entry["mean"] for entry in entries)
            if "latents" in spec.forms:
                purpose = "latents" if spec.key == "image" else f"latents of {spec.key}"
                noise = self._stack(torch.randn(mean.shape[1:], generator=generator_at(*p, purpose)) for p in places)
                forms["latents"] = encodings.scale(mean + self._stack(e["deviation"] for e in entries) * noise)
        return {form: tensor for form, tensor in forms.items() if form in spec.forms}

    def _text_fields(self, texts: Sequence[tuple[Tensor, Entry | None]], multiple: int = 1) -> dict[str, Any]:
        """Each caption is repeated to the batch's number of chunks, which is a multiple of `multiple`."""
        own_chunks = [tokens.shape[1] for tokens, _ in texts]
        chunks = self.lengths.of_batch([multiple, *own_chunks])
        copies = [chunks // own for own in own_chunks]
        tokens = self._stack(own.repeat(1, count, 1) for (own, _), count in zip(texts, copies, strict=True))
        if self.trains_text:
            return {"tokens": tokens, "text": None}
        entries = [cached or self.encodings.encode_tokens(own) for own, cached in texts]
        states = self._stack(entry["states"].repeat(count, 1) for entry, count in zip(entries, copies, strict=True))
        pooled = self._stack(entry["pooled"] for entry in entries)
        return {"tokens": tokens, "text": Text(states, pooled)}

    def fields_for_prompts(self, prompts: Sequence[str], chunks: int = 1) -> dict[str, Any]:
        """A batch's text, for prompts that the script has announced, in the batch's number of `chunks`."""
        for prompt in prompts:
            if prompt not in self.other_prompts:
                raise TrainingError(f"batch.prompted got {prompt!r}, which is not among the data's `other_prompts`")
        texts = [self._read_text(self.other_prompts[prompt], repr(prompt)) for prompt in prompts]
        return self._text_fields(texts, chunks)

    def collate(self, loaded: Sequence[LoadedSample], **other_fields: Any) -> Batch:
        """Runs the transforms and live encoders, if any, and queues the copies to the device without waiting for it."""
        device, examples = self.encodings.device, [each.sample.example for each in loaded]
        shared = [spec for spec in self.specs if all(spec in self.specs_for(example) for example in examples)]
        for each in loaded:
            self._finish_images(each)
        forms = {spec.key: self._forms_of(spec, loaded) for spec in shared}
        latents = forms["image"].pop("latents") if forms else self.encodings.zeros(len(loaded), loaded[0].crop.bucket)
        columns = columns_in(examples)
        text_fields = self._text_fields([(each.tokens, each.text) for each in loaded])
        return Batch(
            latents=latents,
            time_ids=send(torch.tensor([self._time_ids(each.crop) for each in loaded]), device),
            **text_fields,
            fields_for_prompts=partial(self.fields_for_prompts, chunks=text_fields["tokens"].shape[2]),
            mask=self._stack(each.mask for each in loaded),
            is_class=send(torch.tensor([example.is_class for example in examples]), device),
            **Images.fields_for(forms),
            columns={column: [example.columns.get(column) for example in examples] for column in columns},
            names=[example.label for example in examples],
            places=[each.sample.place for each in loaded],
            **other_fields,
        )
